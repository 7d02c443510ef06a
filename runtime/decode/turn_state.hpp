// TurnState: what one call of generate, extend or fork has produced, and its caller has yet to see.
#pragma once

#include <everkernel/request.hpp>

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <vector>

namespace everkernel::detail {

class KeyQueue;

/// What Watcher::add has asked for.
struct Watch {
  std::weak_ptr<KeyQueue> queue;
  std::list<std::uint64_t> key;
};

/// It allocates only when more tokens are unread than ever before.
class TurnState {
 public:
  /// Its input starts at `input` of the sequence, and its first token will stand at `position`.
  void begin(int input, int position, std::uint64_t seed);

  [[nodiscard]] std::uint64_t seed() const { return seed_; }
  [[nodiscard]] std::optional<Finish> finish() const { return finish_; }
  [[nodiscard]] const std::exception_ptr& error() const { return error_; }

  /// `on_change` is called after each `push` and `end`, and must not throw.
  void set_listener(std::function<void()> on_change) { on_change_ = std::move(on_change); }
  [[nodiscard]] bool has_listener() const { return on_change_ != nullptr; }

  void add_watch(Watch watch) { watches_.push_back(std::move(watch)); }
  /// Ends all watches, as `push` and `end` do.
  void tell_watchers();

  [[nodiscard]] const TurnStatistics& statistics() const { return statistics_; }
  /// A step will compute the positions from `start` to `end`. Returns how many of the prompt it has thereby skipped.
  int note_rows(int start, int end);

  [[nodiscard]] const std::vector<Token>& scores() const { return scores_; }
  /// The place for the score of the input at `position`. All before it must have theirs.
  Token& score_at(int position);

  void make_room_for(std::size_t tokens);
  void push(Token token);
  void end(Finish reason, std::exception_ptr error);

  [[nodiscard]] bool has_unread() const { return first_ < tokens_.size(); }
  std::optional<Token> pop();
  /// Undoes a `pop`, unless a rewind has removed the token since. Throws InvalidArgument if there was none.
  void put_back(Token token);
  /// Forgets the unread tokens from `position` on.
  void rewind(int position);

 private:
  [[nodiscard]] double seconds() const;

  std::vector<Token> tokens_;  // Those from `first_` on are unread.
  std::size_t first_ = 0;
  // Positions in the sequence.
  int first_scored_ = 0;
  int reached_ = 0;  // By its steps.
  int start_ = 0;
  int read_ = 0;
  int end_ = 0;

  std::uint64_t seed_ = 0;
  std::optional<Finish> finish_;
  std::exception_ptr error_;
  std::function<void()> on_change_;
  std::vector<Watch> watches_;
  std::vector<Token> scores_;
  TurnStatistics statistics_;
  std::chrono::steady_clock::time_point made_ = std::chrono::steady_clock::now();
};

}  // namespace everkernel::detail
