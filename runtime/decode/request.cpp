#include <everkernel/request.hpp>

#include <fmt/core.h>

#include <algorithm>

#include "runtime/decode/decode_loop.hpp"

namespace everkernel {
namespace detail {
namespace {

/// Starts the request on its own sequence, or on a copy of `original`. If that throws, nothing has changed.
void start(const std::shared_ptr<RequestState>& state, const Sequence* original, const Input& input,
           const RequestOptions& options) {
  DecodeLoop& loop = *state->loop;
  Sequence& sequence = *state->sequence;
  const Items items(input, loop.model());
  std::shared_ptr<const Callbacks> callbacks;
  if (options.on_token || options.on_finish) {
    callbacks = std::make_shared<const Callbacks>(Callbacks{options.on_token, options.on_finish});
  }

  const auto lock = loop.lock();
  const std::size_t length = (original ? *original : sequence).items.ids().size() + items.ids().size();
  Settings settings(options, length, loop.capacity());
  if (original) loop.scheduler().clone(*original, sequence);
  loop.scheduler().start(sequence, items, std::move(settings));
  sequence.listener = callbacks ? state : nullptr;
  state->callbacks.swap(callbacks);
}

std::optional<Token> pop_unread(RequestState& state) {
  if (state.callbacks && state.callbacks->on_token) return std::nullopt;
  return state.sequence->unread.pop();
}

/// Whether it has finished and its callbacks have been told. Throws its error if so.
bool has_ended(const Sequence& sequence) {
  if (!sequence.finish || sequence.has_news) return false;
  if (sequence.error) std::rethrow_exception(sequence.error);
  return true;
}

}  // namespace

Request RequestState::make(std::shared_ptr<DecodeLoop> loop, const Sequence* original, const Input& input,
                           const RequestOptions& options) {
  auto state = std::make_shared<RequestState>(std::move(loop));
  start(state, original, input, options);
  return handle(std::move(state));
}

RequestState::~RequestState() {
  if (loop->is_in_child()) return;
  const auto lock = loop->lock();
  loop->scheduler().rewind(*sequence, 0);
}

}  // namespace detail

std::optional<Token> Request::poll() {
  const auto lock = state_->loop->lock();
  return detail::pop_unread(*state_);
}

std::optional<Token> Request::next() {
  // A callback may destroy this handle.
  const auto state = state_;
  const detail::Sequence& sequence = *state->sequence;
  for (auto lock = state->loop->lock();; state->loop->step(lock, detail::Pace::waits)) {
    if (auto token = detail::pop_unread(*state)) return token;
    if (detail::has_ended(sequence)) return std::nullopt;
    if (sequence.waits_for_answer() && !sequence.has_news) {
      throw InvalidArgument("The request is in lock-step and waits for an answer. Call resume before each token.");
    }
  }
}

bool Request::wait() {
  const auto state = state_;
  const detail::Sequence& sequence = *state->sequence;
  for (auto lock = state->loop->lock();; state->loop->step(lock, detail::Pace::waits)) {
    if (detail::has_ended(sequence)) return false;
    if (sequence.waits_for_answer() && !sequence.has_news) return true;
  }
}

std::optional<Finish> Request::finish() const {
  const auto lock = state_->loop->lock();
  return state_->sequence->finish;
}

std::string Request::error() const {
  const auto lock = state_->loop->lock();
  try {
    if (state_->sequence->error) std::rethrow_exception(state_->sequence->error);
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

std::vector<std::int32_t> Request::tokens() const {
  const auto lock = state_->loop->lock();
  std::vector<std::int32_t> ids;
  ids.reserve(state_->sequence->items.size());
  for (const std::int32_t id : state_->sequence->items.ids()) ids.push_back(std::max(id, -1));
  return ids;
}

std::size_t Request::length() const {
  const auto lock = state_->loop->lock();
  return state_->sequence->items.size();
}

void Request::cancel() {
  const auto lock = state_->loop->lock();
  state_->loop->scheduler().finish(*state_->sequence, Finish::cancelled);
}

bool Request::waiting() const {
  const auto lock = state_->loop->lock();
  return state_->sequence->waits_for_answer();
}

std::span<const float> Request::logits() const {
  const auto lock = state_->loop->lock();
  const detail::Sequence& sequence = *state_->sequence;
  if (sequence.settings.lock_step != LockStep::logits || !sequence.waits_for_answer()) return {};
  return sequence.outcomes[sequence.choices.accepted].token.logits;
}

void Request::resume(const Answer& answer) {
  const ModelInfo& model = state_->loop->model().info();
  if (answer.token) detail::require_token("the answer", *answer.token, model);
  detail::require_mask("The answer's mask", answer.allowed, model);

  const auto lock = state_->loop->lock();
  detail::Sequence& sequence = *state_->sequence;
  if (sequence.finish) return;
  if (sequence.settings.lock_step == LockStep::off) {
    throw InvalidArgument("The request takes no answers. Set lock_step in its options.");
  }
  if (!sequence.waits_for_answer()) {
    throw InvalidArgument("The request does not wait for an answer now. Call wait first, or step until it is waiting.");
  }
  state_->loop->scheduler().answer(sequence, answer);
}

void Request::propose(std::span<const std::int32_t> draft) {
  for (const std::int32_t id : draft) detail::require_token("the draft", id, state_->loop->model().info());
  const auto lock = state_->loop->lock();
  detail::Sequence& sequence = *state_->sequence;
  if (sequence.finish) return;
  sequence.expect_draft(draft.size());
  sequence.draft.propose(draft);
}

void Request::extend(const Input& input, const RequestOptions& options) {
  detail::start(std::shared_ptr(state_), nullptr, input, options);
}

void Request::rewind(std::size_t length) {
  const auto lock = state_->loop->lock();
  detail::Sequence& sequence = *state_->sequence;
  if (length > sequence.items.ids().size()) {
    throw InvalidArgument(
        fmt::format("Cannot rewind to a length of {}: the sequence has {} tokens.", length, sequence.items.size()));
  }
  state_->loop->scheduler().rewind(sequence, static_cast<int>(length));
}

Request Request::fork(const Input& input, const RequestOptions& options) const {
  return detail::RequestState::make(state_->loop, state_->sequence.get(), input, options);
}

}  // namespace everkernel
