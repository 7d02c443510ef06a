// The arguments of the tasks that prepare queries and keys and that gate the output, and the arithmetic that both
// executors share.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/hand_off.hpp>

namespace everkernel::detail {

struct HeadSettings {
  int queries;  ///< Columns, as `keys` is.
  int keys;
  int head_dim;
  /// RoPE is meant to turn element i with i + turning_pairs. Attention turns i with i + head_dim / 2, so the elements
  /// of queries and keys are put in that order. Their products do not depend on it.
  int turning_pairs;
  float turning_gain;  ///< Multiplies the elements that turn.
  float growth_rate;
  int growth_period;
  float norm_epsilon;
};

struct HeadArguments {
  /// [rows][queries + 2 * keys]. If it is gated, each head's queries are followed by as many gates.
  Handed<float> qkv;
  /// Optional. [queries + keys] for one RMSNorm over all queries and one over all keys, or [2 * head_dim] for one of
  /// each head.
  In<float> gains;
  In<AttentionRow> rows;
  Out<float> output;  ///< [rows][queries + 2 * keys]. Unused rows are left alone.
  HeadSettings settings;
  bool hands_off;
};

/// The queries, the keys or the values of one row.
struct HeadPart {
  static constexpr int kInRow = 3;

  EVERKERNEL_PORTABLE HeadPart(const HeadSettings& settings, unsigned item)
      : row(static_cast<int>(item / kInRow)),
        is_query(item % kInRow == 0),
        is_value(item % kInRow == 2),
        first_column(is_query ? 0 : settings.queries + (is_value ? settings.keys : 0)),
        columns(is_query ? settings.queries : settings.keys),
        first(row * (settings.queries + 2 * settings.keys) + first_column) {}

  int row;
  bool is_query;
  bool is_value;
  int first_column;
  int columns;
  int first;  ///< In `qkv`.
};

/// One head of one row, among those of the queries, the keys and the values.
struct OneHead {
  EVERKERNEL_PORTABLE OneHead(const HeadSettings& settings, int head_dim, bool gated, unsigned item)
      : first(static_cast<int>(item) * head_dim),
        row(first / (settings.queries + 2 * settings.keys)),
        column(first % (settings.queries + 2 * settings.keys)),
        is_query(column < settings.queries),
        is_value(column >= settings.queries + settings.keys),
        source(first + (gated ? row * settings.queries + (is_query ? column : settings.queries) : 0)) {}

  int first;  ///< In the output.
  int row;
  int column;
  bool is_query;
  bool is_value;
  int source;  ///< In `qkv`.
};

/// An RMSNorm of each query, key and value. That of the values has no gains.
struct NormHeadsArguments {
  /// [rows][projected_heads][head_dim]: queries, keys, values. Without values, the keys stand in for them.
  Handed<float> projected;
  /// Optional: the output of an earlier such task, whose keys and values are copied. `projected` then has only queries.
  Handed<float> earlier;
  In<float> gains;  ///< [head_dim] for the queries, and then for the keys if there are any.
  In<AttentionRow> rows;
  Out<float> output;  ///< [rows][heads + 2 * kv_heads][head_dim]. Unused rows are left alone.
  int heads;
  int kv_heads;
  int projected_heads;
  float norm_epsilon;
  bool hands_off;
};

/// One head of that output, and where it comes from.
struct NormedHead {
  EVERKERNEL_PORTABLE NormedHead(const NormHeadsArguments& on, unsigned item)
      : row(static_cast<int>(item) / (on.heads + 2 * on.kv_heads)),
        head(static_cast<int>(item) % (on.heads + 2 * on.kv_heads)),
        is_copy(head >= on.heads && !on.earlier.empty()),
        has_gains(!is_copy && head < on.heads + on.kv_heads),
        source(is_copy ? static_cast<int>(item)
                       : row * on.projected_heads + (head < on.projected_heads ? head : head - on.kv_heads)) {}

  int row;
  int head;
  bool is_copy;
  bool has_gains;
  int source;  ///< In heads.
};

struct GateArguments {
  Handed<std::uint32_t> attended;  ///< [rows][queries], two numbers to a word
  Handed<float> qkv;               ///< Gated, as in HeadArguments.
  In<AttentionRow> rows;
  Out<void> output;  ///< Shaped like `attended`.
  int queries;
  int keys;
  int head_dim;
  bool hands_off;

  [[nodiscard]] EVERKERNEL_PORTABLE int gate_of(unsigned row, unsigned column) const {
    return static_cast<int>(2 * row * (queries + keys) + (column / head_dim + 1) * head_dim + column);
  }
};

EVERKERNEL_PORTABLE constexpr bool column_turns(unsigned column, unsigned head_dim, unsigned turning_pairs) {
  return column % (head_dim / 2) < turning_pairs;
}

/// The column of the input that a column of queries or keys takes.
EVERKERNEL_PORTABLE constexpr int source_column(unsigned column, unsigned head_dim, unsigned turning_pairs) {
  const bool is_upper = column % head_dim >= head_dim / 2;
  if (column_turns(column, head_dim, turning_pairs)) return is_upper ? column - head_dim / 2 + turning_pairs : column;
  return is_upper ? column : column + turning_pairs;
}

}  // namespace everkernel::detail
