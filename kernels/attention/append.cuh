// Appends each row's key and value to the cache, ahead of attention over several rows. A tile is one row.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/attention/arguments.hpp>
#include <kernels/attention/rope.cuh>

namespace everkernel::detail {

template <class T, int kHeads, int kKvHeads, int kHeadDim>
struct AppendKv {
  using Arguments = AppendArguments;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    constexpr CacheLayout kLayout{kHeads, kKvHeads, kHeadDim};
    constexpr int kElements = 2 * kKvHeads * kLayout.padded_dim(), kBatch = 4;
    const AttentionRow row = arguments.rows[tile.index];
    if (row.position < 0) return;
    const int page = arguments.page_table[row.first_page + row.position / kPageTokens];
    const Activations<const float> qkv(arguments.qkv);

#pragma unroll 1
    for (int first = tile.thread; first < kElements; first += kBatch * kStreamingThreads) {
      RopeElement<kHeadDim> elements[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + i * kStreamingThreads, head = at / kLayout.padded_dim(),
                  dimension = at % kLayout.padded_dim();
        if (at >= kElements || dimension >= kHeadDim) continue;
        elements[i] = {qkv, kLayout.qkv_index(tile.index, kHeads + head), dimension, arguments.frequencies,
                       head < kKvHeads};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + i * kStreamingThreads, head = at / kLayout.padded_dim(),
                  dimension = at % kLayout.padded_dim();
        if (at >= kElements) break;
        T* leaf = arguments.cache.as<T>() + kLayout.leaf(page, head % kKvHeads);
        leaf[kLayout.index(head >= kKvHeads, row.position % kPageTokens, dimension)] = T(elements[i].at(row.position));
      }
    }
  }
};

}  // namespace everkernel::detail
