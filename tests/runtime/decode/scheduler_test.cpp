// The Scheduler and the stores of state, without a model.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <list>
#include <optional>
#include <random>

#include "tests/runtime/decode/fake_device.hpp"

namespace everkernel::test {
namespace {

using detail::SequenceStatus;
using TokenIds = std::vector<std::int32_t>;

constexpr std::array kAllowsAll{~0U};

TokenIds some_tokens(std::size_t count, std::uint32_t seed) {
  std::mt19937 random(seed);
  TokenIds ids(count);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % FakeDevice::kTokens);
  return ids;
}

/// `ids` and the next `count` tokens of the fake model.
TokenIds continued(TokenIds ids, int count) {
  for (; count > 0; --count) ids.push_back(FakeDevice::token_after(ids));
  return ids;
}

struct Memories {
  std::size_t pages = 64;
  std::size_t states = 0;
  int window = 0;  ///< Of a second pool.
  int max_running = 4;
  bool share_prefixes = true;
  int chunk_rows = 64;
  const char* preset = nullptr;  ///< If given, steps are sized by its times on an H100, and not by rows.
  std::optional<double> gap_seconds{};
};

class Policy : public ::testing::Test {
 protected:
  struct Caller {
    [[nodiscard]] TokenIds ids() const { return {sequence->items.ids().begin(), sequence->items.ids().end()}; }
    [[nodiscard]] SequenceStatus status() const { return sequence->status; }

    std::shared_ptr<detail::Sequence> sequence = std::make_shared<detail::Sequence>();
    std::unique_ptr<detail::TurnState> turn;
    std::vector<int> forced;  ///< The positions of the tokens that Answers gave.
    int earlier = 0;          ///< Its length before the turn's input.
  };

  void make(const Memories& memories) {
    sizes_ = {.pools = {{CacheLayers::all, 1, 0, memories.pages}},
              .states = memories.states,
              .longest = memories.pages * kPageTokens,
              .pages_per_slot = memories.pages,
              .max_running = memories.max_running,
              .logit_rows = std::max(memories.max_running, detail::kDraftingRows),
              .chunk_rows = std::max(memories.max_running, memories.chunk_rows),
              .busy_chunk_rows = memories.preset == nullptr ? 40 : 0,
              .gap_seconds = memories.gap_seconds};
    if (memories.preset != nullptr) sizes_.cost = cost_on_h100(memories.preset);
    steps.clear();
    ended_steps_ = 0;
    if (memories.window > 0) sizes_.pools.push_back({CacheLayers::windowed, 1, memories.window, memories.pages / 2});
    scheduler.emplace(sizes_, memories.share_prefixes);
    device_.emplace(sizes_);
  }

  void extend(Caller& caller, const TokenIds& input, const RequestOptions& options) {
    detail::Items items;
    for (const std::int32_t id : input) items.append(id);
    const ModelInfo model{.vocabulary = FakeDevice::kTokens, .context = 1 << 20};
    const std::size_t length = caller.sequence->items.size() + input.size();
    auto turn = std::make_unique<detail::TurnState>();
    caller.earlier = caller.sequence->items.size();
    scheduler->start(*caller.sequence, items, {options, length, {model, sizes_.longest, false}, 0}, *turn);
    caller.turn = std::move(turn);
    caller.forced.clear();
  }

  Caller& generate(const TokenIds& prompt, const RequestOptions& options, const Caller* original = nullptr) {
    Caller& caller = callers.emplace_back();
    if (original != nullptr) scheduler->clone(*original->sequence, *caller.sequence);
    extend(caller, prompt, options);
    return caller;
  }

  bool step() {
    submit();
    if (scheduler->oldest() == nullptr) return false;
    now += steps[ended_steps_++].seconds;
    if (scheduler->complete(device_->results(*scheduler->oldest()))) submit();
    return true;
  }

  void submit() {
    while (const detail::StepPlan* plan = scheduler->plan()) {
      device_->run(*plan);
      detail::StepLoad load;
      for (const detail::RowRange& range : plan->ranges) load = sizes_.cost.with(load, range.position, range.rows);
      steps.push_back({plan->rows, sizes_.cost.seconds(load)});
    }
  }

  /// Returns the estimated seconds until then.
  double step_until_finished(const Caller& caller) {
    const double began = now;
    while (!caller.sequence->has_finished() && step()) continue;
    return now - began;
  }

  /// Keeps so many requests unfinished beside `victim`, and returns the steps until that one has finished, up to 3000.
  int steps_among(const Caller& victim, std::size_t others, int prompt, const RequestOptions& options) {
    int count = 0;
    for (; !victim.sequence->has_finished() && count < 3000; ++count) {
      while (scheduler->statistics().requests <= others) generate(some_tokens(prompt, callers.size()), options);
      EXPECT_TRUE(step());
    }
    expect_right_tokens(victim);
    return count;
  }

