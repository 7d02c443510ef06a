#include "kernels/draft/types.hpp"

#include <algorithm>
#include <cstddef>

#include "kernels/built_in.hpp"
#include "kernels/common/fragment.hpp"

namespace everkernel::detail {
namespace {

constexpr const char* kCycleHeader = "kernels/draft/cycle.cuh";
constexpr const char* kMovesHeader = "kernels/draft/moves.cuh";

/// A task of the cycle that has a thread for each of `items(arguments)`.
template <class Arguments, class Items>
TaskType<Arguments> thread_for_each(const char* name, void (*function)(const Arguments&, int), Items items) {
  return built_in<Arguments>(
      kCycleHeader,
      {.name = name,
       .scope = Scope::streaming,
       .tiles = [items](const Arguments& on, int /*sms*/) { return ceil_div(items(on), kStreamingThreads); },
       .cpu =
           [function](const Arguments& on, Tile tile) {
             const int first = static_cast<int>(tile.index) * kStreamingThreads;
             for (int item = first; item < first + kStreamingThreads; ++item) function(on, item);
           }});
}

constexpr auto kOneForEachRow = [](const auto& /*arguments*/) { return kMatchedRows; };

void spread_logits_on_cpu(const SpreadArguments& on, Tile tile) {
  const auto [begin, end] = tile.share(on.vocabulary);
  for (std::size_t token = begin; token < end; ++token) spread_logits(on, static_cast<int>(token));
}

void copy_columns_on_cpu(const CopyColumnsArguments& on, Tile tile) {
  for (std::size_t row = tile.index; row < on.rows.size(); row += tile.count) {
    if (on.rows[row].position < 0) continue;
    std::copy_n(&on.input[row * on.width], on.width, &on.output[row * on.output_width + on.first_column]);
  }
}

void carry_rows_on_cpu(const CarryArguments& on, Tile tile) {
  for (std::size_t row = tile.index; row < on.state_rows.size(); row += tile.count) {
    for (int column = 0; column < on.width; ++column) carry_column(on, row, column);
  }
}

}  // namespace

TaskType<AcceptArguments> accept_drafts_type() {
  return thread_for_each("AcceptDrafts", accept_drafts, kOneForEachRow);
}

TaskType<BeginPassArguments> begin_pass_type() {
  const auto rows = [](const BeginPassArguments& on) { return static_cast<int>(on.tokens.size()); };
  return thread_for_each("BeginPass", begin_pass, rows);
}

TaskType<SpreadArguments> spread_logits_type() {
  return built_in<SpreadArguments>(kCycleHeader,
                                   {.name = "SpreadLogits", .scope = Scope::streaming, .cpu = spread_logits_on_cpu});
}

TaskType<PlaceArguments> place_drafts_type() { return thread_for_each("PlaceDrafts", place_draft, kOneForEachRow); }

TaskType<CopyColumnsArguments> copy_columns_type() {
  const auto tiles = [](const CopyColumnsArguments& on, int sms) {
    return std::min<std::size_t>(sms, on.rows.size() * ceil_div(on.width, kMovedColumns));
  };
  return built_in<CopyColumnsArguments>(
      kMovesHeader, {.name = "CopyColumns", .scope = Scope::streaming, .tiles = tiles, .cpu = copy_columns_on_cpu});
}

TaskType<CarryArguments> carry_rows_type() {
  const auto tiles = [](const CarryArguments& on, int sms) {
    return std::min<std::size_t>(sms, on.state_rows.size() * ceil_div(on.width, kStreamingThreads));
  };
  return built_in<CarryArguments>(
      kMovesHeader, {.name = "CarryRows", .scope = Scope::streaming, .tiles = tiles, .cpu = carry_rows_on_cpu});
}

}  // namespace everkernel::detail
