// What decoding costs besides its steps: launches, driver calls, allocations, spills; and what a lack of memory does.
#include "tests/runtime/decode/allocations.hpp"
#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;

class Steady : public DecoderTest {
 protected:
  void SetUp() override {
    DecoderTest::SetUp();
    if (IsSkipped()) return;
    // So that a busy machine, which may leave this thread waiting, does not make the kernel park.
    RuntimeOptions patient = options(on_gpu() ? 0 : 2);
    patient.idle_time = patient.longest_stay = 60s;
    model = load(Runtime(patient));
  }
};
EVERKERNEL_INSTANTIATE_DECODER_SUITE(Steady);

TEST_P(Steady, OneLaunchMakes128TokensAndTwoRunsGiveTheSameBits) {
  Decoder decoder = make_decoder({.share_prefixes = false});
  Runtime runtime = model->runtime();
  const RequestOptions options{.max_tokens = 128, .temperature = 0.8F, .top_p = 0.9F, .seed = 0, .keep_logits = true};
  const auto first = read_all(decoder.generate(random_ids(32), options));

  runtime.park();
  const Statistics before = runtime.statistics();
  const auto second = read_all(decoder.generate(random_ids(32), options));
  EXPECT_EQ(runtime.statistics().launches - before.launches, 1);
  EXPECT_EQ(runtime.statistics().kernel_builds, before.kernel_builds);

  ASSERT_EQ(second.size(), 128);
  EXPECT_EQ(ids_of(first), ids_of(second));
  for (std::size_t i = 0; i < 128; ++i) ASSERT_EQ(first[i].logits, second[i].logits);
}

TEST_P(Steady, TwoModelsShareOneLaunchAndKeepTheirOwnTokens) {
  Runtime runtime = model->runtime();
  Decoder one = make_decoder({.share_prefixes = false});
  Decoder other(load(runtime, {.seed = 2}), {.final_hidden = true});
  const Ids one_alone = ids_of(read_all(one.generate({1}, {.max_tokens = 20})));
  const Ids other_alone = ids_of(read_all(other.generate({1}, {.max_tokens = 20})));
  ASSERT_NE(one_alone, other_alone);

  runtime.park();
  const std::uint64_t launches = runtime.statistics().launches;
  Request first = one.generate({1}, {.max_tokens = 20});
  Request second = other.generate({1}, {.max_tokens = 20});
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(first.next().value().id, one_alone[i]);
    EXPECT_EQ(second.next().value().id, other_alone[i]);
  }
  EXPECT_EQ(runtime.statistics().launches - launches, 1);
}

TEST_P(Steady, ATokenTakesNoAllocationAndNoDriverCall) {
  const Mask mask = mask_of(random_ids(3));
  for (const LockStep mode : {LockStep::off, LockStep::tokens, LockStep::logits}) {
    Decoder decoder = make_decoder();
    const std::size_t at_start = allocations();
    const RequestOptions options{
        .temperature = 1, .repetition_penalty = 2, .seed = 0, .allowed = mask, .lock_step = mode, .speculate = 4};
    Request request = decoder.generate(random_ids(5), options);
    ASSERT_GT(allocations(), at_start);
    const auto decode = [&](int tokens) {
      for (int i = 0; i < tokens; ++i) {
        if (mode != LockStep::off && request.wait()) request.resume({.allowed = mask});
        request.next().value();
      }
    };
    decode(30);
    const Request prompt = decoder.generate(random_ids(200), {.max_tokens = 1, .priority = -1, .scope = "s"});

    const std::uint64_t driver_calls = model->runtime().statistics().driver_calls;
    const std::size_t before = allocations();
    decode(200);
    EXPECT_EQ(allocations(), before);
    EXPECT_GT(decoder.statistics().accepted, 0);
    EXPECT_EQ(model->runtime().statistics().driver_calls, driver_calls);
  }
}

