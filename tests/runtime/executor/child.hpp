// For tests that end a process, or spoil its CUDA context.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <iostream>
#include <string>

#include "jit/os/system.hpp"

namespace everkernel::test {

/// The new process runs its test again from the start, up to `in_a_new_process`.
inline bool is_the_new_process() {
  // GoogleTest's answer depends on the style, which a child does not inherit.
  ::testing::GTEST_FLAG(death_test_style) = "threadsafe";
  return ::testing::internal::InDeathTestChild();
}

/// Runs `body` in a new process, which then exits. The test fails if an expectation does there, or the exit is unclean.
inline void in_a_new_process(const std::function<void()>& body) {
  ::testing::GTEST_FLAG(death_test_style) = "threadsafe";
  // The child may exit with memory that it has left to a running task.
  setenv("ASAN_OPTIONS", (detail::environment("ASAN_OPTIONS").value_or("") + ":detect_leaks=0").c_str(), 1);
  const auto child = [&] {
    body();
    const ::testing::TestResult& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
    // A child's standard error is all that its parent shows.
    for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i) << '\n';
    std::exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
}

}  // namespace everkernel::test
