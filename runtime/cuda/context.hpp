// One GPU's primary context, which everkernel shares with the CUDA runtime and so with the caller's own CUDA code.
#pragma once

#include <string>

#include "runtime/cuda/driver.hpp"

namespace everkernel::detail {

class Context {
 public:
  /// Makes the context the calling thread's for a while, then restores the caller's.
  class Current {
   public:
    explicit Current(const Context& context) : driver_(context.driver()) {
      EVERKERNEL_CUDA(driver_, cuCtxPushCurrent, context.context_);
    }
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current() {
      CUcontext popped = nullptr;
      EVERKERNEL_TRY_CUDA(driver_, cuCtxPopCurrent, &popped);
    }

   private:
    const Driver& driver_;
  };

  /// Owns a stream, event or module, and must not outlive the context.
  template <class Handle>
  using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

  /// Throws DeviceError if there is no such GPU.
  Context(std::unique_ptr<Driver> driver, int gpu_index);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  [[nodiscard]] const Driver& driver() const { return *driver_; }
  [[nodiscard]] int attribute(CUdevice_attribute which) const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::size_t memory_bytes() const;
  [[nodiscard]] int driver_major() const;

  /// It does not synchronise with the default stream.
  [[nodiscard]] Owned<CUstream> make_stream() const;
  [[nodiscard]] Owned<CUevent> make_event() const;
  [[nodiscard]] Owned<CUmodule> load_module(const std::string& cubin) const;

 private:
  template <class Handle>
  Owned<Handle> own(Handle handle, const char* destroy) const;

  std::unique_ptr<Driver> driver_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

}  // namespace everkernel::detail
