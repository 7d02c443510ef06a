// Measures how fast a device reads its memory, which sets the floor for the time of a decode step.
#pragma once

#include <everkernel/options.hpp>

namespace everkernel::detail {

/// The best of several ways and runs, in bytes per second. It uses a Runtime of its own and, for a moment, up to
/// 4 GiB on a GPU or 256 MiB on the CPU. With `compile_for` it only compiles its kernel, and returns 0.
double measure_read_bandwidth(const RuntimeOptions& options);

}  // namespace everkernel::detail
