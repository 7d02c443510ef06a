// A Graph gives the result of running its tasks one by one, and independent tasks overlap.
#include <rapidcheck.h>

#include <numeric>

#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

constexpr std::size_t kArenaBytes = 2048;

struct Step {
  Scope scope;
  Range streamed;
  Range read;
  Range written;
  std::uint32_t tiles;
  bool hidden = false;
};

/// The arena's last word is the one that no view declares.
MixArguments arguments_of(const Step& step, std::uint32_t salt, const Span<std::uint8_t>& arena) {
  const auto part = [&](Range range) { return arena.slice(range.begin, range.end - range.begin); };
  auto* hidden = step.hidden ? arena.slice(kArenaBytes).as<std::uint32_t>().data() : nullptr;
  return {part(step.streamed), part(step.read), part(step.written), hidden, salt, step.tiles};
}

/// Whether two runs of the steps as a Graph leave what a plain loop over them leaves.
bool equals_one_by_one(Probes& probes, const std::vector<Step>& steps) {
  std::vector<std::uint8_t> expected(kArenaBytes + sizeof(std::uint32_t));
  std::iota(expected.begin(), expected.end(), 1);
  const auto arena = probes.runtime.upload(expected);

  Graph graph;
  std::optional<TaskId> last_hidden;
  for (std::uint32_t i = 0; i < steps.size(); ++i) {
    const TaskId task = graph.add(probes.mix(steps[i].scope), arguments_of(steps[i], i, arena));
    if (!steps[i].hidden) continue;
    if (last_hidden) task.after(*last_hidden);
    last_hidden = task;
  }
  probes.runtime.submit(probes.runtime.compile(graph), {.runs = 2}).wait();

  for (std::uint32_t run = 0; run < 2; ++run) {
    for (std::uint32_t i = 0; i < steps.size(); ++i) {
      const MixArguments arguments = arguments_of(steps[i], i, {expected.data(), expected.size()});
      if (steps[i].tiles > 0 || steps[i].scope == Scope::grid)
        mix(arguments, arguments.streamed.data(), {0, 1, run}, 0, 1);
    }
  }
  return probes.runtime.download(arena) == expected;
}

std::size_t pick(std::size_t least, std::size_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

/// Mostly short, so that many tasks are independent, and sometimes as long as `room`.
Range pick_range(Range room, std::size_t unit) {
  const std::size_t first = (room.begin + unit - 1) / unit;
  const std::size_t last = std::max(first, room.end / unit);
  const std::size_t length = pick(0, pick(0, 5) == 0 ? last - first : std::min(last - first, 64 / unit));
  const std::size_t begin = pick(first, last - length);
  return {begin * unit, (begin + length) * unit};
}

Step pick_step(std::size_t sms) {
  const std::size_t kind = pick(0, 11);
  const Scope scope = kind == 0 ? Scope::grid : kind % 2 == 0 ? Scope::block : Scope::streaming;
  const Range written = pick_range({0, kArenaBytes}, 1);
  const auto beside = [&] { return pick(0, 1) == 0 ? Range{0, written.begin} : Range{written.end, kArenaBytes}; };
  const auto tiles = static_cast<std::uint32_t>(pick(0, pick(0, 2) == 0 ? 2 * sms + 1 : 2));
  return {scope, pick_range(beside(), 16), pick_range(beside(), 1), written, tiles, pick(0, 4) == 0};
}

void expect_random_graphs_in_order(Probes& probes, unsigned seed) {
  const int blocks = probes.runtime.device().sms * probes.runtime.kernel_report().blocks_per_sm;
  const auto property = [&] {
    std::vector<Step> steps(pick(1, 48));
    for (Step& step : steps) step = pick_step(blocks);
    RC_ASSERT(equals_one_by_one(probes, steps));
  };
  const rc::detail::TestParams parameters{.seed = seed, .maxSuccess = 40, .disableShrinking = true};
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters);
  if (!result.is<rc::detail::SuccessResult>()) ADD_FAILURE() << blocks << " blocks: " << rc::toString(result);
}

EVERKERNEL_SUITE(Order);

TEST_P(Order, RandomGraphsEqualTheirTasksRunOneByOne) {
  for (const int sms : {1, 4, 0}) {
    Probes probes(make_runtime(sms));
    expect_random_graphs_in_order(probes, 2024U + sms);
  }
}

TEST_P(Order, ItHoldsWithSeveralBlocksOnAnSm) {
  Probes probes = crowded_probes(options());
  expect_random_graphs_in_order(probes, 7);
}

TEST_P(Order, ATaskWaitsForMoreTasksThanOneInstructionHolds) {
  Probes probes(make_runtime());
  for (const Scope scope : {Scope::block, Scope::grid, Scope::streaming}) {
    std::vector<Step> steps;
    for (std::size_t at = 0; at < 640; at += 16) steps.push_back({Scope::block, {}, {}, {at, at + 16}, 2});
    steps.push_back({scope, {0, 320}, {320, 640}, {1024, 1100}, 3});
    EXPECT_TRUE(equals_one_by_one(probes, steps));
  }
}

TEST_P(Order, IndependentTasksRunAtTheSameTime) {
  Probes probes(make_runtime(2));
  const auto flags = probes.words(2);
  const auto met = probes.words(2);
  Graph graph;
  graph.add(probes.meet, {flags.data(), flags.data() + 1, met.slice(0, 1)});
  graph.add(probes.meet, {flags.data() + 1, flags.data(), met.slice(1, 1)});
  probes.runtime.submit(probes.runtime.compile(graph)).wait();
  EXPECT_THAT(probes.runtime.download(met), ::testing::ElementsAre(1, 1));
}

}  // namespace
}  // namespace everkernel::test
