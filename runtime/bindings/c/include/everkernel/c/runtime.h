/* Errors, handles, the Runtime and its memory. <everkernel/everkernel.h> states the conventions. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions may add codes: take any but EVERKERNEL_OK for a failure. */
typedef int32_t EverkernelStatus;
enum {
  EVERKERNEL_OK = 0,
  EVERKERNEL_INVALID_ARGUMENT = 1,
  EVERKERNEL_CHECKPOINT_ERROR = 2,
  EVERKERNEL_COMPILE_ERROR = 3,
  EVERKERNEL_OUT_OF_MEMORY = 4,
  EVERKERNEL_DEVICE_ERROR = 5,
  EVERKERNEL_TIMEOUT = 6,
  EVERKERNEL_OTHER_ERROR = 7,
  EVERKERNEL_INTERRUPTED = 8
};

typedef struct EverkernelError EverkernelError;
typedef struct EverkernelRuntime EverkernelRuntime;
typedef struct EverkernelBuffer EverkernelBuffer;

/* The library's version, such as "0.1.0". */
const char* everkernel_version(void);

/* The cause and the cure. It is never NULL, and lives as long as `error`. */
const char* everkernel_error_text(const EverkernelError* error);

/* Takes a handle of any kind, or NULL. What was made from a handle keeps alive what it needs of it. */
void everkernel_release(void* handle);

enum { EVERKERNEL_DEVICE_AUTO = 0, EVERKERNEL_DEVICE_GPU = 1, EVERKERNEL_DEVICE_CPU = 2 };

typedef struct EverkernelRuntimeOptions {
  size_t size;
  int32_t device; /* EVERKERNEL_DEVICE_... */
  int32_t gpu_index;
  int32_t sms;
  int32_t check_architecture;
  int64_t idle_time_us;
  int64_t longest_stay_us;
  int64_t deadline_us;
  const char* nvrtc_home;
  void (*on_warning)(void* user, const char* text);
  void (*on_compile)(void* user, const char* text);
  void* user;
  const char* const* cuda_wheels;
  size_t cuda_wheel_count;
  /* Asked about every 20 ms during a wait. Not 0 ends the call with EVERKERNEL_INTERRUPTED, and nothing is lost. */
  int32_t (*interrupt)(void* user);
  int64_t check_indices; /* Not 0 to test every index of a view in the device code of your tasks. */
} EverkernelRuntimeOptions;

typedef struct EverkernelDeviceInfo {
  size_t size;
  const char* name; /* Lives as long as the Runtime's handle. */
  size_t memory_bytes;
  int32_t kind; /* EVERKERNEL_DEVICE_GPU or EVERKERNEL_DEVICE_CPU. */
  int32_t sms;
  int64_t architecture;
} EverkernelDeviceInfo;

EverkernelStatus everkernel_runtime_create(const EverkernelRuntimeOptions* options, EverkernelRuntime** runtime,
                                           EverkernelError** error);
EverkernelStatus everkernel_runtime_device(EverkernelRuntime* runtime, EverkernelDeviceInfo* info,
                                           EverkernelError** error);
EverkernelStatus everkernel_runtime_park(EverkernelRuntime* runtime, EverkernelError** error);
/* `stream` is a cudaStream_t or CUstream. */
EverkernelStatus everkernel_runtime_run_before(EverkernelRuntime* runtime, void* stream, EverkernelError** error);

/* A range of memory that tasks can reach: all or part of a buffer, or your own device memory. It owns nothing. */
typedef struct EverkernelView {
  void* data;
  uint64_t bytes;
} EverkernelView;

enum { EVERKERNEL_MEMORY_DEVICE = 0, EVERKERNEL_MEMORY_HOST = 1 };

/* `view` is valid until `buffer` is released and the commands that use it have completed. */
EverkernelStatus everkernel_runtime_allocate(EverkernelRuntime* runtime, size_t bytes, int32_t memory,
                                             EverkernelBuffer** buffer, EverkernelView* view, EverkernelError** error);

/* Waits for the submitted commands, then copies. Either side may be ordinary host memory. */
EverkernelStatus everkernel_runtime_copy(EverkernelRuntime* runtime, void* to, const void* from, size_t bytes,
                                         EverkernelError** error);

#ifdef __cplusplus
}
#endif
