#include "runtime/cuda/context.hpp"

#include <everkernel/error.hpp>

#include <fmt/core.h>

#include <array>

namespace everkernel::detail {

Context::Context(std::unique_ptr<Driver> driver, int gpu_index) : driver_(std::move(driver)) {
  int count = 0;
  EVERKERNEL_CUDA(*driver_, cuDeviceGetCount, &count);
  if (gpu_index < 0 || gpu_index >= count) {
    throw DeviceError(fmt::format("There is no GPU number {}: this process sees {}.", gpu_index, count));
  }
  EVERKERNEL_CUDA(*driver_, cuDeviceGet, &device_, gpu_index);
  EVERKERNEL_CUDA(*driver_, cuDevicePrimaryCtxRetain, &context_, device_);
}

Context::~Context() { EVERKERNEL_TRY_CUDA(*driver_, cuDevicePrimaryCtxRelease, device_); }

int Context::attribute(CUdevice_attribute which) const {
  int value = 0;
  EVERKERNEL_CUDA(*driver_, cuDeviceGetAttribute, &value, which, device_);
  return value;
}

std::string Context::name() const {
  std::array<char, 256> name{};
  EVERKERNEL_CUDA(*driver_, cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, device_);
  return name.data();
}

std::size_t Context::memory_bytes() const {
  std::size_t bytes = 0;
  EVERKERNEL_CUDA(*driver_, cuDeviceTotalMem, &bytes, device_);
  return bytes;
}

int Context::driver_major() const {
  int version = 0;
  EVERKERNEL_CUDA(*driver_, cuDriverGetVersion, &version);
  return version / 1000;
}

template <class Handle>
Context::Owned<Handle> Context::own(Handle handle, const char* destroy) const {
  return {handle, [this, destroy](Handle owned) {
            try {
              const Current current(*this);
              driver_->find<CUresult (*)(Handle)>(destroy)(owned);
            } catch (const Error&) {
              // The context is lost, and the handle with it.
            }
          }};
}

Context::Owned<CUstream> Context::make_stream() const {
  const Current current(*this);
  CUstream stream = nullptr;
  EVERKERNEL_CUDA(*driver_, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return own(stream, EVERKERNEL_SYMBOL(cuStreamDestroy));
}

Context::Owned<CUevent> Context::make_event() const {
  const Current current(*this);
  CUevent event = nullptr;
  EVERKERNEL_CUDA(*driver_, cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  return own(event, EVERKERNEL_SYMBOL(cuEventDestroy));
}

Context::Owned<CUmodule> Context::load_module(const std::string& cubin) const {
  const Current current(*this);
  CUmodule module = nullptr;
  EVERKERNEL_CUDA(*driver_, cuModuleLoadData, &module, cubin.data());
  return own(module, EVERKERNEL_SYMBOL(cuModuleUnload));
}

}  // namespace everkernel::detail
