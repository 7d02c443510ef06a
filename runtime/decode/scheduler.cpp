#include "runtime/decode/scheduler.hpp"

#include <algorithm>
#include <climits>
#include <functional>
#include <utility>

#include "kernels/draft/cycle.hpp"
#include "runtime/decode/prompt_scores.hpp"

namespace everkernel::detail {
namespace {

void make_room_for_draft(Sequence& sequence, TurnState& turn, std::size_t tokens) {
  turn.make_room_for(2 * sequence.verifier.reserve(tokens));
}

Backlog backlog_of(const Sequence& sequence, int computed) {
  return {computed, sequence.rows_after(computed), sequence.scores()};
}

}  // namespace

Scheduler::Scheduler(const Sizes& sizes, bool share_prefixes)
    : sizes_(sizes), cache_(sizes, share_prefixes), drafts_(sizes_) {
  for (int slot = sizes.max_running; slot-- > 0;) free_slots_.push_back(slot);
  candidates_.reserve(sizes.max_running);
  for (int index = 0; index < kMaxPlans; ++index) {
    StepPlan& plan = plans_[index].plan;
    plan.index = index;
    plan.ranges.reserve(sizes.max_running);
    plan.page_copies.reserve(sizes.pools.size() * sizes.max_running);
    plan.table_updates.reserve(sizes.pools.size() * sizes.max_running);
    plan.state_rows.reserve(sizes.states > 0 ? sizes.chunk_rows : 0);
    plans_[index].members.reserve(sizes.max_running);
  }
}

DecoderStatistics Scheduler::statistics() const {
  DecoderStatistics statistics = counts_;
  statistics.waiting = line(SequenceStatus::waiting).size();
  statistics.running = line(SequenceStatus::running).size();
  statistics.requests = statistics.waiting + statistics.running + line(SequenceStatus::paused).size();
  cache_.count(statistics);
  return statistics;
}

bool Scheduler::has_work() const {
  return !line(SequenceStatus::waiting).empty() ||
         !std::ranges::all_of(line(SequenceStatus::running),
                              [](const auto& each) { return each.second->waits_for_answer(); });
}

bool Scheduler::expects_answer() const {
  return queued_ > 0 && std::ranges::any_of(line(SequenceStatus::running), [&](const auto& each) {
           const Sequence& sequence = *each.second;
           return sequence.verifier.has_pending() && sequence.verifier.step() == logits_step_ &&
                  sequence.waits_for_answer();
         });
}

// What callers do to a sequence.

void Scheduler::start(Sequence& sequence, const Items& input, CheckedOptions options, TurnState& turn) {
  // Memory for all that follows, so that a lack of it changes nothing, and neither a token nor the end allocates.
  cache_.reserve(sequence, options.length_limit, input.has_embeddings());
  sequence.items.reserve(options.length_limit, input);
  make_room_for_draft(sequence, turn, std::max(options.speculate, sizes_.drafter ? sizes_.drafter->tokens : 0));

  finish(sequence, Finish::cancelled);
  leave_line(sequence);
  const int earlier = sequence.items.size();
  sequence.items.append(input);
  if (options.scope) sequence.holdings.scope = options.scope;
  sequence.options = std::move(options);
  sequence.turn = &turn;
  turn.begin(earlier, sequence.items.size(), sequence.options.sampling.seed);
  sequence.next_scored = std::max(earlier - 1, 0);
  sequence.rank = sequence.seniority = ++last_rank_;
  sequence.priority = sequence.overtaken_by = sequence.options.priority;
  sequence.overtaken_steps = 0;
  sequence.acceptance = drafts_.policy().expected();
  ++counts_.turns;
  counts_.prompt_tokens += sequence.items.size();
  move_to(sequence, SequenceStatus::waiting);
  if (sequence.holdings.computed > 0) add_holder(sequence);
}

void Scheduler::finish(Sequence& sequence, Finish reason, std::exception_ptr error) {
  if (sequence.has_finished()) return;
  leave_line(sequence);
  sequence.holder_place.leave();
  sequence.rank = ++last_rank_;
  sequence.verifier.reset();
  // The device skips the row of a stop token, and to continue takes the last position's logits anyway.
  cache_.truncate(sequence, sequence.items.size() - 1);
  cache_.settle(sequence, counts_.steps);
  if (sequence.holdings.computed > 0) move_to(sequence, SequenceStatus::cached);
  std::exchange(sequence.turn, nullptr)->end(reason, std::move(error));
}

void Scheduler::rewind(Sequence& sequence, int length) {
  finish(sequence, Finish::cancelled);
  sequence.items.truncate(length);
  cache_.truncate(sequence, length - 1);
  if (sequence.holdings.computed == 0) leave_line(sequence);
}

void Scheduler::clone(const Sequence& original, Sequence& copy) {
  copy.items = original.items;
  cache_.share(original, copy, original.items.size() - 1);
}

void Scheduler::answer(Sequence& sequence, const Answer& answer) {
  sequence.turn->make_room_for(1);
  if (Outcome* outcome = sequence.verifier.answer(answer, sequence.options)) accept(sequence, *outcome);
  if (sequence.slot < 0) set_aside(sequence);
}

void Scheduler::propose(Sequence& sequence, std::span<const std::int32_t> draft) {
  make_room_for_draft(sequence, *sequence.turn, draft.size());
  sequence.verifier.propose(draft);
}

// The lines.

// It is idle afterwards, and has no slot.
void Scheduler::leave_line(Sequence& sequence) {
  if (sequence.slot >= 0) free_slots_.push_back(std::exchange(sequence.slot, -1));
  sequence.status = SequenceStatus::idle;
  sequence.is_owed = sequence.is_stalled = false;
  sequence.arrival_place.leave();
  sequence.status_place.leave();
}

void Scheduler::move_to(Sequence& sequence, SequenceStatus status) {
  if (sequence.status == status) return;
  leave_line(sequence);
  sequence.status = status;
  join_line(sequence);
}

// That of its status.
void Scheduler::join_line(Sequence& sequence) {
  LineOrder order{.number = sequence.rank};
  if (sequence.status == SequenceStatus::waiting) {
    sequence.arrival_place.join(arrivals_, order, sequence.shared_from_this());
    order = {sequence.priority, sequence.rows_after(cache_.positions_at_hand(sequence)), sequence.rank};
  }
  sequence.status_place.join(line(sequence.status), order, sequence.shared_from_this());
}

void Scheduler::add_holder(Sequence& sequence) {
  sequence.holder_place.join(holders_, sequence.standing(), sequence.shared_from_this());
}

// Finds the place of a sequence that has no slot, or is to lose it.
void Scheduler::set_aside(Sequence& sequence) {
  if (sequence.has_finished()) return;
  // Sampling needs a slot, and by the time that it has one, other steps have overwritten its logits.
  if (sequence.verifier.has_pending() && sequence.verifier.has_answer()) discard_pending(sequence);
  move_to(sequence, sequence.needs_rows() ? SequenceStatus::waiting : SequenceStatus::paused);
}

// The next range starts at the last known position.
void Scheduler::discard_pending(Sequence& sequence) {
  sequence.verifier.discard_pending();
  cache_.truncate(sequence, sequence.items.size() - 1);
}

// What goes into a step.

const StepPlan* Scheduler::plan() {
  if (queued_ == kMaxPlans) return nullptr;
  QueuedPlan& queued = plans_[(oldest_ + queued_) % kMaxPlans];
  StepPlan& plan = queued.plan;
  plan.is_matched = plan.drafter_follows = false;
  plan.catch_up = {};
  plan_samples(queued);
  plan.forward = plan.ranges.empty();
  plan.step = counts_.steps + (plan.forward ? 1 : 0);
  if (plan.forward && may_plan_step()) plan_step(queued);
  if (plan.ranges.empty()) return nullptr;

  counts_.steps = plan.step;
  counts_.rows += plan.rows;
  if (plan.forward) logits_step_ = plan.scored_rows > 0 ? 0 : plan.step;
  ++queued_;
  return &plan;
}

// Serves the Answers that came after their logits had been queued.
void Scheduler::plan_samples(QueuedPlan& queued) {
  for (const auto& [order, sequence] : line(SequenceStatus::running)) {
    Verifier& verifier = sequence->verifier;
    if (!verifier.has_pending() || !verifier.has_answer()) continue;
    if (verifier.step() == logits_step_) {
      verifier.plan_pending_sample(add_range(queued, *sequence, sequence->items.size() - 1, 1));
    } else {
      // The logits have been overwritten, so the next step computes them again.
      discard_pending(*sequence);
    }
  }
}

bool Scheduler::may_plan_step() {
  // A step can take its tokens only from the step just before it, so all older ones must have completed.
  if (queued_ > 0 && oldest()->step != counts_.steps) return false;
  // A turn that came now would wait for both chunks.
  if (queued_ > 0 && plans_[oldest_].holds_next) return false;
  const Line& running = line(SequenceStatus::running);
  if (!drafts_.prepare(running, may_admit())) return false;
  // Wrong drafts are about to give their memory back, so nobody must lose any for want of it.
  const auto verifies = [](const auto& each) { return each.second->verifier.queued_drafts() > 0; };
  const auto needs_rows = [](const auto& each) { return each.second->needs_rows(); };
  return std::ranges::none_of(running, verifies) ||
         frees_units(static_cast<int>(std::ranges::count_if(running, needs_rows)));
}

// It may err on the side of yes.
bool Scheduler::may_admit() const {
  if (arrivals_.empty()) return false;
  const Sequence& first = *line(SequenceStatus::waiting).begin()->second;
  const Sequence& oldest = *arrivals_.begin()->second;
  const int priority = std::max(first.priority, oldest.overtaken_steps == kPatience ? oldest.overtaken_by : INT_MIN);
  return !free_slots_.empty() || slot_victim(priority, counts_.steps + 1) != nullptr;
}

void Scheduler::plan_step(QueuedPlan& queued) {
  Planning step{queued, StepBudget(sizes_)};
  list_candidates(step);
  serve_overdue(step);

  // The running sequences and those in line are each in order, and are served as one.
  const Line& waiting = line(SequenceStatus::waiting);
  auto next = candidates_.begin();
  for (bool admits = !drafts_.is_matched(); next != candidates_.end() || (admits && !waiting.empty());) {
    if (admits && !waiting.empty() && (next == candidates_.end() || waiting.begin()->first < next->order)) {
      Sequence& first = *waiting.begin()->second;
      admits = (!step.closed_priority || first.priority > *step.closed_priority) && admit(step, first);
    } else {
      serve(step, *(next++)->sequence);
    }
  }

  StepPlan& plan = queued.plan;
  const auto has_drafters = [](const RowRange& range) { return range.drafter_tokens > 0; };
  const bool has_no_prompt = plan.rows == std::ssize(plan.ranges);
  plan.is_matched = drafts_.is_matched() || (sizes_.drafter && has_no_prompt && plan.rows <= kMatchedRows);
  plan.drafter_follows = sizes_.drafter && (!sizes_.drafter->may_lag || std::ranges::any_of(plan.ranges, has_drafters));
  for (std::size_t i = 0; i < plan.ranges.size(); ++i)
    drafts_.note_range(plan, *queued.members[i].sequence, plan.ranges[i]);

  count_overtaking(plan, line(SequenceStatus::running), arrivals_);
  const auto has_more = [](const RowRange& range) { return range.role == Role::none; };
  queued.holds_next = step.budget.is_long() && std::ranges::any_of(queued.plan.ranges, has_more);
}

// One that lacks only a row for its next token is owed that row. Prompts and drafts get the rest.
void Scheduler::list_candidates(Planning& step) {
  candidates_.clear();
  for (const auto& [order, sequence] : line(SequenceStatus::running)) {
    if (sequence->decodes()) step.budget.set_busy();
    const int rows = sequence->rows_after(sequence->holdings.computed);
    sequence->is_owed = sequence->needs_rows() && rows == 1;
    if (!sequence->needs_rows()) continue;
    candidates_.push_back({{sequence->priority, rows, sequence->seniority}, sequence.get()});
    if (sequence->is_stalled) step.close_line_to(sequence->priority);
    if (!sequence->is_owed) continue;
    ++step.owed;
    step.budget.owe(sequence->holdings.computed);
  }
  std::ranges::sort(candidates_, std::less(), &Candidate::order);
}

// It also rises to the priority of those that overtook it, or they could take its slot and its memory again.
void Scheduler::serve_overdue(Planning& step) {
  Sequence* overdue = find_overdue(line(SequenceStatus::running), arrivals_);
  if (overdue == nullptr) return;
  if (overdue->priority < overdue->overtaken_by) {
    overdue->priority = overdue->overtaken_by;
    join_line(*overdue);
    add_holder(*overdue);
  }
  if (overdue->status == SequenceStatus::waiting) {
    admit(step, *overdue);
  } else {
    serve(step, *overdue);
  }
  if (overdue->planned_step == step.queued.plan.step) overdue->overtaken_steps = 0;
}

bool Scheduler::admit(Planning& step, Sequence& sequence) {
  // A new slot is set up from the tokens that the host has seen.
  if (sequence.verifier.queued_tokens() > 0) return false;
  Sequence* victim = free_slots_.empty() ? slot_victim(sequence.priority, step.queued.plan.step) : nullptr;
  if (free_slots_.empty() && victim == nullptr) return false;
  const bool frees_row = victim != nullptr && victim->is_owed;
  if (!frees_row && rows_left(step) <= 0) return false;
  const int expected = sequence.items.size() - sequence.status_place.order().rows;
  if (step.budget.rows_for(backlog_of(sequence, expected)) == 0) return false;

  if (victim != nullptr) {
    step.owed -= frees_row ? 1 : 0;
    ++counts_.preemptions;
    set_aside(*victim);
  }
  if (sequence.seniority == sequence.rank) sequence.seniority = ++last_rank_;
  add_holder(sequence);
  move_to(sequence, SequenceStatus::running);
  sequence.slot = free_slots_.back();
  sequence.new_slot = true;
  free_slots_.pop_back();
  serve(step, sequence);
  return true;
}

// One that waits for an Answer, or else the last in standing if its priority is lower. It keeps its memory.
Sequence* Scheduler::slot_victim(int priority, std::uint64_t step) const {
  Sequence* last = nullptr;
  for (const auto& [order, each] : line(SequenceStatus::running)) {
    if (gives_way(*each)) return each.get();
    if (each->priority >= priority || each->planned_step == step || each->verifier.has_pending()) continue;
    if (last == nullptr || last->standing() < each->standing()) last = each.get();
  }
  return last;
}

// Besides those that are owed.
int Scheduler::rows_left(const Planning& step) const {
  const StepPlan& plan = step.queued.plan;
  const int width = drafts_.is_matched() ? kMatchedRows : step.budget.width();
  return plan.logit_rows + step.owed < sizes_.logit_rows ? width - plan.rows - step.owed : 0;
}

void Scheduler::serve(Planning& step, Sequence& sequence) {
  const StepPlan& plan = step.queued.plan;
  if (sequence.status != SequenceStatus::running || sequence.planned_step == plan.step) return;
  const int owed = std::exchange(sequence.is_owed, false) ? 1 : 0;
  step.owed -= owed;
  // A better one has taken all that this had, and still lacks memory.
  if (step.out_of_memory && !(sequence.standing() < *step.out_of_memory)) return;
  const int left = rows_left(step);
  if (left <= 0 || !cache_.prepare(sequence, plan.step)) return;
  // Rows can be chained only to drafts that have kept all their memory.
  const int queued_drafts = sequence.verifier.queued_drafts();
  if (queued_drafts > 0 && sequence.holdings.computed != sequence.items.size() + queued_drafts) return;

  Backlog backlog = backlog_of(sequence, sequence.holdings.computed);
  backlog.rows -= owed;
  const int rows = std::min(owed + step.budget.rows_for(backlog), left);
  if (rows == 0) return;
  // A draft is only a guess, so it also leaves room for those in line.
  const auto in_line = static_cast<int>(std::min<std::size_t>(line(SequenceStatus::waiting).size(), kDraftingRows));
  const int drafted =
      std::min(left, kDraftingRows - plan.logit_rows - step.owed) - 1 - (drafts_.is_matched() ? 0 : in_line);
  sequence.is_stalled =
      !plan_range(step.queued, sequence, {.rows = rows, .drafted = std::max(drafted, 0), .owed = step.owed});
  if (sequence.is_stalled) {
    step.out_of_memory = sequence.standing();
    step.close_line_to(sequence.priority);
  }

  if (sequence.planned_step != plan.step) return;
  const RowRange& range = plan.ranges.back();
  step.budget.spend(range.position + owed, range.rows - owed, range.scored_rows);
  if (range.new_slot && range.role != Role::none) step.budget.note_whole_turn();
}

bool Scheduler::plan_range(QueuedPlan& queued, Sequence& sequence, Room room) {
  StepPlan& plan = queued.plan;
  const int& computed = sequence.holdings.computed;
  const int start = computed;
  const bool follows = start >= sequence.items.size();
  const int end = follows ? start + 1 : std::min(sequence.items.size(), start + room.rows);
  bool had_memory = true;
  while (computed < end && had_memory)
    had_memory = cache_.advance(sequence, end, plan) || evict_for(sequence, plan.step);
  if (computed == start) return had_memory;

  RowRange& range = add_range(queued, sequence, start, computed - start);
  sequence.planned_step = plan.step;
  counts_.cached_tokens += sequence.turn->note_rows(start, computed);
  plan_scores(sequence, range);
  if (follows) range.follows = sequence.verifier.logit_row();
  range.earlier_drafts = sequence.verifier.queued_drafts();
  if (computed == sequence.planned_length() && !sequence.generates()) {
    range.role = Role::last;
  } else if (follows || computed == sequence.planned_length()) {
    const std::span draft = plan_draft(plan, sequence, range, room);
    range.rows += static_cast<int>(draft.size());
    sequence.verifier.plan_logits(plan, range, draft, sequence.options);
  }
  cache_.describe(sequence, range, plan);
  plan.rows += range.rows;
  plan.logit_rows += range.logit_rows;
  plan.scored_rows += range.scored_rows;
  return had_memory;
}

// A draft is only a guess, so it takes no memory from an unfinished sequence.
std::span<const std::int32_t> Scheduler::plan_draft(StepPlan& plan, Sequence& sequence, RowRange& range, Room room) {
  if (room.drafted == 0 || range.rows > 1) return {};
  const std::span draft = drafts_.draft_for(plan, sequence, range);
  const int length = sequence.holdings.computed;
  const auto wanted = static_cast<int>(std::min<std::size_t>(draft.size(), room.drafted));
  const int end = std::min(length + wanted, sequence.options.length_limit - 1);
  // A drafter asks in every step, so the rows after this one would find no memory time and again.
  const auto leaves_enough = [&] { return !sizes_.drafter || room.owed == 0 || frees_units(room.owed + 1); };
  while (sequence.holdings.computed < end && leaves_enough() && (cache_.advance(sequence, end, plan) || evict_cached()))
    continue;
  const int drafted = sequence.holdings.computed - length;
  counts_.drafted += drafted;
  if (drafted > 0 && draft.front() < 0) range.drafter_tokens = drafted;
  return draft.first(drafted);
}

RowRange& Scheduler::add_range(QueuedPlan& queued, Sequence& sequence, int position, int rows) {
  queued.members.push_back({sequence.shared_from_this(), sequence.rank});
  return queued.plan.ranges.emplace_back(RowRange{.sequence = &sequence,
                                                  .slot = sequence.slot,
                                                  .new_slot = std::exchange(sequence.new_slot, false),
                                                  .position = position,
                                                  .rows = rows});
}

// Each eviction takes the last page of a sequence, and its recurrent states beyond it. That frees nothing if others
// hold them too.
bool Scheduler::evict_cached() {
  if (line(SequenceStatus::cached).empty()) return false;
  Sequence& victim = *line(SequenceStatus::cached).begin()->second;
  cache_.drop_last_page(victim);
  if (victim.holdings.computed == 0) leave_line(victim);
  return true;
}

bool Scheduler::frees_units(int rows) {
  while (cache_.fewest_free_units() < static_cast<std::size_t>(rows)) {
    if (!evict_cached()) return false;
  }
  return true;
}

// What the step has planned so far names its pages, so those stay.
bool Scheduler::evict_for(const Sequence& needy, std::uint64_t step) {
  if (evict_cached()) return true;
  for (auto after = holders_.end(); after != holders_.begin();) {
    Sequence& victim = *std::prev(after)->second;
    const bool has_slot = victim.status == SequenceStatus::running;
    const bool yields = needy.standing() < victim.standing() || !has_slot || gives_way(victim);
    if (victim.holdings.computed == 0 && !has_slot) {
      victim.holder_place.leave();
    } else if (victim.holdings.computed > 0 && victim.planned_step != step && yields) {
      cache_.drop_last_page(victim);
      ++counts_.pages_taken;
      return true;
    } else {
      --after;
    }
  }
  return false;
}

// Whether only its caller can move it on, and neither the queue nor the step being planned needs its slot.
bool Scheduler::gives_way(const Sequence& sequence) const {
  const Verifier& verifier = sequence.verifier;
  return verifier.has_pending() && verifier.step() <= counts_.steps && !verifier.has_answer() &&
         verifier.queued_tokens() == 0;
}

// What comes out of a step.

const StepPlan* Scheduler::oldest() const { return queued_ == 0 ? nullptr : &plans_[oldest_].plan; }

bool Scheduler::complete(std::span<const RangeResult> results) {
  auto& [plan, members, holds_next] = plans_[oldest_];
  // All that can run out of memory comes first, and may be done again.
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (!members[i].wants_result()) continue;
    members[i].sequence->verifier.store(plan, plan.ranges[i], results[i]);
    members[i].sequence->turn->make_room_for(plan.ranges[i].logit_rows);
    members[i].score_error = keep_scores(*members[i].sequence, plan.ranges[i], results[i].scores);
  }

