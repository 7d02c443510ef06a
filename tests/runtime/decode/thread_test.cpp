// The Decoder's own threads, and the Watcher.
#include <everkernel/watcher.hpp>

#include <poll.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>

#include "runtime/graph/private.hpp"
#include "tests/runtime/decode/fixture.hpp"
#include "tests/runtime/executor/child.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_DECODER_SUITE(OwnThread);

bool becomes_readable(const Watcher& watcher, int milliseconds = 120'000) {
  pollfd wanted{watcher.descriptor(), POLLIN, 0};
  return poll(&wanted, 1, milliseconds) == 1;
}

TEST_P(OwnThread, OneWatcherServesTokensQuestionsAndEnds) {
  Decoder decoder = make_decoder({.max_running = 3});
  decoder.start_thread();
  struct Reader {
    RequestOptions options;
    Request request;
    std::vector<Token> tokens{};
    std::vector<Answer> answers{};
  };
  const Mask mask = mask_of(random_ids(10));
  Watcher watcher;
  std::vector<Reader> readers;
  for (int i = 0; i < 6; ++i) {
    const RequestOptions options{.max_tokens = 4, .keep_logits = true, .lock_step = static_cast<LockStep>(i % 3)};
    readers.push_back({options, decoder.generate(random_ids(3, i), options)});
    watcher.add(readers.back().request.turn(), i);
  }

  for (std::size_t unfinished = readers.size(); unfinished > 0;) {
    ASSERT_TRUE(becomes_readable(watcher));
    const std::uint64_t key = watcher.take().value();
    Reader& reader = readers.at(key);
    ASSERT_TRUE(reader.request.turn().ready());
    const bool finished = reader.request.finish().has_value();
    const bool asks = reader.request.waiting();
    while (auto token = reader.request.poll()) reader.tokens.push_back(std::move(*token));
    if (asks) reader.request.resume(reader.answers.emplace_back(Answer{.allowed = mask}));
    if (finished) --unfinished;
    if (!finished) watcher.add(reader.request.turn(), key);
  }
  EXPECT_FALSE(becomes_readable(watcher, 0));
  EXPECT_FALSE(decoder.step());
  for (int i = 0; const Reader& reader : readers) {
    EXPECT_EQ(reader.tokens.size(), 4);
    EXPECT_TRUE(as_if_alone(random_ids(3, i++), reader.options, reader.tokens, reader.answers));
  }
}

TEST_P(OwnThread, AWatcherTellsOfACancelAndMayGoFirst) {
  Decoder decoder = make_decoder();
  Request request = decoder.generate({1});
  Watcher watcher;
  Watcher().add(request.turn(), 1);
  watcher.add(request.turn(), 2);
  EXPECT_FALSE(becomes_readable(watcher, 0));
  request.cancel();
  watcher.add(request.turn(), 3);
  EXPECT_EQ(watcher.take(), 2);
  EXPECT_TRUE(becomes_readable(watcher, 0));
  EXPECT_EQ(watcher.take(), 3);
  EXPECT_EQ(watcher.take(), std::nullopt);
  EXPECT_FALSE(becomes_readable(watcher, 0));
}

TEST_P(OwnThread, RunsNoneOfTheCallersCode) {
  RuntimeOptions hooked = options(on_gpu() ? 0 : 2);
  std::atomic<int> strangers = 0;
  hooked.interrupt = [&, self = std::this_thread::get_id()] {
    strangers += std::this_thread::get_id() == self ? 0 : 1;
    return false;
  };
  Runtime runtime(hooked);
  model = load(runtime);
  Decoder decoder = make_decoder();
  const auto stop = runtime.allocate<std::uint32_t>(1, Memory::host);
  runtime.submit(runtime.compile(Graph()), {.until = stop});
  decoder.start_thread();
  const Request request = decoder.generate({1}, {.max_tokens = 2});
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  std::atomic_ref(*stop.data()).store(1);
  EXPECT_EQ(read_all(request).size(), 2);
  EXPECT_EQ(strangers, 0);
}

