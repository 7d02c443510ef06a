// A streaming task that reads a buffer as fast as the loader can, and one that fills it with noise first.
#pragma once

#include <everkernel/tile.hpp>

#ifdef __CUDACC__
#include <everkernel/streaming.cuh>
#endif

namespace everkernel::detail {

struct ReadArguments {
  Constant<std::uint64_t> words;  // A whole number of stages.
  Out<std::uint64_t> sums;        // One per tile, for the host to check.
};

struct FillProbeArguments {
  Out<std::uint64_t> words;
};

inline constexpr std::size_t kProbeWords = kStageBytes / sizeof(std::uint64_t);

// Zeros can be read faster than real data.
EVERKERNEL_PORTABLE std::uint64_t noise_word(std::uint64_t index) {
  const std::uint64_t spread = (index + 1) * 0x9E3779B97F4A7C15;
  return (spread ^ spread >> 29) * 0xBF58476D1CE4E5B9;
}

#ifdef __CUDACC__
template <int kStagesInFlight>
struct ReadMemory {
  using Arguments = ReadArguments;
  static constexpr int kBytesInFlight = kStagesInFlight * kStageBytes;

  static __device__ void load(const Arguments& arguments, LoadingTile& tile) {
    for (std::size_t at = tile.index * kProbeWords; at < arguments.words.size(); at += tile.count * kProbeWords) {
      tile.copy(&arguments.words[at], kStageBytes);
      tile.commit();
    }
  }

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    std::uint64_t sum = 0;
    for (std::size_t at = tile.index * kProbeWords; at < arguments.words.size(); at += tile.count * kProbeWords) {
      const Stage stage = tile.acquire();
      sum += static_cast<const std::uint64_t*>(stage.data)[threadIdx.x];
      tile.release(stage);
    }
    if (threadIdx.x == 0) arguments.sums[tile.index] = sum;
  }
};

struct FillProbe {
  using Arguments = FillProbeArguments;

  static __device__ void run(const Arguments& arguments, Tile tile) {
    const auto [begin, end] = tile.share(arguments.words.size());
    for (std::size_t i = begin + threadIdx.x; i < end; i += kBlockThreads) arguments.words[i] = noise_word(i);
  }
};
#endif

}  // namespace everkernel::detail