  const bool held_next = holds_next;
  bool drafts_itself = false;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (!members[i].wants_result()) continue;
    Sequence& sequence = *members[i].sequence;
    if (members[i].score_error) {
      finish(sequence, Finish::failed, members[i].score_error);
      continue;
    }
    const bool asks = sequence.options.lock_step != LockStep::off;
    Outcome* outcome = sequence.verifier.complete(plan, plan.ranges[i]);
    drafts_itself |= outcome != nullptr && !asks && (sequence.options.speculate > 0 || sizes_.drafter);
    // Behind each drafted token that was right, another sample is pending.
    for (; outcome != nullptr; outcome = asks ? nullptr : sequence.verifier.take_pending()) accept(sequence, *outcome);
    sequence.verifier.move_on();
    if (plan.ranges[i].role == Role::last) finish(sequence, Finish::length);
    if (sequence.slot < 0) set_aside(sequence);
    if (sequence.waits_for_answer()) sequence.turn->tell_watchers();
  }
  pop_oldest();
  return held_next || (drafts_itself && queued_ == 0);
}

void Scheduler::accept(Sequence& sequence, Outcome& outcome) {
  if (outcome.error) return finish(sequence, Finish::failed, outcome.error);
  const CheckedOptions& options = sequence.options;
  Token& from = outcome.token;
  const std::int32_t id = from.id;
  Token token{.id = id, .log_probability = from.log_probability, .top = std::move(from.top)};
  if (options.keep_logits) token.logits = std::move(from.logits);
  if (options.keep_hidden) token.hidden = std::move(from.hidden);
  sequence.turn->push(std::move(token));
  sequence.items.append(id);
  ++counts_.tokens;

  check_draft(sequence);

  if (std::ranges::count(options.stop_ids, id) > 0) {
    finish(sequence, Finish::stop);
  } else if (sequence.items.size() == options.length_limit) {
    finish(sequence, Finish::length);
  }
}

