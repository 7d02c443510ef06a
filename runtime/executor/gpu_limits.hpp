// Holds a GPU to the limits of a smaller one, so that the code for that one can be tested on it.
#pragma once

#include <everkernel/options.hpp>

#include "jit/architectures.hpp"

namespace everkernel::detail {

struct GpuLimits {
  int architecture = 0;  // 0 for no limit.
  int sms = 0;

  /// EVERKERNEL_LIMIT_ARCHITECTURE and EVERKERNEL_LIMIT_SMS. Throws InvalidArgument.
  static GpuLimits from_environment();

  /// Throws InvalidArgument if the GPU is older than the limit.
  void apply(DeviceInfo& gpu) const;
  [[nodiscard]] Target apply(Target target) const;
};

}  // namespace everkernel::detail
