// What the primitives' tests share.
#pragma once

#include <everkernel/primitives.hpp>

#include <filesystem>
#include <string>

#include "tests/kernels/primitives/functors.cuh"
#include "tests/support/executors.hpp"

namespace everkernel::test {

inline DeviceCode code_of(const std::string& name) {
  return {.name = "functors::" + name,
          .file = std::filesystem::path(EVERKERNEL_TESTS) / "kernels/primitives/functors.cuh"};
}

inline void run_task(Runtime& runtime, const Task& task) {
  runtime.prepare(task);
  runtime.submit(task).wait();
}

}  // namespace everkernel::test
