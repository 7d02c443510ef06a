#include <everkernel/attention.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "kernels/attention/attention_cpu.hpp"
#include "kernels/built_in.hpp"

namespace everkernel {
namespace detail {
namespace {

CacheLayout cache_layout_of(const AttentionShape& shape) {
  require_range("AttentionShape::heads", shape.heads, 1, 4096);
  require_range("AttentionShape::kv_heads", shape.kv_heads, 1, shape.heads);
  require_range("AttentionShape::head_dim", shape.head_dim, 2, 256);
  if (shape.heads % shape.kv_heads != 0) {
    throw InvalidArgument(fmt::format("AttentionShape::kv_heads is {}, which does not divide the {} heads.",
                                      shape.kv_heads, shape.heads));
  }
  if (shape.head_dim % 2 != 0) {
    throw InvalidArgument(fmt::format("AttentionShape::head_dim is {}, but must be even.", shape.head_dim));
  }
  if (shape.type == DataType::fp32) throw InvalidArgument("AttentionShape::type must be bf16 or fp16.");
  return {shape.heads, shape.kv_heads, shape.head_dim};
}

TaskType<AppendArguments> append_type(const CacheLayout& layout, DataType type) {
  return built_in<AppendArguments>(
      "kernels/attention/append.cuh",
      {.name = "AppendKv",
       .scope = Scope::streaming,
       .parameters = {parameter(type), parameter(layout.heads), parameter(layout.kv_heads), parameter(layout.head_dim)},
       .tiles = [](const AppendArguments& arguments, int) { return arguments.rows.size(); },
       .cpu = [=](const AppendArguments& arguments, Tile tile) { append_on_cpu(layout, type, arguments, tile); }});
}

TaskType<AttentionArguments> attention_type(const CacheLayout& layout, DataType type, int rows) {
  const int units = rows * layout.bundles();
  return built_in<AttentionArguments>(
      "kernels/attention/attention.cuh",
      {.name = "PagedAttention",
       .scope = Scope::streaming,
       .parameters = {parameter(type), parameter(rows), parameter(layout.heads), parameter(layout.kv_heads),
                      parameter(layout.head_dim)},
       .tiles = [=](const AttentionArguments&,
                    int sms) { return units > sms ? sms : std::min(sms / units, kMaxSplits) * units; },
       .cpu = [=](const AttentionArguments& arguments, Tile tile) { attend_on_cpu(layout, type, arguments, tile); }});
}

}  // namespace
}  // namespace detail

std::size_t page_bytes(const AttentionShape& shape) {
  return detail::cache_layout_of(shape).leaf(1, 0) * size_of(shape.type);
}

std::size_t attention_scratch_bytes(const AttentionShape& shape, int rows) {
  detail::require_range("Attention::rows", rows, 1, kMaxRows);
  return sizeof(float) * detail::kMaxSplitItems * (1 + detail::cache_layout_of(shape).partial_floats());
}

std::vector<Task> attention(const Attention& description) {
  using detail::exactly;
  const AttentionShape& shape = description.shape;
  const detail::CacheLayout layout = detail::cache_layout_of(shape);
  const int rows = description.rows;
  const auto scratch = exactly("Attention::scratch", description.scratch, attention_scratch_bytes(shape, rows), 4);
  const auto qkv = exactly("Attention::qkv", description.qkv, layout.qkv_index(rows, 0), 4);
  const auto sequences = exactly("Attention::sequences", description.sequences, rows, 4);
  const auto output =
      exactly("Attention::output", description.output, size_of(shape.type) * rows * shape.heads * shape.head_dim, 2);
  Span<const float> frequencies = description.rope_frequencies;
  if (!frequencies.empty()) frequencies = exactly("Attention::rope_frequencies", frequencies, shape.head_dim / 2, 4);
  detail::require_bytes("Attention::cache", description.cache, page_bytes(shape), 16);
  detail::require_bytes("Attention::page_table", description.page_table, sizeof(std::int32_t), 4);
  detail::require_apart("Attention::qkv", qkv, "Attention::output", output);
  if (!std::isfinite(description.scale)) throw InvalidArgument("Attention::scale must be finite.");

  std::vector<Task> tasks;
  if (rows > 1) {
    tasks.push_back(detail::append_type(
        layout, shape.type)({qkv, frequencies, sequences, description.page_table, description.cache}));
  }
  tasks.push_back(detail::attention_type(layout, shape.type, rows)(
      {.qkv = qkv,
       .frequencies = frequencies,
       .rows = sequences,
       .page_table = description.page_table,
       .cache = description.cache,
       .appended = rows == 1 ? description.cache : Span<void>(),
       .output = output,
       .scratch = scratch,
       .scale = description.scale != 0 ? description.scale : 1 / std::sqrt(static_cast<float>(shape.head_dim))}));
  return tasks;
}

}  // namespace everkernel
