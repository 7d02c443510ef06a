#include "jit/misuse.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "device/own_types.hpp"
#include "jit/digest.hpp"

namespace everkernel::detail {
namespace {

/// Every such array starts where the kernel's own does.
bool has_extern_shared(std::string_view ptx) {
  constexpr std::string_view kDeclaration = "\n.extern .shared ";
  constexpr std::string_view kKernelsOwn = " _ZN10everkernel6detail13shared_memoryE[];";
  for (auto at = ptx.find(kDeclaration); at != std::string_view::npos; at = ptx.find(kDeclaration, at + 1)) {
    if (!ptx.substr(at, ptx.find(';', at) + 1 - at).ends_with(kKernelsOwn)) return true;
  }
  return false;
}

/// The driver passes the barrier's address in this register.
bool has_grid_barrier(std::string_view ptx) { return ptx.find("%envreg1;") != std::string_view::npos; }

/// The users' types for which `suspect` holds. The newest comes first, since it is the likeliest culprit.
template <class Predicate>
std::vector<Variant> suspects_among(std::span<const Variant> variants, Predicate suspect) {
  std::vector<Variant> suspects;
  for (const Variant& variant : variants) {
    if (!is_built_in(*variant.type) && suspect(variant)) suspects.insert(suspects.begin(), variant);
  }
  return suspects;
}

/// Begins a message, with the name of the first suspect whose own PTX `has_it`.
std::string culprit_among(std::span<const Variant> suspects, bool (*has_it)(std::string_view), const PtxOf& ptx_of) {
  for (const Variant& suspect : suspects) {
    if (has_it(ptx_of({&suspect, 1}))) return fmt::format("{}{}", kRefusal, suspect.type->definition.name);
  }
  return "A task type";
}

}  // namespace

void refuse_misuse(std::span<const Variant> variants, std::string_view ptx, const PtxOf& ptx_of) {
  if (has_extern_shared(ptx)) {
    throw CompileError(
        culprit_among(suspects_among(variants, [](const Variant&) { return true; }), has_extern_shared, ptx_of) +
        ": it uses `extern __shared__` memory, which would lie on top of the kernel's own state. Declare a struct "
        "Shared in the type, and give `run` a third parameter `Shared&`.");
  }

  if (!has_grid_barrier(ptx)) return;
  // A grid type explains the barrier, so correct kernels come here too. Most have no suspect, and lose no time.
  const bool is_explained = std::ranges::any_of(variants, is_grid_type);
  const std::vector<Variant> suspects = suspects_among(variants, [&](const Variant& variant) {
    return !is_grid_type(variant) && (!is_explained || IncludeScanner().spells("this_grid", variant.source->text,
                                                                               variant.source->include_folders));
  });
  if (is_explained && (suspects.empty() || !has_grid_barrier(ptx_of(suspects)))) return;
  throw CompileError(culprit_among(suspects, has_grid_barrier, ptx_of) +
                     ": it waits at a grid barrier, but its scope is not `grid`. Its tiles need not run at the same "
                     "time, so it would hang. Give it the scope `grid`, or split it into two tasks at the barrier.");
}

}  // namespace everkernel::detail
