// Runs the protocol's far side on threads that stand for SMs.
#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "device/protocol/atomics.hpp"
#include "runtime/executor/cpu_sm.hpp"
#include "runtime/executor/cpu_threads.hpp"
#include "runtime/executor/executor.hpp"

namespace everkernel::detail {
namespace {

constexpr std::align_val_t kAlignment{256};
// Smaller allocations come from the heap, where sanitizers guard their ends.
constexpr std::size_t kLeastMappedBytes = std::size_t{1} << 20;

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(const RuntimeOptions& options)
      : info_{Device::cpu, "CPU", options.sms != 0 ? options.sms : std::min(usable_cores(), 16), 0,
              physical_memory_bytes()},
        check_architecture_(options.check_architecture),
        check_indices_(options.check_indices) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::uint64_t driver_calls() const override { return 0; }

  [[nodiscard]] std::optional<Target> target() const override {
    return check_architecture_ == 0 ? std::nullopt : std::optional(usual_target(check_architecture_));
  }

  Allocation allocate(std::size_t bytes, Memory where) override {
    void* address = nullptr;
    // The system would grant more than it has, and end the process later.
    if (bytes <= info_.memory_bytes - allocated_) {
      address = bytes >= kLeastMappedBytes ? map_zeroed(bytes) : operator new(bytes, kAlignment, std::nothrow);
    }
    if (address == nullptr) {
      throw OutOfMemory(fmt::format("Too little memory for {}: this machine has {}, of which everkernel holds {}.",
                                    readable_bytes(bytes), readable_bytes(info_.memory_bytes),
                                    readable_bytes(allocated_)));
    }
    if (bytes < kLeastMappedBytes) std::memset(address, 0, bytes);
    allocated_ += bytes;
    return {address, bytes, where};
  }

  void free(const Allocation& allocation) noexcept override {
    allocated_ -= allocation.bytes;
    if (allocation.bytes >= kLeastMappedBytes) return unmap(allocation.address, allocation.bytes);
    operator delete(allocation.address, kAlignment);
  }

  void copy(void* to, const void* from, std::size_t bytes) override { std::memmove(to, from, bytes); }

  void copy_live(std::uint64_t* to, const std::uint64_t* from, std::size_t words) override {
    for (std::size_t i = 0; i < words; ++i) store_relaxed(to[i], load_relaxed(from[i]));
  }

  void load(std::span<const Variant> variants, const Kernel* kernel) override {
    // Where the device code is compiled too, each of its blocks gets a thread, so tasks have the tiles of a GPU.
    const int blocks = kernel != nullptr ? std::min(kernel->occupancy.blocks, kMaxSms / info_.sms) : 1;
    if (blocks != blocks_per_sm_) threads_ = start_threads(blocks);
    blocks_per_sm_ = blocks;
    variants_.assign(variants.begin(), variants.end());
  }

  [[nodiscard]] int blocks_per_sm() const override { return blocks_per_sm_; }
  void launch(const Launch& launch) override { threads_->launch(launch); }
  bool idle() override { return threads_->idle(); }

  void run_after(Stream /*stream*/) override { refuse_streams(); }
  void run_before(Stream /*stream*/) override { refuse_streams(); }

  std::string take_exception() override {
    const std::lock_guard lock(exception_mutex_);
    return std::exchange(exception_, "");
  }

 private:
  [[noreturn]] static void refuse_streams() { throw InvalidArgument("The CPU executor has no CUDA streams."); }

  std::unique_ptr<CpuThreads> start_threads(int blocks_per_sm) {
    return std::make_unique<CpuThreads>(info_.sms * blocks_per_sm, [this](const Launch& launch, std::uint32_t sm) {
      run_cpu_sm(launch, sm, variants_, check_indices_, on_exception_);
    });
  }

  DeviceInfo info_;
  int check_architecture_;
  bool check_indices_;
  std::size_t allocated_ = 0;
  std::vector<Variant> variants_;
  std::mutex exception_mutex_;
  std::string exception_;
  std::function<void(const char*)> on_exception_ = [this](const char* what) {
    const std::lock_guard lock(exception_mutex_);
    if (exception_.empty()) exception_ = what;
  };
  int blocks_per_sm_ = 1;
  std::unique_ptr<CpuThreads> threads_ = start_threads(1);
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(const RuntimeOptions& options) {
  return std::make_unique<CpuExecutor>(options);
}

std::string readable_bytes(std::size_t bytes) {
  if (bytes < std::size_t{1} << 20) return fmt::format("{} bytes", bytes);
  const double mib = static_cast<double>(bytes) / (1 << 20);
  return mib < 1024 ? fmt::format("{:.1f} MiB", mib) : fmt::format("{:.1f} GiB", mib / 1024);
}

}  // namespace everkernel::detail
