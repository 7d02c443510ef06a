// Scheduler: the policy that decides which rows each step computes, and gives the results to their sequences. It knows
// no model and no device, and is not thread-safe. See docs/scheduler.md.
#pragma once

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/decode/draft_planner.hpp"
#include "runtime/decode/overtaking.hpp"
#include "runtime/decode/state/state_cache.hpp"
#include "runtime/decode/step_budget.hpp"

namespace everkernel::detail {

/// Rows go to the higher priority, and then to the sequence that needs fewer before its next token. Memory goes to the
/// higher priority, and then to the one that got a slot first, so one always advances. The oldest that is behind goes
/// first when it has been overtaken often, so none starves. One that waits for an Answer gives way to all.
///
/// A step's cost grows with the running sequences, and not with those in line. Planning allocates nothing.
/// Keep a sequence until you have rewound it to nothing.
class Scheduler {
 public:
  Scheduler(const Sizes& sizes, bool share_prefixes);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  [[nodiscard]] DecoderStatistics statistics() const;
  /// Whether any sequence is in line, or runs and does not wait for an Answer.
  [[nodiscard]] bool has_work() const;
  /// Whether a sequence waits for an Answer while its logits are queued. One more step would overwrite them.
  [[nodiscard]] bool expects_answer() const;

  /// Cancels the sequence's turn, appends `input` and puts it in line for `turn`, which must live until it has ended.
  /// If it runs out of memory, nothing has changed.
  void start(Sequence& sequence, const Items& input, CheckedOptions options, TurnState& turn);
  /// Does nothing if it has finished already.
  void finish(Sequence& sequence, Finish reason, std::exception_ptr error = {});
  void rewind(Sequence& sequence, int length);
  /// Makes `copy`, which is new, a finished copy of `original`. Start or rewind it next.
  void clone(const Sequence& original, Sequence& copy);
  /// The sequence must wait for an Answer.
  void answer(Sequence& sequence, const Answer& answer);
  /// The sequence must not have finished.
  static void propose(Sequence& sequence, std::span<const std::int32_t> draft);

  /// Queues a plan for what can be computed, up to one step beyond the oldest. Null if there is nothing.
  const StepPlan* plan();
  /// The queued plan that completes next, or null.
  [[nodiscard]] const StepPlan* oldest() const;
  /// Hands out the results of that plan, one for each range. If it runs out of memory, call it again. Returns true if
  /// the next step has been held back for this one, and need not wait for the caller.
  bool complete(std::span<const RangeResult> results);
  /// Fails every sequence that a queued plan has a row of. The others will be computed again.
  void fail_queued(const std::exception_ptr& error);

 private:
  /// Whose a range is.
  struct Member {
    [[nodiscard]] bool wants_result() const { return sequence->rank == rank; }

    std::shared_ptr<Sequence> sequence;
    std::uint64_t rank;
    std::exception_ptr score_error{};
  };

  struct QueuedPlan {
    StepPlan plan;
    std::vector<Member> members;
    bool holds_next = false;  ///< It is a long chunk of a prompt that has more.
  };

  /// A running sequence that needs rows.
  struct Candidate {
    LineOrder order;
    Sequence* sequence;
  };

  /// The step that is being planned.
  struct Planning {
    void close_line_to(int priority) { closed_priority = std::max(closed_priority.value_or(priority), priority); }

    QueuedPlan& queued;
    StepBudget budget;
    int owed = 0;                              ///< Rows that are kept for sequences yet to come.
    std::optional<int> closed_priority{};      ///< Those in line need a higher one, since memory is short.
    std::optional<LineOrder> out_of_memory{};  ///< The best standing that has found none.
  };

  /// What one range may take of a step.
  struct Room {
    int rows;
    int drafted;
    int owed;  ///< To the sequences after it.
  };

  [[nodiscard]] Line& line(SequenceStatus status) { return lines_[static_cast<std::size_t>(status)]; }
  [[nodiscard]] const Line& line(SequenceStatus status) const { return lines_[static_cast<std::size_t>(status)]; }
  void leave_line(Sequence& sequence);
  void move_to(Sequence& sequence, SequenceStatus status);
  void join_line(Sequence& sequence);
  void add_holder(Sequence& sequence);
  void set_aside(Sequence& sequence);
  void discard_pending(Sequence& sequence);

  void plan_samples(QueuedPlan& queued);
  bool may_plan_step();
  [[nodiscard]] bool may_admit() const;
  void plan_step(QueuedPlan& queued);
  void list_candidates(Planning& step);
  void serve_overdue(Planning& step);
  /// Returns false if there is no slot or no room for it.
  bool admit(Planning& step, Sequence& sequence);
  [[nodiscard]] Sequence* slot_victim(int priority, std::uint64_t step) const;
  [[nodiscard]] int rows_left(const Planning& step) const;
  void serve(Planning& step, Sequence& sequence);
  /// Returns false if it ran out of memory.
  bool plan_range(QueuedPlan& queued, Sequence& sequence, Room room);
  std::span<const std::int32_t> plan_draft(StepPlan& plan, Sequence& sequence, RowRange& range, Room room);
  static RowRange& add_range(QueuedPlan& queued, Sequence& sequence, int position, int rows);
  bool evict_cached();
  /// Whether each store has a free unit for so many rows, if need be from cached sequences.
  bool frees_units(int rows);
  bool evict_for(const Sequence& needy, std::uint64_t step);
  [[nodiscard]] bool gives_way(const Sequence& sequence) const;

  void accept(Sequence& sequence, Outcome& outcome);
  void check_draft(Sequence& sequence);
  void pop_oldest();

  Sizes sizes_;
  StateCache cache_;
  DraftPlanner drafts_;
  std::array<Line, static_cast<std::size_t>(SequenceStatus::idle)> lines_;
  Line holders_;   // The unfinished sequences that may have memory to give up, by their standing.
  Line arrivals_;  // The waiting ones again, by their rank.
  std::vector<Candidate> candidates_;
  std::vector<int> free_slots_;
  std::uint64_t last_rank_ = 0;
  std::array<QueuedPlan, kMaxPlans> plans_;
  int oldest_ = 0;
  int queued_ = 0;
  std::uint64_t logits_step_ = 0;  // The step whose logits the device has after the queued ones, if any.
  DecoderStatistics counts_{};
};

}  // namespace everkernel::detail