TEST_P(OwnThread, CallbacksTakeTurnsWhenTokensHavePiledUp) {
  Decoder decoder = make_decoder();
  std::promise<void> may_begin;
  std::string told;
  const auto noting = [&](char name) {
    return RequestOptions{.max_tokens = 3,
                          .on_token = [&told, name](Request&, const Token&) { told += name; },
                          .on_finish = [&told](Request&, Finish) { told += '.'; }};
  };
  decoder.generate({1}, {.max_tokens = 0, .on_finish = [&](Request&, Finish) { may_begin.get_future().wait(); }});
  decoder.generate({1}, noting('a'));
  decoder.generate({1}, noting('b'));
  const Request longer = decoder.generate({1}, {.max_tokens = 4});
  decoder.start_thread();
  read_all(longer);
  may_begin.set_value();
  while (decoder.step()) continue;
  EXPECT_EQ(told, "ababab..");
}

TEST_P(OwnThread, ACallbackMayStopItAndHoldTheLastHandle) {
  std::promise<void> is_gone;
  std::promise<void> may_return;
  // It goes with the callbacks of a request that never ends, and so with the Decoder.
  std::shared_ptr<void> witness(nullptr, [&](void*) { is_gone.set_value(); });
  std::optional decoder = make_decoder();
  decoder->generate({1},
                    {.lock_step = LockStep::tokens, .on_finish = [kept = std::move(witness)](Request&, Finish) {}});
  std::promise<bool> has_thread;
  decoder->generate({1}, {.max_tokens = 1, .on_finish = [&](Request&, Finish) {
                            decoder->stop_thread();
                            has_thread.set_value(decoder->has_thread());
                            may_return.get_future().wait();
                          }});
  decoder->start_thread();
  EXPECT_FALSE(has_thread.get_future().get());
  decoder.reset();
  may_return.set_value();
  is_gone.get_future().wait();
  // The thread that destroys the Decoder is the last to hold the Model but for this one.
  while (detail::Private::state(*model).use_count() > 1) std::this_thread::yield();
}

TEST_P(OwnThread, ACallbacksInterruptionMayHoldTheLastHandleOfItsRequest) {
  struct HoldsRequest : Interrupted {
    explicit HoldsRequest(Request held) : Interrupted("Enough."), request(std::move(held)) {}
    Request request;
  };
  Decoder decoder = make_decoder();
  decoder.generate({1}, {.max_tokens = 1, .on_finish = [](Request& request, Finish) { throw HoldsRequest(request); }});
  decoder.start_thread();
  while (decoder.step()) continue;
  EXPECT_EQ(decoder.statistics().free_pages, decoder.statistics().pages);
}

TEST_P(OwnThread, HasLeftTheDeviceWhenTheEarlierHandlersOfExitRun) {
  in_a_new_process([&] {
    // Neither is ever destroyed.
    static Decoder* decoder = new Decoder(make_decoder());
    static Request* request = new Request(decoder->generate({1}, {.ignore_eos = true}));
    const auto at_exit = [] {
      Request late = decoder->generate({2}, {.max_tokens = 1});
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      if (late.statistics().queue_seconds) std::_Exit(2);
      if (!late.next()) std::_Exit(3);
    };
    ASSERT_EQ(std::atexit(at_exit), 0);
    decoder->start_thread();
    request->next();
  });
}

TEST_P(OwnThread, ReadersLoseNothingWhileItStartsAndStops) {
  Decoder decoder = make_decoder({.max_running = 2, .cache_tokens = 4 * kPageTokens});
  const auto options = [](int i) {
    return RequestOptions{.max_tokens = 12, .keep_logits = true, .priority = i % 2, .scope = std::to_string(i % 2)};
  };
  std::vector<std::future<std::vector<Token>>> answers;
  answers.reserve(4);
  for (int i = 0; i < 4; ++i) {
    answers.push_back(
        std::async(std::launch::async, [&, i] { return read_all(decoder.generate(random_ids(9), options(i))); }));
  }
  for (int i = 0; auto& answer : answers) {
    do {
      decoder.has_thread() ? decoder.stop_thread() : decoder.start_thread();
    } while (answer.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready);
    const std::vector<Token> tokens = answer.get();
    EXPECT_EQ(tokens.size(), 12);
    EXPECT_TRUE(as_if_alone(random_ids(9), options(i++), tokens));
  }
  EXPECT_EQ(decoder.statistics().free_pages, decoder.statistics().pages);
}

}  // namespace
}  // namespace everkernel::test
