// Joins the partials of SlicedAttention. A thread takes four dimensions of one head of one row.
#pragma once

#include <kernels/attention/merge.cuh>

namespace everkernel::detail {

template <class Variant>
class MergeSplits {
  using Output = typename Variant::Output;
  static constexpr int kWidth = 4;
  static constexpr int kBatch = 8;

 public:
  using Arguments = typename Variant::Arguments;
  static constexpr bool kCompiledApart = true;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const AttentionOperands& operands = arguments.operands;
    const unsigned first = (tile.index * kStreamingThreads + tile.thread) * kWidth;
    const unsigned dimension = first % Variant::kHeadDim, column = first / Variant::kHeadDim;
    const unsigned row = column / Variant::kHeads, head = column % Variant::kHeads;
    if (row >= operands.rows.size() || operands.rows[row].position < 0) return;

    Blend<kWidth> blend;
    if constexpr (Variant::kSinks) {
      blend.peak = fmaxf(arguments.sinks[head] * kLog2E, kNoPeak);
      blend.weight = 1;
    }
    add_splits(operands, row, head, dimension, blend);
    const OutputHead<Variant> order(operands, row, head);
    const float inverse = __fdividef(1, blend.weight);
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      *reinterpret_cast<std::uint32_t*>(operands.output.as<Output>() + order.index(dimension + i)) =
          pack_pair<Output>(blend.sums[i] * inverse, blend.sums[i + 1] * inverse);
    }
  }

 private:
  /// Only the splits of the row's own leaves are sure to have been written.
  static __device__ void add_splits(const AttentionOperands& operands, int row, int head, int dimension,
                                    Blend<kWidth>& blend) {
    constexpr ScratchLayout kScratch{Variant::layout()};
    const int rows = operands.rows.size(), splits = sliced_splits(Variant::layout(), rows);
    const int position = operands.rows[row].position;
    const int first_leaf = max(0, position - operands.window + 1) / kLeafTokens;
    const int count = min(splits, position / kLeafTokens + 1 - first_leaf);
    const auto* partials =
        reinterpret_cast<const float*>(operands.scratch.as<Byte>() + kScratch.sliced_partials(rows, row, head, splits));
#pragma unroll 1
    for (int done = 0; done < count; done += kBatch) {
      Several<float, kWidth> parts[kBatch];
      float2 weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int split = (first_leaf + min(done + i, count - 1)) & (splits - 1);
        const float* partial = partials + split * kScratch.column_floats();
        parts[i] = *reinterpret_cast<const Several<float, kWidth>*>(partial + dimension);
        weights[i] = *reinterpret_cast<const float2*>(partial + Variant::kHeadDim);
        if (done + i >= count) weights[i].x = minus_infinity();
      }
      blend.add(parts, weights);
    }
  }
};

}  // namespace everkernel::detail
