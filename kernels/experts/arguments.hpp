// The arguments of the experts' tasks.
#pragma once

#include <everkernel/attention_row.hpp>

#include <kernels/experts/groups.hpp>

namespace everkernel::detail {

struct ChoiceShape {
  int rows;
  int choices;
  int experts;

  EVERKERNEL_PORTABLE int pairs() const { return rows * choices; }

  /// `word` is empty or holds their number.
  EVERKERNEL_PORTABLE int live_rows(const In<std::int32_t>& word) const { return GemmShape{rows}.live_rows(word); }
};

/// With `groups`, its one tile also groups the choices.
struct RouteArguments {
  Handed<float> logits;
  In<float> selection_bias;
  In<float> expert_scales;
  In<AttentionRow> sequences;
  In<std::int32_t> live_rows;
  Out<std::int32_t> chosen;
  Out<float> gates;
  Out<std::int32_t> groups;
  InOut<std::uint64_t> tally;
  ChoiceShape shape;
  Router router;

  EVERKERNEL_PORTABLE bool uses(int row) const {
    return row < shape.live_rows(live_rows) && (sequences.empty() || sequences[row].position >= 0);
  }
};

/// Orders the bits of floats as their values, with NaNs at the two ends. It is never 0.
EVERKERNEL_PORTABLE constexpr std::uint32_t rank_of(std::uint32_t bits) {
  if (bits << 1 == 0) return 0x80000000;
  return bits >> 31 == 0 ? bits | 0x80000000 : ~bits + 1;
}

struct GroupArguments {
  In<std::int32_t> chosen;
  In<std::int32_t> live_rows;
  Out<std::int32_t> groups;
  InOut<std::uint64_t> tally;
  ChoiceShape shape;
};

/// For the task that normalises rows, if it has gains, and rounds them.
struct RoundArguments {
  Handed<float> input;
  In<float> norm;
  In<std::int32_t> live_rows;
  Out<void> output;
  int rows;
  int columns;
  float norm_epsilon;
};

/// Where a pair's input begins, in elements.
EVERKERNEL_PORTABLE constexpr std::size_t input_of(int pair, int choices, int columns, bool input_per_choice) {
  return static_cast<std::size_t>(input_per_choice ? pair : pair / choices) * columns;
}

/// For the task that puts the pairs' inputs into their sorted order, tiled as for a wide GEMM.
struct GatherArguments {
  In<void> input;
  In<std::int32_t> groups;
  Out<void> tiled;
  ChoiceShape shape;
  int columns;
  int padded_columns;
  bool input_per_choice;
};

struct GroupedShape {
  int rows;
  int choices;
  int strips;
  int units;
  int columns;
  int outputs;  // Of one product.
  float swiglu_limit;
  DataType output_type;
  Activation activation;
  bool gated;
  bool input_per_choice;
  bool hands_off;
};

/// Makes a gate and its partner such that SwiGLU gives the clamped one. A NaN stays.
EVERKERNEL_PORTABLE void clamp_swiglu(float& gate, float& up, float limit) {
  constexpr float kSlope = 1.702F;
  gate = (gate > limit ? limit : gate) * kSlope;
  up = up > limit ? limit : up;
  up = ((up < -limit ? -limit : up) + 1) * (1 / kSlope);
}

/// Only the narrow product takes gates and a residual. The wide one's input has been gathered.
template <class Input>
struct GroupedArguments {
  Streamed<void> weights;  // Of all experts.
  Streamed<std::int32_t> groups;
  Input input;
  In<float> bias;
  In<float> gates;
  Handed<float> residual;
  In<std::int32_t> live_rows;
  Out<void> output;
  std::uint64_t expert_bytes;  // From one's weights to the next's.
  GroupedShape shape;
  bool compressed;

  EVERKERNEL_PORTABLE Groups<const std::int32_t> grouped() const { return {groups.data(), shape.rows * shape.choices}; }

  EVERKERNEL_PORTABLE Span<const void> weights_of(int expert) const {
    return {weights.template as<const char>() + expert_bytes * expert, weights.bytes() - expert_bytes * expert};
  }

  EVERKERNEL_PORTABLE const float* bias_of(int expert) const {
    return bias.data() + static_cast<std::size_t>(expert) * shape.outputs * (shape.gated ? 2 : 1);
  }
};

using NarrowGroupedArguments = GroupedArguments<Handed<void>>;
using WideGroupedArguments = GroupedArguments<Streamed<void>>;

static_assert(sizeof(NarrowGroupedArguments) <= kStagedArgumentBytes);

/// The narrow product's warps take a strip's units in turn. Each keeps the input of so many of its units in registers.
EVERKERNEL_PORTABLE constexpr int narrow_slots(int units, int unit_columns) {
  const int slots = smaller(ceil_div(units, kStreamingThreads / 32), 512 / unit_columns);
  return slots > 3 ? round_up(slots, 2) : slots;
}

/// For the task that adds up the wide product's terms.
struct MixArguments {
  In<float> terms;  // [rows][choices][width]
  In<std::int32_t> experts;
  In<float> gates;
  In<float> residual;
  In<std::int32_t> live_rows;
  Out<float> output;
  ChoiceShape shape;
  int width;
};

}  // namespace everkernel::detail
