// Leaves on their way from the cache, through the ring, into mma's operands.
#pragma once

#include <kernels/attention/variant.cuh>

namespace everkernel::detail {

/// Loads a sequence's leaves from `first` up to `end`, kStageLeaves to a stage.
template <class Variant, int kStageLeaves>
__device__ __forceinline__ void stream_leaves(const AttentionOperands& operands, int first_page, int kv_head, int first,
                                              int end, LoadingTile& tile) {
  constexpr int kBatch = 32 / kStageLeaves * kStageLeaves;
  const auto look_up = [&](int from) {
    return Variant::page_of(operands, {min(from + lane(), end - 1) * kLeafTokens, first_page});
  };
  if (first >= end) return;
  int pages = 0, next_pages = look_up(first);
#pragma unroll 1
  for (int place = 0; first < end; first += kStageLeaves, place = (place + kStageLeaves) % kBatch) {
    // A batch ahead, so that the stream never waits for the page table.
    if (place == 0) pages = next_pages, next_pages = look_up(first + kBatch);
    const int page = __shfl_sync(kAllLanes, pages, place + lane());
    tile.gather(operands.cache.as<const Byte>() + Variant::layout().leaf(page, kv_head, (first + lane()) * kLeafTokens),
                Variant::layout().leaf_bytes(), min(kStageLeaves, end - first));
    tile.commit();
  }
}

/// The even or the odd bytes of `codes` as a pair of T, exactly. No code gives NaN.
template <class T, KvType kType, bool kOdd>
__device__ __forceinline__ std::uint32_t decode_pair(std::uint32_t codes) {
  constexpr bool kBf16 = kIsSame<T, Bf16>;
  std::uint32_t a, b, c;
  if constexpr (kType == KvType::fp8) {
    // Sign, exponent and mantissa move to their places. That leaves fp16 right, and bf16 short by 2^112.
    const std::uint32_t high = kOdd ? codes : codes << 8;
    a = (high & 0x80008000) | (high & 0x7F007F00) >> (kBf16 ? 4 : 1), b = 0x77807780, c = 0x80008000;
    if constexpr (!kBf16) return a;
  } else {
    // The last bit of these numbers is worth 1 / 64. Seven bits are added to one, and the sign's weight is taken off.
    constexpr std::uint32_t kBase = kBf16 ? 0x40004000 : 0x4C004C00;
    const std::uint32_t low = kOdd ? codes >> 8 : codes;
    a = (low & 0x00800080) | kBase, b = kBf16 ? 0xBF80BF80 : 0xBC00BC00, c = (low & 0x007F007F) | kBase;
  }
  if constexpr (kBf16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

/// Which of mma's operands a block becomes: one A, or two B's side by side.
enum class Operand : std::uint8_t { a, b };

/// A leaf in shared memory, as one lane reads it.
template <class Variant, int kStride = kPieceStride>
class Leaf {
 public:
  __device__ Leaf(const Byte* memory, unsigned lane) : memory_(memory), lane_(lane) {}

  /// Tokens by 16 dimensions as A; as B, the first eight tokens and then the others.
  template <Operand kOperand>
  __device__ uint4 keys(int block) const {
    return load<false, kOperand == Operand::b>(block);
  }

  /// 16 dimensions by tokens as A; as B, the first eight dimensions and then the others.
  template <Operand kOperand>
  __device__ uint4 values(int block) const {
    return load<true, kOperand == Operand::a>(block);
  }

  /// Those of kCount slots from `slot` on.
  template <int kCount>
  __device__ Several<float, kCount> scales(bool is_value, int slot) const {
    return *reinterpret_cast<const Several<float, kCount>*>(memory_ + Variant::layout().scale(is_value, slot, kStride));
  }

 private:
  /// A block's four quarters. The second has the other dimensions if kDimensionsFirst, or else the other tokens.
  template <bool kIsValue, bool kDimensionsFirst>
  __device__ uint4 load(int block) const {
    const std::uint32_t first = shared_address(memory_) + Variant::layout().vector(kIsValue, 0, kStride);
    if constexpr (Variant::kCoded) {
      using T = typename Variant::Number;
      constexpr KvType kType = Variant::kType;
      const uint4 codes = load_matrices<2, kIsValue>(first + lane_ % 16 * kPieceBytes + block * kStride);
      const std::uint32_t dimensions = decode_pair<T, kType, true>(codes.x);
      const std::uint32_t tokens = decode_pair<T, kType, false>(codes.y);
      return {decode_pair<T, kType, false>(codes.x), kDimensionsFirst ? dimensions : tokens,
              kDimensionsFirst ? tokens : dimensions, decode_pair<T, kType, true>(codes.y)};
    } else {
      const unsigned slot = kDimensionsFirst ? lane_ % 8 + lane_ / 16 * 8 : lane_ % 16;
      const unsigned piece = kDimensionsFirst ? lane_ / 8 % 2 : lane_ / 16;
      return load_matrices<4, kIsValue>(first + slot * kPieceBytes + piece * kStride + 2 * block * kStride);
    }
  }

  const Byte* memory_;
  unsigned lane_;
};

}  // namespace everkernel::detail
