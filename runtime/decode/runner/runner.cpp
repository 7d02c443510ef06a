#include "runtime/decode/runner/runner.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/decode/sequence.hpp"

namespace everkernel::detail {
namespace {

std::size_t largest_upload(const StepMemory& memory, const Sizes& sizes) {
  return std::max({memory.counts.bytes() / sizes.max_running, memory.hidden.bytes() / memory.rows.size(),
                   memory.page_table(0).bytes() / sizes.max_running});
}

bool touch_same_page(const PageCopy& one, const PageCopy& other) {
  return one.pool == other.pool && (one.to == other.to || one.to == other.from || one.from == other.to);
}

}  // namespace

Runner::Runner(const Model& model, const DecoderOptions& options, const Sizes& sizes)
    : Runner(model, options, sizes, {}) {}

Runner::Runner(const Model& model, const DecoderOptions& options, const Sizes& sizes, ProgramBatch batch)
    : sizes_(sizes),
      model_(model),
      memory_(model, options, sizes),
      drafter_(sizes.drafter ? std::make_unique<DrafterRunner>(model, options, sizes, memory_, batch) : nullptr),
      programs_(model, options, sizes, memory_,
                drafter_ ? std::optional<Span<float>>(drafter_->memory().taps) : std::nullopt, batch),
      scorer_(model, options, sizes, memory_),
      uploader_(model.runtime(), programs_.transfer(), programs_.transfer_task(), largest_upload(memory_, sizes)),
      has_options_mask_(sizes.max_running),
      places_(sizes.logit_rows) {
  for (Submitted& each : submitted_) {
    each.tickets.reserve(Uploader::kMaxTickets);
    each.results.reserve(sizes.max_running);
  }
}

void Runner::prepare(const CheckedOptions& options) {
  const auto allocate = [&](std::array<Buffer<float>, 2>& copies, std::size_t size) {
    for (Buffer<float>& copy : copies) {
      if (copy.empty()) copy = model_.runtime().allocate<float>(size, Memory::host);
    }
  };
  if (options.reads_logits()) allocate(host_logits_, memory_.logits.size());
  if (options.keep_hidden) allocate(host_hidden_, memory_.final_hidden.size());
}

const StepProgram& Runner::program_for(const StepPlan& plan) const {
  const int follows = plan.ranges.front().follows;
  // Only the attention of up to kMaxRows rows can split a long context.
  constexpr int kShortContext = 512;
  const auto is_apart = [&](const RowRange& range) {
    return range.rows == 1 && (plan.rows > kMaxRows || range.position < kShortContext);
  };
  // A Program without logits does not finish the hidden state, which scoring reads.
  return programs_.find({.rows = plan.rows,
                         .logit_rows = std::max(plan.logit_rows, plan.scored_rows > 0 ? 1 : 0),
                         .continues = plan.rows == 1 && follows >= 0 && places_[follows] == 0,
                         .separate = plan.forward && std::ranges::all_of(plan.ranges, is_apart),
                         .matched = plan.is_matched && (plan.rows > 1 || plan.ranges.front().earlier_drafts > 0)});
}

void Runner::submit(const StepPlan& plan) {
  if (std::exchange(workspaces_in_doubt_, false)) {
    uploader_.copy(memory_.workspace, {});
    uploader_.copy(memory_.sampling_scratch, {});
    if (drafter_) uploader_.copy(drafter_->memory().workspace, {});
  }
  copy_pages(plan.page_copies);

  const StepProgram& step = program_for(plan);
  BeginStepArguments begin = memory_.begin_arguments(step.shape.rows, step.shape.logit_rows);
  send_ranges(plan, step.shape, begin);
  begin.table_entries = send_tables(plan);
  const Span<StateRow> state_rows = rows_of(memory_.manifest_states, kMaxPlans, plan.index);
  std::ranges::copy(plan.state_rows, state_rows.data());
  begin.manifest_states = state_rows;
  if (plan.catch_up.rows > 0) drafter_->catch_up(plan, begin, uploader_);
  if (step.shape.matched) drafter_->draft(plan, begin, uploader_);

  // The fewer rows the sampler has, the more SMs share each.
  SamplingArguments sampling = step.sampling;
  sampling.rows = std::max(begin.live_logit_rows, 1);
  sampling.results_copy = rows_of(memory_.host_results, kMaxPlans, plan.index);
  // A Program may lack either task, and its Change is then left out.
  const std::array arguments{Change(step.begin ? *step.begin : *step.sampler, begin),
                             Change(step.sampler ? *step.sampler : *step.begin, sampling)};
  uploader_.submit(step.program, std::span(arguments).first(step.sampler ? 2 : 1).subspan(step.begin ? 0 : 1));

  fetch_results(plan);
  if (plan.scored_rows > 0) scorer_.submit(plan, uploader_, submitted_[plan.index].results);
  if (plan.drafter_follows) drafter_->follow(step.shape.rows, uploader_);
  uploader_.take_tickets(submitted_[plan.index].tickets);
}

void Runner::copy_pages(std::span<const PageCopy> copies) {
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const PageCopy& copy = copies[i];
    const PoolShape& pool = sizes_.pools[copy.pool];
    // The copies of one command run in any order.
    const std::span recent = copies.first(i).last(std::min<std::size_t>(i, kMaxCopies));
    if (std::ranges::any_of(recent, [&](const PageCopy& other) { return touch_same_page(copy, other); })) {
      uploader_.flush();
    }
    if (drafter_ && copy.pool == 0) drafter_->copy_page(copy, uploader_);
    if (pool.layers == 0) continue;
    const Span<std::byte> cache = memory_.caches[copy.pool];
    const std::size_t bytes = cache.size() / pool.layers / pool.pages;
    uploader_.copy(cache.slice(copy.to * bytes, bytes), cache.slice(copy.from * bytes, bytes), pool.layers,
                   pool.pages * bytes);
  }
}

