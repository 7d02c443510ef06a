// Sizes: what a Decoder's options and its model come to.
#pragma once

#include <everkernel/decoder.hpp>

#include <vector>

namespace everkernel::detail {

/// One, or one for the layers that see everything and a second for those that have a window.
inline constexpr int kMaxPools = 2;

/// The pages of some of the model's layers.
struct PoolShape {
  CacheLayers kind;
  int layers;
  int window;  ///< The widest of those layers', or 0 if they see everything.
  std::size_t pages;
};

struct Sizes {
  /// Throws InvalidArgument.
  Sizes(const Model& model, const DecoderOptions& options);

  [[nodiscard]] std::size_t pages_for(std::size_t tokens) const {
    return (tokens + format.page_tokens - 1) / format.page_tokens;
  }

  CacheFormat format;
  std::vector<PoolShape> pools;
  std::size_t longest;  ///< The longest sequence that the pools can serve, be the context shorter or not.
  std::size_t pages_per_slot;
  int chunk_rows;
  int busy_chunk_rows;
};

}  // namespace everkernel::detail
