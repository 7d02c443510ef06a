#include <everkernel/sort.hpp>

#include <fmt/core.h>

#include <array>

#include "kernels/built_in.hpp"
#include "kernels/sort/cpu.hpp"

namespace everkernel::detail {
namespace {

struct Named {
  std::string_view name;
  Span<const void> span;
};

bool overlap(Span<const void> a, Span<const void> b) {
  const auto a_begin = reinterpret_cast<std::uintptr_t>(a.data());
  const auto b_begin = reinterpret_cast<std::uintptr_t>(b.data());
  return !a.empty() && !b.empty() && a_begin < b_begin + b.bytes() && b_begin < a_begin + a.bytes();
}

void require_apart(const SortRequest& request, Span<void> scratch, const SortOptions& options) {
  const auto unless_in_place = [](Span<const void> in, Span<void> out) {
    return in.data() == out.data() ? Span<const void>() : in;
  };
  constexpr std::size_t kWritten = 4;
  const std::array<Named, 8> buffers{{{"sorted keys", request.keys_out},
                                      {"sorted values", request.values_out},
                                      {"scratch", scratch},
                                      {"bad_offsets", options.bad_offsets},
                                      {"keys", unless_in_place(request.keys_in, request.keys_out)},
                                      {"values", unless_in_place(request.values_in, request.values_out)},
                                      {"count", options.count.bytes},
                                      {"segment_offsets", options.segment_offsets.bytes}}};
  for (std::size_t i = 0; i < kWritten; ++i) {
    for (std::size_t j = i + 1; j < buffers.size(); ++j) {
      if (!overlap(buffers[i].span, buffers[j].span)) continue;
      throw InvalidArgument(fmt::format(
          "The sort's {} and {} overlap. An output must be exactly its input, or apart from every other buffer.",
          buffers[i].name, buffers[j].name));
    }
  }
}

void require_items(const Named& buffer, std::size_t item_bytes, std::size_t count) {
  if (buffer.span.bytes() != count * item_bytes) {
    throw InvalidArgument(fmt::format("The sort has {} keys but {} {}. Slice them to the same size.", count,
                                      buffer.span.bytes() / item_bytes, buffer.name));
  }
  require_bytes(fmt::format("The buffer of the sort's {}", buffer.name), buffer.span, 0, item_bytes);
}

void require_integer(std::string_view what, const SortSpan& integers) {
  if (integers.element_bytes > 0) require_bytes(what, integers.bytes, integers.element_bytes, integers.element_bytes);
}

void validate(const SortRequest& request, Span<void> scratch, const SortOptions& options, int end_bit) {
  const std::size_t count = request.keys_in.bytes() / request.key_bytes;
  require_items({"keys", request.keys_in}, request.key_bytes, count);
  require_items({"sorted keys", request.keys_out}, request.key_bytes, count);
  if (request.greatest_index) {
    require_items({"indices", request.values_out}, request.value_bytes, count);
    if (count > 0 && count - 1 > *request.greatest_index) {
      throw InvalidArgument(fmt::format("The positions of {} keys do not fit the indices. Use 8-byte ones.", count));
    }
  } else if (request.value_bytes > 0) {
    require_items({"values", request.values_in}, request.value_bytes, count);
    require_items({"sorted values", request.values_out}, request.value_bytes, count);
  }
  require_range("The sort's end_bit", end_bit, 0, 8 * request.key_bytes);
  require_range("The sort's begin_bit", options.begin_bit, 0, end_bit);
  require_integer("The sort's count", options.count);
  require_integer("The sort's segment_offsets", options.segment_offsets);
  require_bytes("The sort's bad_offsets", options.bad_offsets, 0, sizeof(std::uint32_t));
  require_bytes("The sort's scratch (see sort_scratch_bytes)", scratch,
                sort::ScratchLayout(count, kMaxSortBlocks, request.key_bytes, request.value_bytes).bytes, 1);
  require_apart(request, scratch, options);
}

}  // namespace

Task sort_task(const SortRequest& request, Span<void> scratch, const SortOptions& options) {
  const int end_bit = options.end_bit.value_or(8 * request.key_bytes);
  validate(request, scratch, options, end_bit);
  const auto type = built_in<SortTaskArguments>(
      "kernels/sort/task.cuh", {.name = "SortTask",
                                .scope = Scope::grid,
                                .parameters = {parameter(request.key_bytes), parameter(static_cast<int>(request.kind)),
                                               parameter(request.value_bytes)},
                                .cpu = sort_on_cpu(request.key_bytes, request.kind, request.value_bytes),
                                .blocks_per_sm = 2});
  return type({.keys_in = request.keys_in,
               .keys_out = request.keys_out,
               .values_in = request.values_in,
               .values_out = request.values_out,
               .scratch = scratch,
               .count = options.count.bytes,
               .segment_offsets = options.segment_offsets.bytes,
               .bad_offsets = options.bad_offsets,
               .blocks = kMaxSortBlocks,
               .begin_bit = options.begin_bit,
               .end_bit = end_bit,
               .descending = options.descending,
               .wide_count = options.count.element_bytes == 8,
               .wide_offsets = options.segment_offsets.element_bytes == 8});
}

}  // namespace everkernel::detail
