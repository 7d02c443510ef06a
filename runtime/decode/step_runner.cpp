#include "runtime/decode/step_runner.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace everkernel::detail {
namespace {

std::size_t largest_upload(const StepMemory& memory) {
  return std::max({memory.counts.bytes() / kSlots, memory.hidden.bytes() / memory.rows.size(),
                   memory.page_table(0).bytes() / kSlots});
}

void read_result(const SamplingResult& result, int position, Outcome& outcome) {
  outcome.error = nullptr;
  if (result.error != SamplingError::none) {
    outcome.error = std::make_exception_ptr(
        Error(fmt::format("No token can be chosen for position {}. {}", position, describe(result.error))));
  }
  outcome.token.id = result.token;
  outcome.token.log_probability = result.log_probability;
  outcome.token.top.assign(result.top, result.top + result.top_count);
}

}  // namespace

StepRunner::StepRunner(const Model& model, const DecoderOptions& options, const Sizes& sizes)
    : sizes_(sizes),
      model_(model),
      memory_(model, options, sizes),
      programs_(model, options, sizes, memory_),
      courier_(model.runtime(), programs_.transfer(), programs_.transfer_task(), largest_upload(memory_)) {}

void StepRunner::prepare(const Settings& settings) {
  const auto allocate = [&](std::array<Buffer<float>, 2>& copies, std::size_t size) {
    for (Buffer<float>& copy : copies) {
      if (copy.empty()) copy = model_.runtime().allocate<float>(size, Memory::host);
    }
  };
  if (settings.reads_logits()) allocate(host_logits_, memory_.logits.size());
  if (settings.keep_hidden) allocate(host_hidden_, memory_.final_hidden.size());
}

const StepProgram& StepRunner::program_for(const Flight& flight) const {
  return programs_.find({flight.rows, flight.choices, flight.rows == 1 && flight.runs.front().follows == 0});
}

bool StepRunner::gathers(const Flight& flight) const {
  const StepShape& shape = program_for(flight).shape;
  return shape.choices < shape.rows;
}

void StepRunner::submit(Flight& flight) {
  if (std::exchange(workspaces_in_doubt_, false)) {
    courier_.copy(memory_.workspace, {});
    courier_.copy(memory_.sampling_scratch, {});
  }
  for (const PageCopy& copy : flight.page_copies) copy_page(copy);

  const StepProgram& step = program_for(flight);
  const Span<std::int32_t> tokens = rows_of(memory_.manifest_tokens, kMaxFlights, flight.index);
  const Span<TableChange> changes = rows_of(memory_.table_changes, kMaxFlights, flight.index);
  ChangeRoom room(changes.data(), changes.size());
  BeginStepArguments begin = memory_.begin_arguments(step.shape.rows);
  for (const Run& run : flight.runs) {
    begin.runs[begin.run_count++] = send_run(run, begin.live_rows);
    if (flight.forward) {
      send_pages(*run.sequence, room);
      send_input(run, begin.live_rows, tokens.data());
    }
    begin.live_rows += run.rows;
    begin.used_choices |= ((std::uint64_t{1} << run.choices) - 1) << run.first_choice;
  }
  begin.live_choices = static_cast<std::int32_t>(std::bit_width(begin.used_choices));
  begin.manifest_tokens = tokens;
  begin.table_changes = changes.slice(0, changes.size() - room.size());

  // The fewer rows the sampler has, the more SMs share each.
  SamplingArguments sampling = step.sampling;
  sampling.rows = std::max(begin.live_choices, 1);
  sampling.results_copy = rows_of(memory_.host_results, kMaxFlights, flight.index);
  // A step without a sampler leaves out the second Change.
  const std::array arguments{Change(step.begin, begin), Change(step.sampler.value_or(step.begin), sampling)};
  courier_.submit(step.program, std::span(arguments).first(step.sampler ? 2 : 1));

  if (flight.forward) fetch_logits(flight);
  courier_.take_tickets(flight.tickets);
}

RunOrder StepRunner::send_run(const Run& run, int first_row) {
  Sequence& sequence = *run.sequence;
  if (!sequence.slot_loaded) send_slot(sequence);
  return {.first_row = first_row,
          .rows = run.rows,
          .position = run.position,
          .token = run.follows < 0 ? std::max(sequence.items.ids()[run.position], -1) : -1,
          .forced_token = run.reply.forced_token,
          .slot = static_cast<std::int8_t>(sequence.slot),
          .follows = static_cast<std::int8_t>(run.follows),
          .first_choice = static_cast<std::int8_t>(run.first_choice),
          .choices = static_cast<std::int8_t>(run.choices),
          .draws = static_cast<std::int8_t>(run.draws),
          .use_mask = run.draws > 0 && send_mask(sequence, run.reply)};
}

void StepRunner::send_slot(Sequence& sequence) {
  sequence.slot_loaded = true;
  sequence.mask_loaded = false;
  for (PageList& list : sequence.pages.lists) list.sent = 0;

  const Settings& settings = sequence.settings;
  RequestSlot slot{.sampling = settings.sampling, .tag = settings.tag};
  slot.sampling.slot = sequence.slot;
  std::ranges::fill(slot.stop_ids, -1);
  std::copy_n(settings.stop_ids.begin(), std::min<std::size_t>(settings.stop_ids.size(), kDeviceStopIds),
              slot.stop_ids);
  courier_.upload(Span(&memory_.descriptor.data()->slots[sequence.slot], 1), {&slot, 1});

  if (settings.sampling.use_bias) {
    const std::span bias = courier_.stage(rows_of(memory_.bias, kSlots, sequence.slot));
    std::ranges::fill(bias, 0.0F);
    for (const auto& [id, value] : settings.logit_bias) bias[id] = value;
  }
  if (settings.sampling.use_counts) {
    const std::span counts = courier_.stage(rows_of(memory_.counts, kSlots, sequence.slot));
    std::ranges::fill(counts, 0U);
    for (const std::int32_t id : sequence.items.ids().first(settings.prompt_length)) {
      if (id >= 0) counts[id] = kInPrompt;
    }
    for (const std::int32_t id : sequence.items.ids().subspan(settings.prompt_length)) ++counts[id];
  }
}

