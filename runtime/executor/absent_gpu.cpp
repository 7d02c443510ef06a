// Stands for a GPU while kernels are compiled ahead of time. Its memory is never filled, and its commands end at once.
#include <fmt/core.h>

#include "device/protocol/atomics.hpp"
#include "runtime/executor/executor.hpp"

namespace everkernel::detail {
namespace {

// No kernel depends on either, so they only have to refuse nothing.
constexpr int kPretendedSms = 16;
constexpr std::size_t kPretendedBytes = std::size_t{1} << 40;

class AbsentGpu final : public Executor {
 public:
  explicit AbsentGpu(const RuntimeOptions& options)
      : info_{Device::gpu, fmt::format("an absent sm_{} GPU", options.compile_for),
              options.sms != 0 ? options.sms : kPretendedSms, options.compile_for, kPretendedBytes} {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::uint64_t driver_calls() const override { return 0; }
  [[nodiscard]] std::optional<Target> target() const override { return usual_target(info_.architecture); }

  Allocation allocate(std::size_t bytes, Memory where) override {
    void* address = map_unbacked(bytes);
    if (address == nullptr) {
      throw OutOfMemory(fmt::format("This process may not reserve {} of addresses.", readable_bytes(bytes)));
    }
    return {address, bytes, where};
  }

  void free(const Allocation& allocation) noexcept override { unmap(allocation.address, allocation.bytes); }
  void copy(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) override {}
  void copy_live(std::uint64_t* /*to*/, const std::uint64_t* /*from*/, std::size_t /*words*/) override {}
  void load(std::span<const Variant> /*variants*/, const Kernel* kernel) override {
    blocks_per_sm_ = kernel->occupancy.blocks;
  }
  [[nodiscard]] int blocks_per_sm() const override { return blocks_per_sm_; }

  void launch(const Launch& launch) override {
    store_release(launch.host->leaving, launch.number);
    store_release(launch.host->completed, load_acquire(launch.host->tail));
  }

  bool idle() override { return true; }
  void run_after(Stream /*stream*/) override {}
  void run_before(Stream /*stream*/) override {}

 private:
  DeviceInfo info_;
  int blocks_per_sm_ = 1;
};

}  // namespace

std::unique_ptr<Executor> make_absent_gpu(const RuntimeOptions& options) {
  if (options.compile_for < kOldestArchitecture) {
    throw InvalidArgument("RuntimeOptions::compile_for must be 80 or more, or 0 for a Runtime that runs.");
  }
  return std::make_unique<AbsentGpu>(options);
}

}  // namespace everkernel::detail
