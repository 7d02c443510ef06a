#include "runtime/graph/placement.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "device/own_types.hpp"
#include "runtime/graph/regions.hpp"

namespace everkernel::detail {
namespace {

class Placer {
 public:
  Placer(const Dependencies& graph, int sms)
      : graph_(graph),
        sms_(sms, Sm{{}, std::vector<bool>(graph.tasks_and_joins()), std::vector<bool>(graph.tasks_and_joins())}) {}

  void add(std::uint16_t task, const TaskShape& shape) {
    const std::span<const std::byte> arguments = Private::arguments(graph_.task(task));
    const TypeRecord& type = *Private::type(graph_.task(task));
    Instruction instruction{.variant = shape.variant,
                            .flags = flags_of(type),
                            .task = task,
                            .argument_bytes = static_cast<std::uint16_t>(arguments.size()),
                            .argument_offset = static_cast<std::uint32_t>(placement_.arguments.size()),
                            .stride = stride_of(type, shape.tiles, sms_.size()),
                            .tiles = shape.tiles};
    placement_.arguments.insert(placement_.arguments.end(), arguments.begin(), arguments.end());
    placement_.arguments.resize(round_up(placement_.arguments.size(), 16));

    const std::size_t first_sm = choose_first_sm(task, instruction);
    placed_.push_back({first_sm, static_cast<std::uint16_t>(instruction.stride)});
    for (; instruction.tile < instruction.stride; ++instruction.tile) {
      append((first_sm + instruction.tile) % sms_.size(), instruction);
    }
  }

  /// If it `laps`, every SM enters its task, with tiles or without.
  void end_segment(bool laps) {
    for (Sm& sm : sms_) {
      if (sm.list.empty()) sm.list.emplace_back();
      for (Instruction& instruction : sm.list) {
        const bool is_task = instruction.argument_bytes > 0;
        if (is_task && placed_[instruction.task].awaited) instruction.flags |= Instruction::kSignals;
      }
      if (!sm.list.front().has(Instruction::kWholeGrid)) sm.list.front().flags |= Instruction::kAfterRound;
      sm.list.back().flags |= Instruction::kEndsRound;
      if (laps) sm.list.back().flags |= Instruction::kWholeBlock | Instruction::kLaps;
      placement_.lists.push_back(std::exchange(sm.list, {}));
      sm.load_has_awaited_round = false;
    }
    next_sm_ = 0;
  }

  Placement finish() && { return std::move(placement_); }

 private:
  struct Sm {
    std::vector<Instruction> list;
    std::vector<bool> run_has_awaited;
    std::vector<bool> load_has_awaited;
    bool load_has_awaited_round = false;
  };

  struct Placed {
    std::size_t first_sm;
    std::uint16_t sms;
    bool awaited = false;
    bool continued = false;
  };

  /// Tasks take SMs in turn, so independent ones overlap. A chain of one-tile tasks stays on one SM and needs no
  /// counters.
  std::size_t choose_first_sm(std::size_t task, const Instruction& instruction) {
    if (instruction.has(Instruction::kWholeGrid)) return 0;
    for (const Node parent : graph_.to_run(task)) {
      if (graph_.is_join(parent)) continue;
      Placed& before = placed_[parent];
      if (instruction.stride == 1 && before.sms == 1 && !std::exchange(before.continued, true)) return before.first_sm;
    }
    return std::exchange(next_sm_, (next_sm_ + instruction.stride) % sms_.size());
  }

  /// The tasks among `parents` and in their joins that an SM has yet to wait for. It opens each join only once.
  Nodes newly_awaited(const Nodes& parents, std::vector<bool>& has_awaited) const {
    Nodes found;
    const auto add = [&](const Nodes& nodes) {
      for (const Node node : nodes) {
        if (!has_awaited[node]) found.push_back(node);
        has_awaited[node] = true;
      }
    };
    add(parents);
    for (std::size_t i = 0; i < found.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows.
      if (graph_.is_join(found[i])) add(graph_.members(found[i]));
    }
    std::erase_if(found, [&](Node node) { return graph_.is_join(node); });
    return found;
  }

