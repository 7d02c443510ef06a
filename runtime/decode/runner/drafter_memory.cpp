#include "runtime/decode/runner/drafter_memory.hpp"

#include <fmt/core.h>

#include "runtime/decode/step_plan.hpp"
#include "runtime/model/drafting.hpp"

namespace everkernel::detail {

DrafterMemory::DrafterMemory(const Model& model, const DecoderOptions& options, const Sizes& sizes)
    : drafter(drafter_of(model).value()) {
  Runtime runtime = model.runtime();
  const Config& config = config_of(drafter);
  const ModelInfo& info = config.info;
  const auto allocate = [&]<class T>(Buffer<T>& buffer, std::size_t size, Memory where = Memory::device) {
    buffer = runtime.allocate<T>(size, where);
  };
  const std::size_t pages = sizes.pools.front().pages;
  const std::size_t widest = sizes.chunk_rows;
  try {
    allocate(cache, drafter.cache_bytes(pages, options.cache_format));
    allocate(states, sizes.states * info.state_bytes);
    allocate(workspace, (drafter.workspace_bytes(sizes.chunk_rows, options.cache_format) + 3) / 4);
    allocate(taps, widest * config.target_width);
    allocate(hidden, widest * info.hidden);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(
        fmt::format("The drafter's cache and steps do not fit; lower cache_tokens or chunk_tokens, or set "
                    "draft_tokens to 0. {}",
                    error.what()));
  }
  std::size_t before = 0;
  for (const family::PagedKv& kv : config.inventory.pages) {
    const std::size_t bytes = pages * page_bytes(attention_shape(kv, kv.kv_heads, info.type, options.cache_format));
    layer_caches.push_back(cache.slice(before, bytes));
    before += bytes;
  }

  constexpr std::size_t kRows = kMatchedRows;
  const int rank = config.drafting->markov.rank;
  allocate(pass, 1);
  token_places = runtime.upload(config.token_places);
  allocate(tokens, widest);
  allocate(rows, widest);
  allocate(state_rows, info.state_bytes > 0 ? widest : 0);
  allocate(head_logits, kRows * info.vocabulary);
  allocate(markov_ranks, kRows * rank);
  allocate(markov_bias, rank > 0 ? kRows * info.vocabulary : 0);
  const bool spreads = rank > 0 || !token_places.empty() || info.vocabulary != model.info().vocabulary;
  allocate(logits, spreads ? kRows * model.info().vocabulary : 0);
  allocate(sampled, kRows);
  allocate(drafts, kRows);
  allocate(host_drafts, kMaxPlans * kRows, Memory::host);
  allocate(missed_tokens, std::size_t{kMaxPlans} * sizes.catch_up_rows(), Memory::host);
}

}  // namespace everkernel::detail
