#include "runtime/graph/dependencies.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <optional>

#include "runtime/graph/regions.hpp"

namespace everkernel::detail {
namespace {

/// Who has touched each stretch of memory so far.
class History {
 public:
  struct Stretch {
    std::optional<std::uint32_t> writer;
    std::vector<std::uint32_t> readers;  // Since that write.
    std::optional<std::uint32_t> constant_for;
    std::optional<std::uint32_t> writer_before;  // Who cleared it, if it is handed off.
  };

  template <class Visit>
  void for_each(const Region& region, Visit visit) {
    const auto end = split_at(region.end);
    for (auto at = split_at(region.begin); at != end; ++at) visit(at->second);
  }

 private:
  using Stretches = std::map<std::uintptr_t, Stretch>;  // Each reaches to the start of the next.

  Stretches::iterator split_at(std::uintptr_t address) {
    const auto holder = std::prev(stretches_.upper_bound(address));
    return stretches_.try_emplace(address, holder->second).first;
  }

  Stretches stretches_{{0, {}}};
};

const std::vector<ViewField>& views_of(const Task& task) { return Private::type(task)->layout.views; }

[[noreturn]] void refuse_constant(const Dependencies& graph, std::size_t writer, std::size_t reader) {
  throw InvalidArgument(fmt::format("In this Graph, {} writes memory that {} declares Constant. Declare it Streamed.",
                                    describe_task(writer, *Private::type(graph.task(writer))),
                                    describe_task(reader, *Private::type(graph.task(reader)))));
}

}  // namespace

std::string describe_task(std::size_t index, const TypeRecord& type) {
  const std::string& name = type.definition.name;
  return fmt::format("task {} ({})", index, name.substr(name.rfind(':') + 1));
}

Dependencies::Dependencies(std::vector<GraphState::Node> nodes, bool tasks_poll) : nodes_(std::move(nodes)) {
  History history;
  for (std::uint32_t index = 0; index < nodes_.size(); ++index) {
    const auto& [task, after] = nodes_[index];
    std::vector<std::uint32_t> run = after;
    std::vector<std::uint32_t> load;
    for (const ViewField& field : views_of(task)) {
      const Region region = region_of(field, Private::arguments(task).data());
      if (field.access == Access::streamed) load.insert(load.end(), after.begin(), after.end());
      history.for_each(region, [&](History::Stretch& stretch) {
        const bool polls = tasks_poll && region.polled && stretch.writer_before;
        const auto& awaited = polls ? stretch.writer_before : stretch.writer;
        if (awaited) run.push_back(*awaited);
        if (stretch.writer && field.access == Access::streamed) load.push_back(*stretch.writer);
        if (region.written()) run.insert(run.end(), stretch.readers.begin(), stretch.readers.end());
      });
    }
    // Only now, so that a task whose own views overlap does not depend on itself.
    for (const ViewField& field : views_of(task)) {
      const Region region = region_of(field, Private::arguments(task).data());
      history.for_each(region, [&](History::Stretch& stretch) {
        if (field.access == Access::constant) stretch.constant_for = index;
        if (region.written()) stretch = {index, {}, stretch.constant_for, stretch.writer};
        if (!region.written()) stretch.readers.push_back(index);
        if (stretch.writer && stretch.constant_for) refuse_constant(*this, *stretch.writer, *stretch.constant_for);
      });
    }
    to_run_.push_back(reduce(std::move(run)));
    to_load_.push_back(reduce(std::move(load)));

    std::vector<std::uint64_t> ancestors(index / 64 + 1);
    for (const std::uint32_t parent : to_run_.back()) {
      std::ranges::transform(ancestors_[parent], ancestors, ancestors.begin(), std::bit_or{});
      ancestors[parent / 64] |= std::uint64_t{1} << parent % 64;
    }
    ancestors_.push_back(std::move(ancestors));
  }
}

bool Dependencies::precedes(std::size_t earlier, std::size_t later) const {
  return earlier < later && (ancestors_[later][earlier / 64] >> earlier % 64 & 1) != 0;
}

bool Dependencies::precedes_load(std::size_t earlier, std::size_t later) const {
  return std::ranges::any_of(to_load_[later],
                             [&](auto parent) { return parent == earlier || precedes(earlier, parent); });
}

std::vector<std::uint32_t> Dependencies::reduce(std::vector<std::uint32_t> tasks) const {
  std::ranges::sort(tasks, std::greater{});
  tasks.erase(std::unique(tasks.begin(), tasks.end()), tasks.end());
  std::vector<std::uint32_t> kept;
  for (const std::uint32_t task : tasks) {
    if (std::ranges::none_of(kept, [&](auto later) { return precedes(task, later); })) kept.push_back(task);
  }
  return kept;
}

bool Dependencies::stays(const ChangedTask& change, const ViewField& field) const {
  const void* compiled = Private::arguments(task(change.task)).data();
  return region_of(field, change.arguments).within(region_of(field, compiled));
}

void Dependencies::check(std::span<const ChangedTask> changes) const {
  for (const ChangedTask& change : changes) {
    const auto& views = views_of(task(change.task));
    if (std::ranges::all_of(views, [&](const ViewField& field) { return stays(change, field); })) continue;

    for (std::uint32_t index = 0; index < size(); ++index) {
      const auto changed = std::ranges::find(changes, index, &ChangedTask::task);
      const ChangedTask other{index,
                              changed != changes.end() ? changed->arguments : Private::arguments(task(index)).data()};
      index < change.task ? check_pair(other, change) : check_pair(change, other);
    }
  }
}

void Dependencies::check_pair(const ChangedTask& earlier, const ChangedTask& later) const {
  for (const ViewField& first_field : views_of(task(earlier.task))) {
    const Region first = region_of(first_field, earlier.arguments);
    for (const ViewField& second_field : views_of(task(later.task))) {
      // These are as they were planned, which for a hand-off is without an order.
      if (stays(earlier, first_field) && stays(later, second_field)) continue;
      const Region second = region_of(second_field, later.arguments);
      if (!first.overlaps(second) || !(first.written() || second.written())) continue;
      if (first.access == Access::constant) refuse_constant(*this, later.task, earlier.task);
      if (second.access == Access::constant) refuse_constant(*this, earlier.task, later.task);
      if (earlier.task == later.task) continue;
      const bool streamed = second.access == Access::streamed;
      if (streamed ? precedes_load(earlier.task, later.task) : precedes(earlier.task, later.task)) continue;
      throw InvalidArgument(fmt::format(
          "With these changes {} and {} use the same memory, but the Program does not order them. Add `after` to the "
          "Graph and compile it again.",
          describe_task(earlier.task, *Private::type(task(earlier.task))),
          describe_task(later.task, *Private::type(task(later.task)))));
    }
  }
}

}  // namespace everkernel::detail
