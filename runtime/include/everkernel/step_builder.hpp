// How a block builds its part of a forward step. docs/blocks.md is the guide.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/declarations.hpp>
#include <everkernel/gemm.hpp>
#include <everkernel/hand_off.hpp>
#include <everkernel/state_row.hpp>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace everkernel {
namespace detail {
class Recording;
}

namespace family {

/// [rows][width] numbers that one operation writes and later ones read. It gets its memory once the step is complete.
struct Value {
  int index = -1;
  int width = 0;
  DataType type = DataType::fp32;
};

struct Input {
  Value value{};
  /// The tasks take it as a Handed view, await only the rows that are in use, and store nothing of such a row before
  /// some of it has come.
  bool can_poll = false;
};

struct Output {
  int width = 0;
  DataType type = DataType::fp32;
  /// The tasks can store it as a hand-off: each element once, in unused rows too, and never all bits zero.
  bool can_hand_off = false;
  /// The index of an input of the same width and type. The output starts out as that, and the tasks change it in place.
  std::optional<int> updates{};
};

/// Memory that all operations of this name share: one for all steps of up to kMaxRows rows, and one for the wider. It
/// is zero at first, and keeps what tasks leave there.
struct Scratch {
  std::string name{};
  std::size_t bytes = 0;
};

/// A Value's memory.
struct Operand {
  Span<void> data{};    ///< Aligned to 16 bytes.
  bool polled = false;  ///< Its writer hands it off, and its readers poll it.

  template <class T>
  [[nodiscard]] Span<T> as() const {
    return data.as<T>();
  }
  template <class T>
  [[nodiscard]] Handed<T> handed() const {
    return {data.as<T>(), polled};
  }
};

/// The memory of one operation in one step. The lists follow those of the Operation.
struct Operands {
  int rows = 0;
  Span<const AttentionRow> sequences{};  ///< [rows]. A row with a negative position is unused, and holds anything.
  Span<const std::int32_t> live_rows{};  ///< As in `ForwardStep`, so perhaps empty.
  Span<const StateRow> state_rows{};     ///< [rows], if the model has recurrent state.
  std::vector<Operand> inputs{};
  std::vector<Operand> outputs{};
  std::vector<Span<const float>> vectors{};  ///< Empty for a Vector that stands for none.
  std::vector<PackedMatrix> matrices{};
  std::vector<Span<void>> states{};  ///< Each is an array of states, without gaps.
  std::vector<Span<std::uint64_t>> tallies{};
  Span<void> scratch{};
};

/// Tasks of your own, with all that they use. Each output must be computed from each input.
struct Operation {
  std::vector<Input> inputs{};
  std::vector<Output> outputs{};
  std::vector<Vector> vectors{};
  std::vector<Matrix> matrices{};
  std::vector<State> states{};
  std::vector<Tally> tallies{};
  Scratch scratch = Scratch();  // With braces, GCC 12 takes its name for uninitialised.
  /// Called by Model::forward, on its thread, once all blocks have been built.
  std::function<std::vector<Task>(const Operands& operands)> tasks{};
};

/// output = residual + activation(matrix norm(input) + bias)
struct LinearOptions {
  NormWeights norm{};
  std::optional<Activation> activation{};  ///< By default SiLU for a gated matrix, else none.
  std::optional<Value> residual{};         ///< Of fp32.
  DataType type = DataType::fp32;          ///< Of the output. StepBuilder::type is quickest for another product.
};

/// As the fields of `Attention`.
struct AttentionOptions {
  Vector rope_frequencies{};
  float scale = 0;
  float soft_cap = 0;
  Vector sinks{};
  Vector qk_norm{};
  bool both_ways = false;
};

/// Given to each block in turn, for each step that is planned. It works only during that call.
/// Every function throws InvalidArgument for a value that does not fit.
class StepBuilder {
 public:
  explicit StepBuilder(detail::Recording& recording) : recording_(recording) {}

  [[nodiscard]] int rows() const;
  /// Of the model's matrices: bf16 or fp16.
  [[nodiscard]] DataType type() const;
  [[nodiscard]] float norm_epsilon() const;
  /// For a drafter's block: whether this pass drafts. Otherwise it follows the target.
  [[nodiscard]] bool is_drafting() const;
  /// As it was declared.
  [[nodiscard]] std::size_t bytes_of(State state) const;

  Value linear(Matrix matrix, Value input, const LinearOptions& options = {});

  /// `qkv` is fp32: any number of query heads, then the keys, then the values. The result has `type()`.
  Value attention(Pages pages, Value qkv, const AttentionOptions& options = {});

  /// Only puts the keys and values into the pages.
  void append(Pages pages, Value qkv, const AttentionOptions& options = {});

  /// residual + norm(input), as fp32.
  Value norm(const NormWeights& weights, Value input, std::optional<Value> residual = {});

  /// `scale` times the row of `table` for each of ForwardStep::tokens, as fp32. An id that the table lacks stands for
  /// `fallback`.
  Value embed(Matrix table, float scale = 1, int fallback = 0);

  /// Returns its outputs.
  std::vector<Value> add(const Operation& operation);

  /// Names a value for the blocks that follow.
  void keep(const std::string& name, Value value);
  [[nodiscard]] Value kept(const std::string& name) const;

 private:
  detail::Recording& recording_;
};

}  // namespace family
}  // namespace everkernel
