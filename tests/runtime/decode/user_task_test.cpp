// A task of the user's between the logits and the sampler, and what happens when it fails its command.
#include <future>

#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;

EVERKERNEL_DECODER_SUITE(BeforeSampling);

struct CountArguments {
  In<LogitsRow> rows;
  InOut<float> logits;
};

// With the tag 1 a request hangs. With a larger one it counts on from its last token, in steps of the tag.
constexpr const char* kCountSource = R"(
#include <everkernel/logits_row.hpp>
#include <everkernel/streaming.cuh>

struct Count {
  struct Arguments {
    everkernel::In<everkernel::LogitsRow> rows;
    everkernel::InOut<float> logits;
  };

  static __device__ void run(const Arguments& arguments, everkernel::StreamingTile& tile) {
    const everkernel::LogitsRow row = arguments.rows[tile.index];
    if (row.position < 0 || row.tag == 0) return;
    if (row.tag == 1) tile.wait_until([] { return false; });
    if (threadIdx.x == 0) arguments.logits[tile.index * 101 + (row.previous_token + int(row.tag)) % 101] = 1000;
  }
};
)";

/// Nothing can stop a tile on the CPU, so there one that hangs waits for `may_end`.
auto adding_count(const std::shared_future<void>& may_end = {}) {
  const auto on_cpu = [may_end](const CountArguments& arguments, Tile tile) {
    const LogitsRow row = arguments.rows[tile.index];
    if (row.position < 0 || row.tag == 0) return;
    if (row.tag == 1) may_end.wait_for(60s);
    arguments.logits[tile.index * kVocabulary + (row.previous_token + row.tag) % kVocabulary] = 1000;
  };
  return [on_cpu](Graph& graph, const StepLogits& step) {
    const TaskType<CountArguments> count({.name = "Count",
                                          .source = kCountSource,
                                          .scope = Scope::streaming,
                                          .tiles = [](const CountArguments& task, int) { return task.rows.size(); },
                                          .cpu = on_cpu,
                                          .identity = "Count"});
    graph.add(count, {.rows = step.rows, .logits = step.logits});
  };
}

TEST_P(BeforeSampling, ATaskKnowsEachRowsRequestAndChangesItsLogits) {
  Decoder decoder = make_decoder({.before_sampling = adding_count()});
  const RequestOptions untouched{.max_tokens = 4, .keep_logits = true};
  const Request twos = decoder.generate(join(random_ids(40), {10}), {.max_tokens = 4, .tag = 2});
  const Request plain = decoder.generate({10}, untouched);
  const Request fives = decoder.generate({10}, {.max_tokens = 6, .tag = 5});
  EXPECT_EQ(ids_of(read_all(twos)), Ids({12, 14, 16, 18}));
  EXPECT_EQ(ids_of(read_all(fives)), Ids({15, 20, 25, 30, 35, 40}));
  EXPECT_TRUE(as_if_alone({10}, untouched, read_all(plain)));
}

TEST_P(BeforeSampling, ItIsAskedOnceForEachRowCountAndSeesDraftedRowsToo) {
  std::vector<std::size_t> counts;
  Decoder decoder = make_decoder({.before_sampling = [&](Graph& graph, const StepLogits& step) {
    counts.push_back(step.rows.size());
    adding_count()(graph, step);
  }});
  EXPECT_EQ(counts, (std::vector<std::size_t>{1, 8, 16, 32}));

  Request request = decoder.generate({10}, {.max_tokens = 4, .tag = 2});
  request.propose(Ids{12, 14, 16});
  EXPECT_EQ(ids_of(read_all(request)), Ids({12, 14, 16, 18}));
  EXPECT_EQ(decoder.statistics().steps, 1);
}

TEST_P(BeforeSampling, AFailedCommandFailsItsRequestsAndTheDecoderGoesOn) {
  RuntimeOptions impatient = options(on_gpu() ? 0 : 2);
  impatient.deadline = 500ms;
  model = load(Runtime(impatient));
  std::promise<void> timed_out;
  Decoder decoder = make_decoder({.before_sampling = adding_count(timed_out.get_future())});

  const RequestOptions options{.max_tokens = 5, .keep_logits = true};
  RequestOptions in_lock_step = options;
  in_lock_step.lock_step = LockStep::tokens;
  Request bystander = decoder.generate(random_ids(20, 2), in_lock_step);
  while (decoder.step()) continue;

  Request hanging = decoder.generate(random_ids(20), {.max_tokens = 1, .tag = 1});
  EXPECT_THROW(hanging.next(), Timeout);
  EXPECT_EQ(hanging.finish(), Finish::failed);
  timed_out.set_value();

  while (bystander.wait()) bystander.resume();
  EXPECT_EQ(bystander.length(), 25);
  EXPECT_TRUE(as_if_alone(random_ids(20, 2), options, read_all(bystander)));
  hanging.extend({}, options);
  EXPECT_TRUE(as_if_alone(random_ids(20), options, read_all(hanging)));
  EXPECT_EQ(hanging.finish(), Finish::length);
}

}  // namespace
}  // namespace everkernel::test
