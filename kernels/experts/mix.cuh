// Adds each row's products, times their gates, to the residual. A thread takes four columns.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/experts/arguments.hpp>

namespace everkernel::detail {

struct MixProducts {
  using Arguments = MixArguments;
  static constexpr bool kCompiledApart = true;
  /// So many terms are asked for at once.
  static constexpr int kBatch = 8;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const unsigned fours = arguments.width / 4;
    const unsigned items = arguments.shape.live_rows(arguments.live_rows) * fours;
    const int choices = arguments.shape.choices;
#pragma unroll 1
    for (unsigned item = tile.index * kStreamingThreads + tile.thread; item < items;
         item += tile.count * kStreamingThreads) {
      const float4 residual = arguments.residual.empty() ? float4{} : arguments.residual.as<const float4>()[item];
      const int first_pair = item / fours * choices;
      const float4* column = arguments.terms.as<const float4>() + item % fours;
      float4 sum{};
#pragma unroll 1
      for (int first = 0; first < choices; first += kBatch) {
        float4 terms[kBatch];
        float gates[kBatch];
        bool counts[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int pair = first_pair + min(first + i, choices - 1);
          terms[i] = column[static_cast<std::size_t>(pair) * fours];
          gates[i] = arguments.gates[pair];
          counts[i] = (arguments.experts[pair] >= 0) & (first + i < choices);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (!counts[i]) continue;
          sum = {sum.x + gates[i] * terms[i].x, sum.y + gates[i] * terms[i].y, sum.z + gates[i] * terms[i].z,
                 sum.w + gates[i] * terms[i].w};
        }
      }
      arguments.output.as<float4>()[item] = {residual.x + sum.x, residual.y + sum.y, residual.z + sum.z,
                                             residual.w + sum.w};
    }
  }
};

}  // namespace everkernel::detail
