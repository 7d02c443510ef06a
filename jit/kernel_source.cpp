#include "jit/kernel_source.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "device/own_types.hpp"
#include "device/protocol/layout.hpp"

namespace everkernel::detail {
namespace {

std::string checks(const TypeRecord& type, const std::string& entry, const Target& target) {
  const auto check = [&](const std::string& condition, const std::string& complaint) {
    return fmt::format("static_assert({}, {});\n", condition,
                       string_literal(fmt::format("{}{}: {}", kRefusal, type.definition.name, complaint)));
  };
  std::string named_fields;
  for (const auto& [name, offset, kind] : type.layout.fields) {
    const std::string address = fmt::format("&(({}::Arguments*)0)->{}", entry, name);
    named_fields += check(
        fmt::format("(std::size_t)__INTADDR__({0}) == {1} && everkernel::detail::kKindAt<decltype({0})> == {2}ULL",
                    address, offset, kind),
        fmt::format("host and device disagree on the type or the place of its argument {}, which the host has at "
                    "byte {}. Give both the same fields, in the same order.",
                    name, offset));
  }
  const bool streaming = type.definition.scope == Scope::streaming;
  const int limit = target.shared_bytes - kReservedSharedBytes - (streaming ? kLeastStages * kStageBytes : 0);
  return fmt::format("#line 1 {}\n", string_literal("the registration of " + type.definition.name)) +
         check(fmt::format("everkernel::detail::HasArguments<{}>", entry),
               "it must name its argument struct with `using Arguments = ...`.") +
         named_fields +
         check(fmt::format("everkernel::detail::arguments_match<{}>({}ULL)", entry, type.layout.fingerprint),
               fmt::format(
                   "host and device disagree on its argument struct, which has {} bytes on the host. {}",
                   type.layout.bytes,
                   named_fields.empty() ? "Declare it once, in a file that both include." : "Describe every field.")) +
         // `__shared__` variables can leave a limit below zero.
         check(fmt::format("static_cast<long long>(everkernel::detail::shared_bytes_of<{}>()) <= {}", entry, limit),
               fmt::format("its Shared takes too much shared memory; the most for its scope on this GPU is {} bytes.",
                           limit)) +
         check(fmt::format("everkernel::detail::can_run<{}, {}>()", entry, streaming),
               fmt::format("its scope needs `static __device__ void run(const Arguments&, {})`, with a third parameter "
                           "`Shared&` if it declares a Shared.",
                           streaming ? "everkernel::StreamingTile&" : "everkernel::Tile"));
}

}  // namespace

bool needs_dynamic_kernel(std::span<const Variant> variants) {
  return std::ranges::any_of(variants, [](const Variant& variant) { return needs_dynamic_kernel(*variant.type); });
}

std::string kernel_source(std::span<const Variant> variants, const Target& target) {
  std::string source = fmt::format(
      "#define EVERKERNEL_SHARED_BYTES {}\n#define EVERKERNEL_BYTES_IN_FLIGHT {}\n#include <device/main_loop.cuh>\n",
      target.shared_bytes, target.bytes_in_flight);
  const auto is_users = [](const Variant& variant) { return !is_built_in(*variant.type); };
  if (std::ranges::any_of(variants, is_users)) source.insert(0, "#define EVERKERNEL_USER_TYPES\n");
  if (target.branches || needs_dynamic_kernel(variants)) source.insert(0, "#define EVERKERNEL_DYNAMIC\n");
  if (target.trace) source.insert(0, "#define EVERKERNEL_TRACE\n");
  std::string cases[2];
  for (std::size_t number = 0; number < variants.size(); ++number) {
    const auto& [type, type_source] = variants[number];
    const std::string entry = fmt::format("everkernel_type_{}::EverkernelEntry", number);
    source += fmt::format("#define EVERKERNEL_TYPE everkernel_type_{}\n{}#undef EVERKERNEL_TYPE\n{}", number,
                          type_source->text, checks(*type, entry, target));
    cases[type->definition.scope == Scope::streaming ? 0 : 1] +=
        fmt::format("      case {}: return visit.template operator()<{}>();\n", number, entry);
  }

  const auto visitor = [](const char* name, const std::string& its_cases) {
    return fmt::format(
        "  template <class Visit>\n  static __device__ __forceinline__ constexpr void {}(int variant, Visit visit) {{\n"
        "    switch (variant) {{\n{}      default: return;\n    }}\n  }}\n",
        name, its_cases);
  };
  source += fmt::format("#line {} \"{}\"\n", std::ranges::count(source, '\n') + 2, kSourceName);
  return source + fmt::format(
                      "struct EverkernelVariants {{\n  static constexpr int kCount = {};\n{}{}}};\n"
                      "extern \"C\" __global__ void __launch_bounds__(everkernel::kBlockThreads, 1)\n"
                      "{}(const __grid_constant__ everkernel::detail::Launch launch) {{\n"
                      "  everkernel::detail::main_loop<EverkernelVariants>(launch);\n}}\n",
                      variants.size(), visitor("streaming", cases[0]), visitor("block", cases[1]), kKernelName);
}

}  // namespace everkernel::detail
