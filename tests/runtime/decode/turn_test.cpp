// Turns: every token reaches its own once, and every one finishes once.
#include <atomic>
#include <deque>
#include <random>
#include <stdexcept>
#include <thread>

#include "tests/runtime/decode/fixture.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

/// What a turn's callbacks were told.
struct Told {
  void listen(RequestOptions& options) {
    options.on_token = [this](Request&, const Token& token) {
      EXPECT_THAT(finishes, IsEmpty());
      tokens.push_back(token);
    };
    options.on_finish = [this](Request&, Finish why) { finishes.push_back(why); };
  }

  Ids tokens;
  std::vector<Finish> finishes;
};

/// Under these options every token is `id`, and drafts soon deliver several in a step.
RequestOptions only(std::int32_t id, int tokens, Told* told = nullptr) {
  RequestOptions options{.max_tokens = tokens, .allowed = mask_of({id}), .speculate = 6};
  if (told != nullptr) told->listen(options);
  return options;
}

class Turns : public DecoderTest {
 protected:
  void SetUp() override {
    DecoderTest::SetUp();
    if (IsSkipped()) return;
    RuntimeOptions chosen = options(on_gpu() ? 0 : 1);
    chosen.on_warning = [this](const std::string& text) { warnings.push_back(text); };
    chosen.interrupt = [this] { return interrupts.load(); };
    model = load(Runtime(chosen));
  }

  std::vector<std::string> warnings;
  std::atomic<bool> interrupts = false;
};
EVERKERNEL_INSTANTIATE_DECODER_SUITE(Turns);

TEST_P(Turns, UnreadTokensStayWithTheirTurn) {
  Decoder decoder = make_decoder();
  Request request = decoder.generate({7, 7, 7}, only(7, 50));
  Turn first = request.turn();
  decoder.step();
  decoder.step();
  ASSERT_EQ(request.length(), 3 + 1 + 7);
  request.extend({}, only(8, 2));
  EXPECT_THAT(ids_of(read_all(request)), ElementsAre(8, 8));

  request.rewind(3 + 5);
  Ids read;
  for (const Token& token : first) read.push_back(token);
  EXPECT_EQ(read, Ids(5, 7));
  EXPECT_EQ(first.finish(), Finish::cancelled);
  EXPECT_EQ(request.finish(), Finish::length);
}

TEST_P(Turns, ATokenThatIsPutBackIsReadAgainUnlessItWasRewound) {
  Decoder decoder = make_decoder();
  Request request = decoder.generate({1}, {.max_tokens = 3, .presence_penalty = 100});
  Turn turn = request.turn();
  EXPECT_THAT([&] { turn.put_back({}); }, refuses<InvalidArgument>("No token has been read"));
  request.wait();
  const Ids all = request.tokens();
  turn.put_back(turn.next().value());
  EXPECT_EQ(turn.next().value().id, all[1]);
  const Token second = turn.next().value();
  request.rewind(2);
  turn.put_back(second);
  EXPECT_FALSE(turn.next());
}

TEST_P(Turns, AnExtendInACallbackLeavesTheOldTurnItsTokensAndItsEnd) {
  Decoder decoder = make_decoder();
  Told first;
  Told second;
  RequestOptions options = only(7, 60, &first);
  options.on_token = [&](Request& request, const Token& token) {
    first.tokens.push_back(token);
    if (first.tokens.size() == 3) request.extend({9}, only(8, 2, &second));
  };
  Request request = decoder.generate({7, 7, 7}, options);
  EXPECT_FALSE(request.wait());
  EXPECT_EQ(first.tokens, Ids(1 + 7, 7));
  EXPECT_THAT(first.finishes, ElementsAre(Finish::cancelled));
  EXPECT_THAT(second.tokens, ElementsAre(8, 8));
  EXPECT_THAT(second.finishes, ElementsAre(Finish::length));
}

TEST_P(Turns, CallbacksKeepTheirRequestUntilItsEndButNotItsDecoder) {
  std::optional decoder = make_decoder();
  Told told;
  decoder->generate({1}, only(7, 5, &told));
  while (decoder->step()) continue;
  EXPECT_EQ(told.tokens, Ids(5, 7));
  EXPECT_THAT(told.finishes, ElementsAre(Finish::length));
  EXPECT_EQ(decoder->statistics().free_pages, decoder->statistics().pages);

  const auto captured = std::make_shared<int>();
  decoder->generate({1}, {.on_finish = [captured](Request&, Finish) {}});
  decoder->step();
  EXPECT_EQ(captured.use_count(), 2);
  decoder.reset();
  EXPECT_EQ(captured.use_count(), 1);
}

