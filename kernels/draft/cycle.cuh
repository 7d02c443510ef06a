// The tasks of cycle.hpp.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/draft/cycle.hpp>

namespace everkernel::detail {

struct AcceptDrafts {
  using Arguments = AcceptArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) { accept_drafts(arguments, tile.thread); }
};

struct BeginPass {
  using Arguments = BeginPassArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    begin_pass(arguments, tile.index * kStreamingThreads + tile.thread);
  }
};

struct SpreadLogits {
  using Arguments = SpreadArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
#pragma unroll 1
    for (int first = tile.index * kStreamingThreads; first < arguments.vocabulary;
         first += tile.count * kStreamingThreads) {
      spread_logits(arguments, first + tile.thread);
    }
  }
};

struct PlaceDrafts {
  using Arguments = PlaceArguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) { place_draft(arguments, tile.thread); }
};

}  // namespace everkernel::detail