  /// Steps until nothing is left, and returns the rows that were computed.
  std::uint64_t finish_all() {
    const std::uint64_t before = scheduler->statistics().rows;
    while (step()) continue;
    return scheduler->statistics().rows - before;
  }

  static void expect_right_tokens(const Caller& caller) {
    const TokenIds ids = caller.ids();
    for (int at = caller.sequence->options.prompt_length; at < std::ssize(ids); ++at) {
      if (std::ranges::count(caller.forced, at) > 0) continue;
      ASSERT_EQ(ids[at], FakeDevice::token_after(std::span(ids).first(at))) << "at " << at;
    }
    const detail::CheckedOptions& options = caller.sequence->options;
    int position = std::max(caller.earlier, 1);
    for (const Token& score : caller.turn->scores()) {
      ASSERT_EQ(score.id, ids.at(position));
      ASSERT_EQ(score.log_probability, FakeDevice::score_after(std::span(ids).first(position++)));
    }
    if (options.score_prompt && caller.turn->finish() == Finish::length) {
      EXPECT_EQ(position, options.prompt_length);
    }
  }

  /// Random calls of every kind. Returns how many tokens were made.
  int simulate(std::uint32_t seed, std::size_t crowd, int rounds);

  std::optional<detail::Scheduler> scheduler;
  std::list<Caller> callers;
  struct Step {
    int rows;
    double seconds;
  };
  std::vector<Step> steps;
  double now = 0;  ///< The estimated seconds of the steps that have completed.

