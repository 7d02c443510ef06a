#include "jit/kernel_source.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "device/own_types.hpp"
#include "device/protocol/layout.hpp"

namespace everkernel::detail {
namespace {

/// NVRTC shows a backquote in these messages as a question mark.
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
  // The scope decides what is a misuse, so it must be in the cache's keys.
  return fmt::format("// Scope {}\n#line 1 {}\n", static_cast<int>(type.definition.scope),
                     string_literal("the registration of " + type.definition.name)) +
         check(fmt::format("everkernel::detail::HasArguments<{}>", entry),
               "it must name its argument struct with 'using Arguments = ...'.") +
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
               fmt::format("its scope needs 'static __device__ void run(const Arguments&, {})', with a third parameter "
                           "'Shared&' if it declares a Shared.",
                           streaming ? "everkernel::StreamingTile&" : "everkernel::Tile"));
}

/// Names the type as `everkernel_entry_N`. A struct that the host declares is hidden by one of the source's own.
std::string type_text(std::size_t number, const Variant& variant) {
  const TypeRecord& type = *variant.type;
  const bool is_fast = type.definition.fast_math;
  const std::string own = fmt::format("{}{}{}", is_fast ? "everkernel_fast_math::" : "", kTypeNamespace, number);
  std::string text = fmt::format("#define EVERKERNEL_TYPE {}\n{}#undef EVERKERNEL_TYPE\n", own, variant.source->text);
  std::string entry = own + "::EverkernelEntry";
  if (!type.layout.declaration.empty()) {
    text.insert(0,
                fmt::format("#include <everkernel/numbers.hpp>\n#line 1 {0}\nnamespace {1}_declared {{ {2} }}\n"
                            "namespace {1} {{ using namespace {1}_declared; }}\n",
                            string_literal("the arguments of " + type.definition.name), own, type.layout.declaration));
    entry = fmt::format("everkernel::detail::Completed<{}, {}::Arguments>", entry, own);
  }
  if (is_fast) text.insert(0, "#include <device/fast_math.cuh>\n");
  return text + fmt::format("using everkernel_entry_{} = {};\n", number, entry);
}

// C and Python may know only the size of a view's elements. Their alignments come back in the cubin, and so through the
// cache too, as an array of words that starts with this one plus the variant's number.
constexpr std::uint64_t kAlignmentsMark = 0x9D3C'51E7'A6B4'F028;

std::string alignments_array(const ArgumentLayout& layout, const std::string& entry, std::size_t number) {
  std::string words;
  for (const ViewField& view : layout.views) {
    if (view.alignment != 0) continue;
    words += fmt::format(",\n  everkernel::detail::kAlignmentAt<decltype((({}::Arguments*)0)->{}.data())>", entry,
                         std::ranges::find(layout.fields, view.offset, &NamedField::offset)->name);
  }
  if (words.empty()) return "";
  return fmt::format("__device__ std::uint64_t everkernel_alignments_{}[] = {{{}ULL{}}};\n", number,
                     kAlignmentsMark + number, words);
}

/// Stands for a type that is linked in later. If the kernel `has_ring`, the type is taken to use its memory.
std::string linked_entry(std::size_t number, bool has_ring) {
  return fmt::format(
      "extern \"C\" __device__ void {0}(std::uint32_t, std::uint32_t, std::uint32_t);\n"
      "struct everkernel_entry_{1} : everkernel::detail::LinkedType<{0}> {{{2}}};\n",
      linked_name(number), number, has_ring ? " struct Shared; " : "");
}

std::string checked_macro(std::span<const Variant> variants, const Target& target) {
  if (!target.check_indices) return "";
  std::string digits;
  for (const Variant& variant : variants) digits += is_built_in(*variant.type) ? '0' : '1';
  return fmt::format("#define EVERKERNEL_CHECKED \"{}\"\n", digits);
}

std::string size_macros(const Target& target, int blocks) {
  std::string macros = fmt::format("#define EVERKERNEL_SHARED_BYTES {}\n#define EVERKERNEL_BYTES_IN_FLIGHT {}\n",
                                   target.shared_bytes, target.bytes_in_flight);
  if (blocks == 1) return macros;
  return macros + fmt::format("#define EVERKERNEL_BLOCKS_PER_SM {}\n#define EVERKERNEL_BLOCK_SHARED_BYTES {}\n", blocks,
                              block_shared_bytes(target, blocks));
}

/// Makes messages about what follows `source` name the generated file again.
std::string own_line_after(std::string_view source) {
  return fmt::format("#line {} \"{}\"\n", std::ranges::count(source, '\n') + 2, kSourceName);
}

/// As a user's block and grid tasks may, and the sort and the primitives. A Decoder and the loading of its model do
/// not.
bool may_chain_block_tasks(std::span<const Variant> variants) {
  const bool streams = std::ranges::any_of(variants, is_streaming);
  return std::ranges::any_of(variants, [&](const Variant& variant) {
    return is_built_in(*variant.type) ? !streams && is_grid_type(variant) : !is_streaming(variant);
  });
}

