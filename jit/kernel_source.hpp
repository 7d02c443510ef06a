// Writes the source of the resident kernel for a set of task types.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jit/architectures.hpp"
#include "jit/type_source.hpp"

namespace everkernel::detail {

inline constexpr const char* kKernelName = "everkernel_resident";
inline constexpr const char* kSourceName = "everkernel.cu";
inline constexpr std::string_view kAloneName = "everkernel_tile";
/// Begins the name of each type's namespace.
inline constexpr std::string_view kTypeNamespace = "everkernel_type_";
/// Begins the message of each check that the generated source makes of a type.
inline constexpr std::string_view kRefusal = "Task type ";

/// A task type as it is compiled in. Its place in the list is the number that instructions carry.
struct Variant {
  std::shared_ptr<const TypeRecord> type;
  std::shared_ptr<const TypeSource> source;
};

inline bool is_streaming(const Variant& variant) { return variant.type->definition.scope == Scope::streaming; }
inline bool is_grid_type(const Variant& variant) { return variant.type->definition.scope == Scope::grid; }

/// Whether their kernel is dynamic even if no Graph has a branch.
bool needs_dynamic_kernel(std::span<const Variant> variants);

/// For so many `blocks` on each SM.
std::string kernel_source(std::span<const Variant> variants, const Target& target, int blocks = 1);

/// The same without the block and grid types, each of which it calls by its `linked_name`.
std::string core_source(std::span<const Variant> variants, const Target& target, int blocks);
std::string linked_name(std::size_t number);

/// An ordinary kernel that runs one tile of the block or grid type with this number, and has nothing else. It does not
/// depend on the other types.
std::string source_alone(const Variant& variant, std::size_t number, const Target& target, int blocks);

/// The views of each variant, with the alignments that only the compiler knew, from the `cubin` of that source.
/// Without a cubin, those stay 0.
std::vector<std::vector<ViewField>> views_of_variants(std::span<const Variant> variants, std::string_view cubin);

}  // namespace everkernel::detail
