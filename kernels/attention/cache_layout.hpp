// Where keys and values lie in a page, and how the 8-bit types encode them.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/numbers.hpp>

#include <kernels/common/fragment.hpp>

namespace everkernel::detail {

inline constexpr int kLeafTokens = 16;
inline constexpr int kPieceBytes = 16;
/// From one piece of a vector to its next, in the cache.
inline constexpr int kPieceStride = 8 * kPieceBytes;

/// A larger head is sliced among warps, by tasks of its own. Its size is then a multiple of kSlicedHeadStep.
inline constexpr int kLargestWholeHead = 256;
inline constexpr int kLargestSlicedHead = 512;
inline constexpr int kSlicedHeadStep = 64;
/// The queries of more would not fit the scratch that all attentions of up to 32 rows share.
inline constexpr int kMostSlicedHeads = 64;

/// A page has some leaves for each KV head. A leaf holds the keys of 16 tokens, then their values, and for the 8-bit
/// types a float that scales each vector. A vector is zero-padded to whole blocks and cut
/// into pieces. The same piece of eight tokens lies together, which is the square that ldmatrix and wgmma read.
struct CacheLayout {
  int heads;
  int kv_heads;
  int head_dim;
  int page_tokens;
  KvType type;  // Never `same`.

  EVERKERNEL_PORTABLE constexpr bool is_coded() const { return type == KvType::fp8 || type == KvType::int8; }
  EVERKERNEL_PORTABLE constexpr bool is_sliced() const { return head_dim > kLargestWholeHead; }
  EVERKERNEL_PORTABLE constexpr int group() const { return heads / kv_heads; }
  EVERKERNEL_PORTABLE constexpr int blocks() const { return ceil_div(head_dim, kBlockSide); }
  EVERKERNEL_PORTABLE constexpr int padded_dim() const { return blocks() * kBlockSide; }
  EVERKERNEL_PORTABLE constexpr int pieces() const { return blocks() * (is_coded() ? 1 : 2); }

  EVERKERNEL_PORTABLE constexpr int half_bytes(int stride = kPieceStride) const { return 2 * pieces() * stride; }
  EVERKERNEL_PORTABLE constexpr int leaf_bytes(int stride = kPieceStride) const {
    return 2 * half_bytes(stride) + (is_coded() ? 2 * kLeafTokens * 4 : 0);
  }

  /// Of the leaf that holds `token` of its sequence, given the token's page. No memory holds 2^32 leaves.
  EVERKERNEL_PORTABLE constexpr unsigned leaf_number(unsigned page, unsigned kv_head, unsigned token) const {
    const unsigned leaves = page_tokens / kLeafTokens;
    return (page * kv_heads + kv_head) * leaves + token / kLeafTokens % leaves;
  }

  /// Where it starts.
  EVERKERNEL_PORTABLE constexpr std::size_t leaf(int page, int kv_head, unsigned token) const {
    return std::size_t{leaf_number(page, kv_head, token)} * leaf_bytes();
  }

  /// Within a leaf.
  EVERKERNEL_PORTABLE constexpr int vector(bool is_value, unsigned slot, int stride = kPieceStride) const {
    return static_cast<int>((is_value ? half_bytes(stride) : 0) + slot / 8 * pieces() * stride +
                            slot % 8 * kPieceBytes);
  }
  EVERKERNEL_PORTABLE constexpr int scale(bool is_value, int slot, int stride = kPieceStride) const {
    return 2 * half_bytes(stride) + ((is_value ? kLeafTokens : 0) + slot) * 4;
  }

  /// Where a head starts in qkv. Keys follow the queries, and values the keys.
  EVERKERNEL_PORTABLE constexpr int qkv_index(int row, int head) const {
    return (row * (heads + 2 * kv_heads) + head) * head_dim;
  }
};

/// Within a vector of 16-bit numbers.
EVERKERNEL_PORTABLE constexpr int number_offset(unsigned dimension, int stride = kPieceStride) {
  return static_cast<int>(dimension / 8 * stride + dimension % 8 * 2);
}

/// Within a vector of codes. The even bytes of a piece are the first half of a block and the odd ones the second, so
/// the words that ldmatrix gives, transposed or not, split into mma's operands without a shuffle.
EVERKERNEL_PORTABLE constexpr int code_offset(unsigned dimension, int stride = kPieceStride) {
  return static_cast<int>(dimension / 16 * stride + dimension % 8 * 2 + dimension / 8 % 2);
}

/// A code stands for e4m3 / 256 or int8 / 64. That leaves a scale near the size of its vector, so a softmax weight
/// times a scale does not underflow fp16.
EVERKERNEL_PORTABLE constexpr float largest_code(KvType type) { return type == KvType::fp8 ? 1.75F : 127.0F / 64; }

/// Keeps the inverse of a scale finite.
inline constexpr float kLeastScale = 1e-30F;

/// Rounds to nearest, ties to even. `value` is within largest_code.
EVERKERNEL_PORTABLE std::uint32_t encode(KvType type, float value) {
  const auto bits_of = [](float number) {
#ifdef __CUDACC_RTC__
    return __float_as_uint(number);
#else
    return std::bit_cast<std::uint32_t>(number);
#endif
  };
  // Floats near these addends are spaced like the codes, so the adder does the rounding.
  if (type == KvType::int8) return bits_of(value + 0x1.8p17F) & 0xFF;
  const std::uint32_t size = bits_of(value) & 0x7FFFFFFF;
  const std::uint32_t code = size < 0x38800000 ? bits_of((value < 0 ? -value : value) + 0x1p6F)
                                               : (size - 0x38000000 + 0x7FFFF + (size >> 20 & 1)) >> 20;
  return (code & 0x7F) | (bits_of(value) >> 24 & 0x80);
}

}  // namespace everkernel::detail
