// bf16 weights in 12 bits, without loss.
#pragma once

#include <kernels/gemm/formats/group.hpp>

namespace everkernel::detail {

/// A bf16's low byte is kept as it is. Of its high byte a nibble keeps the sign, and the other seven bits as a distance
/// of 0 to 7 from its row's *base*. A weight that is further away is an *exception*.
///
/// A unit has the rows and columns of a dense one, and units are in the same order:
///
///   | upper rows' low bytes | lower rows' low bytes | nibbles | UnitNotes |
///
/// Each of the three planes has four words for each lane, one for each block. A word's bytes are the lane's four
/// columns of the block, in their order. A word of nibbles is `upper | rotr(lower, 4)`, where each byte of `upper` and
/// `lower` is `sign << 7 | distance`.
///
/// A row's base is 7 below its largest high byte in the unit, unless the unit's largest base is more than 15 above
/// that. Padding is never an exception, and stands for small, finite numbers.
struct CompressedFormat {
  static constexpr int kUnitColumns = 64;
  static constexpr int kPlaneBytes = 512;
  static constexpr int kUnitBytes = 3 * kPlaneBytes + 16;
  static constexpr int kUnitExceptions = 3;
  /// A unit with more exceptions has all of its high bytes in a record behind the matrix's last unit: a plane for the
  /// upper rows, and one for the lower.
  static constexpr int kRecordBytes = 2 * kPlaneBytes;
};

struct UnitNotes {
  /// Row r's base is `base` plus the low nibble of byte r, and row r + 8's is `base` plus the high one. It is at most
  /// 120.
  std::uint8_t offsets[8];
  std::uint8_t base;
  std::uint8_t has_record;
  /// From the lowest bit on: the lane (5 bits), the block (2), whether the row is a lower one (1), the byte of the word
  /// (2), and a signed number (6), 8 times which is to be added to that high byte. Unused ones are zero and come last.
  /// With a record, the last two are instead one word: its place from the matrix's start, in 16 bytes.
  std::uint16_t exceptions[CompressedFormat::kUnitExceptions];
};

}  // namespace everkernel::detail
