#include "runtime/decode/decode_loop.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "runtime/decode/exit_gate.hpp"
#include "runtime/executor/diagnosis.hpp"
#include "runtime/executor/engine.hpp"

namespace everkernel::detail {
namespace {

/// A step is several commands, and their submits cannot be interrupted, so it waits for a queue with this much room.
constexpr std::uint64_t kFreeQueueSlots = kQueueSlots / 2;
/// A new seed survives JSON and other places where numbers are doubles.
constexpr int kSeedBits = 53;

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

template <class Function>
void unlocked(DecodeLoop::Lock& lock, Function function) {
  lock.unlock();
  const AtExit relock([&] { lock.lock(); });
  function();
}

std::mt19937_64 seeded_by_the_system() {
  std::random_device system;
  std::seed_seq words{system(), system(), system(), system()};
  return std::mt19937_64(words);
}

}  // namespace

RequestState::~RequestState() {
  const std::shared_ptr<DecodeLoop> owner = loop.lock();
  if (!owner || owner->is_in_child()) return;
  const auto lock = owner->lock();
  owner->changed_scheduler().rewind(*sequence, 0);
}

DecodeLoop::DecodeLoop(const Model& model, const DecoderOptions& options)
    : model_(model),
      engine_([runtime = model.runtime()] { return Private::engine(runtime); }()),
      final_hidden_(options.final_hidden),
      sizes_(choose_sizes(model, options, engine_->here().free_bytes())),
      runner_(model, options, sizes_),
      scheduler_(sizes_, options.share_prefixes),
      seeds_(seeded_by_the_system()) {}

std::shared_ptr<DecodeLoop> DecodeLoop::make(const Model& model, const DecoderOptions& options) {
  return {new DecodeLoop(model, options), destroy};
}

void DecodeLoop::destroy(DecodeLoop* loop) noexcept {
  if (loop->is_in_child()) return;  // All of it is the parent's, and its threads are not here.
  WaitHook::call();
  {
    const Lock lock(loop->mutex_);
    loop->is_closing_ = loop->has_news_ = true;
  }
  loop->may_advance_.notify_one();
  loop->may_call_.notify_one();
  // A callback may have held the last handle.
  if (loop->calling_thread_.get_id() == std::this_thread::get_id()) loop->calling_thread_.detach();
  if (loop->calling_thread_.joinable()) loop->calling_thread_.join();
  if (loop->advancing_thread_.joinable()) loop->advancing_thread_.join();
  delete loop;
}

Waiter DecodeLoop::waiter() const { return engine_->waiter(); }

std::string DecodeLoop::device_error() const { return error_text(engine_->queue().lasting_failure()); }

Scheduler& DecodeLoop::changed_scheduler() {
  has_news_ = true;
  if (has_threads_) may_advance_.notify_one();
  return scheduler_;
}

void DecodeLoop::start(const std::shared_ptr<RequestState>& request, const Sequence* original, const Input& input,
                       const RequestOptions& options) {
  // These outlive the lock, and end up with what the request no longer needs.
  const Items items(input, model_);
  auto turn = std::make_shared<TurnState>();
  std::vector<std::shared_ptr<TurnState>> earlier;
  Listeners listener;
  if (options.on_token || options.on_finish) {
    listener.push_back({request, turn, options.on_token, options.on_finish});
    turn->set_listener([this, entry = listener.begin()] { set_due(entry, true); });
  }

  const auto lock = this->lock();
  Sequence& sequence = *request->sequence;
  const Sequence& before = original ? *original : sequence;
  if ((original || request->turn) && !options.scope.empty() && options.scope != text_of(before.holdings.scope)) {
    throw InvalidArgument("A sequence stays in the scope that it began in. Leave scope out, or call generate.");
  }
  const std::size_t length = before.items.ids().size() + items.ids().size();
  CheckedOptions checked(options, length, {model_.info(), sizes_.longest, final_hidden_}, seeds_() >> (64 - kSeedBits));
  runner_.prepare(checked);
  const auto has_reader = [](const std::shared_ptr<TurnState>& each) { return each.use_count() > 1; };
  std::ranges::copy_if(request->earlier_turns, std::back_inserter(earlier), has_reader);
  if (has_reader(request->turn)) earlier.push_back(request->turn);
  if (original) scheduler_.clone(*original, sequence);
  changed_scheduler().start(sequence, items, std::move(checked), *turn);

  request->turn.swap(turn);
  request->earlier_turns.swap(earlier);
  request->has_on_token = options.on_token != nullptr;
  request->listeners += static_cast<int>(listener.size());
  quiet_.splice(quiet_.end(), listener);
}

bool DecodeLoop::step(Lock& lock, Waiter* waiter) {
  if (caller_ == std::this_thread::get_id()) {
    throw InvalidArgument("A callback cannot step its own Decoder. Call step, next or wait after it has returned.");
  }
  WaitHook::call();
  const bool is_under_way = advancer_ != std::thread::id() || caller_ != std::thread::id();
  if (has_threads_ || is_under_way) {
    if (!is_under_way && !has_news_ && due_.empty()) return false;
    if (waiter != nullptr) await_other_step(lock, *waiter);
    return true;
  }
  advancer_ = caller_ = std::this_thread::get_id();
  const AtExit end_step([&] {
    advancer_ = {};
    end_part(caller_);
  });
  const bool busy = advance(lock, waiter) || !due_.empty();
  while (!due_.empty()) call_back(lock);
  return busy;
}

void DecodeLoop::end_part(std::thread::id& part) {
  part = {};
  ++ended_steps_;
  step_ended_.notify_all();
  if (!has_threads_) return;
  if (has_news_) may_advance_.notify_one();
  if (!due_.empty()) may_call_.notify_one();
}

void DecodeLoop::start_threads() {
  const auto lock = this->lock();
  if (has_threads_) return;
  if (!advancing_thread_.joinable()) {
    ExitGate::install();
    advancing_thread_ = std::thread([this] { advance_for_ever(); });
  }
  if (!calling_thread_.joinable()) {
    calling_thread_ = std::thread([this, weak = weak_from_this()] { call_back_for_ever(weak); });
  }
  has_threads_ = has_news_ = true;
  may_advance_.notify_one();
  may_call_.notify_one();
}

void DecodeLoop::stop_threads() {
  auto lock = this->lock();
  if (!calling_thread_.joinable()) return;
  has_threads_ = false;
  has_news_ = true;
  // Those who wait for the threads must step by themselves now.
  ++ended_steps_;
  step_ended_.notify_all();
  const auto is_busy = [](std::thread::id part, const std::thread& thread) {
    return part == thread.get_id() && part != std::this_thread::get_id();
  };
  Waiter waiter = this->waiter();
  while (!has_threads_ && (is_busy(advancer_, advancing_thread_) || is_busy(caller_, calling_thread_))) {
    await_other_step(lock, waiter);
  }
}

// It runs none of the caller's code, not even the Runtime's `interrupt`.
void DecodeLoop::advance_for_ever() {
  const Waiter::Deaf deaf;
  Waiter waiter = this->waiter();
  Lock lock(mutex_);
  for (;;) {
    may_advance_.wait(lock,
                      [&] { return is_closing_ || (has_threads_ && has_news_ && advancer_ == std::thread::id()); });
    if (is_closing_) return;
    advancer_ = std::this_thread::get_id();
    has_news_ = false;
    try {
      const ExitGate gate;
      // What exit's later handlers still read, they step for themselves.
      if (ExitGate::is_closed()) has_threads_ = false;
      if (has_threads_ && advance(lock, &waiter)) has_news_ = true;
    } catch (const std::exception&) {
      // The host is out of memory, which has lost nothing and may pass.
      unlocked(lock, [] { std::this_thread::sleep_for(Waiter::kPeriod); });
      has_news_ = true;
    }
    end_part(advancer_);
  }
}

void DecodeLoop::call_back_for_ever(const std::weak_ptr<DecodeLoop>& weak) {
  // Whoever destroys the loop waits for this thread, unless it is this thread.
  while (!weak.expired()) {
    std::shared_ptr<DecodeLoop> self;  // It outlives the lock.
    Lock lock(mutex_);
    may_call_.wait(lock,
                   [&] { return is_closing_ || (has_threads_ && !due_.empty() && caller_ == std::thread::id()); });
    self = weak.lock();
    if (!self) return;
    caller_ = std::this_thread::get_id();
    std::exception_ptr dropped;
    try {
      call_back_in_turn(lock);
    } catch (const std::exception&) {
      // Interrupted, for which there is no caller here, or a lack of memory for a warning.
      dropped = std::current_exception();
    }
    // It may own the last handle of a request, as a traceback of Python's does.
    if (dropped) unlocked(lock, [&] { dropped = nullptr; });
    end_part(caller_);
  }
}

void DecodeLoop::await_other_step(Lock& lock, Waiter& waiter) {
  WaitHook::call();
  for (const std::uint64_t seen = ended_steps_; ended_steps_ == seen;) {
    step_ended_.wait_for(lock, Waiter::kPeriod);
    if (waiter.is_time_to_look()) unlocked(lock, [&] { waiter.look(); });
  }
}

bool DecodeLoop::advance(Lock& lock, Waiter* waiter) {
  const bool is_own_thread = std::this_thread::get_id() == advancing_thread_.get_id();
  const auto has_happened = [&](auto condition) {
    if (waiter == nullptr) return condition();
    bool happened = false;
    const auto is_over = [&] {
      happened = condition();
      return happened || (is_own_thread && (has_news_ || ExitGate::is_closed()));
    };
    unlocked(lock, [&] { waiter->until(is_over); });
    return happened;
  };
  // In this block any other exception is a failed command. After it, it is a lack of host memory, which fails nobody.
  try {
    // A caller who steps has had the chance to answer first. Beside a thread, it has until its logits are there.
    const bool holds_back = is_own_thread && scheduler_.expects_answer();
    if (!holds_back && !submit_plans() && scheduler_.oldest() == nullptr) {
      if (!scheduler_.has_work()) {
        room_after_ = 0;
        return false;
      }
      if (!has_happened([&] { return engine_->queue().has_ended(room_after_); })) return true;
      submit_plans();
    }
    if (scheduler_.oldest() == nullptr) return false;
    const std::span<const Ticket> tickets = runner_.tickets(*scheduler_.oldest());
    if (!has_happened([&] { return std::ranges::all_of(tickets, &Ticket::ready); })) return true;
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception&) {
    fail_queued(std::current_exception());
    return true;
  }

  if (!scheduler_.complete(runner_.results(*scheduler_.oldest()))) return true;
  try {
    submit_plans();
  } catch (const std::exception&) {
    fail_queued(std::current_exception());
  }
  return true;
}

// Returns false if the queue is too full. It then remembers what to wait for, so others cannot keep it out for ever.
bool DecodeLoop::submit_plans() {
  Queue& queue = engine_->queue();
  if (room_after_ == 0 && queue.tail() > kFreeQueueSlots) room_after_ = queue.tail() - kFreeQueueSlots;
  if (!queue.has_ended(room_after_)) return false;
  room_after_ = 0;
  const Waiter::Deaf deaf;
  while (const StepPlan* plan = scheduler_.plan()) runner_.submit(*plan);
  return true;
}

void DecodeLoop::fail_queued(const std::exception_ptr& error) {
  scheduler_.fail_queued(error);
  const Waiter::Deaf deaf;
  runner_.reset();
}

void DecodeLoop::set_due(Listeners::iterator listener, bool is_due) {
  if (std::exchange(listener->is_due, is_due) == is_due) return;
  listener->request->due_listeners += is_due ? 1 : -1;
  Listeners& to = is_due ? due_ : quiet_;
  to.splice(to.end(), is_due ? quiet_ : due_, listener);
  if (!is_due) listener->request->turn->tell_watchers();
  if (is_due && has_threads_) may_call_.notify_one();
}

// Tokens may come faster than a callback takes them, and the other requests must not wait until it has had all.
void DecodeLoop::call_back_in_turn(Lock& lock) {
  const Listener& first = due_.front();
  // The turns of one request keep their order.
  if (std::exchange(due_.front().was_called, false) && first.request->listeners == 1) {
    due_.splice(due_.end(), due_, due_.begin());
    return;
  }
  due_.front().was_called = true;
  call_back(lock);
}

// Makes one call for the first listener that is due, or sets it aside if it has nothing to be told.
void DecodeLoop::call_back(Lock& lock) {
  const Listener& listener = due_.front();
  TurnState& turn = *listener.turn;
  std::optional<Token> token = listener.on_token ? turn.pop() : std::nullopt;
  const std::optional<Finish> finish = turn.finish();
  if (!token && !finish) return set_due(due_.begin(), false);

  std::exception_ptr interruption;
  std::exception_ptr error;
  bool was_called = true;
  unlocked(lock, [&] {
    try {
      Request request(shared_from_this(), listener.request);
      if (token) listener.on_token(request, *token);
      if (!token && listener.on_finish) listener.on_finish(request, *finish);
    } catch (const InterruptedBeforeCall&) {
      interruption = std::current_exception();
      was_called = false;
    } catch (const Interrupted&) {
      interruption = std::current_exception();
    } catch (...) {
      error = std::current_exception();
    }
  });

  if (!was_called && token) turn.put_back(std::move(*token));
  const bool is_kept = error && fail_turn(listener, error);
  const bool will_be_told = is_kept && token && listener.on_finish && listener.request->turn == listener.turn;
  Listeners ended;
  if (was_called && !token) {
    turn.set_listener(nullptr);
    turn.tell_watchers();
    --listener.request->listeners;
    --listener.request->due_listeners;
    listener.request->turn->tell_watchers();
    ended.splice(ended.end(), due_, due_.begin());
  }
  if (!ended.empty() || error) {
    unlocked(lock, [&] {
      const Listeners destroyed = std::move(ended);
      const std::exception_ptr thrown = std::exchange(error, nullptr);
      // Its handle may be gone, or never be looked at.
      if (thrown && !will_be_told)
        engine_->warn("A request has failed, since its callback threw: " + error_text(thrown));
    });
  }
  if (interruption) std::rethrow_exception(interruption);
}

// Returns false if the turn has an earlier error, which it keeps.
bool DecodeLoop::fail_turn(const Listener& listener, const std::exception_ptr& error) {
  if (listener.turn->error()) return false;
  if (listener.turn->finish()) {
    listener.turn->end(Finish::failed, error);
  } else {
    changed_scheduler().finish(*listener.request->sequence, Finish::failed, error);
  }
  return true;
}

}  // namespace everkernel::detail
