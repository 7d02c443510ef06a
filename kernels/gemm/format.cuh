// Unpacks weights, from a unit in shared memory to mma's A operand in registers.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/gemm/packed_layout.hpp>

namespace everkernel::detail {

/// A GEMM's weights, in global memory.
template <class Weights>
struct StoredMatrix {
  const Weights& weights;
  std::uint32_t unit_bytes;

  /// Units are counted through all strips.
  __device__ const char* unit(std::size_t index) const {
    return weights.template as<const char>() + index * unit_bytes;
  }
};

/// A step is 16 columns: one block, and one mma.
template <class T, Quantization kKind, int kGroupColumns>
struct WeightFormat {
  static_assert(kKind == Quantization::none || kKind == Quantization::int4 || kKind == Quantization::fp8 ||
                    kKind == Quantization::mxfp4 || kKind == Quantization::nvfp4,
                "This format has no unpacking here.");
  using Number = T;

  static __device__ constexpr PackedLayout layout() { return {kBlockSide, 128, false, kKind, kGroupColumns}; }
  static constexpr bool kScaled = kKind != Quantization::none;
  /// Whether the ring holds just what the tensor cores take.
  static constexpr bool kPlain = !kScaled;
  /// Whether a unit's size depends on the matrix.
  static constexpr bool kVaries = false;
  static constexpr bool kHasFaintCodes = kKind == Quantization::mxfp4 && kIsSame<T, Bf16>;
  static constexpr int kCodeBits = layout().code_bits();
  static constexpr int kMostUnitBytes = layout().unit_bytes();
  static constexpr int kUnitSteps = layout().unit_columns() / kBlockSide;
  static constexpr int kGroupSteps = smaller(kUnitSteps, kGroupColumns / kBlockSide);

  template <class Arguments>
  static __device__ StoredMatrix<decltype(Arguments::weights)> matrix_of(const Arguments& arguments) {
    return {arguments.weights, kMostUnitBytes};
  }

  /// The loader calls it first, for what does not pass through the ring.
  template <class Arguments>
  static __device__ void prefetch(const Arguments& /*arguments*/, const LoadingTile& /*tile*/) {}

  /// A lane's part of a unit.
  class Codes {
   public:
    Codes() = default;

    /// From the registers of its fragments, for weights of 16 bits.
    template <class Pair>
    __device__ explicit Codes(Pair pair_at) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = pair_at(i / 4, i % 4);
    }

    __device__ Codes(const void* unit, unsigned lane) {
      const auto* bytes = static_cast<const unsigned char*>(unit);

#pragma unroll
      for (int i = 0; i < kWords / 4; ++i) {
        reinterpret_cast<uint4*>(words_)[i] = kScaled
                                                  ? static_cast<const uint4*>(unit)[i * 32 + lane]
                                                  : load_matrices<4, false>(shared_address(unit) + lane / 8 % 2 * 1024 +
                                                                            lane / 16 * 128 + lane % 8 * 16 + 256 * i);
      }
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const unsigned char* group = bytes + layout().code_bytes() + i * layout().group_bytes();
        if constexpr (kKind == Quantization::fp8) groups_[i] = reinterpret_cast<const uint2*>(group)[lane / 4];
        if constexpr (kKind == Quantization::nvfp4) {
          // NVRTC 12 takes it for unused in the other formats.
          [[maybe_unused]] const uint4 blocks = reinterpret_cast<const uint4*>(group + 64)[lane / 4];
          groups_[0] = reinterpret_cast<const uint2*>(group)[lane / 4];
          groups_[1] = {blocks.x, blocks.y};
          groups_[2] = {blocks.z, blocks.w};
        }
        if constexpr (kKind == Quantization::mxfp4) {
          groups_[i].y = reinterpret_cast<const std::uint16_t*>(group)[lane / 4];
        }
        if constexpr (kKind == Quantization::int4) {
          groups_[i] = {reinterpret_cast<const std::uint32_t*>(group)[lane / 4],
                        reinterpret_cast<const std::uint16_t*>(group + 32)[lane / 4]};
        }
      }
    }