TEST_P(Turns, ACallbacksExceptionFailsItsOwnRequestAndNoOther) {
  Decoder decoder = make_decoder();
  Told told;
  RequestOptions options = only(7, 50, &told);
  options.on_token = [&](Request&, const Token& token) {
    told.tokens.push_back(token);
    if (told.tokens.size() >= 2) throw std::range_error("token " + std::to_string(told.tokens.size()));
  };
  Request throwing = decoder.generate({7, 7, 7}, options);
  EXPECT_EQ(read_all(decoder.generate({1}, {.max_tokens = 9})).size(), 9);

  EXPECT_THROW(throwing.wait(), std::range_error);
  EXPECT_EQ(throwing.error(), "token 2");
  EXPECT_EQ(throwing.tokens(), join({7, 7, 7}, told.tokens));
  EXPECT_THAT(told.finishes, ElementsAre(Finish::failed));
  throwing.extend({}, only(8, 1));
  EXPECT_THAT(ids_of(read_all(throwing)), ElementsAre(8));
}

TEST_P(Turns, AnExceptionThatNoOnFinishHearsOfIsReported) {
  Decoder decoder = make_decoder();
  decoder.generate({1}, {.max_tokens = 1, .on_finish = [](Request&, Finish) { throw std::range_error("lost?"); }});
  while (decoder.step()) continue;
  EXPECT_THAT(warnings, ::testing::Contains(HasSubstr("callback threw: lost?")));
}

TEST_P(Turns, TheHookEndsEveryWaitBehindAnEndlessRepeatAndNothingIsLost) {
  Decoder decoder = make_decoder();
  Runtime runtime = model->runtime();
  const Program nothing = runtime.compile(Graph());
  const auto stop = runtime.allocate<std::uint32_t>(1, Memory::host);
  Request request = decoder.generate({1}, only(7, 5));
  const Ticket repeat = runtime.submit(nothing, {.until = stop});

  interrupts = true;
  EXPECT_THROW(repeat.wait(), Interrupted);
  EXPECT_THROW(runtime.park(), Interrupted);
  EXPECT_THROW(runtime.download(stop), Interrupted);
  EXPECT_THROW(request.next(), Interrupted);
  EXPECT_THROW(request.wait(), Interrupted);
  const auto fill_queue = [&] {
    for (int i = 0; i < 100; ++i) runtime.submit(nothing);
  };
  EXPECT_THROW(fill_queue(), Interrupted);
  const Request later = decoder.generate({1}, only(8, 5));
  EXPECT_TRUE(decoder.try_step());
  EXPECT_THROW(decoder.step(), Interrupted);

  interrupts = false;
  std::atomic_ref(stop.data()[0]).store(1);
  EXPECT_EQ(ids_of(read_all(request)), Ids(5, 7));
  EXPECT_EQ(ids_of(read_all(later)), Ids(5, 8));
}

/// One thread's conversation, in which each turn has a token of its own, so that a stray one shows.
class Talker {
 public:
  Talker(const Decoder& decoder, std::uint32_t seed) : decoder_(decoder), random_(seed) {}

  void talk(int turns) {
    Request request = decoder_.generate({0, 0}, {.max_tokens = 0});
    for (int turn = 0; turn < turns; ++turn) {
      const bool forks = below(4) == 0;
      if (forks) request.cancel();
      begin(request, forks);
      for (int actions = below(6); actions > 0; --actions) act(request);
      if (below(3) == 0) insist([&] { request.wait(); });
      if (request.length() > 60 || below(4) == 0) rewind(request);
    }
    request.cancel();
    end_record(request);
  }

  /// When no thread steps any more. Returns how many tokens were delivered.
  std::size_t check() {
    std::size_t delivered = 0;
    for (Record& record : records_) {
      if (!record.has_callbacks) {
        for (const Token& token : *record.turn) record.told.tokens.push_back(token);
        record.told.finishes.push_back(record.turn->finish().value());
      }
      const auto count = static_cast<int>(record.told.tokens.size());
      EXPECT_EQ(record.told.tokens, Ids(count, record.id));
      // One that a rewind removed may have been delivered before.
      EXPECT_GE(count, record.kept_end - record.start);
      EXPECT_LE(count, record.end - record.start);
      Finish finish = record.end - record.start == record.max_tokens ? Finish::length : Finish::cancelled;
      if (record.throws_at < count) finish = Finish::failed;
      EXPECT_THAT(record.told.finishes, ElementsAre(finish));
      delivered += count;
    }
    return delivered;
  }

