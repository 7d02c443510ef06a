#include "runtime/decode/sizes.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

constexpr std::size_t kDefaultCacheTokens = 16384;
constexpr std::size_t kMaxCacheTokens = std::size_t{1} << 30;
/// The page tables and a request's ids are sized for the longest sequence, however little of it the cache holds.
constexpr std::size_t kLongestBeyondCache = std::size_t{1} << 20;
constexpr int kMaxChunkRows = 8192;
constexpr int kGpuChunkRows = 2048;
/// Wider steps gain the CPU nothing, and only make a cancelled request wait.
constexpr int kCpuChunkRows = 128;

int chunk_rows_for(const char* name, int tokens) {
  require_range(name, tokens, Decoder::kMaxRunning, kMaxChunkRows);
  return tokens;
}

}  // namespace

Sizes::Sizes(const Model& model, const DecoderOptions& options) : format(options.cache_format) {
  const ModelInfo& info = model.info();
  const DeviceInfo device = model.runtime().device();
  const int usual_rows = device.kind == Device::gpu ? kGpuChunkRows : kCpuChunkRows;
  chunk_rows = options.chunk_tokens == 0 ? usual_rows : chunk_rows_for("chunk_tokens", options.chunk_tokens);
  busy_chunk_rows = chunk_rows_for("busy_chunk_tokens", options.busy_chunk_tokens);

  if (options.cache_tokens > kMaxCacheTokens) {
    throw InvalidArgument(
        fmt::format("cache_tokens is {}, but must be at most {}.", options.cache_tokens, kMaxCacheTokens));
  }
  // This also refuses a format that the model cannot use.
  const std::size_t affordable = device.memory_bytes / 16 / model.cache_bytes(1, format);
  const std::size_t pages = options.cache_tokens > 0
                                ? pages_for(options.cache_tokens)
                                : std::clamp<std::size_t>(affordable, 1, pages_for(kDefaultCacheTokens));
  longest = pages * format.page_tokens;

  const auto sliding = static_cast<int>(std::ranges::count_if(info.windows, [](int window) { return window > 0; }));
  const int window = sliding == 0 ? 0 : std::ranges::max(info.windows);
  const std::size_t window_pages = sliding == 0 ? 0 : pages_for(window - 1) + 1;
  if (sliding == 0 || sliding == info.layers) {
    pools = {{CacheLayers::all, info.layers, window, pages}};
    if (sliding > 0 && pages >= window_pages) longest = std::max(longest, kLongestBeyondCache);
  } else {
    const std::size_t enough = Decoder::kMaxRunning * (window_pages + 1) + pages_for(chunk_rows);
    pools = {{CacheLayers::global, info.layers - sliding, 0, pages},
             {CacheLayers::windowed, sliding, window, std::min(pages, enough)}};
  }
  pages_per_slot = pages_for(std::min<std::size_t>(longest, info.context));

  // Every row of a step has a place in the cache, so a small cache needs less working memory.
  const auto most_rows = static_cast<int>(std::max<std::size_t>(pages * format.page_tokens, kCpuChunkRows));
  chunk_rows = std::min(chunk_rows, most_rows);
  busy_chunk_rows = std::min(busy_chunk_rows, chunk_rows);
}

}  // namespace everkernel::detail