void Runner::send_ranges(const StepPlan& plan, const StepShape& shape, BeginStepArguments& begin) {
  const Span<std::int32_t> tokens = rows_of(memory_.manifest_tokens, kMaxPlans, plan.index);
  const Span<std::int32_t> range_of_row = rows_of(memory_.manifest_range_of_row, kMaxPlans, plan.index);
  const Span<DeviceRange> manifest = rows_of(memory_.manifest_ranges, kMaxPlans, plan.index);
  begin.manifest_tokens = tokens;
  begin.manifest_range_of_row = range_of_row;
  begin.manifest_ranges = manifest;
  const bool is_inline = plan.ranges.size() <= kInlineRanges;
  DeviceRange* const sent = is_inline ? begin.ranges : manifest.data();

  for (const RowRange& range : plan.ranges) {
    if (range.new_slot) send_slot(range);
    const int first_row = std::exchange(begin.live_rows, begin.live_rows + range.rows);
    if (plan.forward) send_input(range, first_row, tokens.data());
    if (!is_inline) std::fill_n(range_of_row.data() + first_row, range.rows, begin.range_count);

    int place = shape.logit_rows < shape.rows ? range.first_logit_row : begin.live_rows - range.logit_rows;
    if (!plan.forward) place = places_[range.first_logit_row];
    for (int row = place; row < place + range.logit_rows; ++row) {
      begin.used_logit_rows[row / 32] |= 1U << row % 32;
      begin.live_logit_rows = std::max(begin.live_logit_rows, row + 1);
    }
    const bool follows = range.follows >= 0;
    sent[begin.range_count++] = {.position = range.position,
                                 .token = follows ? -1 : std::max(range.sequence->items.ids()[range.position], -1),
                                 .forced_token = range.steering.forced_token,
                                 .first_row = static_cast<std::int16_t>(first_row),
                                 .rows = static_cast<std::int16_t>(range.rows),
                                 .slot = static_cast<std::int16_t>(range.slot),
                                 .follows = follows ? places_[range.follows] : std::int16_t{-1},
                                 .first_logit_row = static_cast<std::int16_t>(place),
                                 .logit_rows = static_cast<std::int8_t>(range.logit_rows),
                                 .samples = static_cast<std::int8_t>(range.samples),
                                 .use_mask = range.samples > 0 && send_mask(range)};
  }

  // Only now, since `follows` counts in the step before.
  for (std::size_t i = 0; plan.forward && i < plan.ranges.size(); ++i) {
    const std::span places = std::span(places_).subspan(plan.ranges[i].first_logit_row, plan.ranges[i].logit_rows);
    std::iota(places.begin(), places.end(), sent[i].first_logit_row);
  }
}

