// How attention finds a row's sequence. Plain enough for a task of your own to write on the device.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {

/// The tokens in one page of the KV cache, unless AttentionShape::page_tokens says otherwise.
inline constexpr int kPageTokens = 16;

/// How the KV cache stores keys and values. The 8-bit types need no calibration: each key and each value of a head is
/// scaled to its own largest element, and the page holds the scales.
enum class KvType : std::uint8_t {
  same,  ///< As the output.
  bf16,
  fp16,
  fp8,  ///< e4m3
  int8,
};

struct AttentionRow {
  /// The token's index in its sequence, below 2^24; it sees tokens 0 to `position`. A negative one marks an unused row.
  std::int32_t position;
  /// Where the sequence's pages start in the page table: token t is in page `page_table[first_page + t / page_tokens]`.
  std::int32_t first_page;
};

}  // namespace everkernel
