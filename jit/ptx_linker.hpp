// Joins the PTX of task types, which were compiled one by one, with that of the kernel's core.
//
// Only ptxas sees the result. It allocates registers for the whole kernel, so no call saves any, as it would between
// linked cubins.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace everkernel::detail {

/// The PTX of a `source_alone`, and the name by which the core calls it.
struct PtxPart {
  std::string function;
  std::string_view ptx{};
  int grid_divisor = 1;  ///< It reads a `gridDim.x` that is so many times smaller than the kernel's.
};

/// Source that makes NVRTC assemble them. What several declare alike outside a type's namespace is one variable, as in
/// one source. Each part keeps its own functions, since their options may differ.
std::string linked_source(std::span<const PtxPart> parts, std::string_view core);

}  // namespace everkernel::detail
