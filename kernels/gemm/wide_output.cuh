// The wide GEMM's epilogue: adds up the splits, applies bias, activation, gate and residual, and stores.
#pragma once

#include <device/protocol/atomics.hpp>
#include <kernels/common/mma.cuh>
#include <kernels/gemm/activation.cuh>
#include <kernels/gemm/wide_plan.cuh>

namespace everkernel::detail {

/// A lane's share of the tallest item.
inline constexpr int kMostSums = kMostHeight / 2;

/// Where a warp is in its tile.
struct WideProgress {
  WidePlan plan;
  std::uint32_t index;
  std::uint32_t stride;
};

struct WideShared {
  WideProgress of[kWideStrips];
};

/// A patch is a strip by 8 rows: one result of mma, and a float4 for each lane. They are finished four at a time.
template <class Weight, class Arguments>
class WideOutput {
  static constexpr int kBatch = 4;

 public:
  __device__ WideOutput(const Arguments& arguments, const WideProgress& progress, std::uint32_t thread)
      : arguments_(arguments), shape_(arguments.shape), progress_(progress), thread_(thread) {
    const WideItem item(progress.plan, shape_, progress.index);
    first_row_ = item.first_row, rows_ = item.rows, split_ = item.split;
    first_column_ = (item.first_strip + thread / 32) * (shape_.gated ? 8 : kBlockSide);
    const int upper = first_column_ + thread % 32 / 4;
    if (arguments.bias.empty() || upper >= shape_.outputs) return;
    bias_.x = arguments.bias[upper];
    if (shape_.gated || upper + 8 < shape_.outputs)
      bias_.y = arguments.bias[upper + (shape_.gated ? shape_.outputs : 8)];
  }

  /// Of a split item, this tile finishes every so many patches.
  __device__ void finish(float (&sums)[kMostSums], StreamingTile& tile) {
    const int splits = progress_.plan.splits;
    if (splits > 1) {
      share_with_splits(sums, tile);
#pragma unroll
      for (float& sum : sums) sum = 0;
#pragma unroll
      for (int batch = 0; batch < kMaxSplitRows / 8 / 2; batch += kBatch) {
        if (8 * (split_ + batch * splits) < rows_) add_splits(&sums[4 * batch], split_ + batch * splits, splits);
      }
    }
#pragma unroll 1
    for (int batch = 0; 8 * (split_ + batch * splits) < rows_; batch += kBatch) {
      float4 patches[kBatch];
      pick<0, kMostSums / 4>(patches, sums, batch);
      store(patches, split_ + batch * splits, splits);
    }
  }

 private:
  /// Registers have no run-time index, so this is a search by branches.
  template <int kFirst, int kCount>
  static __device__ void pick(float4 (&patches)[kBatch], const float (&sums)[kMostSums], int first) {
    if constexpr (kCount == kBatch) {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        asm volatile("mov.f32 %0, %1;" : "=f"((&patches[i / 4].x)[i % 4]) : "f"(sums[4 * kFirst + i]));
      }
    } else if (first < kFirst + kCount / 2) {
      pick<kFirst, kCount / 2>(patches, sums, first);
    } else {
      pick<kFirst + kCount / 2, kCount / 2>(patches, sums, first);
    }
  }

  /// This thread's sums in the scratch, for the first patch of a tile.
  __device__ float4* partials_of(int tile) const {
    return reinterpret_cast<float4*>(arguments_.scratch.template as<char>() + kSplitCounterBytes) +
           tile * (progress_.plan.height / 8) * kStreamingThreads + thread_;
  }

  /// Each split stores its sums, and when all have, finishes some of the patches.
  __device__ void share_with_splits(const float (&sums)[kMostSums], StreamingTile& tile) const {
    float4* mine = partials_of(progress_.index);
#pragma unroll
    for (int patch = 0; patch < kMaxSplitRows / 8; ++patch) {
      const float* four = &sums[4 * patch];
      if (8 * patch < rows_) mine[patch * kStreamingThreads] = {four[0], four[1], four[2], four[3]};
    }
    tile.sync();
    if (thread_ == 0) {
      // Together they add 8, however many they are, so the counter never needs a reset.
      std::uint32_t& counter = arguments_.scratch.template as<std::uint32_t>()[8 * (progress_.index - split_)];
      const std::uint32_t weight = split_ == 0 ? 9 - progress_.plan.splits : 1;
      const std::uint32_t count = fetch_add(counter, weight) + weight, target = (count + 7) / 8 * 8;
      if (count != target) tile.wait_until([&] { return reached(load_acquire(counter), target); });
    }
    tile.sync();
  }