 private:
  struct Record {
    std::int32_t id;
    int max_tokens;
    bool has_callbacks;
    int throws_at;  ///< Which call of on_token throws.
    int start = 0;
    int end = -1;
    int kept_end = -1;
    std::optional<Turn> turn{};
    Told told{};
  };

  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }

  static void insist(const std::function<void()>& wait) {
    for (;;) {
      try {
        return wait();
      } catch (const Interrupted&) {
        continue;
      } catch (const std::range_error&) {
        return;
      }
    }
  }

  /// Of the latest turn, which has finished.
  void end_record(const Request& request) {
    if (records_.empty() || records_.back().end >= 0) return;
    Record& record = records_.back();
    const Ids ids = request.tokens();
    const auto end = std::find_if(ids.begin() + record.start, ids.end(), [&](auto id) { return id != record.id; });
    record.end = record.kept_end = static_cast<int>(end - ids.begin());
  }

  void begin(Request& request, bool forks) {
    const bool has_callbacks = below(2) == 0;
    Record fresh{1 + static_cast<int>(records_.size()) % 90, 1 + below(20), has_callbacks,
                 has_callbacks && below(4) == 0 ? below(4) : 1000};
    RequestOptions options = only(fresh.id, fresh.max_tokens);
    Record* const earlier = records_.empty() ? nullptr : &records_.back();
    Record& record = records_.emplace_back(std::move(fresh));
    if (has_callbacks) {
      record.told.listen(options);
      options.on_token = [&record, note = options.on_token](Request& handle, const Token& token) {
        note(handle, token);
        if (std::ssize(record.told.tokens) == record.throws_at + 1) throw std::range_error("A callback's own.");
        if (record.told.tokens.size() == 5) throw Interrupted("As by Ctrl-C.");
      };
    }
    // The 0 parts the turns.
    if (forks) {
      request = request.fork({0}, options);
      first_of_sequence_ = records_.size() - 1;
    } else {
      request.extend({0}, options);
    }
    if (!has_callbacks) record.turn = request.turn();
    const Ids ids = request.tokens();
    record.start = static_cast<int>(std::find(ids.rbegin(), ids.rend(), 0).base() - ids.begin());
    if (earlier != nullptr && earlier->end < 0) earlier->end = earlier->kept_end = record.start - 1;
  }

  void act(Request& request) {
    Record& record = records_.back();
    const int action = below(8);
    if (action == 0) request.cancel();
    if (action == 1) request.propose(Ids(below(8), record.id));
    if (action == 2 || action == 3) insist([&] { decoder_.step(); });
    if (action >= 4 && !record.has_callbacks) {
      insist([&] {
        if (const auto token = action == 4 ? request.poll() : request.next()) record.told.tokens.push_back(*token);
      });
    }
  }

  void rewind(Request& request) {
    request.cancel();
    end_record(request);
    const int length = below(std::min<std::size_t>(request.length(), 50) + 1);
    request.rewind(length);
    for (std::size_t i = first_of_sequence_; i < records_.size(); ++i) {
      records_[i].kept_end = std::min(records_[i].kept_end, length);
    }
  }

  Decoder decoder_;
  std::mt19937 random_;
  std::deque<Record> records_;
  std::size_t first_of_sequence_ = 0;
};

TEST_P(Turns, EveryTokenReachesItsOwnOnceAndEveryOneFinishesOnceAmongThreads) {
  Decoder decoder = make_decoder({.max_running = 3, .cache_tokens = 10 * kPageTokens});
  interrupts = true;
  std::deque<Talker> talkers;
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (std::uint32_t seed = 0; seed < 4; ++seed) {
      threads.emplace_back([&talker = talkers.emplace_back(decoder, seed)] { talker.talk(150); });
    }
  }
  for (bool busy = true; busy;) {
    try {
      busy = decoder.step();
    } catch (const Interrupted&) {
      interrupts = false;
    }
  }
  std::size_t delivered = 0;
  for (Talker& talker : talkers) delivered += talker.check();
  EXPECT_GT(delivered, 400);
  talkers.clear();
  EXPECT_EQ(decoder.statistics().free_pages, decoder.statistics().pages);
}

}  // namespace
}  // namespace everkernel::test