void Runner::send_slot(const RowRange& range) {
  has_options_mask_[range.slot] = false;
  const CheckedOptions& options = range.sequence->options;
  RequestSlot slot{.sampling = options.sampling, .tag = options.tag};
  slot.sampling.slot = range.slot;
  std::ranges::fill(slot.stop_ids, -1);
  std::copy_n(options.stop_ids.begin(), std::min<std::size_t>(options.stop_ids.size(), kDeviceStopIds), slot.stop_ids);
  uploader_.upload(Span(&memory_.descriptor.data()->slots[range.slot], 1), {&slot, 1});

  if (options.sampling.use_bias) {
    const std::span bias = uploader_.stage(rows_of(memory_.bias, sizes_.max_running, range.slot));
    std::ranges::fill(bias, 0.0F);
    for (const auto& [id, value] : options.logit_bias) bias[id] = value;
  }
  if (options.sampling.use_counts) {
    const std::span ids = range.sequence->items.ids();
    const std::span counts = uploader_.stage(rows_of(memory_.counts, sizes_.max_running, range.slot));
    std::ranges::fill(counts, 0U);
    for (const std::int32_t id : ids.first(options.prompt_length)) {
      if (id >= 0) counts[id] = kInPrompt;
    }
    for (const std::int32_t id : ids.subspan(options.prompt_length)) ++counts[id];
  }
}

bool Runner::send_mask(const RowRange& range) {
  const bool answered = range.steering.masked;
  const std::span mask = answered ? range.sequence->verifier.answer_mask() : std::span(range.sequence->options.allowed);
  if (mask.empty()) return false;
  if (answered || !has_options_mask_[range.slot]) {
    uploader_.upload(rows_of(memory_.masks, sizes_.max_running, range.slot), mask);
  }
  has_options_mask_[range.slot] = !answered;
  return true;
}

void Runner::send_input(const RowRange& range, int first_row, std::int32_t* tokens) {
  if (range.follows >= 0) return;
  const Items& items = range.sequence->items;
  const int drafted = std::max(range.logit_rows - 1, 0);
  const std::span ids = items.ids().subspan(range.position, range.rows - drafted);
  std::int32_t* end = std::ranges::transform(ids, tokens + first_row, [](auto id) { return std::max(id, -1); }).out;
  std::copy_n(range.sequence->verifier.drafted().begin(), drafted, end);
  if (!items.has_embeddings()) return;

  // Neighbouring embeddings travel as one copy.
  const std::size_t width = model_.info().hidden;
  const std::size_t most = uploader_.largest_upload() / (width * sizeof(float));
  for (std::size_t i = 0; i < ids.size();) {
    std::size_t count = 0;
    while (count < most && i + count < ids.size() && ids[i + count] < 0) ++count;
    if (count == 0) {
      ++i;
      continue;
    }
    auto to = uploader_.stage(memory_.hidden.slice((first_row + i) * width, count * width)).begin();
    for (; count > 0; --count, ++i) {
      to = std::ranges::copy(*items.embedding(range.position + static_cast<int>(i)), to).out;
    }
  }
}

// The step itself writes a few entries, which this returns. Many, as after a shared prefix, take a transfer.
Span<TableEntry> Runner::send_tables(const StepPlan& plan) {
  const Span<TableEntry> entries = rows_of(memory_.table_entries, kMaxPlans, plan.index);
  std::size_t count = 0;
  for (const TableUpdate& update : plan.table_updates) {
    const std::size_t table = update.pool * sizes_.max_running + update.slot;
    auto index = static_cast<std::int32_t>(table * sizes_.pages_per_slot + update.first);
    if (count + update.pages.size() > entries.size()) {
      uploader_.upload(memory_.page_tables.slice(index), update.pages);
    } else {
      for (const std::int32_t page : update.pages) entries.data()[count++] = {index++, page};
    }
  }
  return entries.slice(0, count);
}

void Runner::fetch_results(const StepPlan& plan) {
  const SamplingResult* samples = rows_of(memory_.host_results, kMaxPlans, plan.index).data();
  std::vector<RangeResult>& results = submitted_[plan.index].results;
  results.clear();
  for (const RowRange& range : plan.ranges) {
    RangeResult& result = results.emplace_back();
    if (range.logit_rows == 0) continue;
    const int place = places_[range.first_logit_row];
    result.samples = std::span(samples + place, range.samples);
    if (!plan.forward) continue;
    if (drafter_) result.drafts = drafter_->drafts(plan, range);
    const auto fetch = [&](const std::array<Buffer<float>, 2>& copies, const Buffer<float>& from) {
      const Span<float> to = rows_of(copies[plan.step % 2], sizes_.logit_rows, place, range.logit_rows);
      uploader_.copy(to, rows_of(from, sizes_.logit_rows, place, range.logit_rows));
      return std::span<const float>(to.data(), to.size());
    };
    if (range.sequence->options.reads_logits()) result.logits = fetch(host_logits_, memory_.logits);
    if (range.sequence->options.keep_hidden) result.hidden = fetch(host_hidden_, memory_.final_hidden);
  }
  uploader_.flush();
}

void Runner::reset() {
  uploader_.reset();
  workspaces_in_doubt_ = true;
}

}  // namespace everkernel::detail
