#include "runtime/decode/step_runner.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

std::size_t largest_upload(const StepMemory& memory) {
  return std::max({memory.counts.bytes(), memory.hidden.bytes(), memory.page_table.bytes()}) / kStepRows;
}

bool chooses(const Row& row) { return row.role == Role::draw || row.role == Role::offer; }

void assign(std::vector<float>& to, Span<const float> from) { to.assign(from.data(), from.data() + from.size()); }

}  // namespace

StepRunner::StepRunner(const Model& model, const DecoderOptions& options)
    : model_(model),
      memory_(model, options),
      programs_(model, options, memory_),
      courier_(model.runtime(), programs_.transfer(), programs_.transfer_task(), largest_upload(memory_)),
      page_table_(memory_.page_table.size(), PagePool::kNone) {}

void StepRunner::prepare(const Settings& settings) {
  const auto allocate = [&](std::array<Buffer<float>, 2>& copies, std::size_t size) {
    for (Buffer<float>& copy : copies) {
      if (copy.empty()) copy = model_.runtime().allocate<float>(size, Memory::host);
    }
  };
  if (settings.reads_logits()) allocate(host_logits_, memory_.logits.size());
  if (settings.keep_hidden) allocate(host_hidden_, memory_.final_hidden.size());
}

void StepRunner::submit(Flight& flight) {
  if (std::exchange(workspaces_in_doubt_, false)) {
    courier_.copy(memory_.workspace, {});
    courier_.copy(memory_.sampling_scratch, {});
  }
  for (const PageCopy& copy : flight.page_copies) copy_page(copy);

  if (flight.forward) latest_rows_ = flight.rows.size();
  const StepProgram& step = flight.forward ? programs_.forward(latest_rows_, std::ranges::any_of(flight.rows, chooses))
                                           : programs_.draw(latest_rows_);
  if (step.rows == 1) {
    submit_step<1>(flight, step);
  } else {
    submit_step<kStepRows>(flight, step);
  }
  if (flight.forward) fetch_drafts(flight);
  courier_.take_tickets(flight.tickets);
}

template <int kRows>
void StepRunner::submit_step(const Flight& flight, const StepProgram& step) {
  BeginStepArguments<kRows> begin = memory_.begin_arguments<kRows>();
  const int rows = std::min(static_cast<int>(flight.rows.size()), kRows);
  begin.live_rows = flight.forward ? rows : 0;
  for (int i = 0; i < rows; ++i) {
    if (flight.rows[i].sequence) begin.rows[i] = send_row(flight, i);
  }
  SamplingArguments sampling = step.sampling;
  sampling.results_copy = memory_.host_results.slice(flight.index * kStepRows, step.rows);
  const std::array changes{Change(step.begin, begin), Change(step.sampler.value_or(step.begin), sampling)};
  courier_.submit(step.program, std::span(changes).first(step.sampler ? 2 : 1));
}

RowOrder StepRunner::send_row(const Flight& flight, int index) {
  const Row& row = flight.rows[index];
  Sequence& sequence = *row.sequence;
  if (!std::exchange(sequence.slot_loaded, true)) {
    send_slot(sequence);
    sequence.mask_loaded = false;
  }
  RowOrder order{.forced_token = row.reply.forced_token,
                 .slot = static_cast<std::int16_t>(sequence.slot),
                 .follows = static_cast<std::int16_t>(row.follows),
                 .chooses = chooses(row),
                 .samples = row.samples,
                 .use_mask = row.samples && send_mask(sequence, row.reply)};
  if (row.follows < 0) {
    order.position = row.position;
    order.token = std::max(sequence.items.ids()[row.position], -1);
  }
  if (!flight.forward) return order;

  const int page = row.position / kPageTokens;
  if (index == 0 || flight.rows[index - 1].sequence != row.sequence) send_pages(sequence, page);
  const auto entry = static_cast<std::int32_t>(sequence.slot * memory_.pages_per_slot + page);
  if (page_table_[entry] != sequence.pages.held[page]) {
    order.table_entry = entry;
    order.page = page_table_[entry] = sequence.pages.held[page];
  }
  if (row.follows < 0 && order.token < 0) {
    courier_.upload(row_of(memory_.hidden, index), *sequence.items.embedding(row.position));
  }
  return order;
}