TEST_P(Steady, NeitherDoesTakingASlotOrServingOneThatIsOverdue) {
  Decoder decoder = make_decoder({.max_running = 1, .cache_tokens = 2 * kPageTokens});
  Request low = decoder.generate(random_ids(17), {.max_tokens = 12});
  low.next();
  std::vector<Request> high;
  high.reserve(12);
  for (int i = 0; i < 12; ++i) high.push_back(decoder.generate({i}, {.max_tokens = 1, .priority = 1}));

  const std::size_t before = allocations();
  while (low.next()) continue;
  EXPECT_EQ(allocations(), before);
  EXPECT_EQ(decoder.statistics().preemptions, 1);
  EXPECT_GT(decoder.statistics().pages_taken, 0);
  EXPECT_FALSE(high.back().finish());
}

TEST_P(Steady, NoFailedAllocationLosesARequest) {
  Decoder decoder = make_decoder();
  const Ids prompt = join({-1}, random_ids(20));
  const Input input = input_of(prompt);
  const Mask mask = mask_of({3, 4});
  const RequestOptions options{.max_tokens = 30,
                               .temperature = 1,
                               .seed = 0,
                               .allowed = mask,
                               .top_count = 2,
                               .keep_logits = true,
                               .speculate = 3};
  RequestOptions in_lock_step = options;
  in_lock_step.lock_step = LockStep::tokens;
  const Input nothing;
  const Ids draft(20, 3);

  // Each call meets a failure at its first allocation, then at its second, and so on until it gets through.
  int failures = 0;
  const auto insist = [&](const auto& call) {
    for (std::size_t allowed = 0;; ++allowed, ++failures) {
      try {
        const AllocationLimit limit(allowed);
        return call();
      } catch (const std::bad_alloc&) {
        continue;
      }
    }
  };
  Request running = insist([&] { return decoder.generate(input, options); });
  Request fork = insist([&] { return running.fork(nothing, options); });
  insist([&] { fork.extend(nothing, in_lock_step); });
  insist([&] { running.propose(draft); });
  // A launch makes the CPU executor's threads, which it cannot do without.
  decoder.step();
  while (insist([&] { return fork.wait(); })) insist([&] { fork.resume({.allowed = mask}); });
  insist([&] { return running.wait(); });

  EXPECT_GT(failures, 100);
  for (const Request& request : {running, fork}) {
    const auto tokens = read_all(request);
    EXPECT_EQ(tokens.size(), 30);
    EXPECT_TRUE(as_if_alone(prompt, options, tokens));
  }
  running.rewind(0);
  fork.rewind(0);
  EXPECT_EQ(decoder.statistics().free_pages, decoder.statistics().pages);
}

TEST_P(Steady, ADecoderThatDoesNotFitLeavesTheRunningOneAlone) {
  Decoder decoder = make_decoder();
  const RequestOptions options{.max_tokens = 20, .keep_logits = true};
  const Request running = decoder.generate({1, 2}, options);
  decoder.step();
  const Model deep = load(model->runtime(), {.layers = 64});
  EXPECT_THAT([&] { Decoder(deep, {.cache_tokens = 1 << 30}); }, refuses<OutOfMemory>("KV cache of 1073741824"));
  const auto tokens = read_all(running);
  EXPECT_EQ(tokens.size(), 20);
  EXPECT_TRUE(as_if_alone({1, 2}, options, tokens));
}

TEST(DecoderKernel, CompilesWithoutSpillsOrStack) {
  const Runtime runtime = compiling_runtime();
  const Decoder decoder(Model::load(runtime, TinyCheckpoint().folder()));
  const KernelReport report = runtime.kernel_report();
  EXPECT_GT(report.registers, 0);
  EXPECT_EQ(report.spill_bytes, 0) << report.log;
  EXPECT_EQ(report.stack_bytes, 0) << report.log;
}

}  // namespace
}  // namespace everkernel::test