std::string resident_source(std::span<const Variant> variants, const Target& target, int blocks, bool links) {
  std::string source = size_macros(target, blocks) + "#include <device/main_loop.cuh>\n";
  const auto is_users = [](const Variant& variant) { return !is_built_in(*variant.type); };
  if (std::ranges::any_of(variants, is_users)) source.insert(0, "#define EVERKERNEL_USER_TYPES\n");
  if (target.branches || needs_dynamic_kernel(variants)) source.insert(0, "#define EVERKERNEL_DYNAMIC\n");
  if (may_chain_block_tasks(variants)) source.insert(0, "#define EVERKERNEL_CHAINS\n");
  if (target.trace) source.insert(0, "#define EVERKERNEL_TRACE\n");
  source.insert(0, checked_macro(variants, target));
  std::string cases[2];
  for (std::size_t number = 0; number < variants.size(); ++number) {
    const auto& type = variants[number].type;
    const std::string entry = fmt::format("everkernel_entry_{}", number);
    if (links && !is_streaming(variants[number])) {
      source += linked_entry(number, std::ranges::any_of(variants, is_streaming));
    } else {
      source += type_text(number, variants[number]) + checks(*type, entry, target) +
                alignments_array(type->layout, entry, number);
    }
    cases[is_streaming(variants[number]) ? 0 : 1] +=
        fmt::format("      case {}: return visit.template operator()<{}>();\n", number, entry);
  }

  const auto visitor = [](const char* name, const std::string& its_cases) {
    return fmt::format(
        "  template <class Visit>\n  static __device__ __forceinline__ constexpr void {}(int variant, Visit visit) {{\n"
        "    switch (variant) {{\n{}      default: return;\n    }}\n  }}\n",
        name, its_cases);
  };
  source += own_line_after(source);
  return source + fmt::format(
                      "struct EverkernelVariants {{\n  static constexpr int kCount = {};\n{}{}}};\n"
                      "extern \"C\" __global__ void __launch_bounds__(everkernel::kBlockThreads, {})\n"
                      "{}(const __grid_constant__ everkernel::detail::Launch launch) {{\n"
                      "{}  everkernel::detail::main_loop<EverkernelVariants>(launch);\n}}\n",
                      variants.size(), visitor("streaming", cases[0]), visitor("block", cases[1]), blocks, kKernelName,
                      target.check_indices ? "  everkernel::detail::begin_checking(launch);\n" : "");
}

}  // namespace

bool needs_dynamic_kernel(std::span<const Variant> variants) {
  return std::ranges::any_of(variants, [](const Variant& variant) { return needs_dynamic_kernel(*variant.type); });
}

std::string kernel_source(std::span<const Variant> variants, const Target& target, int blocks) {
  return resident_source(variants, target, blocks, false);
}

std::string core_source(std::span<const Variant> variants, const Target& target, int blocks) {
  return resident_source(variants, target, blocks, true);
}

std::string linked_name(std::size_t number) { return fmt::format("{}_{}", kAloneName, number); }

std::string source_alone(const Variant& variant, std::size_t number, const Target& target, int blocks) {
  const std::string entry = "everkernel_entry_0";
  const std::string source =
      checked_macro({&variant, 1}, target) + "#define EVERKERNEL_ALONE\n#define EVERKERNEL_DYNAMIC\n" +
      size_macros(target, blocks) + "#include <device/contract.cuh>\n" + type_text(0, variant) +
      checks(*variant.type, entry, target) + alignments_array(variant.type->layout, entry, number);
  return source + own_line_after(source) +
         fmt::format(
             "extern \"C\" __global__ void __launch_bounds__(everkernel::kBlockThreads)\n"
             "{}(std::uint32_t number, std::uint32_t index, std::uint32_t count) {{\n"
             "  everkernel::detail::call_block_tile<{}>(number, {{index, count}});\n}}\n",
             kAloneName, entry);
}

std::vector<std::vector<ViewField>> views_of_variants(std::span<const Variant> variants, std::string_view cubin) {
  constexpr std::size_t kWord = sizeof(kAlignmentsMark);
  std::vector<std::vector<ViewField>> all;
  for (const Variant& variant : variants) {
    const std::uint64_t mark = kAlignmentsMark + all.size();
    std::vector<ViewField>& views = all.emplace_back(variant.type->layout.views);
    if (std::ranges::count(views, std::size_t{0}, &ViewField::alignment) == 0) continue;
    const std::size_t start = cubin.find({reinterpret_cast<const char*>(&mark), kWord});
    std::string_view words = start == std::string_view::npos ? std::string_view() : cubin.substr(start + kWord);
    for (ViewField& view : views) {
      if (view.alignment != 0 || words.size() < kWord) continue;
      std::memcpy(&view.alignment, words.data(), kWord);
      words.remove_prefix(kWord);
    }
  }
  return all;
}

}  // namespace everkernel::detail
