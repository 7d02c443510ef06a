// The KV cache's formats, and the pages of layers that have a sliding window.
#include <cmath>

#include "runtime/decode/sizes.hpp"
#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_DECODER_SUITE(Cache);

constexpr int kWindow = 20;
const RequestOptions kSomeTokens{.max_tokens = 8, .keep_logits = true};

std::size_t held_pages(const Decoder& decoder) { return decoder.statistics().pages - decoder.statistics().free_pages; }

TEST_P(Cache, ForksAndPrefixesWorkWithAnyPageSizeAndType) {
  std::vector<CacheFormat> formats{{48, KvType::fp8}};
  // On the GPU each is a kernel of its own.
  if (!on_gpu()) formats.insert(formats.end(), {{32, KvType::int8}, {128, KvType::fp16}});
  for (const CacheFormat& format : formats) {
    Decoder decoder = make_decoder({.cache_tokens = 500, .cache_format = format});
    EXPECT_EQ(decoder.statistics().pages, 499 / format.page_tokens + 1);
    const Ids prompt = random_ids(140);
    Request first = decoder.generate(prompt, {.max_tokens = 0});
    first.wait();
    EXPECT_TRUE(as_if_alone(join(prompt, {1}), kSomeTokens, read_all(first.fork({1}, kSomeTokens))));

    const std::uint64_t before = decoder.statistics().rows;
    EXPECT_TRUE(as_if_alone(prompt, kSomeTokens, read_all(decoder.generate(prompt, kSomeTokens))));
    EXPECT_EQ(decoder.statistics().rows - before, 140 % format.page_tokens + 7);
  }
}

TEST_P(Cache, ASlidingModelOutgrowsAPoolThatHoldsItsWindow) {
  load_with_windows({}, kWindow, {true, true});
  EXPECT_EQ(make_decoder({.cache_tokens = 32}).max_length(), 32);
  Decoder decoder = make_decoder({.cache_tokens = 48});
  EXPECT_EQ(decoder.max_length(), 256);

  const RequestOptions options{.temperature = 1, .seed = 0, .keep_logits = true, .speculate = 3};
  const auto tokens = read_all(decoder.generate(random_ids(150), options));
  EXPECT_EQ(tokens.size(), 106);
  EXPECT_TRUE(as_if_alone(random_ids(150), options, tokens));
  EXPECT_EQ(decoder.statistics().pages_taken, 0);
}

// The long contexts are split, and since the layers differ, one row's partials go where another's have just been.
TEST_P(Cache, RowsOfUnequalLengthShareTheScratchOfMixedLayers) {
  load_with_windows({.layers = 5, .context = 1100}, 600, {true, false, true, false, false});
  Decoder decoder = make_decoder({.cache_tokens = 4096});
  const RequestOptions options{.max_tokens = 24, .keep_logits = true};
  const std::vector prompts{random_ids(1050, 1050), random_ids(40, 40), random_ids(530, 530), random_ids(800, 800)};
  std::vector<Request> requests;
  requests.reserve(prompts.size());
  // With the prompts cached, all decode from the same step on.
  for (const Ids& prompt : prompts) decoder.generate(prompt, {.max_tokens = 0}).wait();
  for (const Ids& prompt : prompts) requests.push_back(decoder.generate(prompt, options));
  for (std::size_t i = 0; i < prompts.size(); ++i) EXPECT_TRUE(as_if_alone(prompts[i], options, read_all(requests[i])));
}

TEST_P(Cache, OnlyTheSlidingLayersOfAMixedModelGiveUpOldPages) {
  load_with_windows({}, kWindow, {true, false});
  Decoder decoder = make_decoder({.cache_tokens = 208});
  EXPECT_EQ(decoder.max_length(), 208);
  const Request request = decoder.generate(random_ids(190), kSomeTokens);
  EXPECT_TRUE(as_if_alone(random_ids(190), kSomeTokens, read_all(request)));
  // 197 positions, of which the next row sees those from 178 on.
  EXPECT_EQ(held_pages(decoder), 13 + 2);
}