bool StepRunner::send_mask(Sequence& sequence, const Reply& reply) {
  const std::vector<std::uint32_t>& mask = reply.masked ? sequence.reply_mask : sequence.settings.allowed;
  if (mask.empty()) return false;
  if (reply.masked || !sequence.mask_loaded) courier_.upload(rows_of(memory_.masks, kSlots, sequence.slot), mask);
  sequence.mask_loaded = !reply.masked;
  return true;
}

// The step itself makes a few changes. Many, as after a shared prefix, take a transfer.
void StepRunner::send_pages(Sequence& sequence, ChangeRoom& room) {
  for (std::size_t pool = 0; pool < sizes_.pools.size(); ++pool) {
    PageList& list = sequence.pages.lists[pool];
    const int first = std::max(list.first, list.sent);
    const std::span<const std::int32_t> pages = std::span(list.pages).subspan(first);
    auto entry = static_cast<std::int32_t>((pool * kSlots + sequence.slot) * sizes_.pages_per_slot + first);
    if (pages.size() > room.size()) {
      courier_.upload(memory_.page_tables.slice(entry), pages);
    } else {
      std::ranges::transform(pages, room.begin(), [&](std::int32_t page) { return TableChange{entry++, page}; });
      room = room.subspan(pages.size());
    }
    list.sent = static_cast<int>(list.pages.size());
  }
}

void StepRunner::send_input(const Run& run, int first_row, std::int32_t* tokens) {
  if (run.follows >= 0) return;
  const Sequence& sequence = *run.sequence;
  const int drafted = std::max(run.choices - 1, 0);
  const std::span ids = sequence.items.ids().subspan(run.position, run.rows - drafted);
  std::int32_t* end = std::ranges::transform(ids, tokens + first_row, [](auto id) { return std::max(id, -1); }).out;
  std::copy_n(sequence.choices.draft.begin(), drafted, end);
  if (!sequence.items.has_embeddings()) return;

  // Neighbouring embeddings travel as one copy.
  const std::size_t width = model_.info().hidden;
  const std::size_t most = courier_.largest_upload() / (width * sizeof(float));
  for (std::size_t i = 0; i < ids.size();) {
    std::size_t count = 0;
    while (count < most && i + count < ids.size() && ids[i + count] < 0) ++count;
    if (count == 0) {
      ++i;
      continue;
    }
    auto to = courier_.stage(memory_.hidden.slice((first_row + i) * width, count * width)).begin();
    for (; count > 0; --count, ++i) {
      to = std::ranges::copy(*sequence.items.embedding(run.position + static_cast<int>(i)), to).out;
    }
  }
}

void StepRunner::copy_page(const PageCopy& copy) {
  const PoolShape& pool = sizes_.pools[copy.pool];
  const Span<std::byte> cache = memory_.caches[copy.pool];
  const std::size_t bytes = cache.size() / pool.layers / pool.pages;
  courier_.copy(cache.slice(copy.to * bytes, bytes), cache.slice(copy.from * bytes, bytes), pool.layers,
                pool.pages * bytes);
  // The next copy may overwrite this one's source.
  courier_.flush();
}

void StepRunner::fetch_logits(const Flight& flight) {
  for (const Run& run : flight.runs) {
    if (run.choices == 0) continue;
    const auto fetch = [&](const Buffer<float>& to, const Buffer<float>& from) {
      courier_.copy(rows_of(to, kMaxChoices, run.first_choice, run.choices),
                    rows_of(from, kMaxChoices, run.first_choice, run.choices));
    };
    if (run.sequence->settings.reads_logits()) fetch(host_logits_[flight.step % 2], memory_.logits);
    if (run.sequence->settings.keep_hidden) fetch(host_hidden_[flight.step % 2], memory_.final_hidden);
  }
  courier_.flush();
}

void StepRunner::read_outcomes(const Flight& flight, const Run& run) const {
  Sequence& sequence = *run.sequence;
  for (int i = 0; i < run.choices; ++i) {
    Outcome& outcome = sequence.outcomes[flight.forward ? i : run.outcome];
    const int choice = run.first_choice + i;
    if (i < run.draws) {
      const int position = run.position + run.rows - run.choices + i + 1;
      read_result(memory_.host_results.data()[flight.index * kMaxChoices + choice], position, outcome);
    }
    if (!flight.forward) return;
    const auto read = [&](std::vector<float>& to, const std::array<Buffer<float>, 2>& from) {
      const Span<float> row = rows_of(from[flight.step % 2], kMaxChoices, choice);
      to.assign(row.data(), row.data() + row.size());
    };
    if (sequence.settings.reads_logits()) read(outcome.token.logits, host_logits_);
    if (sequence.settings.keep_hidden) read(outcome.token.hidden, host_hidden_);
  }
}

void StepRunner::reset() {
  courier_.reset();
  workspaces_in_doubt_ = true;
}

}  // namespace everkernel::detail
