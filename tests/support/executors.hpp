// Runs a suite on both executors. Its GPU cases are skipped where there is no GPU.
#pragma once

#include <everkernel/runtime.hpp>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

namespace everkernel::test {

bool has_gpu();

class OnBothExecutors : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (on_gpu() && !has_gpu()) GTEST_SKIP() << "There is no GPU.";
  }

  static bool on_gpu() { return GetParam() == Device::gpu; }

  /// By default all SMs of the GPU, or three threads. More SMs than the GPU has means all of them.
  static RuntimeOptions options(int sms = 0);
  static Runtime make_runtime(int sms = 0) { return Runtime(options(sms)); }
};

/// A CPU Runtime that also compiles all device code for sm_90a, or the given architecture.
Runtime compiling_runtime(int architecture = 90);

/// Matches a callable that throws `Exception` with `text` in its message.
template <class Exception>
auto refuses(const std::string& text) {
  return ::testing::ThrowsMessage<Exception>(::testing::HasSubstr(text));
}

}  // namespace everkernel::test

/// Declares a suite whose TEST_P cases are named `On/<Suite>.<Case>/cpu` and `.../gpu`.
#define EVERKERNEL_SUITE(Suite)                                                                                \
  class Suite : public ::everkernel::test::OnBothExecutors {};                                                 \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::Values(::everkernel::Device::cpu, ::everkernel::Device::gpu), \
                           [](const auto& info) { return info.param == ::everkernel::Device::gpu ? "gpu" : "cpu"; })
