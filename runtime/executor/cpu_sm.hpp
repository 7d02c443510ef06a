// One thread of the CPU executor. It plays all the parts of an SM, with the kernel's own protocol code.
#pragma once

#include <functional>
#include <span>

#include "device/protocol/layout.hpp"
#include "jit/kernel_source.hpp"

namespace everkernel::detail {

/// Returns when the launch ends. `on_exception` is told what a task threw, which aborts the launch.
void run_cpu_sm(const Launch& launch, std::uint32_t sm, std::span<const Variant> variants, bool check_indices,
                const std::function<void(const char*)>& on_exception);

}  // namespace everkernel::detail
