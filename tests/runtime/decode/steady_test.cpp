// What decoding costs besides its steps: launches, driver calls, allocations, spills.
#include <cstdlib>

#include "tests/runtime/decode/fixture.hpp"

namespace {
thread_local std::size_t allocations = 0;
}

// A sanitizer has its own operator new, whose checks are worth more there than this count.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(__clang__)
constexpr bool kCountsAllocations = false;
#else
constexpr bool kCountsAllocations = true;

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<std::size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
#endif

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
    model = Model::load(Runtime(patient), TinyCheckpoint().folder());
  }
};
INSTANTIATE_TEST_SUITE_P(On, Steady, ::testing::Values(Device::cpu, Device::gpu),
                         [](const auto& info) { return info.param == Device::gpu ? "gpu" : "cpu"; });

TEST_P(Steady, OneLaunchMakes128TokensAndTwoRunsGiveTheSameBits) {
  Decoder decoder = make_decoder({.share_prefixes = false});
  Runtime runtime = model->runtime();
  const RequestOptions options{.max_tokens = 128, .temperature = 0.8F, .top_p = 0.9F, .keep_logits = true};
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
  Decoder other(Model::load(runtime, TinyCheckpoint({.seed = 2}).folder()), {.final_hidden = true});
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
  const Mask mask = mask_of(random_ids(50));
  for (const LockStep mode : {LockStep::off, LockStep::tokens, LockStep::logits}) {
    Decoder decoder = make_decoder();
    const std::size_t at_start = allocations;
    Request request = decoder.generate(random_ids(5), {.temperature = 1, .repetition_penalty = 2, .lock_step = mode});
    ASSERT_EQ(allocations > at_start, kCountsAllocations);
    const auto decode = [&](int tokens) {
      for (int i = 0; i < tokens; ++i) {
        if (mode != LockStep::off && request.wait()) request.resume({.allowed = mask});
        request.next().value();
      }
    };
    decode(3);

    const std::uint64_t driver_calls = model->runtime().statistics().driver_calls;
    const std::size_t before = allocations;
    decode(200);
    EXPECT_EQ(allocations, before);
    EXPECT_EQ(model->runtime().statistics().driver_calls, driver_calls);
  }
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
