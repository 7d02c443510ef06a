// Request: one sequence in a Decoder, and the tokens that are being generated for it.
#pragma once

#include <everkernel/request_options.hpp>

#include <iterator>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace everkernel {
namespace detail {
class DecodeLoop;
struct RequestState;
class TurnState;
}  // namespace detail

class TokenIterator;
class Turn;
class Watcher;

struct TurnStatistics {
  std::size_t prompt_tokens = 0;  ///< The length of the sequence when the turn began.
  std::size_t cached_tokens = 0;  ///< Those of them that it did not have to compute. Final by the first token.
  /// From the call that began the turn until its first rows were queued, and until its first token was there.
  std::optional<double> queue_seconds{};
  std::optional<double> first_token_seconds{};
};

/// A handle: copies share one sequence, and keep its Decoder alive. When the last is gone, and its callbacks have been
/// told of their turn's end, the request is cancelled and its pages are released.
///
/// Each `generate`, `extend` or `fork` begins a turn, and the functions here are about the latest one.
/// Any thread may call any function. Only `next`, `wait` and the iterator step the Decoder, and may throw Interrupted.
class Request {
 public:
  Request(const Request&) = default;
  Request(Request&&) = default;
  ~Request() = default;
  /// The sequence that it had must go before that one's Decoder.
  Request& operator=(Request other) noexcept {
    loop_.swap(other.loop_);
    state_.swap(other.state_);
    return *this;
  }

  /// The latest turn, to read it even after the next has begun.
  [[nodiscard]] Turn turn() const;

  /// As in Turn.
  std::optional<Token> poll();
  std::optional<Token> next();
  [[nodiscard]] TokenIterator begin() const;
  static std::default_sentinel_t end() { return {}; }
  [[nodiscard]] TurnStatistics statistics() const;
  [[nodiscard]] std::vector<Token> prompt_scores() const;

  /// Why it finished, or nothing while it runs. Tokens may still be unread.
  [[nodiscard]] std::optional<Finish> finish() const;
  /// The cause of Finish::failed; else empty.
  [[nodiscard]] std::string error() const;
  /// The seed that was given, or the new one that it got. Give it again for the same tokens.
  [[nodiscard]] std::uint64_t seed() const;

  /// The whole sequence: all input and all generated tokens, read or not. An embedding row is -1.
  [[nodiscard]] std::vector<std::int32_t> tokens() const;
  [[nodiscard]] std::size_t length() const;

  /// Finishes it at once, unless it has finished. The sequence stays, and may be extended.
  void cancel();

  /// Steps until the request waits for an Answer (true) or has finished (false), and its callbacks have been told.
  /// Throws its error if it failed.
  bool wait();
  /// Whether it waits for an Answer now.
  [[nodiscard]] bool waiting() const;
  /// The logits of the token that LockStep::logits waits for. Valid until `resume`, `extend` or `rewind`.
  /// Empty at any other time.
  [[nodiscard]] std::span<const float> logits() const;
  /// Answers for the next token. It does nothing if the request has finished.
  /// Throws InvalidArgument if the Answer is malformed or the request does not wait for one.
  void resume(const Answer& answer = {});

  /// Guesses the tokens that follow `tokens()`, in place of any earlier guess. A step verifies up to kMaxDraftTokens of
  /// them and delivers the right ones at once; the first wrong one ends the draft. It changes no token.
  /// It does nothing if the request has finished. Throws InvalidArgument if an id is out of range.
  void propose(std::span<const std::int32_t> draft);

  /// Cancels the turn, appends `input`, which may be empty, and begins the next with `options`, for which the whole
  /// sequence is the prompt. What was computed is kept. The old turn's callbacks and iterators still get the rest of
  /// its tokens and its end. Throws like Decoder::generate.
  void extend(const Input& input, const RequestOptions& options = {});

  /// Cancels it, and keeps only the first `length` positions; unread tokens beyond them go too. `extend` continues.
  /// Throws InvalidArgument if the sequence is shorter.
  void rewind(std::size_t length);

  /// Like `extend`, but on a new copy of the sequence that shares its pages. This request is not disturbed.
  Request fork(const Input& input = {}, const RequestOptions& options = {}) const;

 private:
  friend class Decoder;
  friend class Turn;
  friend class Watcher;
  friend class detail::DecodeLoop;
  Request(std::shared_ptr<detail::DecodeLoop> loop, std::shared_ptr<detail::RequestState> state)
      : loop_(std::move(loop)), state_(std::move(state)) {}

  std::shared_ptr<detail::DecodeLoop> loop_;
  std::shared_ptr<detail::RequestState> state_;
};

/// The tokens of one turn, each of which is read once. It is a handle of its Request too.
class Turn {
 public:
  /// The oldest unread token, if there is one. It neither blocks nor steps.
  std::optional<Token> poll();

  /// The oldest unread token, after as many steps as it takes; nothing once the turn has finished.
  /// Throws the turn's error if it failed, and InvalidArgument if it waits for an Answer.
  std::optional<Token> next();

  /// Whether `next` would not wait: a token is unread, the turn has finished, or it waits for an Answer.
  [[nodiscard]] bool ready() const;
  /// Steps until it is so, and takes nothing.
  void wait_ready() const;

  /// Makes the token that was read last unread again, for a reader that could not pass it on.
  void put_back(Token token);

  /// Reads tokens through `next`.
  [[nodiscard]] TokenIterator begin() const;
  static std::default_sentinel_t end() { return {}; }

  /// Why it finished, or nothing while it runs. Tokens may still be unread.
  [[nodiscard]] std::optional<Finish> finish() const;
  [[nodiscard]] TurnStatistics statistics() const;

  /// With RequestOptions::score_prompt: each position of the turn's input but the sequence's first, with its
  /// log-probability after those before it. An embedding row has the id -1 and none. The list grows until the input
  /// is computed.
  [[nodiscard]] std::vector<Token> prompt_scores() const;

 private:
  friend class Request;
  friend class Watcher;
  Turn(Request request, std::shared_ptr<detail::TurnState> state, bool has_on_token)
      : request_(std::move(request)), state_(std::move(state)), has_on_token_(has_on_token) {}
  // These need the Decoder's lock.
  [[nodiscard]] bool is_ready() const;
  void wait_ready(std::unique_lock<std::mutex>& lock) const;
  std::optional<Token> next(std::unique_lock<std::mutex>& lock) const;

  Request request_;
  std::shared_ptr<detail::TurnState> state_;
  bool has_on_token_;
};

class TokenIterator {
 public:
  using value_type = Token;
  using difference_type = std::ptrdiff_t;

  const Token& operator*() const { return token_; }
  const Token* operator->() const { return &token_; }
  bool operator==(std::default_sentinel_t /*end*/) const { return ended_; }

  TokenIterator& operator++() {
    std::optional<Token> token = turn_.next();
    ended_ = !token;
    if (token) token_ = std::move(*token);
    return *this;
  }
  void operator++(int) { ++*this; }

 private:
  friend class Turn;
  explicit TokenIterator(Turn turn) : turn_(std::move(turn)) { ++*this; }

  Turn turn_;
  Token token_;
  bool ended_ = false;
};

inline TokenIterator Turn::begin() const { return TokenIterator(*this); }

}  // namespace everkernel
