// Products whose matrices are chosen on the device, and a router that chooses them. docs/experts.md is the guide.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/gemm.hpp>
#include <everkernel/hand_off.hpp>
#include <everkernel/router.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace everkernel {

/// The most rows for which these tasks poll their inputs and hand off their outputs.
inline constexpr int kMostHandedRows = 8;

/// The rows' choices, sorted by expert. `route` or `group_choices` writes it, and any number of products read it.
struct Grouping {
  int rows = 1;
  int choices = 1;      ///< Of each row, up to kMostChoices.
  int experts = 1;      ///< Up to kMostExperts.
  Span<void> memory{};  ///< `rows` times grouping_row_bytes, aligned to 16. Its layout is private.
  /// One word, read on the device: only that many of the rows are computed and written.
  Span<const std::int32_t> live_rows{};
};

std::size_t grouping_row_bytes(int choices);

/// For choices of your own: `chosen` is [rows][choices]. A number that is no expert's chooses none.
/// Throws InvalidArgument.
Task group_choices(const Grouping& grouping, Span<const std::int32_t> chosen);

/// Each row chooses the experts with its highest scores, and of equal ones the first.
struct Routing {
  Grouping grouping{};
  Router router{};
  Handed<float> logits{};                ///< [rows][experts]
  Span<std::int32_t> chosen{};           ///< [rows][choices], the best first; -1 in unused rows.
  Span<float> gates{};                   ///< [rows][choices]
  Span<const float> selection_bias{};    ///< [experts]: added to the scores for the choice, but not for the gates.
  Span<const float> expert_scales{};     ///< [experts]: multiplies the gates, last of all.
  Span<const AttentionRow> sequences{};  ///< [rows]: a row with a negative position is unused, and chooses nothing.
  /// [any][2]. A run with r rows in use adds 1 and the number of different experts to entry r - 1, if there is one.
  Span<std::uint64_t> tally{};
};

/// The tasks to run in this order. Throws InvalidArgument.
std::vector<Task> route(const Routing& routing);

/// For each choice of each row: product = gate(norm(input) weights[expert]^T + bias[expert]), as in a `Gemm`.
/// Only the chosen matrices are read. A row's result does not depend on the other rows' choices.
struct GroupedGemm {
  /// One for each expert, alike and evenly spaced in memory. A product has a multiple of 8 outputs.
  std::vector<PackedMatrix> weights{};
  Grouping grouping{};
  /// [rows][columns], or with `input_per_choice` [rows][choices][columns], aligned to 16 bytes. It has the weights'
  /// type, or without `input_per_choice` may be fp32.
  Numbers<const void> input{};
  bool input_per_choice = false;
  /// [rows][choices][outputs] of fp32 or the weights' type, aligned to 16 bytes. A choice of none is not written.
  Numbers<void> output{};
  Span<const float> norm{};  ///< [columns]: the gains of an RMSNorm, aligned to 16 bytes. It needs an input of fp32.
  float norm_epsilon = 1e-5F;
  Span<const float> bias{};  ///< [experts][weights.rows]
  std::optional<Activation> activation{};
  /// Unless 0, gated weights give gpt-oss's g sigmoid(1.702 g) (u + 1), where the gate g is clamped from above at this
  /// limit, and u on both sides. The activation must be SiLU.
  float swiglu_limit = 0;
  /// [rows][choices], for weights that are not gated. The output is then [rows][outputs] of fp32: the residual, plus
  /// each of the row's products times its gate, added in the order of the choices.
  Span<const float> gates{};
  Handed<float> residual{};  ///< Shaped and aligned like that output, and may be the same memory. It needs `gates`.
  /// Aligned to 16, and it need not be zero. An input of fp32 takes 2 bytes for each of its numbers. More than
  /// kMostHandedRows rows also take gathered_row_bytes each, and with `gates` 4 bytes for each of
  /// [rows][choices][outputs].
  Span<void> temporary{};
  bool polls_input = false;
  bool hands_off = false;
};

std::size_t gathered_row_bytes(int choices, int columns);

/// The tasks to run in this order. Throws InvalidArgument.
std::vector<Task> grouped_gemm(const GroupedGemm& description);

}  // namespace everkernel
