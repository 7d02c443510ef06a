#include "runtime/executor/gpu_limits.hpp"

#include <everkernel/error.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "jit/os/system.hpp"

namespace everkernel::detail {

GpuLimits GpuLimits::from_environment() {
  GpuLimits limits;
  if (const auto text = environment("EVERKERNEL_LIMIT_ARCHITECTURE")) {
    try {
      const std::vector<int> list = read_architectures(*text);
      if (list.size() > 1) throw InvalidArgument("It takes one architecture.");
      limits.architecture = list.front();
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(fmt::format("EVERKERNEL_LIMIT_ARCHITECTURE is wrong. {}", error.what()));
    }
  }
  if (const auto text = environment("EVERKERNEL_LIMIT_SMS")) {
    const char* end = text->data() + text->size();
    if (std::from_chars(text->data(), end, limits.sms).ptr != end || limits.sms < 1) {
      throw InvalidArgument(fmt::format("EVERKERNEL_LIMIT_SMS is \"{}\", but must be a number from 1 up.", *text));
    }
  }
  return limits;
}

void GpuLimits::apply(DeviceInfo& gpu) const {
  if (architecture > gpu.architecture) {
    throw InvalidArgument(fmt::format("EVERKERNEL_LIMIT_ARCHITECTURE is {}, which is newer than {} (sm_{}).",
                                      architecture, gpu.name, gpu.architecture));
  }
  if (architecture != 0) gpu.architecture = architecture;
  if (sms != 0) gpu.sms = std::min(gpu.sms, sms);
  if (architecture != 0 || sms != 0) gpu.name += fmt::format(" (held to sm_{}, {} SMs)", gpu.architecture, gpu.sms);
}

Target GpuLimits::apply(Target target) const {
  if (architecture == 0 || architecture == target.architecture) return target;
  const Target smaller = usual_target(architecture);
  target.acts_as = architecture;
  target.shared_bytes = std::min(target.shared_bytes, smaller.shared_bytes);
  target.bytes_in_flight = smaller.bytes_in_flight;
  return target;
}

}  // namespace everkernel::detail
