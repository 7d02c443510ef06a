// Gives each value its memory:
//
//   | polled values, each in a place of its own | buffers, each used by one value after another |
//
// Zero means "not written yet" to a poll, so the first part is cleared at the start of the step, and never reused.
// A buffer is reused only by a node that follows all its users anyway, so reuse adds no wait.
#include <algorithm>
#include <optional>
#include <vector>

#include "kernels/common/tiled.hpp"
#include "runtime/step/arena.hpp"
#include "runtime/step/dataflow.hpp"

namespace everkernel::detail {
namespace {

/// The memory of a companion, or of values that overwrite each other in place.
struct ValueStorage {
  std::size_t bytes;
  std::vector<int> users;  ///< Nodes, beginning with the first writer.
  std::optional<Span<void>> given{};
  bool polled = false;
  bool outlives_step = false;
};

struct Storages {
  std::vector<ValueStorage> all;  ///< In the order of their first writers.
  std::vector<int> of_value;
  std::vector<std::optional<int>> of_companion;
};

/// The input whose memory `output` takes, if that is allowed and nothing else still needs it.
std::optional<int> overwritten_value(const Dataflow& flow, int node, const NodeOutput& output) {
  if (!output.may_overwrite) return std::nullopt;
  const int index = flow.nodes[node].inputs[*output.may_overwrite].value;
  const FlowValue& old = flow.values[index];
  const FlowValue& next = flow.values[output.value];
  const auto is_done = [&](ValueUse use) { return use.node < node || use == ValueUse{node, *output.may_overwrite}; };
  if (old.link != Link::counter || next.link != Link::counter || next.given) return std::nullopt;
  if (index == flow.result || !std::ranges::all_of(old.uses, is_done)) return std::nullopt;
  return index;
}

void add_value(Storages& storages, const Dataflow& flow, int index, std::optional<int> overwritten) {
  const FlowValue& value = flow.values[index];
  if (overwritten) {
    storages.of_value[index] = storages.of_value[*overwritten];
  } else {
    const bool polled = value.link == Link::polled;
    storages.of_value[index] = static_cast<int>(storages.all.size());
    storages.all.push_back(
        {value.bytes(polled ? value.rows : tiled_rows(value.rows)), {value.writer}, value.given, polled});
  }
  for (const ValueUse use : value.uses) storages.all[storages.of_value[index]].users.push_back(use.node);

  if (const std::optional<ValueUse> use = value.companion_for) {
    storages.of_companion[index] = static_cast<int>(storages.all.size());
    storages.all.push_back({flow.nodes[use->node].inputs[use->input].companion.bytes, {value.writer, use->node}});
  }
}

Storages find_storages(const Dataflow& flow) {
  Storages storages{{}, std::vector<int>(flow.values.size()), std::vector<std::optional<int>>(flow.values.size())};
  add_value(storages, flow, 0, std::nullopt);
  for (int node = 0; node < std::ssize(flow.nodes); ++node) {
    for (const NodeOutput& output : flow.nodes[node].outputs) {
      add_value(storages, flow, output.value, overwritten_value(flow, node, output));
    }
  }
  // The result is written straight to where the input was, if that is free by then.
  const ValueStorage& input = storages.all.front();
  ValueStorage& result = storages.all[storages.of_value[flow.result]];
  if (std::ranges::max(input.users) < result.users.front()) result.given = input.given;
  result.outlives_step = true;
  return storages;
}

struct ValueBuffer {
  Span<void> memory;
  std::size_t bytes;
  const ValueStorage* holder;
};

/// The smallest that is large enough and free.
ValueBuffer* find_buffer(std::vector<ValueBuffer>& buffers, const Dataflow& flow, const ValueStorage& storage) {
  const int writer = storage.users.front();
  const auto is_through = [&](int user) { return user < writer && flow.nodes[writer].follows[user]; };
  ValueBuffer* best = nullptr;
  for (ValueBuffer& buffer : buffers) {
    if (buffer.bytes < storage.bytes || (best != nullptr && best->bytes <= buffer.bytes)) continue;
    if (!buffer.holder->outlives_step && std::ranges::all_of(buffer.holder->users, is_through)) best = &buffer;
  }
  return best;
}

}  // namespace

ValueMemory allocate_values(const Dataflow& flow, Span<void> memory) {
  const Storages storages = find_storages(flow);
  std::vector<Span<void>> places(storages.all.size());
  Arena arena(memory);
  for (std::size_t index = 0; index < places.size(); ++index) {
    if (storages.all[index].polled) places[index] = arena.take(storages.all[index].bytes);
  }
  ValueMemory placed{.polled = memory.slice(0, arena.used())};

  std::vector<ValueBuffer> buffers;
  for (std::size_t index = 0; index < places.size(); ++index) {
    const ValueStorage& storage = storages.all[index];
    if (storage.given) places[index] = *storage.given;
    if (storage.given || storage.polled) continue;
    ValueBuffer* buffer = find_buffer(buffers, flow, storage);
    if (buffer == nullptr)
      buffer = &buffers.emplace_back(ValueBuffer{arena.take(storage.bytes), storage.bytes, nullptr});
    buffer->holder = &storage;
    places[index] = buffer->memory.slice(0, storage.bytes);
  }

  for (std::size_t index = 0; index < flow.values.size(); ++index) {
    const FlowValue& value = flow.values[index];
    const int rows = value.link == Link::tiled ? tiled_rows(value.rows) : value.rows;
    const std::optional<int> companion = storages.of_companion[index];
    placed.values.push_back(places[storages.of_value[index]].slice(0, value.bytes(rows)));
    placed.companions.push_back(companion ? places[*companion] : Span<void>());
  }
  placed.bytes = arena.used();
  return placed;
}

}  // namespace everkernel::detail
