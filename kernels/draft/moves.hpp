// The arguments of the tasks that bring a target's values to its drafter.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/hand_off.hpp>
#include <everkernel/state_row.hpp>
#include <everkernel/tile.hpp>

namespace everkernel::detail {

/// A tile moves a piece of one row at a time.
inline constexpr int kMovesAtOnce = 4;
inline constexpr int kMovedColumns = kMovesAtOnce * kStreamingThreads;

/// Copies the rows that are in use to some columns of wider ones.
struct CopyColumnsArguments {
  Handed<float> input;
  In<AttentionRow> rows;
  InOut<float> output;
  std::int32_t width = 0;
  std::int32_t output_width = 0;
  std::int32_t first_column = 0;
};

/// For a recurrent state that is one row of a value.
struct CarryArguments {
  In<StateRow> state_rows;
  In<float> current;  ///< If given, each row's goes into the state that it stores.
  InOut<float> states;
  Out<float> earlier;  ///< If given, it gets what the position before had, or zeros.
  std::int32_t width = 0;
};

EVERKERNEL_PORTABLE void carry_column(const CarryArguments& on, std::size_t row, int column) {
  const auto [from, to] = on.state_rows[row];
  const std::size_t width = on.width;
  if (!on.earlier.empty()) {
    float value = from >= 0 ? on.states[from * width + column] : 0;
    if (from == StateRow::kRowBefore && !on.current.empty()) value = on.current[(row - 1) * width + column];
    on.earlier[row * width + column] = value;
  }
  if (!on.current.empty() && to >= 0) on.states[to * width + column] = on.current[row * width + column];
}

}  // namespace everkernel::detail
