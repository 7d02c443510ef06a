// Runs the protocol's far side as one cooperatively launched kernel.
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>

#include "jit/os/system.hpp"
#include "runtime/cuda/context.hpp"
#include "runtime/executor/executor.hpp"
#include "runtime/executor/gpu_limits.hpp"

namespace everkernel::detail {
namespace {

CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

/// A launch would return only when the kernel parks, and the kernel may be waiting for the thread that launched it.
void refuse_blocking_launches() {
  const std::string value = environment("CUDA_LAUNCH_BLOCKING").value_or("0");
  if (std::strtol(value.c_str(), nullptr, 10) == 0) return;
  throw DeviceError(fmt::format(
      "CUDA_LAUNCH_BLOCKING is {}, so a launch would wait for its kernel to end, but everkernel's kernel stays to take "
      "commands. Unset it, or ask for the CPU. An error names the task that failed without it.",
      value));
}

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(std::unique_ptr<Driver> driver, const RuntimeOptions& options)
      : context_(std::move(driver), options.gpu_index) {
    const int sms = std::min(context_.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), kMaxSms);
    info_ = {Device::gpu, context_.name(), options.sms == 0 ? sms : std::min(options.sms, sms), architecture(),
             context_.memory_bytes()};
    info_.display_watchdog = context_.attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT) != 0;
    check_usable(info_, context_.attribute(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH) != 0);
    refuse_blocking_launches();
    limits_.apply(info_);
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::uint64_t driver_calls() const override { return driver_.calls(); }

  [[nodiscard]] std::optional<Target> target() const override {
    // Enough to cover the latency of memory at this SM's share of the bandwidth: 32 KiB on an H100, 48 on an H200.
    const double bytes_per_us = context_.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 4000.0 *
                                context_.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
    const int stages = std::clamp(static_cast<int>(1.1 * bytes_per_us / info_.sms / kStageBytes) + 1, 2, 8);
    return limits_.apply({.architecture = architecture(),
                          .shared_bytes = context_.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                          .bytes_in_flight = stages * kStageBytes,
                          .driver_major = context_.driver_major()});
  }

  Allocation allocate(std::size_t bytes, Memory where) override {
    const Allocation allocation = begin_allocating(bytes, where);
    const Context::Current current(context_);
    EVERKERNEL_CUDA(driver_, cuStreamSynchronize, zeroing_.get());
    return allocation;
  }

  Allocation begin_allocating(std::size_t bytes, Memory where) override {
    const Context::Current current(context_);
    Allocation allocation{nullptr, bytes, where};
    auto* on_device = reinterpret_cast<CUdeviceptr*>(&allocation.address);
    const CUresult status = where == Memory::host ? EVERKERNEL_TRY_CUDA(driver_, cuMemHostAlloc, &allocation.address,
                                                                        bytes, CU_MEMHOSTALLOC_DEVICEMAP)
                                                  : EVERKERNEL_TRY_CUDA(driver_, cuMemAlloc, on_device, bytes);
    if (status == CUDA_ERROR_OUT_OF_MEMORY) refuse_allocation(bytes, where);
    driver_.check(status, "an allocation");
    own_bytes_[device_pointer(allocation.address)] = bytes;

    if (where == Memory::host) {
      std::memset(allocation.address, 0, bytes);
    } else {
      EVERKERNEL_CUDA(driver_, cuMemsetD8Async, device_pointer(allocation.address), 0, bytes, zeroing_.get());
    }
    return allocation;
  }

  bool has_zeroed() override { return has_ended(zeroing_.get(), "an allocation"); }

  void free(const Allocation& allocation) noexcept override try {
    own_bytes_.erase(device_pointer(allocation.address));
    const Context::Current current(context_);
    if (allocation.where == Memory::host) {
      EVERKERNEL_TRY_CUDA(driver_, cuMemFreeHost, allocation.address);
    } else {
      EVERKERNEL_TRY_CUDA(driver_, cuMemFree, device_pointer(allocation.address));
    }
  } catch (const Error&) {
    // The context is lost, and the memory with it.
  }

  bool is_exclusive(const void* address) override {
    if (shares_managed_memory_ || is_own(device_pointer(address))) return false;
    const Context::Current current(context_);
    unsigned managed = 0;  // It stays so for memory that the driver does not know.
    EVERKERNEL_TRY_CUDA(driver_, cuPointerGetAttribute, &managed, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                        device_pointer(address));
    return managed != 0;
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const Context::Current current(context_);
    EVERKERNEL_CUDA(driver_, cuMemcpyAsync, device_pointer(to), device_pointer(from), bytes, copies_.get());
    EVERKERNEL_CUDA(driver_, cuStreamSynchronize, copies_.get());
  }

  void copy_live(std::uint64_t* to, const std::uint64_t* from, std::size_t words) override {
    copy(to, from, words * sizeof(*to));
  }

