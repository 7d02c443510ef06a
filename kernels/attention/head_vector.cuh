// A query, key or value on its way from qkv, through the norm and RoPE, into the form that attention reads.
#pragma once

#include <kernels/attention/variant.cuh>
#include <kernels/common/hand_off.cuh>

namespace everkernel::detail {

/// kLanes neighbouring lanes share a vector. Each holds a run of kRun elements from its first half, and the run of the
/// second half that RoPE turns them with. Whole warps call the functions that combine lanes.
template <class Variant, int kLanes, int kRun>
class HeadVector {
  static constexpr int kHalf = Variant::kHeadDim / 2;
  static constexpr int kPadded = Variant::kBlocks * kBlockSide;
  static constexpr bool kExact = kLanes * kRun == kHalf;
  static constexpr bool kHasFours = kRun % 4 == 0 && kHalf % 4 == 0;
  static_assert(kLanes * kRun >= kHalf);

 public:
  /// RoPE's angles at one position, for this lane's elements. The loads need not wait for the position.
  class Rotation {
   public:
    __device__ Rotation(const In<float>& frequencies, unsigned thread) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) frequencies_[i] = frequencies.empty() ? 0 : frequencies[element(thread, i)];
    }

    __device__ void turn_to(int position) {
      const float steps = static_cast<float>(position);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        // The fast sine is accurate only within a turn, and the exact one needs a stack. The product and 2 pi are each
        // split in two, so that taking whole turns off loses nothing.
        const float angle = __fmul_rn(steps, frequencies_[i]), error = fmaf(steps, frequencies_[i], -angle);
        const float turns = rintf(angle * 0.15915494F);
        __sincosf(fmaf(turns, -6.2831855F, angle) + fmaf(turns, 1.7484555e-7F, error), &sines_[i], &cosines_[i]);
      }
    }

   private:
    friend HeadVector;
    float frequencies_[kRun];
    float cosines_[kRun];
    float sines_[kRun];
  };

  HeadVector() = default;

  /// If `is_aligned`, a vector whose size allows it starts on 16 bytes.
  __device__ HeadVector(Activations<const float> from, unsigned thread, bool is_aligned = false) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (is_aligned && kHasFours) {
#pragma unroll
        for (int i = 0; i + 3 < kRun; i += 4) {
          const auto four = from.load_four(half * kHalf + element(thread, i + 3) - 3);
#pragma unroll
          for (int j = 0; j < 4; ++j) values_[half][i + j] = four[j];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) values_[half][i] = from.load(half * kHalf + element(thread, i));
      }
    }
  }

  /// These two fill a vector of zeros from a hand-off, which is aligned as above. The first only starts the loads.
  __device__ void start_polling(const float* from, unsigned thread) { poll_missing(from, thread); }

  __device__ void await(const float* from, StreamingTile& tile) {
    warp_spin_until([&] { return !poll_missing(from, tile.thread); }, Stall::peers);
  }

  /// The gains of the RMSNorm, if the variant has one.
  static __device__ HeadVector gains(const AttentionOperands& operands, bool is_query, unsigned thread) {
    if constexpr (!Variant::kNorm) return {};
    return {Activations<const float>(operands.gains).from(is_query ? 0 : Variant::kHeadDim), thread};
  }

  /// Normalises and rotates a query or a key, and leaves a value as it is. Which products are fused is spelt out,
  /// since matched rows make one key in several places.
  __device__ void prepare(bool is_value, const HeadVector& gains, float epsilon, const Rotation& rotation,
                          unsigned thread) {
    float factor = 1;
    if constexpr (Variant::kNorm) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (exists(thread, i))
          squares = fmaf(values_[0][i], values_[0][i], fmaf(values_[1][i], values_[1][i], squares));
      }
      factor = rsqrtf(fmaf(sum_across_lanes<1, kLanes / 2>(squares), 1.0F / Variant::kHeadDim, epsilon));
    }
    if (is_value) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      float lower = values_[0][i], upper = values_[1][i];
      if constexpr (Variant::kNorm) lower *= gains.values_[0][i], upper *= gains.values_[1][i];
      values_[0][i] = fmaf(lower, rotation.cosines_[i], -upper * rotation.sines_[i]) * factor;
      values_[1][i] = fmaf(upper, rotation.cosines_[i], lower * rotation.sines_[i]) * factor;
    }
  }

  __device__ void multiply(float factor) {
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) values_[i / kRun][i % kRun] *= factor;
  }

  /// Stores 16-bit numbers in pieces that are `stride` apart.
  __device__ void store_numbers(Byte* to, int stride, unsigned thread) const {
    using T = typename Variant::Number;
    constexpr int kWidth = smaller(8, smaller(kRun & -kRun, kHalf & -kHalf));
#pragma unroll
    for (int at = 0; at < 2 * kRun; at += kWidth) {
      const int half = at / kRun, i = at % kRun;
      if (!exists(thread, i)) continue;
      Byte* address = to + number_offset(half * kHalf + first(thread) + i, stride);
      if constexpr (kWidth == 1) {
        *reinterpret_cast<T*>(address) = T(values_[half][i]);
      } else {
        Several<std::uint32_t, kWidth / 2> words;
#pragma unroll
        for (int j = 0; j < kWidth; j += 2)
          words.values[j / 2] = pack_pair<T>(values_[half][i + j], values_[half][i + j + 1]);
        *reinterpret_cast<decltype(words)*>(address) = words;
      }
    }
    for_padding(thread, [&](int dimension) { *reinterpret_cast<T*>(to + number_offset(dimension, stride)) = T(0); });
  }

  /// What this vector's codes are to be multiplied by.
  __device__ float scale(unsigned thread) const {
    float largest = kLeastScale;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (exists(thread, i)) largest = fmaxf(largest, fmaxf(fabsf(values_[0][i]), fabsf(values_[1][i])));
    }
    return max_across_lanes<1, kLanes / 2>(largest) * (1 / largest_code(Variant::kType));
  }

  __device__ void store_codes(Byte* leaf, bool is_value, int slot, int stride, float scale, unsigned thread) const {
    constexpr int kWidth = kRun % 16 == 0 && kHalf % 16 == 0 ? 16 : 1;
    Byte* to = leaf + Variant::layout().vector(is_value, slot, stride);
    const float inverse = __fdividef(1, scale);
#pragma unroll
    for (int at = 0; at < 2 * kRun; at += kWidth) {
      const int half = at / kRun, i = at % kRun;
      if (!exists(thread, i)) continue;
      std::uint32_t words[4] = {};
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const std::uint32_t code = encode(Variant::kType, __fmul_rn(values_[half][i + j], inverse));
        words[code_offset(j) / 4] |= code << code_offset(j) % 4 * 8;
      }
      Byte* address = to + code_offset(half * kHalf + first(thread) + i, stride);
      if constexpr (kWidth == 1) *address = static_cast<Byte>(words[0]);
      if constexpr (kWidth == 16) *reinterpret_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
    }
    for_padding(thread, [&](int dimension) { to[code_offset(dimension, stride)] = Byte{}; });
    if (first(thread) == 0) *reinterpret_cast<float*>(leaf + Variant::layout().scale(is_value, slot, stride)) = scale;
  }

 private:
  static __device__ int first(unsigned thread) { return thread % kLanes * kRun; }
  static __device__ bool exists(unsigned thread, int i) { return kExact || first(thread) + i < kHalf; }

  /// Returns whether any value was missing.
  __device__ bool poll_missing(const float* from, unsigned thread) {
    constexpr int kWidth = kHasFours ? 4 : kRun % 2 == 0 && kHalf % 2 == 0 ? 2 : 1;
    bool any = false;
#pragma unroll
    for (int at = 0; at < 2 * kRun; at += kWidth) {
      float* values = &values_[at / kRun][at % kRun];
      const float* address = from + at / kRun * kHalf + element(thread, at % kRun + kWidth - 1) - (kWidth - 1);
      const auto bits = [&](int i) { return __float_as_uint(values[i % kWidth]); };
      uint4 word{bits(0), bits(1), bits(2), bits(3)};
      [[maybe_unused]] uint2 pair{word.x, word.y};
      const bool is_missing = !has_come(word);
      any |= is_missing;
      if constexpr (kWidth == 1) poll(word.x, address, is_missing);
      if constexpr (kWidth == 2) poll(pair, address, is_missing), word.x = pair.x, word.y = pair.y;
      if constexpr (kWidth == 4) poll(word, address, is_missing);
      const std::uint32_t words[4] = {word.x, word.y, word.z, word.w};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = __uint_as_float(words[i]);
    }
    return any;
  }

  /// Elements past the end repeat the last.
  static __device__ int element(unsigned thread, int i) {
    return kExact ? first(thread) + i : min(first(thread) + i, kHalf - 1);
  }

  template <class Visit>
  static __device__ void for_padding(unsigned thread, Visit visit) {
    if constexpr (Variant::kHeadDim < kPadded) {
#pragma unroll 1
      for (int dimension = Variant::kHeadDim + thread % kLanes; dimension < kPadded; dimension += kLanes)
        visit(dimension);
    }
  }

  float values_[2][kRun];
};

}  // namespace everkernel::detail
