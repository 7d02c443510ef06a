// How attention finds a row's sequence. Plain enough for a task of your own to write on the device.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {

/// The tokens in one page of the KV cache.
inline constexpr int kPageTokens = 16;

struct AttentionRow {
  /// The token's index in its sequence; it sees tokens 0 to `position`. A negative one marks an unused row.
  std::int32_t position;
  /// Where the sequence's pages start in the page table: token t is in page `page_table[first_page + t / kPageTokens]`.
  std::int32_t first_page;
};

}  // namespace everkernel