    /// Zeros, made only where it is called. Undefined registers would be taken from the start of the kernel.
    static __device__ Codes blank() {
      return Codes([](int /*step*/, int /*which*/) {
        std::uint32_t zero;
        asm volatile("mov.b32 %0, 0;" : "=r"(zero));
        return zero;
      });
    }

    /// Its upper half depends on every load.
    __device__ std::uint32_t digest() const {
      std::uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kWords; i += 4) bits |= words_[i];
#pragma unroll
      for (int i = 0; i < kGroups; ++i) bits |= groups_[i].x | groups_[i].y << (kCodeBits == 4 ? 16 : 0);
      if constexpr (kKind == Quantization::nvfp4) bits |= groups_[1].x;
      return bits;
    }

    /// Exact, and still to be multiplied by `scales`.
    __device__ uint4 unscaled(int step) const {
      if constexpr (kKind != Quantization::int4) return fragment(step);
      return {small_pair(step, 0), small_pair(step, 1), small_pair(step, 2), small_pair(step, 3)};
    }

    /// `unscaled` over 2^126, in fewer instructions. It is only for a format that kHasFaintCodes.
    __device__ uint4 faint(int step) const {
      const std::uint32_t word = words_[step];
      return {faint_pair(word, 0), faint_pair(word, 1), faint_pair(word, 2), faint_pair(word, 3)};
    }

    /// Of the lane's upper and lower row.
    __device__ float2 scales(int step) const {
      constexpr float kGain = kKind != Quantization::int4 ? 1 : kIsBf16 ? 64 : 512;
      const float2 both = fragment_scales(step);
      return {both.x * kGain, both.y * kGain};
    }

    /// Rounded to T.
    __device__ uint4 scaled(int step) const {
      const uint4 codes = fragment(step);
      if constexpr (!kScaled) return codes;
      const float2 both = fragment_scales(step);
      const std::uint32_t upper = pack_pair<T>(both.x, both.x), lower = pack_pair<T>(both.y, both.y);
      return {multiply_pairs<T>(codes.x, upper), multiply_pairs<T>(codes.y, lower), multiply_pairs<T>(codes.z, upper),
              multiply_pairs<T>(codes.w, lower)};
    }

   private:
    static constexpr int kStepWords = kCodeBits / 4;
    static constexpr int kWords = kUnitSteps * kStepWords;
    static constexpr bool kIsBf16 = kIsSame<T, Bf16>;
    static constexpr int kGroups = ceil_div(kUnitSteps, kGroupSteps);

    __device__ uint4 fragment(int step) const { return {pair(step, 0), pair(step, 1), pair(step, 2), pair(step, 3)}; }

    __device__ float2 fragment_scales(int step) const {
      const uint2 group = groups_[step / kGroupSteps];
      if constexpr (kKind == Quantization::int4) {
        const auto both = reinterpret_cast<const Several<T, 2>&>(group.x);
        return {both[0], both[1]};
      }
      if constexpr (kKind == Quantization::mxfp4) {
        return {__uint_as_float((group.y & 0xFF) << 23), __uint_as_float(group.y >> 8 << 23)};
      }
      constexpr float kGain = kIsBf16 ? 1 : 256;
      return kScaled ? float2{__uint_as_float(group.x) * kGain, __uint_as_float(group.y) * kGain} : float2{1, 1};
    }

    /// One of a fragment's four registers. The odd ones are of the lower row.
    __device__ std::uint32_t pair(int step, int which) const {
      const std::uint32_t word = words_[step * kStepWords + which * kStepWords / 4];
      if constexpr (kKind == Quantization::int4) {
        // From this number on, the last place counts ones.
        constexpr std::uint32_t kBase = kIsBf16 ? 0x43004300 : 0x64006400;
        const std::uint32_t minus_zero =
            permute_bytes(groups_[step / kGroupSteps].y, kBase | 0x80008000, which % 2 == 0 ? 0x5050 : 0x5151);
        return add_pairs<T>(mask_and_set(word >> 4 * which, 0x000F000F, kBase), minus_zero);
      } else if constexpr (kKind == Quantization::fp8) {
        return e4m3_pair(permute_bytes(word, 0, which % 2 == 0 ? 0x9180 : 0xB3A2));
      } else if constexpr (kKind == Quantization::mxfp4) {
        return e2m1_pair(word, which);
      } else if constexpr (kKind == Quantization::nvfp4) {
        // The product has 6 bits, so T holds it exactly.
        const uint2 blocks = groups_[1 + which % 2];
        const std::uint32_t twice = permute_bytes(step < 4 ? blocks.x : blocks.y, 0, 0x8080 + step % 4 * 0x1111);
        return multiply_pairs<T>(e2m1_pair(word, which), e4m3_pair(twice));
      }
      return word;
    }

    /// From two codes whose signs fill the bytes above them. Exponent and mantissa move into place, and the difference
    /// in bias is a power of two. In fp16, the scales make up for that.
    static __device__ std::uint32_t e4m3_pair(std::uint32_t extended) {
      return kIsBf16 ? multiply_pairs<T>(extended << 4 & 0x87F087F0, 0x7B807B80) : extended << 7 & 0xBF80BF80;
    }

    /// The same for one nibble of each half, whose 0.5 becomes a subnormal number on the way.
    static __device__ std::uint32_t e2m1_pair(std::uint32_t word, int which) {
      if constexpr (kIsBf16) return multiply_pairs<T>(faint_pair(word, which), 0x7E807E80);
      const std::uint32_t codes = word >> 4 * which;
      return multiply_pairs<T>(mask_and_set(codes << 9, 0x0E000E00, codes << 12 & 0x80008000), 0x74007400);
    }

    /// That over 2^126, in bf16. One multiplication puts a copy of the nibble at the sign, and one at the exponent.
    static __device__ std::uint32_t faint_pair(std::uint32_t word, int which) {
      const std::uint32_t nibbles = word >> which / 2 * 8 & 0x000F000F << which % 2 * 4;
      return nibbles * (0x1040 >> which % 2 * 4) & 0x81C081C0;
    }

    /// A `pair` of INT4 over 64 in bf16 or 512 in fp16, with a third of the shifts. Only sums in fp32 can use it: a
    /// scale that made up for that might not fit T.
    ///
    /// A 16-bit number whose high byte is zero is linear in its low one, so a nibble may stay where it is in its byte.
    /// The multiply-add that takes the zero off also lifts the difference among the normal numbers.
    __device__ std::uint32_t small_pair(int step, int which) const {
      constexpr int kBias = kIsBf16 ? 127 : 15;
      const auto powers_of_two = [](int exponent) { return (exponent + kBias) * 0x00010001U << (kIsBf16 ? 7 : 10); };
      const bool is_lower = which % 2 != 0;
      const std::uint32_t codes = words_[step] >> which / 2 * 8 & (is_lower ? 0x00F000F0 : 0x000F000F);
      const std::uint32_t zeros = permute_bytes(groups_[step / kGroupSteps].y, 0, is_lower ? 0x4141 : 0x4040);
      return fma_pairs<T>(codes, powers_of_two(is_lower ? kBias - 4 : kBias),
                          multiply_pairs<T>(zeros, powers_of_two(kBias) | 0x80008000));
    }

    alignas(16) std::uint32_t words_[kWords];
    /// After its one group, NVFP4 has the scales of the upper row's blocks, then those of the lower row's.
    uint2 groups_[kKind == Quantization::nvfp4 ? 3 : kGroups] = {};
  };

  /// Reads kCount units, which `unit_at(i)` finds in the ring. Returns a word that depends on every load.
  template <int kCount, class Matrix, class Locate>
  static __device__ std::uint32_t read(Codes* codes, const Matrix& /*matrix*/, Locate unit_at, unsigned lane) {
    std::uint32_t seen = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) codes[i] = Codes(unit_at(i), lane), seen |= codes[i].digest();
    return seen;
  }
};

}  // namespace everkernel::detail
