#include "runtime/decode/sizes.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "kernels/built_in.hpp"
#include "runtime/model/drafting.hpp"

namespace everkernel::detail {
namespace {

constexpr std::size_t kMaxCacheTokens = std::size_t{1} << 30;
/// The page tables and a request's ids are sized for the longest sequence, however little of it the cache holds.
constexpr std::size_t kLongestBeyondCache = std::size_t{1} << 20;
constexpr int kMaxChunkRows = 8192;
constexpr int kGpuChunkRows = 2048;
constexpr int kGpuRunning = 128;
/// Wider steps gain the CPU nothing, and only make a cancelled request wait.
constexpr int kCpuChunkRows = 128;
constexpr int kCpuRunning = 32;
/// A request that generates holds the state before its last token, and one for each of the two queued steps.
constexpr int kStatesPerRequest = 3;
constexpr int kMaxStates = 1 << 20;

void choose_widths(Sizes& sizes, const DecoderOptions& options, bool on_gpu) {
  if (options.chunk_tokens != 0) require_range("chunk_tokens", options.chunk_tokens, kDraftingRows, kMaxChunkRows);
  if (options.max_running != 0) require_range("max_running", options.max_running, 1, Decoder::kMaxRunning);

  const int usual_rows = std::max(on_gpu ? kGpuChunkRows : kCpuChunkRows, options.max_running);
  sizes.chunk_rows = options.chunk_tokens == 0 ? usual_rows : options.chunk_tokens;
  const int usual_running = std::min(on_gpu ? kGpuRunning : kCpuRunning, sizes.chunk_rows);
  sizes.max_running = options.max_running == 0 ? usual_running : options.max_running;
  if (sizes.max_running > sizes.chunk_rows) {
    throw InvalidArgument(
        fmt::format("max_running is {}, but chunk_tokens is {}, and each running request takes a row of a step. Raise "
                    "chunk_tokens, or lower max_running.",
                    sizes.max_running, sizes.chunk_rows));
  }
  sizes.logit_rows = std::max(sizes.max_running, kDraftingRows);
}

void choose_gap(Sizes& sizes, const DecoderOptions& options) {
  if (options.busy_chunk_tokens != 0) {
    require_range("busy_chunk_tokens", options.busy_chunk_tokens, kDraftingRows, kMaxChunkRows);
    if (options.token_gap) throw InvalidArgument("busy_chunk_tokens takes the place of token_gap. Give only one.");
  }
  if (options.token_gap && options.token_gap->count() <= 0) throw InvalidArgument("token_gap must be above 0.");
  sizes.busy_chunk_rows = options.busy_chunk_tokens;
  if (options.token_gap) sizes.gap_seconds = std::chrono::duration<double>(*options.token_gap).count();
}

std::optional<DrafterSizes> choose_drafter(const Model& model, const DecoderOptions& options) {
  const std::optional<Model> drafter = drafter_of(model);
  if (!drafter && options.draft_tokens.value_or(0) != 0) {
    throw InvalidArgument(fmt::format("draft_tokens is {}, but {} has no drafter. Load it with a draft.",
                                      *options.draft_tokens, model.info().name));
  }
  if (!drafter || options.draft_tokens == 0) return std::nullopt;
  const family::Drafting& drafting = *config_of(*drafter).drafting;
  require_range("draft_tokens", options.draft_tokens.value_or(0), 0, drafting.most_tokens);
  return DrafterSizes{.tokens = options.draft_tokens.value_or(drafting.most_tokens),
                      .is_fixed = options.draft_tokens.has_value(),
                      .in_one_pass = drafting.mask_token.has_value(),
                      .may_lag = drafting.target_states.empty() && drafter->info().state_bytes == 0,
                      .cost = {drafter->info(), model.runtime().device()}};
}

/// Of the model and its drafter together.
std::size_t one_state_bytes(const Sizes& sizes, const Model& model) {
  return model.info().state_bytes + (sizes.drafter ? drafter_of(model)->info().state_bytes : 0);
}

std::size_t count_states(const Sizes& sizes, const Model& model, const DecoderOptions& options, std::size_t budget) {
  const std::size_t each = one_state_bytes(sizes, model);
  if (options.cache_states != 0) require_range("cache_states", options.cache_states, kStatesPerRequest, kMaxStates);
  if (each == 0) return 0;
  if (options.cache_states != 0) return options.cache_states;
  // As many again for snapshots, and one for each row of a draft.
  const std::size_t wanted = 2 * kStatesPerRequest * sizes.max_running + kDraftingRows;
  const std::size_t for_pages = options.cache_tokens > 0
                                    ? model.cache_bytes(sizes.pages_for(options.cache_tokens), options.cache_format)
                                    : budget;
  return std::clamp<std::size_t>((budget - std::min(for_pages, budget / 2)) / each, kStatesPerRequest, wanted);
}

void choose_pools(Sizes& sizes, const Model& model, const DecoderOptions& options, std::size_t budget) {
  const ModelInfo& info = model.info();
  const auto layers = static_cast<int>(info.windows.size());
  auto sliding = static_cast<int>(std::ranges::count_if(info.windows, [](int window) { return window > 0; }));
  // A drafter needs a pool that gives up no pages.
  if (sizes.drafter && sliding == layers) sliding = 0;
  const bool mixed = sliding > 0 && sliding < layers;
  const int window = sliding == 0 ? 0 : std::ranges::max(info.windows);
  const std::size_t window_pages = sliding == 0 ? 0 : sizes.pages_for(window - 1) + 1;
  const std::size_t enough = sizes.max_running * (window_pages + 1) + sizes.pages_for(sizes.chunk_rows);

  const std::size_t drafters = sizes.drafter ? drafter_of(model)->cache_bytes(1, options.cache_format) : 0;
  const auto page_bytes = [&](CacheLayers kind) {
    return model.cache_bytes(1, options.cache_format, kind) + (kind == CacheLayers::windowed ? 0 : drafters);
  };
  std::size_t affordable = budget / std::max<std::size_t>(page_bytes(CacheLayers::all), 1);
  if (mixed && affordable > enough) {
    affordable = (budget - enough * page_bytes(CacheLayers::windowed)) / page_bytes(CacheLayers::global);
  }
  const std::size_t useful =
      std::min(sizes.max_running * sizes.pages_for(info.context), sizes.pages_for(kMaxCacheTokens));
  const std::size_t pages =
      options.cache_tokens > 0 ? sizes.pages_for(options.cache_tokens) : std::clamp<std::size_t>(affordable, 1, useful);

  sizes.longest = pages * sizes.page_tokens;
  if (mixed) {
    sizes.pools = {{CacheLayers::global, layers - sliding, 0, pages},
                   {CacheLayers::windowed, sliding, window, std::min(pages, enough)}};
  } else {
    sizes.pools = {{CacheLayers::all, layers, window, pages}};
    if (sliding > 0 && pages >= window_pages) sizes.longest = std::max(sizes.longest, kLongestBeyondCache);
  }
  sizes.pages_per_slot = sizes.pages_for(std::min<std::size_t>(sizes.longest, info.context));
}

}  // namespace

Sizes choose_sizes(const Model& model, const DecoderOptions& options, std::size_t free_bytes) {
  if (options.cache_tokens > kMaxCacheTokens) {
    throw InvalidArgument(
        fmt::format("cache_tokens is {}, but must be at most {}.", options.cache_tokens, kMaxCacheTokens));
  }
  if (!(options.cache_share > 0 && options.cache_share < 1)) {
    throw InvalidArgument(fmt::format("cache_share is {}, but must be above 0 and below 1.", options.cache_share));
  }
  // This refuses a format that the model cannot use.
  static_cast<void>(model.cache_bytes(1, options.cache_format));

  Sizes sizes{.page_tokens = options.cache_format.page_tokens, .cost = {model.info(), model.runtime().device()}};
  sizes.drafter = choose_drafter(model, options);
  choose_gap(sizes, options);
  choose_widths(sizes, options, model.runtime().device().kind == Device::gpu);
  const auto budget = static_cast<std::size_t>(static_cast<double>(free_bytes) * options.cache_share);
  sizes.states = count_states(sizes, model, options, budget);
  choose_pools(sizes, model, options, budget - std::min(budget, sizes.states * one_state_bytes(sizes, model)));

  // Every row of a step has a place in the cache, so a small cache needs less working memory.
  const auto cached_rows = static_cast<int>(sizes.pools.front().pages * sizes.page_tokens);
  sizes.chunk_rows = std::min(sizes.chunk_rows, std::max({cached_rows, kCpuChunkRows, sizes.max_running}));
  return sizes;
}

}  // namespace everkernel::detail
