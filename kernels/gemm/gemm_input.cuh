// The GEMM's prologue: brings a slice of the input into registers as mma's B operand, normalised on the way.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/activations.cuh>
#include <kernels/common/mma.cuh>
#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

inline constexpr int kGemmWarps = kStreamingThreads / 32;
inline constexpr int kStageBlocks = kStageBytes / kBlockBytes;
inline constexpr int kStageSteps = kStageBlocks / kGemmWarps;

/// A step is 16 inputs, one packed block. Each warp takes kStageSteps in a row from each stage.
///
/// The 8 columns of B are 8 rows of input. A single row would leave 7 of them, and 28 lanes, idle, so it is folded:
/// column c holds every eighth of the warp's steps, and is zero in the others. The columns then add up to the result.
template <class Weight, class Input, int kMaxRows, int kInputs, int kWarpSteps, bool kNorm>
class InputSlice {
 public:
  static constexpr bool kFolded = kMaxRows == 1;
  static constexpr int kRowTiles = ceil_div(kMaxRows, 8);
  static constexpr int kSliceInputs = kWarpSteps * kGemmWarps * kBlockSide;

  /// `sums` is shared memory for 32 floats.
  template <class Arguments>
  __device__ InputSlice(const Arguments& arguments, int rows, float* sums, StreamingTile& tile)
      : input_(arguments.input),
        gains_(arguments.norm),
        rows_(rows),
        thread_(tile.thread),
        squares_(sums),
        epsilon_(arguments.norm_epsilon) {
    if constexpr (kFolded && kWhole) {
      // These are all of the row, so the norm needs no loads of its own.
      fetch(0, 0);
      if constexpr (kNorm) sum_squares(fetched_squares(), tile);
      convert(0);
    } else {
      if constexpr (kNorm) sum_squares(0, tile);
      if constexpr (kWhole) bring(0);
    }
  }

  __device__ void move_to(int slice) {
    if constexpr (!kWhole) bring(slice);
  }

  /// Adds the product of `weights` and the warp's `step` of this slice.
  __device__ void accumulate(float (&sums)[kRowTiles][4], uint4 weights, int step) const {
#pragma unroll
    for (int t = 0; t < kRowTiles; ++t) {
      const uint2 b = operands_[t][kFolded ? step / 8 : step];
      const bool mine = !kFolded || column() == step % 8;
      mma<Weight>(sums[t], weights, mine ? b.x : 0, mine ? b.y : 0);
    }
  }

 private:
  static constexpr bool kWhole = kInputs <= kSliceInputs;
  static constexpr int kHeld = kFolded ? ceil_div(kWarpSteps, 8) : kWarpSteps;
  // Many rows of floats come in two halves, or their registers would leave the rest of the kernel none to spare.
  static constexpr int kAtOnce = kRowTiles > 2 && sizeof(Input) == 4 ? kHeld / 2 : kHeld;

  __device__ int warp() const { return thread_ / 32; }
  __device__ int column() const { return thread_ % 32 / 4; }
  /// An unused row repeats the last one, and nobody stores its sums. A load under a condition takes twice the
  /// registers.
  __device__ int row_of(int row_tile) const { return kFolded ? 0 : max(0, min(8 * row_tile + column(), rows_ - 1)); }

  static __device__ float squares(Several<Input, 4> four) {
    return four[0] * four[0] + four[1] * four[1] + (four[2] * four[2] + four[3] * four[3]);
  }

  __device__ void bring(int slice) {
#pragma unroll
    for (int from = 0; from < kHeld; from += kAtOnce) {
      fetch(slice, from);
      convert(from);
    }
  }

  /// Every SM reads the same few lines, and L2 serves a line one request at a time. So the loads are as wide as they
  /// can be, and `convert` deals the values out.
  __device__ void fetch(int slice, int from) {
    const auto offset = [](int step) { return (step / kStageSteps * kStageBlocks + step % kStageSteps) * kBlockSide; };
    // One address for each thread and constants from there, or each load would keep an address of its own.
    const int first =
        slice * kSliceInputs + warp() * kStageSteps * kBlockSide + thread_ % 4 * 4 + (kFolded ? offset(column()) : 0);
    const auto gains = gains_.from(first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int at = offset(kFolded ? 8 * i : from + i);
      const bool inside = (kInputs % kSliceInputs == 0 && (!kFolded || kWarpSteps % 8 == 0)) || first < kInputs - at;
      if constexpr (kNorm) gain_[i] = inside ? gains.load_four(at) : Several<float, 4>{};
#pragma unroll
      for (int t = 0; t < kRowTiles; ++t) {
        raw_[t][i] = inside ? input_.from(row_of(t) * kInputs + first).load_four(at) : Several<Input, 4>{};
      }
    }
  }

  __device__ void convert(int from) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kAtOnce; ++i) {
      const int t = i / kAtOnce, held = i % kAtOnce;
      const Several<Input, 4> four = raw_[t][held];
      const auto value = [&](int at) { return kNorm ? four[at] * scale(t) * gain_[held][at] : four[at]; };
      if constexpr (!kNorm && kIsSame<Input, Weight>) {
        operands_[t][from + held] = to_operand(reinterpret_cast<const uint2&>(four), thread_ % 4);
      } else {
        operands_[t][from + held] =
            to_operand({pack_pair<Weight>(value(0), value(1)), pack_pair<Weight>(value(2), value(3))}, thread_ % 4);
      }
    }
  }

  __device__ float fetched_squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) sum += squares(raw_[0][i]);
    return sum;
  }

  /// A folded row is summed by all warps together, and other rows by one warp each.
  __device__ void sum_squares(float fetched, StreamingTile& tile) {
    constexpr int kThreads = kFolded ? kStreamingThreads : 32;
#pragma unroll 1
    for (int part = warp(); part < (kFolded ? kGemmWarps : rows_); part += kGemmWarps) {
      float sum = fetched;
      if constexpr (!(kFolded && kWhole)) {
#pragma unroll 16
        for (int at = thread_ % kThreads * 4; at < kInputs; at += 4 * kThreads) {
          sum += squares(input_.load_four((kFolded ? 0 : part * kInputs) + at));
        }
      }
      sum = sum_across_lanes<1, 16>(sum);
      if (thread_ % 32 == 0) squares_[part] = sum;
    }
    tile.sync();
  }

  /// Worked out anew for each slice, which is cheaper than the registers to keep it.
  __device__ float scale(int row_tile) const {
    float sum = 0;
    if constexpr (kFolded) {
#pragma unroll
      for (int part = 0; part < kGemmWarps; ++part) sum += squares_[part];
    } else {
      sum = squares_[row_of(row_tile)];
    }
    return rsqrtf(sum * (1.0F / kInputs) + epsilon_);
  }

  Activations<const Input> input_;
  Activations<const float> gains_;
  int rows_;
  std::uint32_t thread_;
  float* squares_;
  float epsilon_;
  Several<float, 4> gain_[kAtOnce];
  Several<Input, 4> raw_[kRowTiles][kAtOnce];
  uint2 operands_[kRowTiles][kHeld];
};

}  // namespace everkernel::detail
