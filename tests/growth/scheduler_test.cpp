// What it costs to schedule requests, as more of them wait in line.
#include "runtime/decode/scheduler.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <vector>

#include "tests/growth/work.hpp"

namespace everkernel::test {
namespace {

using detail::Sequence;
using detail::TurnState;

enum class Arrival : std::uint8_t { prompts, forks, cancelled, next_turns, priorities };

/// The pool is too small for those that run, so that each step also looks for pages to take.
Work serve(int count, Arrival arrival) {
  const detail::Sizes sizes{.pools = {{CacheLayers::all, 1, 0, 10}},
                            .longest = 160,
                            .pages_per_slot = 10,
                            .max_running = 8,
                            .logit_rows = 32,
                            .chunk_rows = 64,
                            .busy_chunk_rows = 64};
  const ModelInfo model{.vocabulary = 1 << 20, .context = 160};
  const std::vector<SamplingResult> samples(1);
  const std::vector<detail::RangeResult> results(sizes.max_running, {.samples = samples});
  detail::Scheduler scheduler(sizes, true);
  std::vector<std::shared_ptr<Sequence>> sequences;
  std::deque<TurnState> turns;

  const auto start = [&](Sequence& sequence, int id, int length) {
    detail::Items input;
    for (int i = 0; i < length; ++i) input.append(id);
    const detail::CheckedOptions options({.max_tokens = 4, .priority = arrival == Arrival::priorities ? id : 0},
                                         sequence.items.size() + length, {model, sizes.longest, false}, 0);
    scheduler.start(sequence, input, options, turns.emplace_back());
  };
  const auto finish_all = [&] {
    while (scheduler.plan() != nullptr || scheduler.oldest() != nullptr) scheduler.complete(results);
  };

  const Work before = work_so_far();
  for (int i = 0; i < count; ++i) {
    Sequence& sequence = *sequences.emplace_back(std::make_shared<Sequence>());
    const bool forks = arrival == Arrival::forks && i > 0;
    if (forks) scheduler.clone(*sequences.front(), sequence);
    start(sequence, i, forks ? 1 : 15);
    if (i == 0) finish_all();
  }
  for (int i = 0; arrival == Arrival::cancelled && i < count; ++i) scheduler.rewind(*sequences[i], 0);
  finish_all();
  for (int i = 0; arrival == Arrival::next_turns && i < count; ++i) start(*sequences[i], i, 1);
  finish_all();
  const Work after = work_so_far();

  for (const TurnState& turn : turns) EXPECT_TRUE(turn.finish());
  return {after.blocks - before.blocks, after.bytes - before.bytes};
}

TEST(SchedulerGrowth, TenTimesTheWaitingRequestsCostAtMost25TimesTheWork) {
  for (const Arrival arrival :
       {Arrival::prompts, Arrival::forks, Arrival::cancelled, Arrival::next_turns, Arrival::priorities}) {
    const Work few = serve(500, arrival);
    const Work many = serve(5000, arrival);
    EXPECT_GT(many.blocks, 5 * few.blocks);
    EXPECT_LE(many.blocks, 25 * few.blocks);
    EXPECT_LE(many.bytes, 25 * few.bytes);
    RecordProperty(std::to_string(static_cast<int>(arrival)), std::to_string(100 * many.blocks / few.blocks) + "%");
  }
}

}  // namespace
}  // namespace everkernel::test
