#include "runtime/decode/turn_state.hpp"

#include <everkernel/error.hpp>

#include <algorithm>
#include <utility>

#include "runtime/decode/key_queue.hpp"
#include "runtime/decode/room.hpp"

namespace everkernel::detail {

void TurnState::begin(int input, int position, std::uint64_t seed) {
  first_scored_ = std::max(input, 1);
  start_ = read_ = end_ = position;
  seed_ = seed;
  statistics_.prompt_tokens = position;
}

void TurnState::tell_watchers() {
  for (Watch& watch : watches_) {
    if (const auto queue = watch.queue.lock()) queue->push(watch.key);
  }
  watches_.clear();
}

double TurnState::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - made_).count();
}

int TurnState::note_rows(int start, int end) {
  if (!statistics_.queue_seconds) statistics_.queue_seconds = seconds();
  const int skipped = std::max(std::min(start, start_) - reached_, 0);
  reached_ = std::max(reached_, end);
  statistics_.cached_tokens += skipped;
  return skipped;
}

Token& TurnState::score_at(int position) {
  const std::size_t index = position - first_scored_;
  return index < scores_.size() ? scores_[index] : scores_.emplace_back();
}

void TurnState::make_room_for(std::size_t tokens) { make_room(tokens_, tokens_.size() + tokens); }

void TurnState::push(Token token) {
  tokens_.push_back(std::move(token));
  ++end_;
  if (!statistics_.first_token_seconds) statistics_.first_token_seconds = seconds();
  if (on_change_) on_change_();
  tell_watchers();
}

void TurnState::end(Finish reason, std::exception_ptr error) {
  finish_ = reason;
  error_ = std::move(error);
  if (on_change_) on_change_();
  tell_watchers();
}

std::optional<Token> TurnState::pop() {
  if (!has_unread()) return std::nullopt;
  Token token = std::move(tokens_[first_++]);
  ++read_;
  if (2 * first_ >= tokens_.size()) {
    tokens_.erase(tokens_.begin(), tokens_.begin() + static_cast<std::ptrdiff_t>(first_));
    first_ = 0;
  }
  return token;
}

void TurnState::put_back(Token token) {
  if (read_ == start_) throw InvalidArgument("No token has been read from this turn, so none can be put back.");
  if (read_ <= end_) tokens_.insert(tokens_.begin() + static_cast<std::ptrdiff_t>(first_), std::move(token));
  --read_;
}

void TurnState::rewind(int position) {
  end_ = std::min(end_, position);
  tokens_.resize(first_ + std::max(end_ - read_, 0));
}

}  // namespace everkernel::detail