  void append(std::size_t index, Instruction instruction) {
    Sm& sm = sms_[index];
    // Waits that do not fit go ahead in instructions without tiles.
    const auto add_wait = [&](Node parent, bool for_load) {
      if (instruction.waits == Instruction::kMaxWaits || instruction.load_waits == Instruction::kMaxLoadWaits) {
        Instruction carrier = instruction;
        carrier.flags = carrier.argument_bytes = carrier.tiles = 0;
        sm.list.push_back(carrier);
        instruction.waits = instruction.load_waits = 0;
      }
      placed_[parent].awaited = true;
      const Wait wait{static_cast<std::uint16_t>(parent), placed_[parent].sms};
      (for_load ? instruction.load_wait[instruction.load_waits++] : instruction.wait[instruction.waits++]) = wait;
    };

    if (!instruction.has(Instruction::kWholeGrid)) {
      for (const Node parent : newly_awaited(graph_.to_run(instruction.task), sm.run_has_awaited)) {
        const bool ran_here = placed_[parent].sms == 1 && placed_[parent].first_sm == index;
        if (!ran_here) add_wait(parent, false);
      }
    }
    if (instruction.has(Instruction::kLoadsAfterRound)) {
      for (const Node parent : newly_awaited(graph_.to_load(instruction.task), sm.load_has_awaited)) {
        add_wait(parent, true);
      }
      if (std::exchange(sm.load_has_awaited_round, true)) instruction.flags &= ~Instruction::kLoadsAfterRound;
    }
    sm.list.push_back(instruction);
  }

  const Dependencies& graph_;
  std::vector<Sm> sms_;
  std::vector<Placed> placed_;
  Placement placement_;
  std::size_t next_sm_ = 0;
};

bool may_lap(const Branch& branch, std::size_t segment, const TypeRecord& type) {
  return branch.ends_loop() && branch.target == segment && branch.word != nullptr &&
         type.definition.scope == Scope::block;
}

/// Announcing costs a little time, so it is only for a Program in which a fault could be any of several types'.
void let_suspects_announce(const Dependencies& graph, std::span<const TaskShape> shapes, Placement& placement) {
  const auto is_users = [&](std::size_t task) { return !is_built_in(*Private::type(graph.task(task))); };
  std::set<std::uint16_t> suspects;
  for (std::size_t task = 0; task < graph.size(); ++task) {
    if (is_users(task)) suspects.insert(shapes[task].variant);
  }
  if (suspects.size() < 2) return;
  for (std::vector<Instruction>& list : placement.lists) {
    for (Instruction& instruction : list) {
      if (instruction.argument_bytes > 0 && is_users(instruction.task)) instruction.flags |= Instruction::kAnnounces;
    }
  }
}

std::uint32_t counted_tiles(const TypeRecord& type, const ViewField& count, const void* arguments) {
  const Region word = region_of(count, arguments);
  if (word.empty()) return 0;
  const auto writes_it = [&](const ViewField& field) {
    const Region region = region_of(field, arguments);
    return region.written() && region.overlaps({word.begin, word.begin + sizeof(std::uint32_t)});
  };
  if (word.end - word.begin < sizeof(std::uint32_t) || std::ranges::any_of(type.layout.views, writes_it)) {
    throw InvalidArgument(fmt::format(
        "The TileCount of a task of type {} must be a 32-bit word that the task does not write, or its SMs could "
        "disagree on it.",
        type.definition.name));
  }
  return kCountedTiles + static_cast<std::uint32_t>(count.offset);
}

}  // namespace

std::uint32_t count_tiles(const TypeRecord& type, const void* arguments, int sms, int by_default) {
  if (const ViewField* count = tile_count_of(type)) return counted_tiles(type, *count, arguments);
  const std::size_t tiles = type.definition.tiles ? type.definition.tiles(arguments, sms) : by_default;
  if (tiles > kMaxTiles) {
    throw InvalidArgument(
        fmt::format("A task of type {} asks for {} tiles; the most is {}.", type.definition.name, tiles, kMaxTiles));
  }
  return static_cast<std::uint32_t>(tiles);
}

std::uint32_t stride_of(const TypeRecord& type, std::uint32_t tiles, std::size_t sms) {
  return type.definition.scope == Scope::grid ? sms : std::clamp<std::uint32_t>(tiles, 1, sms);
}

std::uint16_t flags_of(const TypeRecord& type) {
  if (type.definition.scope == Scope::block) return Instruction::kWholeBlock;
  if (type.definition.scope == Scope::grid) return Instruction::kWholeBlock | Instruction::kWholeGrid;
  const bool streams = std::ranges::count(type.layout.views, Access::streamed, &ViewField::access) > 0;
  return streams ? Instruction::kLoadsAfterRound : 0;
}

Placement place(const Dependencies& graph, std::span<const TaskShape> shapes, int sms,
                std::span<const Branch> branches) {
  Placer placer(graph, sms);
  for (std::size_t segment = 0, task = 0; segment <= branches.size(); ++segment) {
    const std::size_t first = task;
    for (; task < graph.size() && graph.segment(task) == segment; ++task) {
      placer.add(static_cast<std::uint16_t>(task), shapes[task]);
    }
    const bool laps = segment < branches.size() && task == first + 1 &&
                      may_lap(branches[segment], segment, *Private::type(graph.task(first)));
    placer.end_segment(laps);
  }
  Placement placement = std::move(placer).finish();
  let_suspects_announce(graph, shapes, placement);
  return placement;
}

}  // namespace everkernel::detail
