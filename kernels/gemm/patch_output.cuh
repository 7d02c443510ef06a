// What the medium and the wide GEMM do with finished sums: bias, activation, gate and residual, and the stores.
#pragma once

#include <kernels/common/hand_off.cuh>
#include <kernels/common/mma.cuh>
#include <kernels/gemm/activation.cuh>
#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

/// Of a lane's upper and lower output.
struct alignas(16) OutputFactors {
  float2 bias;
  float2 next_gains;
};

/// A patch is a strip by 8 rows: one result of mma. Lane l has a float4 of it: output l / 4 in rows 2 (l % 4) and the
/// next, then the output 8 further on. A warp finishes kBatch patches of one strip at a time.
template <class Weight, int kBatch, class Arguments, Ending kEnding = Ending::any>
class PatchOutput {
 public:
  using Batch = float4[kBatch];

  /// A batch's patches are `row_step` rows apart. Rows from `end_row` on are left alone.
  __device__ PatchOutput(const Arguments& arguments, int strip, int row_step, int end_row, unsigned lane)
      : arguments_(arguments),
        shape_(arguments.shape),
        outputs_(shape_.outputs),
        first_column_(strip * (is_gated() ? 8 : kBlockSide)),
        row_step_(row_step),
        end_row_(end_row),
        lane_(lane) {}

  __device__ bool is_normed() const { return kFeedsResidual && !arguments_.normed.empty(); }

  __device__ OutputFactors load_factors() const {
    OutputFactors factors{};
    const int upper = first_column_ + lane_ / 4;
    if (kEnding == Ending::logits || !has(upper)) return factors;
    if (is_normed()) factors.next_gains = {arguments_.next_norm[upper], arguments_.next_norm[upper + 8]};
    if (arguments_.bias.empty()) return factors;
    factors.bias.x = arguments_.bias[upper];
    if (is_gated() || has(upper + 8)) {
      factors.bias.y = arguments_.bias[upper + (is_gated() ? outputs_ : 8)];
    }
    return factors;
  }

  __device__ void load_residual(Batch& residual, int row) const {
#pragma unroll
    for (float4& patch : residual) patch = {};
    if (!has_residual()) return;
    const float* from = arguments_.residual.data();
    for_each_value(residual, row, [&](float& value, int index, int lower) { value = (from + index)[lower]; });
  }

  /// Leaves the results in `patches`.
  __device__ void combine(Batch& patches, float2 bias, const Batch& residual) const {
#pragma unroll
    for (float4& patch : patches) patch = {patch.x + bias.x, patch.y + bias.x, patch.z + bias.y, patch.w + bias.y};
    if (const Activation kind = shape_.activation;
        kEnding == Ending::any ? kind != Activation::none : kEnding == Ending::gate) {
#pragma unroll
      for (float4& patch : patches) patch = {activate(kind, patch.x), activate(kind, patch.y), patch.z, patch.w};
      if (!is_gated()) {
#pragma unroll
        for (float4& patch : patches) patch = {patch.x, patch.y, activate(kind, patch.z), activate(kind, patch.w)};
      }
    }
    if (is_gated()) {
#pragma unroll
      for (float4& patch : patches) patch = {patch.x * patch.z, patch.y * patch.w, patch.z, patch.w};
    }
#pragma unroll
    for (int i = 0; kFeedsResidual && i < 4 * kBatch; ++i) (&patches[i / 4].x)[i % 4] += (&residual[i / 4].x)[i % 4];
  }

