#include <everkernel/request.hpp>

#include <fmt/core.h>

#include <algorithm>

#include "runtime/decode/decode_loop.hpp"
#include "runtime/executor/diagnosis.hpp"

namespace everkernel {
namespace {

/// Whether only an Answer can move the request on, and its callbacks have seen all that came before.
bool asks_caller(const detail::RequestState& request) {
  return request.sequence->waits_for_answer() && request.due_listeners == 0;
}

void throw_error_of(const detail::TurnState& turn) {
  if (turn.error()) std::rethrow_exception(turn.error());
}

}  // namespace

std::optional<Token> Turn::poll() {
  const auto lock = request_.loop_->lock();
  return has_on_token_ ? std::nullopt : state_->pop();
}

std::optional<Token> Turn::next() {
  // A callback may destroy this handle.
  const Turn self = *this;
  auto lock = self.request_.loop_->lock();
  return self.next(lock);
}

std::optional<Token> Turn::next(std::unique_lock<std::mutex>& lock) const {
  wait_ready(lock);
  if (auto token = has_on_token_ ? std::nullopt : state_->pop()) return token;
  if (!state_->finish()) {
    throw InvalidArgument("The request is in lock-step and waits for an answer. Call resume before each token.");
  }
  throw_error_of(*state_);
  return std::nullopt;
}

bool Turn::is_ready() const {
  if (!has_on_token_ && state_->has_unread()) return true;
  return state_->finish() ? !state_->has_listener() : asks_caller(*request_.state_);
}

bool Turn::ready() const {
  const auto lock = request_.loop_->lock();
  return is_ready();
}

void Turn::wait_ready() const {
  // A callback may destroy this handle.
  const Turn self = *this;
  auto lock = self.request_.loop_->lock();
  self.wait_ready(lock);
}

void Turn::wait_ready(std::unique_lock<std::mutex>& lock) const {
  detail::DecodeLoop& loop = *request_.loop_;
  for (detail::Waiter waiter = loop.waiter(); !is_ready();) loop.step(lock, &waiter);
}

void Turn::put_back(Token token) {
  if (has_on_token_) throw InvalidArgument("The tokens of this turn go to on_token, so none can be put back.");
  const auto lock = request_.loop_->lock();
  state_->put_back(std::move(token));
  state_->tell_watchers();
}

std::optional<Finish> Turn::finish() const {
  const auto lock = request_.loop_->lock();
  return state_->finish();
}

TurnStatistics Turn::statistics() const {
  const auto lock = request_.loop_->lock();
  return state_->statistics();
}

std::vector<Token> Turn::prompt_scores() const {
  const auto lock = request_.loop_->lock();
  return state_->scores();
}

Turn Request::turn() const {
  const auto lock = loop_->lock();
  return {*this, state_->turn, state_->has_on_token};
}

std::optional<Token> Request::poll() {
  const auto lock = loop_->lock();
  return state_->has_on_token ? std::nullopt : state_->turn->pop();
}

std::optional<Token> Request::next() {
  // It outlives the lock, and this handle if a callback destroys that.
  std::optional<Turn> turn;
  auto lock = loop_->lock();
  turn = Turn(*this, state_->turn, state_->has_on_token);
  return turn->next(lock);
}

TokenIterator Request::begin() const { return turn().begin(); }

TurnStatistics Request::statistics() const { return turn().statistics(); }

std::vector<Token> Request::prompt_scores() const { return turn().prompt_scores(); }

bool Request::wait() {
  // A callback may destroy this handle.
  const Request self = *this;
  const detail::RequestState& state = *self.state_;
  auto lock = self.loop_->lock();
  for (detail::Waiter waiter = self.loop_->waiter();; self.loop_->step(lock, &waiter)) {
    if (asks_caller(state)) return true;
    if (!state.turn->finish() || state.listeners > 0) continue;
    throw_error_of(*state.turn);
    return false;
  }
}

std::optional<Finish> Request::finish() const {
  const auto lock = loop_->lock();
  return state_->turn->finish();
}

std::string Request::error() const {
  auto lock = loop_->lock();
  const std::exception_ptr error = state_->turn->error();
  lock.unlock();
  return detail::error_text(error);
}

std::uint64_t Request::seed() const {
  const auto lock = loop_->lock();
  return state_->turn->seed();
}

std::vector<std::int32_t> Request::tokens() const {
  const auto lock = loop_->lock();
  std::vector<std::int32_t> ids;
  ids.reserve(state_->sequence->items.size());
  for (const std::int32_t id : state_->sequence->items.ids()) ids.push_back(std::max(id, -1));
  return ids;
}

std::size_t Request::length() const {
  const auto lock = loop_->lock();
  return state_->sequence->items.size();
}

void Request::cancel() {
  const auto lock = loop_->lock();
  loop_->changed_scheduler().finish(*state_->sequence, Finish::cancelled);
}

bool Request::waiting() const {
  const auto lock = loop_->lock();
  return state_->sequence->waits_for_answer();
}

std::span<const float> Request::logits() const {
  const auto lock = loop_->lock();
  const detail::Sequence& sequence = *state_->sequence;
  if (sequence.options.lock_step != LockStep::logits || !sequence.waits_for_answer()) return {};
  return sequence.verifier.logits();
}

void Request::resume(const Answer& answer) {
  const ModelInfo& model = loop_->model().info();
  if (answer.token) detail::require_token("the answer", *answer.token, model);
  detail::require_mask("The answer's mask", answer.allowed, model);

  const auto lock = loop_->lock();
  detail::Sequence& sequence = *state_->sequence;
  if (sequence.has_finished()) return;
  if (sequence.options.lock_step == LockStep::off) {
    throw InvalidArgument("The request takes no answers. Set lock_step in its options.");
  }
  if (!sequence.waits_for_answer()) {
    throw InvalidArgument("The request does not wait for an answer now. Call wait first, or step until it is waiting.");
  }
  loop_->changed_scheduler().answer(sequence, answer);
}

void Request::propose(std::span<const std::int32_t> draft) {
  for (const std::int32_t id : draft) detail::require_token("the draft", id, loop_->model().info());
  const auto lock = loop_->lock();
  if (!state_->sequence->has_finished()) detail::Scheduler::propose(*state_->sequence, draft);
}

void Request::extend(const Input& input, const RequestOptions& options) {
  // The end of an earlier turn's exception may destroy this handle.
  const Request self = *this;
  self.loop_->start(self.state_, nullptr, input, options);
}

void Request::rewind(std::size_t length) {
  const auto lock = loop_->lock();
  detail::Sequence& sequence = *state_->sequence;
  if (length > sequence.items.ids().size()) {
    throw InvalidArgument(
        fmt::format("Cannot rewind to a length of {}: the sequence has {} tokens.", length, sequence.items.size()));
  }
  loop_->changed_scheduler().rewind(sequence, static_cast<int>(length));
  state_->turn->rewind(static_cast<int>(length));
  for (const auto& turn : state_->earlier_turns) turn->rewind(static_cast<int>(length));
}

Request Request::fork(const Input& input, const RequestOptions& options) const {
  Request copy(loop_, std::make_shared<detail::RequestState>(loop_));
  loop_->start(copy.state_, state_->sequence.get(), input, options);
  return copy;
}

}  // namespace everkernel
