#include "runtime/graph/dependencies.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <optional>

#include "runtime/graph/history.hpp"

namespace everkernel::detail {
namespace {

const std::vector<ViewField>& views_of(const Task& task) { return Private::type(task)->layout.views; }

/// Without the empty ones.
std::vector<Region> regions_of(const Task& task) {
  std::vector<Region> regions;
  for (const ViewField& field : views_of(task)) {
    if (const Region region = region_of(field, Private::arguments(task).data()); !region.empty())
      regions.push_back(region);
  }
  return regions;
}

bool any_marked(const Nodes& nodes, const std::vector<bool>& marks) {
  return std::ranges::any_of(nodes, [&](Node node) { return marks[node]; });
}

[[noreturn]] void refuse_constant(const Dependencies& graph, std::size_t writer, std::size_t reader) {
  throw InvalidArgument(fmt::format("In this Graph, {} writes memory that {} declares Constant. Declare it Streamed.",
                                    describe_task(writer, *Private::type(graph.task(writer))),
                                    describe_task(reader, *Private::type(graph.task(reader)))));
}

/// Sweeps the written and the constant regions by address. Each overlaps one of the other kind that began no later, if
/// it overlaps the one of those that reaches furthest.
void require_constants_unwritten(const Dependencies& graph) {
  struct Use {
    Region region;
    std::size_t task;
  };
  std::vector<Use> uses;
  for (std::size_t task = 0; task < graph.size(); ++task) {
    for (const Region& region : regions_of(graph.task(task))) {
      if (region.written() || region.access == Access::constant) uses.push_back({region, task});
    }
  }
  std::ranges::stable_sort(uses, {}, [](const Use& use) { return use.region.begin; });
  Use write{};
  Use constant{};
  for (const Use& use : uses) {
    Use& furthest = use.region.written() ? write : constant;
    if (use.region.end > furthest.region.end) furthest = use;
    if (write.region.overlaps(constant.region)) refuse_constant(graph, write.task, constant.task);
  }
}

}  // namespace

std::string describe_task(std::size_t index, const TypeRecord& type) {
  const std::string& name = type.definition.name;
  return fmt::format("task {} ({})", index, name.substr(name.rfind(':') + 1));
}

Dependencies::Dependencies(std::vector<GraphState::Node> nodes, bool tasks_poll) : nodes_(std::move(nodes)) {
  require_constants_unwritten(*this);
  Reducer reducer(size());
  for (Node begin = 0, end = 0; begin < size(); begin = end) {
    while (end < size() && segment(end) == segment(begin)) ++end;
    add_segment(begin, end, tasks_poll, reducer);
  }
  joins_ = std::move(reducer).joins();
}

void Dependencies::add_segment(Node begin, Node end, bool tasks_poll, Reducer& reducer) {
  std::vector<Region> all_regions;
  for (Node index = begin; index < end; ++index) {
    std::ranges::copy(regions_of(task(index)), std::back_inserter(all_regions));
  }
  // It begins empty, so a hand-off counts on no clearing that is done only once for all of a loop's iterations.
  History history(all_regions, reducer);

  for (Node index = begin; index < end; ++index) {
    const Task& task = nodes_[index].task;
    Nodes after = nodes_[index].after;
    std::erase_if(after, [&](Node earlier) { return earlier < begin; });
    const std::vector<Region> regions = regions_of(task);
    const bool streams = std::ranges::count(views_of(task), Access::streamed, &ViewField::access) > 0;
    Nodes run = after;
    Nodes load = streams ? after : Nodes();
    for (const Region& region : regions) {
      if (tasks_poll && region.polled) {
        history.collect_clearers(region, run);
      } else {
        history.collect_writers(region, run);
      }
      if (region.written()) history.collect_readers(region, run);
      if (region.access == Access::streamed) history.collect_writers(region, load);
    }
    reducer.reduce(run);
    reducer.reduce(load);
    reducer.add_task(index, run);
    // Copies, which have no room left for what was dropped.
    to_run_.push_back(run);
    to_load_.push_back(load);
    // Only now, so that a task whose own views overlap does not depend on itself.
    for (const Region& region : regions) history.add(region, index);
  }
}

Dependencies::Marks Dependencies::implied_by(Nodes nodes) const {
  Marks marks(tasks_and_joins());
  while (!nodes.empty()) {
    const Node node = nodes.back();
    nodes.pop_back();
    if (marks[node]) continue;
    marks[node] = true;
    std::ranges::copy(is_join(node) ? members(node) : to_run(node), std::back_inserter(nodes));
  }
  return marks;
}

Dependencies::Marks Dependencies::implying(Node task) const {
  Marks marks(tasks_and_joins());
  marks[task] = true;
  Node next_join = size();
  for (Node later = task + 1; later < size(); ++later) {
    for (const Nodes* parents : {&to_run(later), &to_load(later)}) {
      // Joins are numbered as they were made, so all up to one that this task has hold only earlier tasks.
      for (const Node parent : *parents) {
        for (; next_join <= parent; ++next_join) marks[next_join] = any_marked(members(next_join), marks);
      }
    }
    marks[later] = any_marked(to_run(later), marks);
  }
  return marks;
}

bool Dependencies::stays(const ChangedTask& change, const ViewField& field) const {
  const void* compiled = Private::arguments(task(change.task)).data();
  return region_of(field, change.arguments).within(region_of(field, compiled));
}

void Dependencies::check(std::span<const ChangedTask> changes) const {
  for (const ChangedTask& change : changes) {
    const auto& views = views_of(task(change.task));
    const bool all_stay = std::ranges::all_of(views, [&](const ViewField& field) { return stays(change, field); });
    if (!all_stay) check_moved(change, changes);
  }
}

void Dependencies::check_moved(const ChangedTask& change, std::span<const ChangedTask> changes) const {
  std::optional<Relatives> relatives;  // Most changes share no memory with other tasks, and need none.
  for (Node index = 0; index < size(); ++index) {
    const auto changed = std::ranges::find(changes, index, &ChangedTask::task);
    const ChangedTask other{index,
                            changed != changes.end() ? changed->arguments : Private::arguments(task(index)).data()};
    const bool comes_first = index < change.task;
    const ChangedTask& earlier = comes_first ? other : change;
    const ChangedTask& later = comes_first ? change : other;
    const auto [run, load] = needs(earlier, later);
    if (index == change.task || !(run || load) || segment(index) != segment(change.task)) continue;

    if (!relatives)
      relatives = {implied_by(to_run(change.task)), implied_by(to_load(change.task)), implying(change.task)};
    const bool runs_after = comes_first ? relatives->before_run[index] : relatives->after[index];
    const bool loads_after = comes_first ? relatives->before_load[index] : any_marked(to_load(index), relatives->after);
    if ((runs_after || !run) && (loads_after || !load)) continue;
    throw InvalidArgument(fmt::format(
        "With these changes {} and {} use the same memory, but the Program does not order them. Add `after` to the "
        "Graph and compile it again.",
        describe_task(earlier.task, *Private::type(task(earlier.task))),
        describe_task(later.task, *Private::type(task(later.task)))));
  }
}

Dependencies::Needs Dependencies::needs(const ChangedTask& earlier, const ChangedTask& later) const {
  Needs needs;
  for (const ViewField& first_field : views_of(task(earlier.task))) {
    const Region first = region_of(first_field, earlier.arguments);
    for (const ViewField& second_field : views_of(task(later.task))) {
      // These are as they were planned, which for a hand-off is without an order.
      if (stays(earlier, first_field) && stays(later, second_field)) continue;
      const Region second = region_of(second_field, later.arguments);
      if (!first.overlaps(second) || !(first.written() || second.written())) continue;
      if (first.access == Access::constant) refuse_constant(*this, later.task, earlier.task);
      if (second.access == Access::constant) refuse_constant(*this, earlier.task, later.task);
      (second.access == Access::streamed ? needs.load : needs.run) = true;
    }
  }
  return needs;
}

}  // namespace everkernel::detail