  __device__ void store(Batch& patches, int row, float2 next_gains) const {
    if (!has(first_column_)) return;
    const bool singly = delivery() == Delivery::plain || delivery() == Delivery::handed;
    if (singly) store_singly(patches, row);
    if (singly && !is_normed()) return;

    // After a transposition a lane has two neighbouring outputs of one row.
    const float2 gains = is_normed() ? next_gains : float2{1, 1};
    uint2 pairs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      pairs[i] = {transpose(pack_pair<Weight>(patches[i].x * gains.x, patches[i].y * gains.x)),
                  transpose(pack_pair<Weight>(patches[i].z * gains.y, patches[i].w * gains.y))};
    }
    if (delivery() == Delivery::pairs) return store_rows(pairs, row + lane_ / 4);
    store_tiled((is_normed() ? arguments_.normed : arguments_.output).template as<Weight>(), pairs, row + lane_ / 4);
  }

  /// The strip's sums of squares, of which each lane returns one: that of row `square_row` from the batch's first.
  __device__ float sum_squares(const Batch& patches) const {
    float sums[2 * kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      sums[2 * i] = patches[i].x * patches[i].x + patches[i].z * patches[i].z;
      sums[2 * i + 1] = patches[i].y * patches[i].y + patches[i].w * patches[i].w;
    }
    // In each exchange a lane gives half of its sums away, for as long as it has several.
#pragma unroll
    for (int bit = 4; bit <= 16; bit *= 2) {
      const int kept = 4 * kBatch / bit;
      const bool keeps_odd = kept > 0 && (lane_ & bit) != 0;
#pragma unroll
      for (int i = 0; i < kept; ++i) {
        const float given = keeps_odd ? sums[2 * i] : sums[2 * i + 1];
        sums[i] = (keeps_odd ? sums[2 * i + 1] : sums[2 * i]) + __shfl_xor_sync(0xFFFFFFFF, given, bit);
      }
      if (kept == 0) sums[0] += __shfl_xor_sync(0xFFFFFFFF, sums[0], bit);
    }
    return has(first_column_) ? sums[0] : 0;
  }

  __device__ int square_row() const { return lane_ / 8 % kBatch * row_step_ + lane_ % 4 * 2 + lane_ / 4 % 2; }

  /// Stores one part of a row's sum of squares behind the normed output.
  __device__ void store_squares(int part, int row, float sum) const {
    float* squares = squares_in(arguments_.normed.template as<Weight>(), shape_.rows, outputs_);
    squares[part * square_pitch(shape_.rows) + row] = __fdividef(sum, outputs_);
  }

 private:
  static constexpr bool kIsWide = kBatch > 1;
  static constexpr bool kGivesFloats = kEnding == Ending::floats || kEnding == Ending::logits;
  /// Whether it may add a residual, and write a normed output.
  static constexpr bool kFeedsResidual = kEnding == Ending::any || kEnding == Ending::floats;

  __device__ bool has(int column) const { return kEnding != Ending::any || column < outputs_; }
  __device__ bool has_residual() const { return kFeedsResidual && !arguments_.residual.empty(); }
  __device__ bool is_gated() const { return kEnding == Ending::any ? shape_.gated : kEnding == Ending::gate; }
  __device__ Delivery delivery() const {
    return kEnding == Ending::any ? shape_.delivery : kEnding == Ending::gate ? Delivery::tiled : Delivery::plain;
  }

  __device__ unsigned tiled(unsigned row, unsigned column) const {
    __builtin_assume(kIsWide == shape_.rows > kMediumRows);
    return tiled_index(row, column, shape_.rows);
  }

  template <class Visit>
  __device__ void for_each_value(Batch& patches, int first_row, Visit visit) const {
    const int column = first_column_ + lane_ / 4;
    const bool has_column[2] = {has(column), has(column + 8) && !is_gated()};
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      const int row = first_row + i / 4 * row_step_ + lane_ % 4 * 2 + i % 2, lower = i / 2 % 2;
      if (row < end_row_ && has_column[lower]) visit((&patches[i / 4].x)[i % 4], row * outputs_ + column, 8 * lower);
    }
  }

  __device__ void store_singly(Batch& patches, int row) const {
    void* output = arguments_.output.data();
    if (const DataType type = shape_.output_type; kGivesFloats || type == DataType::fp32) {
      for_each_value(patches, row, [&](float value, int index, int lower) {
        float* to = static_cast<float*>(output) + index + lower;
        if (kIsWide) *to = value;
        if (!kIsWide) hand(to, value, shape_.delivery == Delivery::handed);
      });
    } else {
      for_each_value(patches, row, [&](float value, int index, int lower) {
        static_cast<std::uint16_t*>(output)[index + lower] =
            type == DataType::bf16 ? Bf16(value).bits : Fp16(value).bits;
      });
    }
  }

  __device__ void store_tiled(Weight* output, const uint2 (&pairs)[kBatch], int row) const {
    Weight* to = output + tiled(row, first_column_ + lane_ % 4 * 2);
    const unsigned next_eight = tiled(0, 8);
#pragma unroll
    for (int i = 0; i < kBatch; ++i, to += row_step_ * kTiledColumns) {
      if (row + i * row_step_ >= end_row_) continue;
      *reinterpret_cast<std::uint32_t*>(to) = pairs[i].x;
      if (!is_gated()) *reinterpret_cast<std::uint32_t*>(to + next_eight) = pairs[i].y;
    }
  }

  __device__ void store_rows(const uint2 (&pairs)[kBatch], int row) const {
    Weight* to = arguments_.output.template as<Weight>() + row * outputs_ + first_column_;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, to += row_step_ * outputs_) {
      const uint2 four = from_operand(pairs[i], lane_ % 4);
      if (row + i * row_step_ >= end_row_) continue;
      if (is_gated()) reinterpret_cast<std::uint32_t*>(to)[lane_ % 4] = pairs[i].x;
      if (!is_gated()) reinterpret_cast<uint2*>(to)[lane_ % 4] = four;
    }
  }

  const Arguments& arguments_;
  const GemmShape& shape_;
  int outputs_;
  int first_column_;
  int row_step_;
  int end_row_;
  unsigned lane_;
};

}  // namespace everkernel::detail
