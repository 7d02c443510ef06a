// The matrix in which one head of the gated delta rule remembers a value for each key. It stays in registers.
#pragma once

#include <kernels/common/mma.cuh>
#include <kernels/delta/arguments.hpp>

namespace everkernel::detail {

/// Of one row. The query and the key are used as they come, and their lengths enter here.
struct DeltaFactors {
  float decay;
  float strength;
  float query_scale;
  float key_scale;
  float overlap;  // The product of the two, before they are scaled.
};

/// Four neighbouring threads share two columns, and take turns with four of their rows each. In a state, each thread's
/// part lies where its loads are coalesced.
template <int kKeyDim, int kValueDim>
class DeltaMemory {
 public:
  static constexpr int kThreads = 2 * kValueDim;

  /// `stored` is null where a sequence begins.
  __device__ DeltaMemory(const float* stored, unsigned thread) : thread_(thread) {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        parts_[i][column] = stored != nullptr && thread < kThreads
                                ? reinterpret_cast<const float4*>(stored)[place(i, column)]
                                : float4{0, 0, 0, 0};
      }
    }
  }

  __device__ void store(float* stored) const {
    if (thread_ >= kThreads) return;
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
#pragma unroll
      for (int column = 0; column < 2; ++column)
        reinterpret_cast<float4*>(stored)[place(i, column)] = parts_[i][column];
    }
  }

  /// Takes one row's query, key and value, and leaves the output in the value's place.
  __device__ void advance(float* channels, const DeltaFactors& factors) {
    if (thread_ >= kThreads) return;
    const float4* query = reinterpret_cast<const float4*>(channels) + thread_ % 4;
    const float4* key = query + kKeyDim / 4;
    float* value = channels + 2 * kKeyDim + thread_ / 4 * 2;

    // The output follows from the old matrix too, so one sum across the threads serves both products.
    float recalled[2] = {}, answered[2] = {}, correction[2];
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float4 key_part = key[4 * i], query_part = query[4 * i];
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        add_product(recalled[column], key_part, parts_[i][column]);
        add_product(answered[column], query_part, parts_[i][column]);
      }
    }
    float output[2];
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float known = factors.decay * factors.key_scale * sum_across_lanes<1, 2>(recalled[column]);
      correction[column] = factors.strength * factors.key_scale * (value[column] - known);
      output[column] = factors.query_scale * (factors.decay * sum_across_lanes<1, 2>(answered[column]) +
                                              factors.overlap * correction[column]);
    }
    __syncwarp();
    if (thread_ % 4 == 0) *reinterpret_cast<float2*>(value) = {output[0], output[1]};

#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float4 key_part = key[4 * i];
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        float4& part = parts_[i][column];
        part = {factors.decay * part.x + key_part.x * correction[column],
                factors.decay * part.y + key_part.y * correction[column],
                factors.decay * part.z + key_part.z * correction[column],
                factors.decay * part.w + key_part.w * correction[column]};
      }
    }
  }

 private:
  static constexpr int kFours = kKeyDim / 16;

  static __device__ void add_product(float& sum, float4 a, float4 b) {
    sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
  }

  __device__ int place(int i, int column) const { return (2 * i + column) * kThreads + thread_; }

  unsigned thread_;
  float4 parts_[kFours][2];
};

}  // namespace everkernel::detail
