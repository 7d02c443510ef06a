// The load ring: stages of shared memory that the loader fills and the compute warps drain.
#pragma once

#include <device/block_state.cuh>

namespace everkernel::detail {

/// Known when the kernel is compiled.
struct RingShape {
  int stages;
  int stage_bytes;

  __device__ Byte* memory(int stage) const { return task_memory() + stage * stage_bytes; }
};

/// What a stage is to hold: `count` pieces of `bytes` each, which `source(i)` locates.
template <int kMostPieces, class Source>
struct Pieces {
  static constexpr int kMost = kMostPieces;
  Source source;
  int count;
  std::uint32_t bytes;
  bool rereads;
};

template <int kMost, class Source>
__device__ __forceinline__ Pieces<kMost, Source> pieces(Source source, int count, std::uint32_t bytes, bool rereads) {
  return {source, count, bytes, rereads};
}

}  // namespace everkernel::detail
