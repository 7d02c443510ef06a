// A forward step as nodes that pass values to each other. Recording fills it, link.cpp chooses how each value travels,
// allocate.cpp where it lies, prune.cpp finds needless work, and lower.cpp asks each node for its tasks. None of the
// four knows what a node computes.
#pragma once

#include <everkernel/step_builder.hpp>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace everkernel::detail {

/// In a wider step, polls would crowd out the weights.
inline constexpr int kMostPolledRows = 8;

enum class Link : std::uint8_t {
  counter,  ///< Plain rows. The readers wait for the writer's end.
  polled,   ///< Plain rows, handed off.
  tiled,    ///< In the order of kernels/common/tiled.hpp, behind a counter.
};

/// A second form of a value, in memory of its own, that the writer makes for one reader.
struct CompanionRequest {
  std::size_t bytes = 0;
  Span<const float> gains{};  ///< Of the reader's norm, if it has one.
};

struct NodeInput {
  int value;
  bool can_poll = false;
  bool reads_all = false;  ///< Nothing is stored before all of this input has come.
  bool can_take_tiled = false;
  CompanionRequest companion{};
};

struct NodeOutput {
  int value;
  bool can_hand_off = false;
  bool can_tile = false;
  bool can_write_companion = false;
  std::optional<int> may_overwrite{};  ///< The index of an input whose memory it may take.
  bool updates = false;                ///< It must start out as that input.
};

struct NodeScratch {
  std::string name{};
  std::size_t bytes = 0;
  /// The tasks use it only between the arrival of their inputs and the last store of their outputs, and can do so
  /// without declaring it.
  bool can_hide = false;
  bool hidden = false;  ///< Set by link_values.
};

struct NodeOperand {
  Span<void> data;  ///< Room for tiled_rows(rows) rows if it is tiled.
  Link link = Link::counter;
  Span<void> companion{};
  Span<const float> companion_gains{};
};

struct NodeOperands {
  std::vector<NodeOperand> inputs;
  std::vector<NodeOperand> outputs;
  Span<void> scratch;
  bool hides_scratch;
};

struct StepNode {
  std::vector<NodeInput> inputs;
  std::vector<NodeOutput> outputs;
  NodeScratch scratch = NodeScratch();  // With braces, GCC 12 takes its name for uninitialised.
  std::function<std::vector<Task>(const NodeOperands& operands)> tasks{};
  /// Set by link_values: for each earlier node, whether this one's inputs prove that it has stored all its outputs.
  std::vector<bool> follows{};
  bool only_writes_outputs = false;  ///< Its tasks leave nothing else that a later task or the caller could see.
  bool pruned = false;               ///< Set by prune_nodes: it gets no tasks.
};

/// One input of one node.
struct ValueUse {
  int node;
  int input;

  bool operator==(const ValueUse&) const = default;
};

struct FlowValue {
  int rows;
  int width;
  DataType type;
  std::optional<Span<void>> given{};  ///< The caller's memory, if it lies there.
  int writer = -1;
  std::vector<ValueUse> uses{};
  // Set by link_values.
  Link link = Link::counter;
  std::optional<ValueUse> companion_for{};

  [[nodiscard]] std::size_t bytes(std::size_t for_rows) const { return for_rows * width * size_of(type); }
};

struct Dataflow {
  std::vector<StepNode> nodes;
  std::vector<FlowValue> values;
  /// The residual stream comes in the caller's memory as value 0, and this value is to end up in the same.
  int result = 0;
  bool returns_result = true;
};

/// Chooses each value's link and companion, and hides a scratch wherever the values order its users.
void link_values(Dataflow& flow);

/// Gives up the result, and each node that serves nothing else.
void prune_nodes(Dataflow& flow);

struct ValueMemory {
  std::vector<Span<void>> values;
  std::vector<Span<void>> companions;
  Span<void> polled;  ///< Holds all polled values.
  std::size_t bytes = 0;
};

/// For a linked flow. Without `memory` only `bytes` counts.
ValueMemory allocate_values(const Dataflow& flow, Span<void> memory = {});

using Scratches = std::map<std::string, Span<void>>;

/// Throws InvalidArgument.
std::vector<Task> lower_step(const Dataflow& flow, const ValueMemory& memory, const Scratches& scratches);

}  // namespace everkernel::detail
