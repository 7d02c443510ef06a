#include "tests/support/executors.hpp"

#include "runtime/cuda/driver.hpp"

namespace everkernel::test {

bool has_gpu() {
  static const bool found = detail::Driver::find() != nullptr;
  return found;
}

RuntimeOptions OnBothExecutors::options(int sms) {
  return {.device = GetParam(), .sms = sms == 0 && !on_gpu() ? 3 : sms};
}

Runtime compiling_runtime(int architecture) {
  return Runtime(
      {.device = Device::cpu, .sms = 2, .check_architecture = architecture, .on_compile = [](const auto&) {}});
}

}  // namespace everkernel::test
