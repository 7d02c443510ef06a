// The CPU executor, as a base for tests that watch or change a part of it.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "runtime/executor/executor.hpp"

namespace everkernel::test {

class WrappedCpu : public detail::Executor {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return cpu_->info(); }
  [[nodiscard]] std::uint64_t driver_calls() const override { return 0; }
  [[nodiscard]] std::optional<detail::Target> target() const override { return std::nullopt; }
  detail::Allocation allocate(std::size_t bytes, Memory where) override { return cpu_->allocate(bytes, where); }
  void free(const detail::Allocation& allocation) noexcept override { cpu_->free(allocation); }
  void copy(void* to, const void* from, std::size_t bytes) override { cpu_->copy(to, from, bytes); }
  void copy_live(std::uint64_t* to, const std::uint64_t* from, std::size_t words) override {
    cpu_->copy_live(to, from, words);
  }
  void load(std::span<const detail::Variant> variants, const detail::Kernel* kernel) override {
    cpu_->load(variants, kernel);
  }
  [[nodiscard]] int blocks_per_sm() const override { return cpu_->blocks_per_sm(); }
  void launch(const detail::Launch& launch) override { cpu_->launch(launch); }
  bool idle() override { return cpu_->idle(); }
  void run_after(Stream /*stream*/) override {}
  void run_before(Stream /*stream*/) override {}

 private:
  std::unique_ptr<detail::Executor> cpu_ = detail::make_cpu_executor({.sms = 2});
};

}  // namespace everkernel::test
