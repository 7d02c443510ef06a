// Leaves on their way from the cache, through the ring, into mma's operands.
#pragma once

#include <kernels/attention/variant.cuh>

namespace everkernel::detail {

/// Loads a sequence's leaves from `first` up to `end`, kStageLeaves to a stage. The notes are zero.
template <class Variant, int kStageLeaves>
__device__ __forceinline__ void stream_leaves(const AttentionOperands& operands, int first_page, int kv_head, int first,
                                              int end, LoadingTile& tile) {
  constexpr int kBatch = 32 / kStageLeaves * kStageLeaves;
  const auto look_up = [&](int from) {
    return Variant::page_of(operands, {min(from + static_cast<int>(tile.lane), end - 1) * kLeafTokens, first_page});
  };
  if (first >= end) return;
  int pages = 0, next_pages = look_up(first);
#pragma unroll 1
  for (int place = 0; first < end; first += kStageLeaves, place = (place + kStageLeaves) % kBatch) {
    // A batch ahead, so that the stream never waits for the page table.
    if (place == 0) pages = next_pages, next_pages = look_up(first + kBatch);
    const int page = __shfl_sync(kAllLanes, pages, place + tile.lane);
    tile.gather(
        operands.cache.as<const Byte>() + Variant::layout().leaf(page, kv_head, (first + tile.lane) * kLeafTokens),
        Variant::layout().leaf_bytes(), min(kStageLeaves, end - first));
    tile.commit(0);
  }
}

/// One warp's way through those stages. Its turns start at `leaf` and are `stride` leaves apart. For each it calls
/// `visit(stage, place in the stage, leaf)`.
template <int kStageLeaves, class Visit>
__device__ __forceinline__ void take_turns(int first, int end, int leaf, int stride, StreamingTile& tile, Visit visit) {
#pragma unroll 1
  for (; first < end; first += kStageLeaves) {
    const Stage stage = tile.acquire();
    const int stage_end = min(first + kStageLeaves, end);
    if (leaf >= stage_end) {
      tile.release<false>(stage);
      continue;
    }
#pragma unroll 1
    for (; leaf < stage_end; leaf += stride) visit(stage.data, leaf - first, leaf);
    tile.release(stage);
  }
}

/// The even or the odd bytes of `codes` as a pair of T, exactly. No code gives NaN.
template <class T, KvType kType, bool kOdd>
__device__ __forceinline__ std::uint32_t decode_pair(std::uint32_t codes) {
  constexpr bool kBf16 = kIsSame<T, Bf16>;
  if constexpr (kType == KvType::fp8) {
    // Sign, exponent and mantissa move to their places. That leaves fp16 right, and bf16 short by 2^112.
    const std::uint32_t extended = permute_bytes(codes, 0, kOdd ? 0xB391 : 0xA280);
    return kBf16 ? multiply_pairs<T>(extended << 4 & 0x87F087F0, 0x77807780) : extended << 7 & 0xBF80BF80;
  } else {
    // The last bit of these numbers is worth 1 / 64. Seven bits are added to one, and the sign's weight is taken off.
    constexpr std::uint32_t kBase = kBf16 ? 0x40004000 : 0x4C004C00;
    const std::uint32_t low = kOdd ? codes >> 8 : codes;
    return add_pairs<T>(mask_and_set(low, 0x007F007F, kBase), mask_and_set(low, 0x00800080, kBase | 0x80008000));
  }
}

/// Which of mma's operands a block becomes: one A, or two B's side by side.
enum class Operand : std::uint8_t { a, b };

/// A leaf in shared memory, as one lane reads it. With kIsHalf, the memory holds only its keys or only its values.
template <class Variant, int kStride = kPieceStride, bool kIsHalf = false>
class Leaf {
 public:
  __device__ Leaf(const void* memory, unsigned lane) : memory_(static_cast<const Byte*>(memory)), lane_(lane) {}

  /// The leaf that is `count` further on.
  __device__ Leaf next(int count) const { return {memory_ + count * Variant::layout().leaf_bytes(kStride), lane_}; }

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
    const auto vector = [&](unsigned slot) {
      return shared_address(memory_) + Variant::layout().vector(kIsValue && !kIsHalf, slot, kStride);
    };
    if constexpr (Variant::kCoded) {
      using T = typename Variant::Number;
      constexpr KvType kType = Variant::kType;
      const uint4 codes = load_matrices<2, kIsValue>(vector(lane_ % 16) + block * kStride);
      const std::uint32_t dimensions = decode_pair<T, kType, true>(codes.x);
      const std::uint32_t tokens = decode_pair<T, kType, false>(codes.y);
      return {decode_pair<T, kType, false>(codes.x), kDimensionsFirst ? dimensions : tokens,
              kDimensionsFirst ? tokens : dimensions, decode_pair<T, kType, true>(codes.y)};
    } else {
      const unsigned slot = kDimensionsFirst ? lane_ % 8 + lane_ / 16 * 8 : lane_ % 16;
      const unsigned piece = kDimensionsFirst ? lane_ / 8 % 2 : lane_ / 16;
      return load_matrices<4, kIsValue>(vector(slot) + piece * kStride + 2 * block * kStride);
    }
  }

  const Byte* memory_;
  unsigned lane_;
};

}  // namespace everkernel::detail