// Against the token that the sequence has just taken.
void Scheduler::check_draft(Sequence& sequence) {
  Verifier& verifier = sequence.verifier;
  const int open = verifier.open_drafts();
  const Verifier::Verdict verdict = verifier.follow(sequence.items.ids().back());
  if (verdict == Verifier::Verdict::no_draft) return;
  if (verifier.is_drafters()) drafts_.policy().record(sequence.acceptance, verdict == Verifier::Verdict::right);
  if (verdict == Verifier::Verdict::right) {
    ++counts_.accepted;
  } else if (verifier.is_chained()) {
    cache_.retract(sequence, sequence.items.size() - 1, open);
  } else {
    cache_.truncate(sequence, sequence.items.size() - 1);
  }
}

void Scheduler::fail_queued(const std::exception_ptr& error) {
  for (; queued_ > 0; pop_oldest()) {
    for (const Member& member : plans_[oldest_].members) {
      if (member.wants_result()) finish(*member.sequence, Finish::failed, error);
    }
  }
  while (evict_cached()) continue;
  for (const auto& [order, sequence] : holders_) {
    cache_.truncate(*sequence, 0);
    set_aside(*sequence);
  }
  cache_.withdraw_all();
}

void Scheduler::pop_oldest() {
  auto& [plan, members, holds_next] = plans_[oldest_];
  holds_next = false;
  plan.rows = plan.logit_rows = plan.scored_rows = 0;
  plan.ranges.clear();
  plan.page_copies.clear();
  plan.table_updates.clear();
  plan.state_rows.clear();
  members.clear();
  oldest_ = (oldest_ + 1) % kMaxPlans;
  --queued_;
}

}  // namespace everkernel::detail
