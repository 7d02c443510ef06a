#include "runtime/decode/decode_loop.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

/// Calls a function when its scope ends, by an exception too.
template <class Function>
class AtExit {
 public:
  explicit AtExit(Function function) : function_(function) {}
  AtExit(const AtExit&) = delete;
  AtExit& operator=(const AtExit&) = delete;
  ~AtExit() { function_(); }

 private:
  Function function_;
};

bool have_completed(const std::vector<Ticket>& tickets, DecodeLoop::Lock& lock, bool blocks) {
  if (!blocks) return std::ranges::all_of(tickets, &Ticket::ready);
  lock.unlock();
  const AtExit relock([&] { lock.lock(); });
  for (const Ticket& ticket : tickets) ticket.wait();
  return true;
}

}  // namespace

DecodeLoop::DecodeLoop(const Model& model, const DecoderOptions& options)
    : model_(model), final_hidden_(options.final_hidden), scheduler_(model, options) {}

bool DecodeLoop::step(Lock& lock, Pace pace) {
  if (stepper_ == std::this_thread::get_id()) {
    throw InvalidArgument("A callback cannot step its own Decoder. Call step, next or wait after it has returned.");
  }
  if (stepper_ != std::thread::id()) {
    if (pace == Pace::waits) step_ended_.wait(lock, [&, seen = ended_steps_] { return ended_steps_ != seen; });
    return true;
  }
  stepper_ = std::this_thread::get_id();
  const AtExit end_step([&, flights = scheduler_.ended_flights()] {
    stepper_ = {};
    ++ended_steps_;
    if (scheduler_.ended_flights() != flights) ++fruitful_steps_;
    step_ended_.notify_all();
  });
  const bool busy = advance(lock, pace) || !scheduler_.news().empty();
  while (!scheduler_.news().empty()) call_back(lock);
  return busy;
}

bool DecodeLoop::advance(Lock& lock, Pace pace) {
  // Outside of this, an exception is a lack of host memory, which fails nobody.
  const auto on_device = [&](auto action) {
    try {
      action();
    } catch (const std::exception&) {
      scheduler_.fail_queued(std::current_exception());
    }
  };
  const bool submits = pace != Pace::only_lands;
  bool busy = true;
  bool completed = false;
  on_device([&] {
    if (submits) scheduler_.fill_queue();
    const std::vector<Ticket>* tickets = scheduler_.oldest_tickets();
    busy = tickets != nullptr || (!submits && scheduler_.wants_steps());
    completed = tickets != nullptr && have_completed(*tickets, lock, pace == Pace::waits);
  });
  if (completed && scheduler_.land_oldest() && submits) on_device([&] { scheduler_.fill_queue(); });
  return busy;
}

// Makes one call for the oldest news, or removes it if there is nothing more to tell.
void DecodeLoop::call_back(Lock& lock) {
  // First, so that the handle and the callbacks, of which these may be the last copies, are gone before it locks.
  const AtExit relock([&] { lock.lock(); });
  Sequence& sequence = *scheduler_.news().front();
  const std::shared_ptr<RequestState> state = sequence.listener.lock();
  const std::shared_ptr<const Callbacks> callbacks = state ? state->callbacks : nullptr;

  std::optional<Token> token;
  std::optional<Finish> finish;
  if (callbacks && callbacks->on_token) token = sequence.unread.pop();
  if (!token) {
    if (sequence.finish && !std::exchange(sequence.finish_told, true)) finish = sequence.finish;
    sequence.has_news = false;
    scheduler_.news().erase(scheduler_.news().begin());
  }
  lock.unlock();

  Request request = RequestState::handle(state);
  if (token) callbacks->on_token(request, *token);
  if (finish && callbacks && callbacks->on_finish) callbacks->on_finish(request, *finish);
}

}  // namespace everkernel::detail