void StepRunner::send_slot(const Sequence& sequence) {
  const Settings& settings = sequence.settings;
  RequestSlot slot{.sampling = settings.sampling, .tag = settings.tag};
  slot.sampling.slot = sequence.slot;
  std::ranges::fill(slot.stop_ids, -1);
  std::copy_n(settings.stop_ids.begin(), std::min<std::size_t>(settings.stop_ids.size(), kDeviceStopIds),
              slot.stop_ids);
  courier_.upload(Span(&memory_.descriptor.data()->slots[sequence.slot], 1), {&slot, 1});

  if (settings.sampling.use_bias) {
    const std::span bias = courier_.stage(row_of(memory_.bias, sequence.slot));
    std::ranges::fill(bias, 0.0F);
    for (const auto& [id, value] : settings.logit_bias) bias[id] = value;
  }
  if (settings.sampling.use_counts) {
    const std::span counts = courier_.stage(row_of(memory_.counts, sequence.slot));
    std::ranges::fill(counts, 0U);
    for (const std::int32_t id : sequence.items.ids().first(settings.prompt_length)) {
      if (id >= 0) counts[id] = kInPrompt;
    }
    for (const std::int32_t id : sequence.items.ids().subspan(settings.prompt_length)) ++counts[id];
  }
}

void StepRunner::send_pages(const Sequence& sequence, int count) {
  const std::span pages = std::span(sequence.pages.held).first(count);
  const std::size_t start = sequence.slot * memory_.pages_per_slot;
  const std::span known = std::span(page_table_).subspan(start, count);
  const auto same = static_cast<std::size_t>(std::ranges::mismatch(pages, known).in1 - pages.begin());
  if (same == pages.size()) return;
  std::ranges::copy(pages, known.begin());
  courier_.upload(memory_.page_table.slice(start + same), pages.subspan(same));
}

bool StepRunner::send_mask(Sequence& sequence, const Reply& reply) {
  const std::vector<std::uint32_t>& mask = reply.masked ? sequence.reply_mask : sequence.settings.allowed;
  if (mask.empty()) return false;
  if (reply.masked || !sequence.mask_loaded) courier_.upload(row_of(memory_.masks, sequence.slot), mask);
  sequence.mask_loaded = !reply.masked;
  return true;
}

void StepRunner::copy_page(const PageCopy& copy) {
  const int layers = model_.info().layers;
  const std::size_t bytes = model_.cache_bytes(1) / layers;
  courier_.copy(memory_.cache.slice(copy.to * bytes, bytes), memory_.cache.slice(copy.from * bytes, bytes), layers,
                memory_.pages * bytes);
  // The next copy may overwrite this one's source.
  courier_.flush();
}

void StepRunner::fetch_drafts(const Flight& flight) {
  for (std::size_t i = 0; i < flight.rows.size(); ++i) {
    if (!chooses(flight.rows[i])) continue;
    const Settings& settings = flight.rows[i].sequence->settings;
    if (settings.reads_logits()) courier_.copy(row_of(host_logits_[flight.step % 2], i), row_of(memory_.logits, i));
    if (settings.keep_hidden) courier_.copy(row_of(host_hidden_[flight.step % 2], i), row_of(memory_.final_hidden, i));
  }
  courier_.flush();
}

const SamplingResult& StepRunner::result(const Flight& flight, int row) const {
  return memory_.host_results.data()[flight.index * kStepRows + row];
}

void StepRunner::read_draft(const Flight& flight, int row) const {
  Sequence& sequence = *flight.rows[row].sequence;
  if (sequence.settings.reads_logits()) assign(sequence.draft.logits, row_of(host_logits_[flight.step % 2], row));
  if (sequence.settings.keep_hidden) assign(sequence.draft.hidden, row_of(host_hidden_[flight.step % 2], row));
}

void StepRunner::reset() {
  courier_.reset();
  std::ranges::fill(page_table_, PagePool::kNone);
  workspaces_in_doubt_ = true;
}

}  // namespace everkernel::detail
