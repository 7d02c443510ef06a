// The narrow GEMM's epilogue: adds up the warps' sums, applies bias, activation, gate and residual, and stores.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/hand_off.cuh>
#include <kernels/common/mma.cuh>
#include <kernels/gemm/activation.cuh>
#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

/// A batch is 128 sums: one strip for 8 rows, or up to 8 strips for a single row, which come kAtOnce at a time. The
/// first four warps finish one each. Releasing a stage waits for the warp's loads, so bias and residual are fetched
/// before the batch.
template <bool kOneRow, int kAtOnce>
class NarrowOutput {
  static constexpr int kWarps = kStreamingThreads / 32;
  static constexpr int kSums = 8 * kBlockSide;
  static constexpr int kBatchStrips = kOneRow ? 8 / kAtOnce * kAtOnce : 1;

 public:
  /// There are two, used in turn, so that each batch needs only one barrier.
  struct alignas(16) Shared {
    float sums[2][kWarps][kSums];
  };

  /// Rows from `rows` on and strips from `end` on are not this tile's.
  __device__ NarrowOutput(int first_row, int rows, int end, const std::uint32_t& thread, Shared& shared)
      : row_(first_row + (kOneRow ? 0 : thread / kBlockSide)), end_(end), thread_(thread), shared_(shared) {
    if (thread >= kSums || row_ >= rows) row_ = -1;
  }

  template <class Arguments>
  __device__ void begin_batch(const Arguments& arguments, int first) {
    make_opaque(row_);
    const GemmShape& shape = arguments.shape;
    const int strip = first + (kOneRow ? thread_ / kBlockSide : 0), within = thread_ % kBlockSide;
    const int column = shape.gated ? strip * 8 + within % 8 : strip * kBlockSide + within;
    const bool live = row_ >= 0 && strip < min(first + kBatchStrips, end_) && column < shape.outputs,
               is_up = shape.gated && within >= 8;
    first_ = first;
    index_ = live && !is_up ? row_ * shape.outputs + column : -1;
    bias_ = live && !arguments.bias.empty() ? arguments.bias[column + (is_up ? shape.outputs : 0)] : 0;
    residual_ = 0;
    poll(residual_, arguments.residual.data() + index_, index_ >= 0 && !arguments.residual.empty());
  }

  /// Takes this warp's sums for the next strips. `scale(row)` multiplies a row's totals.
  template <class Arguments, class Scale>
  __device__ void finish(const Arguments& arguments, int strip, const float4 (&sums)[kAtOnce], StreamingTile& tile,
                         Scale scale) {
    float* mine = shared_.sums[turn_][thread_ / 32];
    if constexpr (kOneRow) {
      float2 both[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        both[i] = {sum_across_lanes<1, 2>(sums[i].x), sum_across_lanes<1, 2>(sums[i].z)};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (thread_ % 4 == 0) reinterpret_cast<float2*>(mine)[(strip + i - first_) * 8 + thread_ % 32 / 4] = both[i];
      }
    } else {
      reinterpret_cast<float4*>(mine)[thread_ % 32] = sums[0];
    }
    if (strip + kAtOnce < min(first_ + kBatchStrips, end_)) return;

    tile.sync();
    if (thread_ < kSums) store(arguments, total() * scale(kOneRow ? 0 : thread_ / kBlockSide) + bias_, tile);
    turn_ ^= 1;
    if (strip + kAtOnce < end_) begin_batch(arguments, strip + kAtOnce);
  }

 private:
  __device__ float total() const {
    const int slot = thread_ / kBlockSide, upper = thread_ % 8, lower = thread_ / 8 % 2;
    const int at = kOneRow ? slot * kBlockSide + upper * 2 + lower : upper * 16 + slot / 2 * 4 + lower * 2 + slot % 2;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += shared_.sums[turn_][warp][at];
    return sum;
  }

  template <class Arguments>
  __device__ void store(const Arguments& arguments, float value, StreamingTile& tile) {
    const GemmShape& shape = arguments.shape;
    const float up = shape.gated ? __shfl_xor_sync(0xFFFFFFFF, value, 8) : 1;
    if (shape.activation != Activation::none) value = activate(shape.activation, value);
    if (index_ >= 0 && residual_ == 0 && arguments.residual.polled()) {
      tile.wait_until([&] { return poll(residual_, arguments.residual.data() + index_), residual_ != 0; });
    }
    value = value * up + __uint_as_float(residual_);

    const bool handed = shape.delivery == Delivery::handed;
    if (shape.output_type == DataType::fp32) {
      if (index_ >= 0) hand(arguments.output.template as<float>() + index_, value, handed);
      return;
    }
    const std::uint32_t bits = shape.output_type == DataType::fp16 ? Fp16(value).bits : Bf16(value).bits;
    const std::uint32_t next = __shfl_down_sync(0xFFFFFFFF, bits, 1);
    std::uint16_t* to = arguments.output.template as<std::uint16_t>() + index_;
    if (index_ >= 0 && handed && index_ % 2 == 0) hand_pair(to, bits | next << 16);
    if (index_ >= 0 && !handed) *to = bits;
  }

  int row_;  // Negative if this thread finishes nothing.
  int end_;
  const std::uint32_t& thread_;
  Shared& shared_;
  int turn_ = 0;
  // Of the batch.
  int first_;
  int index_;  // In the output; negative if this thread stores nothing.
  float bias_;
  std::uint32_t residual_;
};

}  // namespace everkernel::detail
