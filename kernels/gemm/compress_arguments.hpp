// The arguments of the task that compresses a dense bf16 matrix, and what each lane of a warp does for it.
#pragma once

#include <everkernel/tile.hpp>

#include <kernels/gemm/formats/compressed.hpp>

namespace everkernel::detail {

/// The warps of a tile. Each has a run of units to itself, so records are in their units' order on any device.
inline constexpr int kCompressingWarps = kBlockThreads / 32;

struct CompressArguments {
  In<void> plain;
  /// For each warp. Without `compressed` it is given the number of its records, and with, it has that of the first.
  InOut<std::uint32_t> records;
  Out<void> compressed;
  int rows;
  int columns;

  EVERKERNEL_PORTABLE unsigned strip_units() const { return ceil_div(columns, CompressedFormat::kUnitColumns); }
  EVERKERNEL_PORTABLE std::size_t units() const { return std::size_t{strip_units()} * ceil_div(rows, kBlockSide); }

  /// From the matrix's start, in 16 bytes.
  EVERKERNEL_PORTABLE std::uint32_t record_place(std::uint32_t record) const {
    return units() * (CompressedFormat::kUnitBytes / 16) + record * (CompressedFormat::kRecordBytes / 16);
  }
};

/// A lane's part of a plane.
struct alignas(16) LaneWords {
  std::uint32_t words[4];
};

/// A lane's 32 weights of one unit, in 8 words: the blocks of its upper row, then those of its lower. A set of them is
/// a mask with the bit `8 * byte + word` for each.
class LaneCoder {
 public:
  static constexpr int kMostOffset = 15;
  /// What `least_base` gives for a row of padding.
  static constexpr int kNoBase = 255;

  /// Of the lane's upper and lower row. At first they suit only the lane's own weights, and the caller raises them.
  int bases[2] = {};

  LaneCoder() = default;

  EVERKERNEL_PORTABLE LaneCoder(const CompressArguments& arguments, std::uint32_t unit, unsigned lane)
      : pairs_(arguments.plain.as<const std::uint32_t>() + std::size_t{unit} * 512 + lane), lane_(lane) {
    const int row = unit / arguments.strip_units() * kBlockSide + lane / 4;
    const int eights = smaller(arguments.columns / 8 - static_cast<int>(unit % arguments.strip_units()) * 8, 8);
    const std::uint32_t columns = ((1U << (eights + 1) / 2) - 1) * 0x00000101 | ((1U << eights / 2) - 1) * 0x01010000;
    real_ = (row < arguments.rows ? columns : 0) | (row + 8 < arguments.rows ? columns << 4 : 0);

    EVERKERNEL_UNROLL
    for (int word = 0; word < 8; ++word) {
      const std::uint32_t first = pairs_[64 * word], second = pairs_[64 * word + 32];
      const std::uint32_t high = even_bytes(first >> 8, second >> 8) & real_bytes(word);
      low_[word / 4].words[word % 4] = even_bytes(first, second) & real_bytes(word);
      high_[word / 4].words[word % 4] = high;
      const int largest = larger(larger(high & 127, high >> 8 & 127), larger(high >> 16 & 127, high >> 24 & 127));
      bases[word / 4] = larger(bases[word / 4], largest - 7);
    }
  }

  EVERKERNEL_PORTABLE int least_base() const {
    return smaller((real_ & 1) != 0 ? bases[0] : kNoBase, (real_ & 16) != 0 ? bases[1] : kNoBase);
  }

  /// The set of weights that are too far from their bases.
  EVERKERNEL_PORTABLE std::uint32_t exceptions() const {
    std::uint32_t set = 0;
    EVERKERNEL_UNROLL
    for (int word = 0; word < 8; ++word) {
      const std::uint32_t eights = (distances(word) ^ 0x80808080) >> 3 & 0x1F1F1F1F;
      set |= ((eights + 0x1F1F1F1F) >> 5 & 0x01010101) << word;
    }
    return set & real_;
  }

  /// The entry of UnitNotes::exceptions for one bit of such a set.
  EVERKERNEL_PORTABLE std::uint32_t exception(unsigned bit) const {
    // Registers have no index, so the weight is read again.
    const unsigned word = bit % 8, byte = bit / 8;
    const int high = pairs_[64 * word + byte / 2 * 32] >> (byte % 2 * 16 + 8) & 127;
    const int eights = (high - (word < 4 ? bases[0] : bases[1])) >> 3;
    return lane_ | bit << 5 | (eights & 63) << 10;
  }

  /// The byte of UnitNotes::offsets for the lane's rows.
  EVERKERNEL_PORTABLE std::uint32_t offsets(int unit_base) const {
    return (bases[0] - unit_base) | (bases[1] - unit_base) << 4;
  }

  EVERKERNEL_PORTABLE void write_planes(std::uint8_t* unit) const {
    LaneWords nibbles;
    EVERKERNEL_UNROLL
    for (int block = 0; block < 4; ++block) {
      const std::uint32_t lower = codes(4 + block);
      nibbles.words[block] = codes(block) | lower >> 4 | lower << 28;
    }
    auto* to = reinterpret_cast<LaneWords*>(unit) + lane_;
    to[0] = low_[0];
    to[32] = low_[1];
    to[64] = nibbles;
  }

  EVERKERNEL_PORTABLE void write_record(std::uint8_t* record) const {
    auto* to = reinterpret_cast<LaneWords*>(record) + lane_;
    to[0] = high_[0];
    to[32] = high_[1];
  }

 private:
  static EVERKERNEL_PORTABLE std::uint32_t even_bytes(std::uint32_t first, std::uint32_t second) {
    return (first & 0xFF) | (first >> 8 & 0xFF00) | (second & 0xFF) << 16 | (second << 8 & 0xFF000000);
  }

  EVERKERNEL_PORTABLE std::uint32_t real_bytes(int word) const { return (real_ >> word & 0x01010101) * 0xFF; }

  /// Each byte is 128 more than its distance from the base.
  EVERKERNEL_PORTABLE std::uint32_t distances(int word) const {
    return (high_[word / 4].words[word % 4] | 0x80808080) - bases[word / 4] * 0x01010101U;
  }

  EVERKERNEL_PORTABLE std::uint32_t codes(int word) const {
    return (high_[word / 4].words[word % 4] & 0x80808080) | (distances(word) & 0x07070707 & real_bytes(word));
  }

  const std::uint32_t* pairs_ = nullptr;
  unsigned lane_ = 0;
  std::uint32_t real_ = 0;  // The set of weights that are no padding. The others are taken for zeros.
  LaneWords low_[2] = {};
  LaneWords high_[2] = {};
};

}  // namespace everkernel::detail
