// Prompts in chunks: how many steps they take, and what shares a step with them.
#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_DECODER_SUITE(Chunks);

const RequestOptions kFirstToken{.max_tokens = 1, .keep_logits = true, .keep_hidden = true};

TEST_P(Chunks, APromptTakesOneStepForEachChunk) {
  model = load(model->runtime(), {.context = 1300});
  Decoder decoder = make_decoder({.share_prefixes = false, .chunk_tokens = 600});
  for (const int length : {32, 33, 128, 129, 513, 600, 601, 1300}) {
    const std::uint64_t before = decoder.statistics().steps;
    const Ids prompt = random_ids(length, length);
    EXPECT_TRUE(as_if_alone(prompt, kFirstToken, read_all(decoder.generate(prompt, kFirstToken))));
    EXPECT_EQ(decoder.statistics().steps - before, (length + 599) / 600) << length;
  }
}

TEST_P(Chunks, AreSmallerWhileAnotherRequestDecodes) {
  Decoder decoder = make_decoder({.chunk_tokens = 256, .busy_chunk_tokens = 41});
  Request decoding = decoder.generate({2});
  decoding.next();
  const Request prompt = decoder.generate(random_ids(200), kFirstToken);
  const std::size_t before = decoding.length();
  while (!prompt.finish()) decoder.step();
  // One step was queued already, and five have 40 rows for the prompt.
  EXPECT_EQ(decoding.length() - before, 1 + 5);
  EXPECT_TRUE(as_if_alone(random_ids(200), kFirstToken, read_all(prompt)));
}

TEST_P(Chunks, ManyPromptsOfIdsAndEmbeddingsEndInOneStep) {
  Decoder decoder = make_decoder({.chunk_tokens = 256});
  const auto prompt = [](int i) { return join(join({-1 - i, -2}, random_ids(i % 7, i)), Ids(i % 3, -5)); };
  for (const int count : {3, 8, 9, 32}) {
    const std::uint64_t before = decoder.statistics().steps;
    std::vector<Request> requests;
    requests.reserve(count);
    for (int i = 0; i < count; ++i) requests.push_back(decoder.generate(input_of(prompt(i)), kFirstToken));
    for (int i = 0; i < count; ++i) EXPECT_TRUE(as_if_alone(prompt(i), kFirstToken, read_all(requests[i])));
    EXPECT_EQ(decoder.statistics().steps - before, 1);
  }
}

TEST_P(Chunks, SizesOutOfRangeAreRefusedByName) {
  EXPECT_THAT([&] { make_decoder({.chunk_tokens = 31}); }, refuses<InvalidArgument>("chunk_tokens is 31"));
  EXPECT_THAT([&] { make_decoder({.chunk_tokens = 8193}); }, refuses<InvalidArgument>("chunk_tokens is 8193"));
  EXPECT_THAT([&] { make_decoder({.busy_chunk_tokens = 31}); }, refuses<InvalidArgument>("busy_chunk_tokens is 31"));
  using namespace std::chrono_literals;
  EXPECT_THAT([&] { make_decoder({.token_gap = 0ms}); }, refuses<InvalidArgument>("token_gap"));
  EXPECT_THAT([&] { make_decoder({.busy_chunk_tokens = 64, .token_gap = 5ms}); }, refuses<InvalidArgument>("only one"));
  for (const int tokens : {0, 24, 256}) {
    EXPECT_THAT([&] { make_decoder({.cache_format = {tokens}}); }, refuses<InvalidArgument>("page_tokens"));
  }
}

}  // namespace
}  // namespace everkernel::test
