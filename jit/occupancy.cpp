#include "jit/occupancy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "device/own_types.hpp"
#include "device/protocol/layout.hpp"
#include "jit/compiler_log.hpp"

namespace everkernel::detail {
namespace {

bool counts_its_tiles(const TypeRecord& type) { return type.definition.tiles || tile_count_of(type) != nullptr; }

int blocks_by_definitions(std::span<const Variant> variants, const Target& target) {
  // The library's types are quickest with an SM to themselves.
  if (std::ranges::all_of(variants, [](const Variant& variant) { return is_librarys(*variant.type); })) return 1;
  int blocks = target.most_blocks_per_sm;
  for (const Variant& variant : variants) {
    const auto& definition = variant.type->definition;
    if (definition.blocks_per_sm > 0) {
      blocks = std::min(blocks, definition.blocks_per_sm);
    } else if (is_streaming(variant)) {
      return 1;
    }
  }
  return blocks;
}

bool mentions(std::string_view ptx, std::string_view words) { return ptx.find(words) != std::string_view::npos; }

/// As many as would run of an ordinary kernel with this code.
int blocks_by_code(const Variant& variant, const NvrtcResult& alone, const Target& target) {
  // It may keep something for each SM.
  const bool numbers_blocks = mentions(alone.ptx, "%ctaid.x") || mentions(alone.ptx, "%nctaid.x");
  if ((numbers_blocks && !has_smaller_grid(variant)) || mentions(alone.ptx, "%smid")) return 1;
  constexpr int kRegistersOfSm = 64 * 1024;
  const int registers = static_cast<int>(round_up(std::max(resources_in(alone.log).registers, 1), 8));
  int blocks = kRegistersOfSm / (registers * kBlockThreads);
  while (blocks > 1 && !fitting_shared_bytes(alone.ptx, target, blocks)) --blocks;
  return blocks;
}

/// Such a type cannot tell how many tiles it has, so no buffer of its has an element for each. tile.hpp leaves these
/// marks. But with an atomic operation, its tiles could number themselves.
bool only_takes_a_share(std::string_view ptx) {
  return mentions(ptx, "everkernel: takes a share") && !mentions(ptx, "%ctaid.z") && !mentions(ptx, "atom.");
}

/// Its threads work alone, and nothing in it depends on the number or the size of its tiles.
bool is_plain_loop(const Variant& variant, const NvrtcResult& alone) {
  if (!is_judged_by_its_code(variant) || is_grid_type(variant) || counts_its_tiles(*variant.type)) return false;
  constexpr std::array kOthers{"bar.", "barrier.", ".sync", "%ctaid", "%nctaid", "%smid", "everkernel: in batches"};
  return only_takes_a_share(alone.ptx) && mentions(alone.ptx, "everkernel: 0 bytes of Shared") &&
         resources_in(alone.log).static_shared_bytes == 0 &&
         std::ranges::none_of(kOthers, [&](const char* words) { return mentions(alone.ptx, words); });
}

}  // namespace

std::string occupancy_inputs(std::span<const Variant> variants, const Target& target) {
  const int blocks = blocks_by_definitions(variants, target);
  if (blocks == 1) return "";
  std::string text = fmt::format("// Up to {} blocks on an SM:", blocks);
  for (const Variant& variant : variants) {
    text += fmt::format(" {} {}", variant.type->definition.blocks_per_sm, counts_its_tiles(*variant.type));
  }
  return text + '\n';
}

bool is_judged_by_its_code(const Variant& variant) {
  return !is_streaming(variant) && variant.type->definition.blocks_per_sm == 0;
}

bool has_smaller_grid(const Variant& variant) { return is_grid_type(variant) && is_judged_by_its_code(variant); }

std::string passes_macro(const Variant& variant, const NvrtcResult& alone) {
  constexpr std::size_t kMostViews = 8;
  std::vector<std::size_t> offsets;
  for (const ViewField& view : variant.type->layout.views) {
    if (view.access != Access::out) offsets.push_back(view.offset);
  }
  if (offsets.empty() || offsets.size() > kMostViews || !is_plain_loop(variant, alone)) return "";
  return fmt::format("#define EVERKERNEL_PASSES {}\n", fmt::join(offsets, ", "));
}

bool refuses_passes(std::string_view ptx) { return ptx.empty() || mentions(ptx, "everkernel: not in passes"); }

Occupancy plan_occupancy(std::span<const Variant> variants, const Target& target, const CompileAlone& compile_alone) {
  Occupancy plan{blocks_by_definitions(variants, target)};
  if (plan.blocks == 1) return plan;
  std::vector<std::size_t> judged;
  for (std::size_t number = 0; number < variants.size(); ++number) {
    if (is_judged_by_its_code(variants[number])) judged.push_back(number);
  }
  const std::vector<NvrtcResult> results = compile_alone(judged);

  bool gains = false;
  auto alone = results.begin();
  for (std::size_t number = 0; number < variants.size(); ++number) {
    const TypeRecord& type = *variants[number].type;
    bool spreads = true;
    if (is_judged_by_its_code(variants[number])) {
      plan.blocks = std::min(plan.blocks, blocks_by_code(variants[number], *alone, target));
      spreads = !has_smaller_grid(variants[number]) && only_takes_a_share(alone->ptx);
      ++alone;
    }
    if (spreads) plan.spreading.push_back(static_cast<int>(number));
    gains = gains || (!is_librarys(type) && (spreads || counts_its_tiles(type)));
  }
  return gains && plan.blocks > 1 ? plan : Occupancy{};
}

std::optional<int> fitting_shared_bytes(std::string_view ptx, const Target& target, int blocks) {
  const int bytes = kReservedSharedBytes + largest_before(ptx, " bytes of Shared");
  return bytes <= block_shared_bytes(target, blocks) ? std::optional(bytes) : std::nullopt;
}

}  // namespace everkernel::detail
