// Checks a Routing, and turns it into tasks.
#include <cmath>
#include <vector>

#include "kernels/built_in.hpp"
#include "kernels/experts/cpu.hpp"
#include "kernels/experts/grouping.hpp"

namespace everkernel {
namespace detail {
namespace {

Task grouping_task(const CheckedGrouping& grouping, Span<const std::int32_t> chosen, Span<std::uint64_t> tally) {
  return built_in<GroupArguments>("kernels/experts/group.cuh", {.name = "GroupChoices",
                                                                .scope = Scope::streaming,
                                                                .tiles = [](const GroupArguments&, int) { return 1; },
                                                                .cpu = group_on_cpu})(
      {chosen, grouping.live_rows, grouping.words, tally, grouping.shape});
}

TaskType<RouteArguments> route_type(int experts) {
  const auto tiles = [](const RouteArguments& given, int sms) { return warp_row_tiles(given.shape.rows, sms); };
  return built_in<RouteArguments>("kernels/experts/route.cuh", {.name = "ChooseExperts",
                                                                .scope = Scope::streaming,
                                                                .parameters = {parameter(ceil_div(experts, 32))},
                                                                .tiles = tiles,
                                                                .cpu = route_on_cpu});
}

void check_router(const Router& router) {
  require_range("Router::score", static_cast<int>(router.score), 0, static_cast<int>(RouterScore::sigmoid));
  require_rule(std::isfinite(router.scale), "Router::scale must be finite.");
  require_rule(std::isfinite(router.epsilon) && router.epsilon >= 0, "Router::epsilon must be finite and 0 or more.");
}

std::vector<Task> routing_tasks(const Routing& routing) {
  const CheckedGrouping grouping(routing.grouping);
  const ChoiceShape& shape = grouping.shape;
  require_range("Grouping::choices", shape.choices, 1, shape.experts);
  check_router(routing.router);
  const auto optional = [](const char* what, auto span, std::size_t size) {
    return span.empty() ? span : exactly(what, span, size, 4);
  };
  const Span<std::int32_t> chosen = exactly("Routing::chosen", routing.chosen, shape.pairs(), 4);
  const Span<float> gates = exactly("Routing::gates", routing.gates, shape.pairs(), 4);
  require_bytes("Routing::tally", routing.tally, 0, alignof(std::uint64_t));
  require_apart("Routing::chosen", chosen, "Routing::gates", gates);
  require_apart("Routing::chosen", chosen, "Grouping::memory", grouping.words);
  require_apart("Routing::gates", gates, "Grouping::memory", grouping.words);
  RouteArguments arguments{.logits = exactly_handed("Routing::logits", routing.logits, shape.rows, shape.experts, 4),
                           .selection_bias = optional("Routing::selection_bias", routing.selection_bias, shape.experts),
                           .expert_scales = optional("Routing::expert_scales", routing.expert_scales, shape.experts),
                           .sequences = optional("Routing::sequences", routing.sequences, shape.rows),
                           .live_rows = grouping.live_rows,
                           .chosen = chosen,
                           .gates = gates,
                           .shape = shape,
                           .router = routing.router};
  if (shape.rows > kNarrowRows) {
    return {route_type(shape.experts)(arguments), grouping_task(grouping, chosen, routing.tally)};
  }
  arguments.groups = grouping.words;
  arguments.tally = routing.tally;
  return {route_type(shape.experts)(arguments)};
}

}  // namespace
}  // namespace detail

Task group_choices(const Grouping& grouping, Span<const std::int32_t> chosen) {
  const detail::CheckedGrouping checked(grouping);
  chosen = detail::exactly("The choices of group_choices", chosen, checked.shape.pairs(), 4);
  detail::require_apart("The choices of group_choices", chosen, "Grouping::memory", checked.words);
  return detail::grouping_task(checked, chosen, {});
}

std::vector<Task> route(const Routing& routing) { return detail::routing_tasks(routing); }

}  // namespace everkernel
