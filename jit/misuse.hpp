// Finds what a task type may not do although it compiles. It reads PTX, which has only the code that can be reached.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "jit/kernel_source.hpp"

namespace everkernel::detail {

/// The PTX of a kernel that holds only these types. It is empty if they do not compile.
using PtxOf = std::function<std::string(std::span<const Variant>)>;

/// Throws CompileError if a type uses `extern __shared__`, or a grid barrier outside a grid task. `ptx` is that of all
/// `variants` together. Where it does not tell whose code it is, the suspects are compiled apart.
void refuse_misuse(std::span<const Variant> variants, std::string_view ptx, const PtxOf& ptx_of);

}  // namespace everkernel::detail
