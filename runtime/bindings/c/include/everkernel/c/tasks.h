/* Task types, Graphs, Programs and commands. <everkernel/everkernel.h> states the conventions. */
#pragma once

#include <everkernel/c/runtime.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct EverkernelType EverkernelType;
typedef struct EverkernelTask EverkernelTask;
typedef struct EverkernelGraph EverkernelGraph; /* For one thread at a time. */
typedef struct EverkernelProgram EverkernelProgram;
typedef struct EverkernelTicket EverkernelTicket;

/* From EVERKERNEL_FIELD_IN on, your struct has an EverkernelView where the device's has In<T>, Out<T> and so on. */
enum {
  EVERKERNEL_FIELD_VALUE = 0,
  EVERKERNEL_FIELD_POINTER = 1,
  EVERKERNEL_FIELD_IN = 2,
  EVERKERNEL_FIELD_OUT = 3,
  EVERKERNEL_FIELD_IN_OUT = 4,
  EVERKERNEL_FIELD_STREAMED = 5,
  EVERKERNEL_FIELD_CONSTANT = 6,
  EVERKERNEL_FIELD_TILE_COUNT = 7
};

/* One member of an argument struct. The compiler checks it against the device's struct. This struct will not grow. */
typedef struct EverkernelField {
  const char* name; /* "x", or "inner.x" in a nested struct. */
  size_t offset;
  int32_t role;           /* EVERKERNEL_FIELD_... */
  uint32_t element_bytes; /* Of the value, or of a view's T: 1 for void. */
  int32_t floating;       /* Not 0 if that is a float or a double. */
  uint32_t count;         /* The length of an array; 0 if it is none. */
} EverkernelField;

enum { EVERKERNEL_SCOPE_BLOCK = 0, EVERKERNEL_SCOPE_GRID = 1, EVERKERNEL_SCOPE_STREAMING = 2 };

/* All is copied, but the functions and `user` must last as long as a Runtime that has the type. */
typedef struct EverkernelTypeDefinition {
  size_t size;
  const char* name;
  const char* file; /* Give this or `source`. */
  const char* source;
  const EverkernelField* fields; /* Every member of the argument struct, in order. */
  size_t field_count;
  size_t argument_bytes;
  uint32_t argument_alignment; /* Needed only for a struct that is aligned beyond its fields. */
  int32_t scope;               /* EVERKERNEL_SCOPE_... */
  /* Three lists that end with NULL. A define reads "NAME=value". */
  const char* const* parameters;
  const char* const* defines;
  const char* const* include_folders;
  size_t (*tiles)(void* user, const void* arguments, int32_t sms);
  void (*cpu)(void* user, const void* arguments, uint32_t tile, uint32_t tiles);
  void* user;
  int64_t fast_math;                   /* Not 0 for approximate `expf`, `sinf`, `sqrtf` and their kin in the source. */
  int64_t blocks_per_sm;               /* Allows up to so many blocks on each SM, and a default tile for each; or 0. */
  const char* const* compiler_options; /* NVRTC's, for a block or grid type alone. The list ends with NULL. */
} EverkernelTypeDefinition;

/* Inside a type's `cpu` function, the device's `tile.iteration`. */
uint32_t everkernel_tile_iteration(void);

/* The first everkernel_runtime_compile or everkernel_runtime_prepare that meets the type compiles it. */
EverkernelStatus everkernel_type_create(const EverkernelTypeDefinition* definition, EverkernelType** type,
                                        EverkernelError** error);
EverkernelStatus everkernel_runtime_replace_type(EverkernelRuntime* runtime, EverkernelType* type,
                                                 const EverkernelTypeDefinition* definition, EverkernelError** error);

/* Copies the arguments. It does not keep their buffers alive. */
EverkernelStatus everkernel_task_create(EverkernelType* type, const void* arguments, size_t bytes,
                                        EverkernelTask** task, EverkernelError** error);
EverkernelStatus everkernel_runtime_prepare(EverkernelRuntime* runtime, EverkernelTask* const* tasks, size_t count,
                                            EverkernelError** error);

EverkernelStatus everkernel_graph_create(EverkernelGraph** graph, EverkernelError** error);
/* Tasks are numbered from 0, in the order in which they are added. `index` may be NULL. */
EverkernelStatus everkernel_graph_add(EverkernelGraph* graph, EverkernelTask* task, size_t* index,
                                      EverkernelError** error);
/* Makes task `later` wait for task `earlier`, for what no view declares. */
EverkernelStatus everkernel_graph_order(EverkernelGraph* graph, size_t earlier, size_t later, EverkernelError** error);
/* The tasks that are added from one of these until its everkernel_graph_end are the body of a loop or a condition.
 * A loop needs `until`, `runs` or both; NULL and 0 stand for none. */
EverkernelStatus everkernel_graph_begin_repeat(EverkernelGraph* graph, const uint32_t* until, uint32_t runs,
                                               EverkernelError** error);
EverkernelStatus everkernel_graph_begin_when(EverkernelGraph* graph, const uint32_t* word, EverkernelError** error);
EverkernelStatus everkernel_graph_end(EverkernelGraph* graph, EverkernelError** error);
EverkernelStatus everkernel_runtime_compile(EverkernelRuntime* runtime, EverkernelGraph* graph,
                                            EverkernelProgram** program, EverkernelError** error);

/* Gives the task of this index the arguments of `replacement`, for one submit. This struct will not grow. */
typedef struct EverkernelChange {
  size_t index;
  EverkernelTask* replacement;
} EverkernelChange;

typedef struct EverkernelSubmitOptions {
  size_t size;
  const EverkernelChange* changes;
  size_t change_count;
  const uint32_t* until;
  uint32_t runs;
  int32_t use_after; /* Not 0 to start after the work now in the stream `after`, which may be the NULL stream. */
  void* after;
} EverkernelSubmitOptions;

/* `ticket` may be NULL. */
EverkernelStatus everkernel_runtime_submit(EverkernelRuntime* runtime, EverkernelProgram* program,
                                           const EverkernelSubmitOptions* options, EverkernelTicket** ticket,
                                           EverkernelError** error);
EverkernelStatus everkernel_runtime_submit_task(EverkernelRuntime* runtime, EverkernelTask* task,
                                                const EverkernelSubmitOptions* options, EverkernelTicket** ticket,
                                                EverkernelError** error);
EverkernelStatus everkernel_ticket_wait(EverkernelTicket* ticket, EverkernelError** error);
EverkernelStatus everkernel_ticket_ready(EverkernelTicket* ticket, int32_t* ready, EverkernelError** error);

#ifdef __cplusplus
}
#endif
