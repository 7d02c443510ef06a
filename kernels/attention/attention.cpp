#include <everkernel/attention.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "kernels/attention/attention_cpu.hpp"
#include "kernels/attention/attention_tasks.hpp"
#include "kernels/built_in.hpp"
#include "kernels/common/tiled.hpp"
#include "kernels/draft/cycle.hpp"

namespace everkernel {
namespace detail {
namespace {

constexpr std::size_t kScratchAlignment = 16;

CacheLayout cache_layout_of(const AttentionShape& shape) {
  require_range("AttentionShape::heads", shape.heads, 1, 4096);
  require_range("AttentionShape::kv_heads", shape.kv_heads, 1, shape.heads);
  require_range("AttentionShape::head_dim", shape.head_dim, 2, kLargestSlicedHead);
  if (shape.head_dim > kLargestWholeHead) {
    if (shape.head_dim % kSlicedHeadStep != 0) {
      throw InvalidArgument(
          fmt::format("AttentionShape::head_dim is {}, but above 256 must be a multiple of 64.", shape.head_dim));
    }
    require_range("With a head_dim above 256, AttentionShape::heads", shape.heads, 1, kMostSlicedHeads);
  }
  require_range("AttentionShape::page_tokens", shape.page_tokens, kLeafTokens, 128);
  if (shape.heads % shape.kv_heads != 0) {
    throw InvalidArgument(fmt::format("AttentionShape::kv_heads is {}, which does not divide the {} heads.",
                                      shape.kv_heads, shape.heads));
  }
  if (shape.head_dim % 2 != 0) {
    throw InvalidArgument(fmt::format("AttentionShape::head_dim is {}, but must be even.", shape.head_dim));
  }
  if (shape.page_tokens % kLeafTokens != 0) {
    throw InvalidArgument(
        fmt::format("AttentionShape::page_tokens is {}, but must be a multiple of 16.", shape.page_tokens));
  }
  if (shape.type != DataType::bf16 && shape.type != DataType::fp16) {
    throw InvalidArgument("AttentionShape::type must be bf16 or fp16.");
  }
  if (shape.kv_type > KvType::int8) throw InvalidArgument("AttentionShape::kv_type is none of KvType's values.");
  const KvType same = shape.type == DataType::bf16 ? KvType::bf16 : KvType::fp16;
  return {shape.heads, shape.kv_heads, shape.head_dim, shape.page_tokens,
          shape.kv_type == KvType::same ? same : shape.kv_type};
}

void check_settings(const Attention& description, const CacheLayout& layout) {
  // Indices into qkv are ints.
  require_range("Attention::rows", description.rows, 1, std::numeric_limits<int>::max() / layout.qkv_index(1, 0));
  require_range("Attention::window", description.window, 0, std::numeric_limits<int>::max());
  if (!std::isfinite(description.scale)) throw InvalidArgument("Attention::scale must be finite.");
  if (description.soft_cap != 0 && (!std::isnormal(description.soft_cap) || description.soft_cap < 0)) {
    throw InvalidArgument(
        fmt::format("Attention::soft_cap is {}, but must be positive and finite, or 0.", description.soft_cap));
  }
  if (!std::isfinite(description.norm_epsilon) || description.norm_epsilon < 0) {
    throw InvalidArgument(
        fmt::format("Attention::norm_epsilon is {}, but must be finite and not negative.", description.norm_epsilon));
  }
  if (!description.tree_mask.empty() && description.rows > kMaxRows) {
    throw InvalidArgument(fmt::format("Attention::tree_mask is for at most {} rows, but Attention::rows is {}.",
                                      kMaxRows, description.rows));
  }
  require_rule(description.tree_mask.empty() || !layout.is_sliced(), "Attention::tree_mask is for heads of up to 256.");
  if (description.both_ways && (description.rows > kMaxRows || !description.tree_mask.empty())) {
    throw InvalidArgument(fmt::format("Attention::both_ways is for at most {} rows, without a tree_mask.", kMaxRows));
  }
  require_rule(!description.both_ways || !layout.is_sliced(), "Attention::both_ways is for heads of up to 256.");
}

template <class T>
Span<T> optional(std::string_view what, Span<T> span, std::size_t size) {
  return span.empty() ? span : exactly(what, span, size, sizeof(T));
}

RareAttentionArguments arguments_of(const Attention& description, const CacheLayout& layout, const Links& links) {
  const int rows = description.rows;
  if (links.matches_one_row) require_range("Attention::rows", rows, 1, kMatchedRows);
  const bool many = rows > kMaxRows || description.separate_rows || layout.is_sliced();
  const auto scratch_bytes = links.matches_one_row ? matching_scratch_bytes : attention_scratch_bytes;
  const auto scratch = exactly("Attention::scratch", description.scratch, scratch_bytes(description.shape, rows), 4);
  check_settings(description, layout);
  const auto qkv =
      exactly("Attention::qkv", description.qkv, layout.qkv_index(rows, 0), many || links.polls_input ? 16 : 4);
  const auto sequences = exactly("Attention::sequences", description.sequences, rows, 4);
  const int width = links.only_appends ? 0 : layout.heads * layout.head_dim;
  const std::size_t outputs = links.tiled_output
                                  ? std::size_t{kTiledColumns} * ceil_div(width, kTiledColumns) * tiled_rows(rows)
                                  : rows * width;
  const auto output = exactly("Attention::output", description.output, 2 * outputs, many || links.hands_off ? 4 : 2);
  require_bytes("Attention::cache", description.cache, layout.leaf(1, 0, 0), 16);
  require_bytes("Attention::page_table", description.page_table, sizeof(std::int32_t), 4);
  require_apart("Attention::qkv", qkv, "Attention::output", output);

  return {{.qkv = {qkv, links.polls_input},
           .frequencies = optional("Attention::rope_frequencies", description.rope_frequencies, layout.head_dim / 2),
           .gains = optional("Attention::qk_norm", description.qk_norm, 2 * layout.head_dim),
           .rows = sequences,
           .page_table = description.page_table,
           .cache = description.cache,
           .appended = description.cache,
           .output = output,
           .scratch = scratch.slice(-reinterpret_cast<std::uintptr_t>(scratch.data()) % kScratchAlignment,
                                    links.hides_scratch ? 0 : scratch.bytes()),
           .scale = description.scale != 0 ? description.scale : 1 / std::sqrt(static_cast<float>(layout.head_dim)),
           .norm_epsilon = description.norm_epsilon,
           .window = description.window == 0 ? kNoWindow : std::min(description.window, kNoWindow),
           .tiled_output = links.tiled_output,
           .hands_off = links.hands_off},
          optional("Attention::sinks", description.sinks, layout.heads),
          optional("Attention::tree_mask", description.tree_mask, rows),
          description.soft_cap,
          description.both_ways};
}

/// Up to so many rows leave SMs to spare, and are quicker with all warps on one context.
constexpr int kMostSharedRows = 8;
/// The vectors of larger heads would not fit beside the ring on a GPU with 99 KiB of shared memory.
constexpr int kLargestSeparateHead = 128;

/// One of the tasks' templates, with its parameters after the variant.
struct Kind {
  std::string_view header;
  std::string name;
  std::vector<std::string> parameters;
  int (*tiles)(const CacheLayout& layout, int rows, int sms);
  void (*cpu)(const CacheLayout& layout, DataType type, const RareAttentionArguments& arguments, Tile tile);
};

Kind decode_kind(bool one_row) {
  return {"kernels/attention/attention.cuh",
          "PagedAttention",
          {parameter(one_row)},
          [](const CacheLayout& layout, int rows, int sms) { return rows > 1 ? sms : one_row_tiles(layout, sms); },
          attend_on_cpu};
}

Kind rowwise_kind() {
  return {"kernels/attention/rowwise.cuh",
          "RowwiseAttention",
          {},
          [](const CacheLayout& /*layout*/, int /*rows*/, int sms) { return sms; },
          attend_on_cpu};
}

Kind separate_kind() {
  return {"kernels/attention/separate.cuh",
          "SeparateAttention",
          {},
          [](const CacheLayout& layout, int rows, int sms) {
            return std::min(sms, rows * separate_packing(layout).bundles());
          },
          attend_on_cpu};
}

Kind append_kind() {
  return {"kernels/attention/append.cuh",
          "AppendKv",
          {},
          [](const CacheLayout& /*layout*/, int /*rows*/, int sms) { return sms; },
          append_on_cpu};
}

/// A tile has several items, whose ends overlap, but so few that the deadline sees progress however long the prompt.
int prefill_tiles(const CacheLayout& layout, int rows, int sms) {
  constexpr int kTileItems = 16;
  const Packing packing = prefill_packing(layout);
  return ceil_div(ceil_div(rows, packing.band_rows()) * packing.bundles(), kTileItems * sms) * sms;
}

Kind prefill_kind() { return {"kernels/attention/prefill.cuh", "PrefillAttention", {}, prefill_tiles, attend_on_cpu}; }

Kind sliced_kind() { return {"kernels/attention/sliced.cuh", "SlicedAttention", {}, prefill_tiles, attend_on_cpu}; }

/// The CPU splits no context, so there the output is complete before this task.
Kind merge_kind() {
  return {"kernels/attention/sliced_merge.cuh",
          "MergeSplits",
          {},
          [](const CacheLayout& layout, int rows, int /*sms*/) {
            return ceil_div(rows * layout.heads * layout.head_dim, 4 * kStreamingThreads);
          },
          [](const CacheLayout&, DataType, const RareAttentionArguments&, Tile) {}};
}

template <class Arguments>
Task task_with(Kind kind, const CacheLayout& layout, DataType type, const Arguments& arguments) {
  return built_in<Arguments>(
      kind.header, {.name = std::move(kind.name),
                    .scope = Scope::streaming,
                    .parameters = std::move(kind.parameters),
                    .tiles = [layout, tiles = kind.tiles](
                                 const Arguments& given,
                                 int sms) { return tiles(layout, static_cast<int>(given.operands.rows.size()), sms); },
                    .cpu =
                        [layout, type, cpu = kind.cpu](const Arguments& given, Tile tile) {
                          if constexpr (std::is_same_v<Arguments, AttentionArguments>) {
                            cpu(layout, type, {given.operands}, tile);
                          } else {
                            cpu(layout, type, given, tile);
                          }
                        }})(arguments);
}

Task task_of(Kind kind, const CacheLayout& layout, DataType type, const RareAttentionArguments& arguments) {
  const int features = (arguments.operands.gains.empty() ? 0 : kNormFeature) |
                       (arguments.sinks.empty() ? 0 : kSinksFeature) | (arguments.soft_cap == 0 ? 0 : kCapFeature) |
                       (arguments.tree.empty() ? 0 : kTreeFeature) | (arguments.both_ways ? kBothWaysFeature : 0);
  kind.parameters.insert(
      kind.parameters.begin(),
      fmt::format("everkernel::detail::AttentionVariant<{}, {}, {}, {}, {}, {}, {}>", parameter(type), layout.heads,
                  layout.kv_heads, layout.head_dim, layout.page_tokens, static_cast<int>(layout.type), features));
  if ((features & kRareFeatures) != 0) return task_with(std::move(kind), layout, type, arguments);
  return task_with(std::move(kind), layout, type, AttentionArguments{arguments.operands});
}

/// Sliced heads split a context by the number of rows, so only a single row's own tasks give its bits.
std::vector<Task> row_after_row(const Attention& description, const CacheLayout& layout) {
  std::vector<Task> tasks;
  for (int row = 0; row < description.rows; ++row) {
    Attention single = description;
    single.rows = 1;
    single.qkv = description.qkv.slice(layout.qkv_index(row, 0));
    single.sequences = description.sequences.slice(row);
    single.output = description.output.slice(size_of(description.shape.type) * row * layout.heads * layout.head_dim);
    for (Task& task : attention(single)) tasks.push_back(std::move(task));
  }
  return tasks;
}

}  // namespace

bool can_poll(const AttentionShape& shape) { return shape.head_dim <= kLargestWholeHead; }

std::size_t matching_scratch_bytes(const AttentionShape& shape, int rows) {
  if (!can_poll(shape)) return attention_scratch_bytes(shape, rows);
  return kScratchAlignment + rows * ScratchLayout{cache_layout_of(shape)}.decode_bytes();
}

std::vector<Task> attention_tasks(const Attention& description, const Links& links) {
  const CacheLayout layout = cache_layout_of(description.shape);
  const DataType type = description.shape.type;
  require_rule(can_poll(description.shape) || !(links.polls_input || links.hands_off || links.hides_scratch),
               "Attention with heads above 256 has no hand-offs.");
  RareAttentionArguments arguments = arguments_of(description, layout, links);
  if (description.rows == 1) arguments.tree = {};
  if (description.rows == 1 || description.separate_rows) arguments.both_ways = false;
  RareAttentionArguments append{arguments.operands};
  append.operands.cache = {};
  append.operands.output = {};
  if (links.only_appends) return {task_of(append_kind(), layout, type, append)};
  if (links.matches_one_row && layout.is_sliced()) return row_after_row(description, layout);
  if (links.matches_one_row) return {task_of(rowwise_kind(), layout, type, arguments)};

  const bool suits_a_warp = description.rows > kMostSharedRows && layout.head_dim <= kLargestSeparateHead;
  if (description.separate_rows && suits_a_warp && !links.polls_input && !links.hands_off) {
    arguments.tree = {};
    arguments.operands.scratch = {};
    return {task_of(separate_kind(), layout, type, arguments)};
  }
  if (description.rows <= kMaxRows && !layout.is_sliced()) {
    return {task_of(decode_kind(description.rows == 1), layout, type, arguments)};
  }

  arguments.operands.appended = {};
  std::vector tasks{task_of(append_kind(), layout, type, append),
                    task_of(layout.is_sliced() ? sliced_kind() : prefill_kind(), layout, type, arguments)};
  if (layout.is_sliced() && sliced_splits(layout, description.rows) > 1) {
    tasks.push_back(task_of(merge_kind(), layout, type, arguments));
  }
  return tasks;
}

}  // namespace detail

std::size_t page_bytes(const AttentionShape& shape) { return detail::cache_layout_of(shape).leaf(1, 0, 0); }

std::size_t attention_scratch_bytes(const AttentionShape& shape, int rows) {
  using detail::ScratchLayout;
  detail::require_range("Attention::rows", rows, 1, detail::kMaxAttentionRows);
  const ScratchLayout layout{detail::cache_layout_of(shape)};
  if (layout.cache.is_sliced()) {
    return detail::kScratchAlignment + layout.query(rows, 0, shape.heads) +
           sizeof(float) * detail::kMaxSlicedPartials * layout.column_floats();
  }
  return detail::kScratchAlignment + std::max(layout.decode_bytes(), layout.query(rows, 0, shape.heads));
}

std::vector<Task> attention(const Attention& description) { return detail::attention_tasks(description, {}); }

}  // namespace everkernel