  void load(std::span<const Variant> /*variants*/, const Kernel* kernel) override {
    const Context::Current current(context_);
    auto module = context_.load_module(kernel->cubin);
    CUfunction function = nullptr;
    EVERKERNEL_CUDA(driver_, cuModuleGetFunction, &function, module.get(), kKernelName);
    EVERKERNEL_CUDA(driver_, cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    kernel->dynamic_shared_bytes);
    // The code is right for fewer blocks too, so the driver has the last word.
    int fitting = 1;
    if (kernel->occupancy.blocks > 1) {
      EVERKERNEL_CUDA(driver_, cuOccupancyMaxActiveBlocksPerMultiprocessor, &fitting, function, kBlockThreads,
                      kernel->dynamic_shared_bytes);
    }
    blocks_per_sm_ = std::clamp(fitting, 1, std::min(kernel->occupancy.blocks, kMaxSms / info_.sms));
    module_ = std::move(module);
    function_ = function;
    shared_bytes_ = kernel->dynamic_shared_bytes;
  }

  [[nodiscard]] int blocks_per_sm() const override { return blocks_per_sm_; }

  void launch(const Launch& launch) override {
    const Context::Current current(context_);
    Launch parameter = launch;
    void* parameters[] = {&parameter};
    EVERKERNEL_CUDA(driver_, cuLaunchCooperativeKernel, function_, launch.sms, 1, 1, kBlockThreads, 1, 1, shared_bytes_,
                    launches_.get(), parameters);
  }

  std::optional<std::size_t> free_bytes() override {
    const Context::Current current(context_);
    std::size_t free = 0;
    std::size_t total = 0;
    EVERKERNEL_CUDA(driver_, cuMemGetInfo, &free, &total);
    return free;
  }

  bool idle() override { return has_ended(launches_.get(), "the resident kernel"); }

  void run_after(Stream stream) override { order(stream, launches_.get()); }
  void run_before(Stream stream) override { order(launches_.get(), stream); }

 private:
  [[nodiscard]] int architecture() const {
    return 10 * context_.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           context_.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  }

  /// It spares a Decoder's steps a driver call.
  [[nodiscard]] bool is_own(CUdeviceptr address) const {
    const auto next = own_bytes_.upper_bound(address);
    return next != own_bytes_.begin() && address - std::prev(next)->first < std::prev(next)->second;
  }

  bool has_ended(CUstream stream, const char* work) const {
    const Context::Current current(context_);
    const CUresult status = EVERKERNEL_TRY_CUDA(driver_, cuStreamQuery, stream);
    if (status != CUDA_ERROR_NOT_READY) driver_.check(status, work);
    return status == CUDA_SUCCESS;
  }

  void order(CUstream first, CUstream second) {
    const Context::Current current(context_);
    EVERKERNEL_CUDA(driver_, cuEventRecord, event_.get(), first);
    EVERKERNEL_CUDA(driver_, cuStreamWaitEvent, second, event_.get(), 0);
  }

  [[noreturn]] void refuse_allocation(std::size_t bytes, Memory where) const {
    if (where == Memory::host)
      throw OutOfMemory(fmt::format("The host cannot pin {} of memory.", readable_bytes(bytes)));
    std::size_t free = 0;
    std::size_t total = 0;
    EVERKERNEL_TRY_CUDA(driver_, cuMemGetInfo, &free, &total);
    throw OutOfMemory(fmt::format("Too little memory for {}: {} has {} free of {}.", readable_bytes(bytes), info_.name,
                                  readable_bytes(free), readable_bytes(total)));
  }

  Context context_;
  const Driver& driver_ = context_.driver();
  const GpuLimits limits_ = GpuLimits::from_environment();
  const bool shares_managed_memory_ = context_.attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0;
  DeviceInfo info_;
  std::map<CUdeviceptr, std::size_t> own_bytes_;  // Of each allocation.
  Context::Owned<CUstream> launches_ = context_.make_stream();
  Context::Owned<CUstream> copies_ = context_.make_stream();
  Context::Owned<CUstream> zeroing_ = context_.make_stream();  // Apart, so that no copy waits for an SM behind it.
  Context::Owned<CUevent> event_ = context_.make_event();
  Context::Owned<CUmodule> module_;
  CUfunction function_ = nullptr;
  int shared_bytes_ = 0;
  int blocks_per_sm_ = 1;
};

}  // namespace

void check_usable(const DeviceInfo& gpu, bool launches_cooperatively) {
  if (gpu.architecture < kOldestArchitecture) {
    throw DeviceError(fmt::format(
        "{} is an sm_{} GPU, and everkernel needs sm_80 (Ampere: A100, RTX 30 series) or newer. Ask for the CPU to run "
        "without it.",
        gpu.name, gpu.architecture));
  }
  if (!launches_cooperatively) {
    throw DeviceError(fmt::format("{} cannot launch cooperative kernels here, which everkernel needs.", gpu.name));
  }
}

std::unique_ptr<Executor> make_gpu_executor(std::unique_ptr<Driver> driver, const RuntimeOptions& options) {
  return std::make_unique<GpuExecutor>(std::move(driver), options);
}

std::unique_ptr<Executor> make_gpu_executor(const RuntimeOptions& options) {
  auto driver = Driver::find();
  return driver ? make_gpu_executor(std::move(driver), options) : nullptr;
}

}  // namespace everkernel::detail
