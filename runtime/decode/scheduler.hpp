// Scheduler: decides which rows each step computes, and gives the results to their sequences. It is not thread-safe.
#pragma once

#include <array>

#include "runtime/decode/step_runner.hpp"

namespace everkernel::detail {

/// Sequences are served in the order in which they started, and an older one takes pages from the younger. So the
/// oldest always advances, and none starves. One that waits for an Answer gives way to all.
class Scheduler {
 public:
  using Sequences = std::vector<std::shared_ptr<Sequence>>;

  Scheduler(const Model& model, const DecoderOptions& options);

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] DecoderStatistics statistics() const;
  /// Whether any request has neither finished nor waits for an Answer.
  [[nodiscard]] bool wants_steps() const;
  /// How many have landed or failed.
  [[nodiscard]] std::uint64_t ended_flights() const { return ended_flights_; }

  // What happens to a request: scheduler.cpp.

  /// Ends what the sequence was generating, appends `input` and puts it in line. If it runs out of memory, nothing has
  /// changed.
  void start(Sequence& sequence, const Items& input, Settings settings);
  /// Does nothing if it has finished already.
  void finish(Sequence& sequence, Finish reason, std::exception_ptr error = {});
  void rewind(Sequence& sequence, int length);
  /// Makes `copy`, which is new, a finished copy of `original`.
  void clone(const Sequence& original, Sequence& copy);

  /// Sequences with a listener that have something to tell, oldest news first. The caller removes them.
  Sequences& news() { return news_; }

  // What comes out of a step: landing.cpp.

  /// The sequence must wait for an Answer.
  void answer(Sequence& sequence, const Answer& answer);
  /// The commands of the oldest queued flight, if there is one.
  [[nodiscard]] const std::vector<Ticket>* oldest_tickets() const;
  /// Hands out the results of that flight, which has completed. If it runs out of memory, call it again.
  /// Returns true if the device now idles for a sequence that finds its own drafts, so the next step need not wait for
  /// the caller.
  bool land_oldest();
  /// Fails every sequence that a queued flight has a row of. The others will be computed again.
  void fail_queued(const std::exception_ptr& error);

  // What goes into a step: planning.cpp.

  /// Submits what can be computed, up to one step beyond the oldest. Throws DeviceError; then call `fail_queued`.
  void fill_queue();

 private:
  /// What one run may take of a step.
  struct Room {
    int rows;
    int drafted;
  };

  Flight& queued(int index) { return flights_[(oldest_ + index) % kMaxFlights]; }
  void drop_choices(Sequence& sequence);
  void announce(Sequence& sequence);
  void release_slot(Sequence& sequence);

  void take_offer(Sequence& sequence);
  void accept(Sequence& sequence, Outcome& outcome);
  void append(Sequence& sequence, Token token);
  void pop_oldest();

  void plan_draws(Flight& flight);
  bool may_plan_step();
  void plan_step(Flight& flight);
  /// Returns false if it ran out of pages.
  bool plan_run(Flight& flight, std::size_t rank, Room room);
  void plan_draft(Flight& flight, Run& run, int most);
  void plan_choices(Run& run);
  bool claim_slot(Sequence& sequence);
  bool take_page(std::size_t rank);
  [[nodiscard]] bool gives_way(const Sequence& sequence) const;

  Sizes sizes_;
  StepRunner runner_;
  KvCache cache_;
  Sequences running_;  // By rank: the oldest first.
  Sequences resting_;  // Finished, with pages to give up: the oldest first.
  Sequences news_;
  std::array<Sequence*, kSlots> slots_{};
  std::array<Flight, kMaxFlights> flights_;
  int oldest_ = 0;
  int queued_ = 0;
  std::uint64_t ended_flights_ = 0;
  DecoderStatistics counts_{};
};

}  // namespace everkernel::detail
