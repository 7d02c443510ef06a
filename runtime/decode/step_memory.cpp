#include "runtime/decode/step_memory.hpp"

#include <everkernel/sampling.hpp>

#include <fmt/core.h>

#include "runtime/decode/flight.hpp"

namespace everkernel::detail {

static_assert(kSlots == Decoder::kMaxRunning && kMaxChoices == kMaxDraftTokens + 1);

StepMemory::StepMemory(const Model& model, const DecoderOptions& options, const Sizes& sizes)
    : pages_per_slot(sizes.pages_per_slot) {
  Runtime runtime = model.runtime();
  const auto allocate = [&]<class T>(Buffer<T>& buffer, std::size_t size, Memory where = Memory::device) {
    buffer = runtime.allocate<T>(size, where);
  };
  try {
    for (const PoolShape& pool : sizes.pools) {
      allocate(caches.emplace_back(), model.cache_bytes(pool.pages, sizes.format, pool.kind));
    }
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("A KV cache of {} tokens does not fit in memory; ask for fewer. {}",
                                  sizes.pools.front().pages * sizes.format.page_tokens, error.what()));
  }

  const ModelInfo& info = model.info();
  const std::size_t widest = sizes.chunk_rows;
  try {
    allocate(workspace, (model.workspace_bytes(sizes.chunk_rows, sizes.format) + 3) / 4);
    allocate(hidden, widest * info.hidden);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(
        fmt::format("Steps of {} rows do not fit beside the KV cache; lower chunk_tokens. {}", widest, error.what()));
  }
  allocate(tokens, widest);
  allocate(rows, widest);
  allocate(page_tables, sizes.pools.size() * kSlots * pages_per_slot);
  allocate(sampling_scratch, (sampling_scratch_bytes() + 3) / 4);
  allocate(descriptor, 1);

  const std::size_t vocabulary = info.vocabulary;
  if (options.final_hidden) allocate(final_hidden, std::size_t{kMaxChoices} * info.hidden);
  allocate(logits, kMaxChoices * vocabulary);
  allocate(sampled, kMaxChoices);
  allocate(counts, kSlots * vocabulary);
  allocate(bias, kSlots * vocabulary);
  allocate(masks, kSlots * mask_words(info.vocabulary));

  allocate(manifest_tokens, kMaxFlights * widest, Memory::host);
  allocate(table_changes, kMaxFlights * kMaxTableChanges, Memory::host);
  allocate(host_results, kMaxFlights * kMaxChoices, Memory::host);
}

BeginStepArguments StepMemory::begin_arguments(int program_rows) const {
  return {.step = descriptor,
          .tokens = tokens.slice(0, program_rows),
          .rows = rows.slice(0, program_rows),
          .page_tables = page_tables,
          .sampled = sampled,
          .manifest_tokens = manifest_tokens,
          .table_changes = table_changes,
          .pages_per_slot = static_cast<std::int32_t>(pages_per_slot)};
}

}  // namespace everkernel::detail
