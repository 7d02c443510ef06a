// The log-probabilities of a prompt. tests/python/test_scores_oracle.py holds them against transformers.
#include <limits>

#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_DECODER_SUITE(Scores);

TEST_P(Scores, TakeTheStepsOfAPlainPromptAndNoNewKernel) {
  Decoder decoder = make_decoder({.chunk_tokens = 128});
  const Ids prompt = random_ids(150);
  const std::uint64_t builds = model->runtime().statistics().kernel_builds;
  read_all(decoder.generate(prompt, {.max_tokens = 0}));
  const RequestOptions options{.max_tokens = 2, .top_count = 2, .keep_logits = true, .score_prompt = true};
  const Request request = decoder.generate(prompt, options);
  EXPECT_TRUE(as_if_alone(prompt, options, read_all(request)));
  EXPECT_TRUE(scored_as_if_alone(prompt, 0, options, request.prompt_scores()));
  EXPECT_EQ(request.statistics().cached_tokens, 0);
  EXPECT_EQ(decoder.statistics().steps, 2 + 2 + 1);
  EXPECT_EQ(model->runtime().statistics().kernel_builds, builds);
}

TEST_P(Scores, AreOfTheTurnsOwnInputInStepsOfEveryWidth) {
  Decoder decoder = make_decoder();
  const RequestOptions options{.max_tokens = 0, .score_prompt = true};
  Ids items{5};
  Request request = decoder.generate(items, options);
  request.wait();
  EXPECT_THAT(request.prompt_scores(), ::testing::IsEmpty());
  for (const Ids& more : {Ids{1}, Ids{2, -1, 3}, random_ids(12), random_ids(30), random_ids(40), Ids{}}) {
    const std::size_t earlier = items.size();
    items = join(items, more);
    request.extend(input_of(more), options);
    request.wait();
    EXPECT_EQ(request.statistics().cached_tokens, earlier - 1);
    EXPECT_TRUE(scored_as_if_alone(items, earlier, options, request.prompt_scores()));
  }
}

TEST_P(Scores, DoNotSpoilTheLogitsThatAnotherRequestWaitsWith) {
  Decoder decoder = make_decoder();
  const RequestOptions options{.max_tokens = 1, .keep_logits = true, .lock_step = LockStep::logits};
  Request asking = decoder.generate({1}, options);
  const Request scored = decoder.generate(random_ids(20), {.max_tokens = 0, .score_prompt = true});
  ASSERT_TRUE(asking.wait());
  const Mask mask(mask_words(kVocabulary), ~0U);
  asking.resume({.allowed = mask});
  EXPECT_TRUE(as_if_alone({1}, options, read_all(asking), {{.allowed = mask}}));
}

TEST_P(Scores, ComeBeforeATokenThatTheCallerGivesAtOnce) {
  Decoder decoder = make_decoder();
  const RequestOptions options{.max_tokens = 1, .score_prompt = true, .lock_step = LockStep::tokens};
  Request request = decoder.generate({1, 2, 3}, options);
  request.resume({.token = 7});
  EXPECT_EQ(request.next().value().id, 7);
  EXPECT_TRUE(scored_as_if_alone({1, 2, 3}, 0, options, request.prompt_scores()));
}

TEST_P(Scores, ARowWithoutOneFailsItsRequestAlone) {
  Decoder decoder = make_decoder();
  const std::vector<float> row(model->info().hidden, std::numeric_limits<float>::quiet_NaN());
  Request broken =
      decoder.generate(Input{1, 2}.add_embeddings(row).add_ids(Ids{3}), {.max_tokens = 0, .score_prompt = true});
  Request sound = decoder.generate({1, 2, 3}, {.max_tokens = 0, .score_prompt = true});
  EXPECT_THAT([&] { broken.wait(); }, refuses<Error>("cannot be scored"));
  EXPECT_FALSE(sound.wait());
  EXPECT_TRUE(scored_as_if_alone({1, 2, 3}, 0, {}, sound.prompt_scores()));
}

}  // namespace
}  // namespace everkernel::test
