// The arguments of the gated delta rule, and where it finds things.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/hand_off.hpp>
#include <everkernel/state_row.hpp>

namespace everkernel::detail {

struct DeltaShape {
  int key_heads;
  int value_heads;  ///< A multiple of `key_heads`.
  int key_dim;
  int value_dim;
  int taps;

  /// A value head's channels are its query, its key and its value, which are convolved, and then its output's gate.
  [[nodiscard]] EVERKERNEL_PORTABLE constexpr int convolved() const { return 2 * key_dim + value_dim; }
  [[nodiscard]] EVERKERNEL_PORTABLE constexpr int channels() const { return convolved() + value_dim; }

  /// In a row of the input, which has all queries, all keys, all values and all gates.
  [[nodiscard]] EVERKERNEL_PORTABLE constexpr int column(int head, int channel) const {
    const int keys = key_heads * key_dim;
    const int key_head = head / (value_heads / key_heads);
    if (channel < 2 * key_dim) return channel / key_dim * keys + key_head * key_dim + channel % key_dim;
    channel -= 2 * key_dim;
    return 2 * keys + (channel / value_dim * value_heads + head) * value_dim + channel % value_dim;
  }
  [[nodiscard]] EVERKERNEL_PORTABLE constexpr int columns() const {
    return 2 * (key_heads * key_dim + value_heads * value_dim);
  }

  /// Each value head has this much of a state: its matrix, and its convolved channels' last inputs, the latest first.
  [[nodiscard]] EVERKERNEL_PORTABLE constexpr int head_floats() const {
    return key_dim * value_dim + (taps - 1) * convolved();
  }
};

inline constexpr int kMostDeltaDim = 128;
inline constexpr int kMostDeltaTaps = 8;
/// Added to the squared length of a query or a key.
inline constexpr float kDeltaLengthEpsilon = 1e-6F;

struct DeltaArguments {
  Handed<float> input;    ///< [rows][columns]
  Handed<float> rates;    ///< [rows][2][value_heads]: the rates of writing, then those of forgetting.
  In<float> convolution;  ///< [columns without the gates][taps], the oldest position first
  In<float> constants;    ///< Each head's logarithmic rate of forgetting, then its bias, then the output norm's gains.
  In<AttentionRow> rows;
  In<StateRow> state_rows;
  InOut<float> states;
  Out<void> output;  ///< [rows][value_heads][value_dim]
  float norm_epsilon;
  bool hands_off;

  [[nodiscard]] EVERKERNEL_PORTABLE bool continues(std::size_t row) const {
    return row < rows.size() && rows[row].position >= 0 && state_rows[row].from == StateRow::kRowBefore;
  }
  [[nodiscard]] EVERKERNEL_PORTABLE float* state(const DeltaShape& shape, int index, int head) const {
    return states.data() + (static_cast<std::size_t>(index) * shape.value_heads + head) * shape.head_floats();
  }
  [[nodiscard]] EVERKERNEL_PORTABLE const float* rate(const DeltaShape& shape, int row, int head, bool forgets) const {
    return rates.data() + (std::size_t{2} * row + (forgets ? 1 : 0)) * shape.value_heads + head;
  }
};

}  // namespace everkernel::detail