  __device__ void add_splits(float* sums, int first, int splits) const {
    const float4* partials = partials_of(progress_.index - split_) + first * kStreamingThreads;
    const int split_stride = progress_.plan.height / 8 * kStreamingThreads;
#pragma unroll 1
    for (int from = 0; from < splits; from += 4) {
      float4 parts[4][kBatch];
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        const int split = from + i / kBatch, patch = i % kBatch * splits;
        const bool exists = split < splits && 8 * (first + patch) < rows_;
        parts[i / kBatch][i % kBatch] = exists ? partials[split * split_stride + patch * kStreamingThreads] : float4{};
      }
#pragma unroll
      for (int i = 0; i < 16 * kBatch; ++i) sums[i % (4 * kBatch)] += (&parts[i / 4 / kBatch][i / 4 % kBatch].x)[i % 4];
    }
  }

  /// The patches are `first` and every `stride`th after it.
  __device__ void store(float4 (&patches)[kBatch], int first, int stride) const {
#pragma unroll
    for (float4& patch : patches) patch.x += bias_.x, patch.y += bias_.x, patch.z += bias_.y, patch.w += bias_.y;
    if (const Activation kind = shape_.activation; kind != Activation::none) {
#pragma unroll
      for (float4& patch : patches) patch.x = activate(kind, patch.x), patch.y = activate(kind, patch.y);
      if (!shape_.gated) {
#pragma unroll
        for (float4& patch : patches) patch.z = activate(kind, patch.z), patch.w = activate(kind, patch.w);
      }
    }
    if (shape_.gated) {
#pragma unroll
      for (float4& patch : patches) patch.x *= patch.z, patch.y *= patch.w;
    }
    if (shape_.delivery == Delivery::plain) return store_singly(patches, first, stride);
    store_pairs(patches, first, stride);
  }

  /// After a transposition a lane has two neighbouring outputs of one row.
  __device__ void store_pairs(const float4 (&patches)[kBatch], int first, int stride) const {
    Weight* output = arguments_.output.template as<Weight>();
    const int outputs = shape_.outputs, place = thread_ % 4;
    if (first_column_ >= outputs) return;
    uint2 pairs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      pairs[i] = {transpose(pack_pair<Weight>(patches[i].x, patches[i].y)),
                  transpose(pack_pair<Weight>(patches[i].z, patches[i].w))};
    }
    const int within = 8 * first + thread_ % 32 / 4, row = first_row_ + within;
    const auto for_each = [&](Weight* to, int row_stride, auto put) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (within + 8 * i * stride < rows_) put(to + 8 * i * stride * row_stride, pairs[i]);
      }
    };
    const bool tiled = shape_.delivery == Delivery::tiled, gated = shape_.gated;
    if (tiled || gated) {
      const int column = first_column_ + 2 * place;
      for_each(output + (tiled ? tiled_index(row, column, shape_.rows) : row * outputs + column),
               tiled ? kTiledColumns : outputs, [&](Weight* to, uint2 both) {
                 reinterpret_cast<std::uint32_t*>(to)[0] = both.x;
                 if (!gated) reinterpret_cast<std::uint32_t*>(to)[32] = both.y;
               });
      return;
    }
#pragma unroll
    for (uint2& both : pairs) both = from_operand(both, place);
    for_each(output + row * outputs + first_column_ + 4 * place, outputs,
             [](Weight* to, uint2 four) { *reinterpret_cast<uint2*>(to) = four; });
  }

  __device__ void store_singly(float4 (&patches)[kBatch], int first, int stride) const {
    const int outputs = shape_.outputs, column = first_column_ + thread_ % 32 / 4;
    const bool has_column[2] = {column < outputs, column + 8 < outputs && !shape_.gated};
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        const int within = 8 * (first + i / 4 * stride) + thread_ % 4 * 2 + i % 2, lower = i / 2 % 2;
        if (within < rows_ && has_column[lower]) {
          visit((&patches[i / 4].x)[i % 4], (first_row_ + within) * outputs + column + 8 * lower);
        }
      }
    };
    const float* residual = arguments_.residual.data();
    void* output = arguments_.output.data();
    if (!arguments_.residual.empty()) for_each([&](float& value, int index) { value += residual[index]; });
    if (const DataType type = shape_.output_type; type == DataType::fp32) {
      for_each([&](float value, int index) { static_cast<float*>(output)[index] = value; });
    } else {
      for_each([&](float value, int index) {
        static_cast<std::uint16_t*>(output)[index] = type == DataType::bf16 ? Bf16(value).bits : Fp16(value).bits;
      });
    }
  }

  const Arguments& arguments_;
  const GemmShape shape_;
  const WideProgress& progress_;
  std::uint32_t thread_;
  int first_row_;
  int rows_;
  int split_;
  int first_column_;
  float2 bias_{};
};

}  // namespace everkernel::detail
