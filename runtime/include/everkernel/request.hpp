// Request: one sequence in a Decoder, and the tokens that are being generated for it.
#pragma once

#include <everkernel/request_options.hpp>

#include <iterator>
#include <memory>
#include <string>

namespace everkernel {
namespace detail {
struct RequestState;
}

/// A handle: copies share one sequence, and keep its Decoder alive. When the last is gone the request is cancelled and
/// its pages are released. Any thread may call any function. Only `next`, `wait` and the iterator step the Decoder.
class Request {
 public:
  class Iterator;

  /// The oldest unread token, if there is one. It neither blocks nor steps.
  std::optional<Token> poll();

  /// The oldest unread token, after as many steps as it takes; nothing once the request has finished.
  /// Throws the request's error if it failed, and InvalidArgument if it waits for an Answer.
  std::optional<Token> next();

  /// Reads tokens through `next`.
  Iterator begin();
  static std::default_sentinel_t end() { return {}; }

  /// Why it finished, or nothing while it runs. Tokens may still be unread.
  [[nodiscard]] std::optional<Finish> finish() const;
  /// The cause of Finish::failed; else empty.
  [[nodiscard]] std::string error() const;

  /// The whole sequence: all input and all generated tokens, read or not. An embedding row is -1.
  [[nodiscard]] std::vector<std::int32_t> tokens() const;
  [[nodiscard]] std::size_t length() const;

  /// Finishes it at once, unless it has finished. The sequence stays, and may be extended.
  void cancel();

  /// Steps until the request waits for an Answer (true) or has finished (false). Throws its error if it failed.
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

  /// Ends what it was generating, appends `input`, which may be empty, and generates again with `options`, for which
  /// the whole sequence is the prompt. What was computed is kept. The old `on_finish` is skipped unless a step has
  /// called it already. Throws like Decoder::generate.
  void extend(const Input& input, const RequestOptions& options = {});

  /// Cancels it, and keeps only the first `length` positions; unread tokens beyond them go too. `extend` continues.
  /// Throws InvalidArgument if the sequence is shorter.
  void rewind(std::size_t length);

  /// Like `extend`, but on a new copy of the sequence that shares its pages. This request is not disturbed.
  [[nodiscard]] Request fork(const Input& input = {}, const RequestOptions& options = {}) const;

 private:
  friend struct detail::RequestState;
  explicit Request(std::shared_ptr<detail::RequestState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::RequestState> state_;
};

class Request::Iterator {
 public:
  using value_type = Token;
  using difference_type = std::ptrdiff_t;

  const Token& operator*() const { return token_; }
  const Token* operator->() const { return &token_; }
  bool operator==(std::default_sentinel_t /*end*/) const { return ended_; }

  Iterator& operator++() {
    std::optional<Token> token = request_.next();
    ended_ = !token;
    if (token) token_ = std::move(*token);
    return *this;
  }
  void operator++(int) { ++*this; }

 private:
  friend class Request;
  explicit Iterator(Request request) : request_(std::move(request)) { ++*this; }

  Request request_;
  Token token_;
  bool ended_ = false;
};

inline Request::Iterator Request::begin() { return Iterator(*this); }

}  // namespace everkernel