 private:
  detail::Sizes sizes_;
  std::optional<FakeDevice> device_;
  std::size_t ended_steps_ = 0;
};

int Policy::simulate(std::uint32_t seed, std::size_t crowd, int rounds) {
  std::mt19937 random(seed);
  const auto below = [&](std::size_t bound) { return static_cast<int>(random() % bound); };
  const auto options = [&] {
    return RequestOptions{.max_tokens = below(40),
                          .presence_penalty = below(5) == 0 ? 1.0F : 0.0F,
                          .score_prompt = below(4) == 0,
                          .lock_step = static_cast<LockStep>(std::max(below(6) - 3, 0)),
                          .speculate = below(3) == 0 ? below(8) : 0,
                          .priority = below(2) * below(3)};
  };
  int tokens = 0;
  const auto attend = [&](Caller& caller, bool winds_down) {
    detail::Sequence& sequence = *caller.sequence;
    while (caller.turn->pop()) ++tokens;
    if (sequence.waits_for_answer() && below(3) > 0) {
      if (below(4) == 0) caller.forced.push_back(sequence.items.size());
      const bool forces = !caller.forced.empty() && caller.forced.back() == sequence.items.size();
      const Answer plain = below(2) == 0 ? Answer{} : Answer{.allowed = kAllowsAll};
      scheduler->answer(sequence, forces ? Answer{.token = below(FakeDevice::kTokens)} : plain);
    }
    if (!sequence.has_finished() && below(6) == 0) {
      const TokenIds right = continued(caller.ids(), below(6));
      TokenIds draft(right.begin() + sequence.items.size(), right.end());
      draft.resize(draft.size() + below(3));
      detail::Scheduler::propose(sequence, draft);
    }
    if (winds_down || below(sequence.has_finished() ? 3 : 40) > 0) return true;
    expect_right_tokens(caller);
    const int action = below(4);
    if (action == 0 || action == 1)
      scheduler->rewind(sequence, action * below(std::min(sequence.items.size(), 70) + 1));
    if (action == 0 || sequence.items.size() > 70) return action != 0;
    const TokenIds more = some_tokens(below(3) * below(8) + (sequence.items.size() == 0 ? 1 : 0), below(3));
    if (action != 2) extend(caller, more, options());
    if (action == 2 && callers.size() < crowd) generate(more, options(), &caller);
    return true;
  };

  for (int round = 0; (round < rounds || scheduler->statistics().requests > 0) && !HasFailure(); ++round) {
    if (round < rounds && callers.size() < crowd) {
      RequestOptions scoped = options();
      scoped.scope = std::string(below(2) * below(3), 's');
      generate(some_tokens(1 + below(70), below(3)), scoped);
    }
    const bool busy = step();
    const auto is_stuck = [](const Caller& each) {
      return !each.sequence->has_finished() && !each.sequence->waits_for_answer();
    };
    EXPECT_TRUE(busy || std::ranges::none_of(callers, is_stuck));
    if (round < rounds && below(200) == 0) scheduler->fail_queued(std::make_exception_ptr(DeviceError("Failed.")));
    callers.remove_if([&](Caller& caller) { return !attend(caller, round >= rounds); });
  }
  for (const Caller& caller : callers) {
    expect_right_tokens(caller);
    scheduler->rewind(*caller.sequence, 0);
  }
  callers.clear();
  EXPECT_EQ(scheduler->statistics().free_pages, scheduler->statistics().pages);
  EXPECT_EQ(scheduler->statistics().free_states, scheduler->statistics().states);
  return tokens;
}

TEST_F(Policy, ASequenceGoesThroughItsNamedStates) {
  make({.pages = 2, .max_running = 1});
  Caller& asking = generate({1}, {.max_tokens = 1, .lock_step = LockStep::logits});
  EXPECT_EQ(asking.status(), SequenceStatus::waiting);
  finish_all();
  EXPECT_EQ(asking.status(), SequenceStatus::running);

  const Caller& other = generate({2}, {.max_tokens = 3});
  step();
  EXPECT_EQ(asking.status(), SequenceStatus::paused);
  EXPECT_EQ(other.status(), SequenceStatus::running);
  scheduler->answer(*asking.sequence, {});
  finish_all();
  EXPECT_EQ(asking.status(), SequenceStatus::cached);
  EXPECT_EQ(asking.ids(), continued({1}, 1));

  generate(some_tokens(20, 1), {.max_tokens = 1});
  finish_all();
  EXPECT_EQ(asking.status(), SequenceStatus::idle);
}

TEST_F(Policy, EachRunningSequenceGetsARowAndTheOldestPromptTheRest) {
  make({});
  generate({1}, {});
  step();
  step();
  generate(some_tokens(100, 1), {});
  generate(some_tokens(100, 2), {});
  const detail::StepPlan& plan = *scheduler->plan();
  ASSERT_EQ(plan.ranges.size(), 2);
  EXPECT_EQ(plan.ranges[0].rows, 1);
  EXPECT_EQ(plan.ranges[0].follows, 0);
  EXPECT_EQ(plan.ranges[1].rows, 39);
  EXPECT_EQ(plan.logit_rows, 1);
}

TEST_F(Policy, PromptsAdvanceBesideMoreRunningSequencesThanABusyChunkHasRows) {
  make({.pages = 200, .max_running = 64});
  for (int i = 0; i < 50; ++i) generate({1}, {});
  step();
  step();
  generate(some_tokens(100, 1), {});
  const detail::StepPlan& plan = *scheduler->plan();
  EXPECT_EQ(plan.logit_rows, 50);
  EXPECT_EQ(plan.ranges.back().rows, 40 - 32);
}

TEST_F(Policy, AShortTurnPassesALongPromptWhoseChunksKeepToTheGap) {
  make({.pages = 1000, .max_running = 128, .chunk_rows = 2048, .preset = "smollm2-135m"});
  Caller& voice = generate(some_tokens(100, 1), {.max_tokens = 1});
  finish_all();
  generate(some_tokens(32, 2), {.max_tokens = 400});
  for (int i = 0; i < 4; ++i) step();

  const double began = now;
  const Caller& lengthy = generate(some_tokens(6000, 3), {.max_tokens = 1});
  step();
  extend(voice, some_tokens(20, 4), {.max_tokens = 1});
  EXPECT_LT(step_until_finished(voice), 4e-3);
  step_until_finished(lengthy);
  EXPECT_LT(now - began, 35e-3);
  EXPECT_LT(std::ranges::max(steps, {}, &Step::seconds).seconds, 7e-3);
  for (const Caller& caller : callers) expect_right_tokens(caller);
}

TEST_F(Policy, ALongPromptAloneTakesWholeChunksOneAtATime) {
  make({.pages = 400, .chunk_rows = 2048, .preset = "smollm2-135m"});
  const Caller& lengthy = generate(some_tokens(6000, 1), {.max_tokens = 1});
  step();
  // The second is queued at once, and the third is not.
  ASSERT_EQ(steps.size(), 2);
  submit();
  ASSERT_EQ(steps.size(), 2);
  step_until_finished(lengthy);
  ASSERT_EQ(steps.size(), 3);
  EXPECT_EQ(steps[1].rows, 2048);
}

TEST_F(Policy, AGapThatIsGivenIsKeptAsFarAsPromptsStillAdvance) {
  for (const double gap : {1e-3, 7e-3, 20e-3}) {
    make({.pages = 400, .chunk_rows = 2048, .preset = "qwen3-8b", .gap_seconds = gap});
    generate({1}, {});
    step();
    const std::size_t before = steps.size();
    step_until_finished(generate(some_tokens(1500, 1), {.max_tokens = 1}));
    for (const Step& each : std::span(steps).subspan(before, 2)) {
      EXPECT_TRUE(gap < 4e-3 ? each.rows == 1 + 16 : each.seconds <= gap && each.seconds > 0.8 * gap) << each.rows;
    }
  }
}

TEST_F(Policy, APromptCountsAsShortIfTheCacheHasMostOfIt) {
  make({});
  generate(some_tokens(300, 1), {.max_tokens = 1});
  finish_all();
  const Caller& fresh = generate(some_tokens(100, 2), {.max_tokens = 1});
  const Caller& known = generate(some_tokens(305, 1), {.max_tokens = 1});
  step();
  EXPECT_TRUE(known.sequence->has_finished());
  EXPECT_EQ(known.turn->statistics().cached_tokens, 288);
  EXPECT_EQ(fresh.turn->statistics().cached_tokens, 0);
  EXPECT_EQ(scheduler->statistics().cached_tokens, 288);
}

TEST_F(Policy, AHigherPriorityTakesTheRowsOfAShorterPrompt) {
  make({});
  const Caller& low = generate(some_tokens(10, 1), {.max_tokens = 1});
  const Caller& high = generate(some_tokens(10 * 64, 2), {.max_tokens = 1, .priority = 1});
  step_until_finished(high);
  EXPECT_FALSE(low.sequence->has_finished());
}

TEST_F(Policy, AHigherPriorityTakesTheSlotAndThePagesOfTheLastInStanding) {
  // Every row and every logit row of a step is owed.
  make({.pages = 64, .max_running = 64});
  for (int i = 0; i < 64; ++i) generate({1}, {.max_tokens = 12});
  step();
  const Caller& last = callers.back();
  const Caller& equal = generate({2}, {.max_tokens = 1});
  const Caller& high = generate({3}, {.max_tokens = 3, .priority = 1});
  step();
  EXPECT_EQ(high.status(), SequenceStatus::running);
  EXPECT_EQ(last.status(), SequenceStatus::waiting);
  EXPECT_EQ(equal.status(), SequenceStatus::waiting);
  const DecoderStatistics statistics = scheduler->statistics();
  EXPECT_EQ(statistics.running, 64);
  EXPECT_EQ(statistics.waiting, 2);
  EXPECT_EQ(statistics.preemptions, 1);
  EXPECT_EQ(statistics.pages_taken, 1);
  finish_all();
  EXPECT_EQ(last.ids(), continued({1}, 12));
}

TEST_F(Policy, NoLongPromptStarvesAmongShortOnes) {
  make({.pages = 200, .max_running = 8});
  // Each of its 10 chunks comes after it has been overtaken so often.
  const int most = 10 * (detail::kPatience + 1) + 2;
  EXPECT_LE(steps_among(generate(some_tokens(640, 1), {.max_tokens = 1}), 20, 16, {.max_tokens = 1}), most);
}

TEST_F(Policy, NoLowPriorityStarvesForRowsSlotsOrPages) {
  for (const Memories& memories : {Memories{}, {.max_running = 1}, {.pages = 10}, {.pages = 10, .states = 4}}) {
    for (const bool has_begun : {false, true}) {
      make(memories);
      const Caller& low = generate(some_tokens(130, 1), {.max_tokens = 30, .priority = -5});
      for (int i = 0; has_begun && i < 6; ++i) step();
      EXPECT_LT(steps_among(low, 10, 30, {.max_tokens = 8, .priority = 5}), 400);
      EXPECT_GE(std::ranges::count_if(callers, [](const Caller& each) { return each.sequence->has_finished(); }), 8);
      callers.clear();
    }
  }
}

TEST_F(Policy, OnlySequencesOfOneScopeSharePagesAndStates) {
  make({.states = 32});
  const auto rows_in = [&](const char* scope) {
    generate(some_tokens(33, 1), {.max_tokens = 1, .scope = scope});
    return finish_all();
  };
  EXPECT_EQ(rows_in("a"), 33);
  EXPECT_EQ(rows_in("b"), 33);
  EXPECT_EQ(rows_in("a"), 1);

  // What a fork or a later turn adds is the scope's too, though they do not name it.
  Caller& fork = generate(some_tokens(31, 2), {.max_tokens = 1}, &callers.front());
  finish_all();
  extend(fork, some_tokens(32, 3), {.max_tokens = 0});
  finish_all();
  generate(fork.ids(), {.max_tokens = 1});
  EXPECT_EQ(finish_all(), 98);
  generate(fork.ids(), {.max_tokens = 1, .scope = "a"});
  EXPECT_EQ(finish_all(), 98 - 96);
}

TEST_F(Policy, CountsThePrefixesThatItOverwrites) {
  make({.pages = 4});
  for (const std::uint32_t seed : {1, 2}) {
    const Caller& caller = generate(some_tokens(50, seed), {.max_tokens = 1});
    finish_all();
    scheduler->rewind(*caller.sequence, 0);
  }
  EXPECT_EQ(scheduler->statistics().evicted_pages, 3);
}

TEST_F(Policy, ExpectsAnAnswerOnlyWhileItsLogitsAreQueued) {
  make({});
  const Caller& asking = generate({1}, {.max_tokens = 2, .lock_step = LockStep::tokens});
  EXPECT_FALSE(scheduler->expects_answer());
  submit();
  EXPECT_TRUE(scheduler->expects_answer());
  scheduler->answer(*asking.sequence, {});
  EXPECT_FALSE(scheduler->expects_answer());
  step();
  EXPECT_TRUE(scheduler->expects_answer());
  step();
  EXPECT_FALSE(scheduler->expects_answer());
}

TEST_F(Policy, ARecurrentStateGoesBackOverAWrongDraftWithoutComputingAgain) {
  make({.states = 16});
  const TokenIds prompt = some_tokens(21, 1);
  const TokenIds all = continued(prompt, 6);
  const Caller& caller = generate(prompt, {.max_tokens = 6});
  detail::Scheduler::propose(*caller.sequence, TokenIds{all[21], all[22], (all[23] + 1) % FakeDevice::kTokens, 0});
  // The prompt, its first token with three drafted ones of which the first is right, and a row for each of the rest.
  EXPECT_EQ(finish_all(), 21 + 4 + 3);
  EXPECT_EQ(caller.ids(), all);
  EXPECT_EQ(scheduler->statistics().accepted, 1);
}

TEST_F(Policy, WithARecurrentStateTheNextTurnPaysOnlyForItsNewTokens) {
  make({.states = 8});
  Caller& chat = generate(some_tokens(37, 1), {.max_tokens = 100});
  EXPECT_EQ(finish_all(), 136);
  extend(chat, some_tokens(5, 2), {.max_tokens = 1});
  EXPECT_EQ(finish_all(), 1 + 5);
  generate({}, {.max_tokens = 1}, &chat);
  EXPECT_EQ(finish_all(), 1);

  // Another request starts at the end of the last full page, and so does a rewind into the first answer.
  generate(chat.ids(), {.max_tokens = 1});
  EXPECT_EQ(finish_all(), 143 - 128);
  scheduler->rewind(*chat.sequence, 45);
  extend(chat, {}, {.max_tokens = 1});
  EXPECT_EQ(finish_all(), 45 - 32);
  for (const Caller& caller : callers) expect_right_tokens(caller);
}

TEST_F(Policy, ARecurrentStateIsKeptWhereTwoPromptsPart) {
  make({.states = 32});
  const auto rows_for_question = [&](int question) {
    TokenIds prompt = some_tokens(48, 1);
    prompt.insert(prompt.end(), 40, question);
    generate(prompt, {.max_tokens = 1});
    return finish_all();
  };
  EXPECT_EQ(rows_for_question(0), 88);
  EXPECT_EQ(rows_for_question(1), 88);
  EXPECT_EQ(rows_for_question(2), 40);
}

TEST_F(Policy, EveryRowReadsItsOwnPastWhateverHappens) {
  const std::array<Memories, 10> cases{{{.pages = 9},
                                        {.pages = 40, .window = 20, .max_running = 8},
                                        {.pages = 9, .states = 3},
                                        {.pages = 60, .states = 7, .max_running = 8},
                                        {.pages = 20, .states = 60, .max_running = 8},
                                        {.pages = 30, .states = 20, .window = 7, .share_prefixes = false},
                                        {.pages = 30, .states = 20, .window = 33},
                                        {.pages = 30, .max_running = 2, .preset = "qwen3-8b", .gap_seconds = 1e-3},
                                        {.pages = 30, .states = 20, .chunk_rows = 512, .preset = "qwen3-8b"},
                                        {.pages = 200, .states = 150, .max_running = 48}}};
  for (std::uint32_t seed = 0; seed < 2 * cases.size() && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Memories& memories = cases[seed % cases.size()];
    make(memories);
    EXPECT_GT(simulate(seed, 2 * memories.max_running, 400), 100);
  }
}

}  // namespace
}  // namespace everkernel::test