TEST_P(Cache, ARewindFindsReleasedPagesAgainOrComputesThem) {
  load_with_windows({}, kWindow, {true, false});
  for (const bool reused : {false, true}) {
    Decoder decoder = make_decoder({.cache_tokens = 352, .share_prefixes = false});
    Request request = decoder.generate(random_ids(200), {.max_tokens = 0});
    request.wait();
    request.rewind(100);
    if (reused) decoder.generate(random_ids(240, 2), {.max_tokens = 0}).wait();
    const std::uint64_t before = decoder.statistics().rows;
    request.extend({}, kSomeTokens);
    EXPECT_TRUE(as_if_alone(random_ids(100), kSomeTokens, read_all(request)));
    EXPECT_EQ(decoder.statistics().rows - before, (reused ? 100 : 4) + 7);
  }
}

TEST_P(Cache, APrefixNeedsOnlyItsLastWindowOfTheSlidingLayers) {
  load_with_windows({.context = 2400}, kWindow, {false, true});
  Decoder decoder = make_decoder({.cache_tokens = 4800, .chunk_tokens = 128});
  ASSERT_LT(decoder.statistics().pages, 300 + 2300 / kPageTokens);
  const Ids prompt = random_ids(2300);
  read_all(decoder.generate(prompt, kSomeTokens));
  const auto rows_for = [&](const Ids& ids) {
    const std::uint64_t before = decoder.statistics().rows;
    EXPECT_TRUE(as_if_alone(ids, kSomeTokens, read_all(decoder.generate(ids, kSomeTokens))));
    return decoder.statistics().rows - before - 7;
  };
  EXPECT_EQ(rows_for(prompt), 2300 % kPageTokens);
  // The sliding layers' first pages have been used again by now.
  EXPECT_EQ(rows_for(random_ids(100)), 100);
}

TEST_P(Cache, TakesAThirdOfTheFreeMemoryOrWhatTheRunningRequestsCanUse) {
  const std::size_t page = model->cache_bytes(1);
  const auto pages = [&](DecoderOptions options, std::size_t free_pages) {
    options.max_running = 10;
    return detail::choose_sizes(*model, options, free_pages * page + page / 2).pools.front().pages;
  };
  EXPECT_EQ(pages({}, 300), 100);
  EXPECT_EQ(pages({.cache_share = 0.5}, 300), 150);
  EXPECT_EQ(pages({}, 3000), 10 * 256 / kPageTokens);
  EXPECT_EQ(pages({.cache_tokens = 16000}, 300), 1000);
  EXPECT_EQ(make_decoder({.max_running = 3}).statistics().pages, 3 * 256 / kPageTokens);
  for (const double share : {0.0, 1.0, double{NAN}}) {
    EXPECT_THAT([&] { make_decoder({.cache_share = share}); }, refuses<InvalidArgument>("cache_share"));
  }
}

TEST_P(Cache, StatesTakeHalfOfTheMemoryOrWhatFewerPagesLeave) {
  model = load(model->runtime(), {.layers = 2, .delta_nets = {0}});
  const std::size_t state = model->info().state_bytes;
  const auto states = [&](std::size_t cache_tokens) {
    const DecoderOptions options{.max_running = 32, .cache_tokens = cache_tokens, .cache_share = 0.5};
    return detail::choose_sizes(*model, options, 200 * state).states;
  };
  ASSERT_LT(model->cache_bytes(1), state);
  EXPECT_EQ(states(0), 50);
  EXPECT_EQ(states(kPageTokens), 99);
  EXPECT_EQ(states(1 << 20), 50);
}

TEST_P(Cache, AModelWithoutAttentionHasOnlyRecurrentStates) {
  model = load(model->runtime(), {.layers = 2, .convolutions = {0, 1}});
  Decoder decoder = make_decoder();
  Request first = decoder.generate(random_ids(40), kSomeTokens);
  EXPECT_TRUE(as_if_alone(random_ids(40), kSomeTokens, read_all(first)));
  EXPECT_TRUE(as_if_alone(first.tokens(), kSomeTokens, read_all(first.fork({}, kSomeTokens))));
  EXPECT_EQ(decoder.statistics().rows, 40 + 7 + 8);
  EXPECT_THAT([&] { make_decoder({.cache_states = 2}); }, refuses<InvalidArgument>("cache_states is 2"));
}

}  // namespace
}  // namespace everkernel::test
