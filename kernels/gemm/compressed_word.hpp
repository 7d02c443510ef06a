// Reads a few weights of a compressed matrix, straight from its memory.
#pragma once

#include <kernels/gemm/formats/compressed.hpp>

namespace everkernel::detail {

/// The four weights of a row that share a word: those at columns c, c + 1, c + 8 and c + 9. Making it only starts the
/// loads, so that a thread can wait for several at once.
class CompressedWord {
 public:
  /// The first column of a row's word.
  static EVERKERNEL_PORTABLE unsigned first_column(unsigned index) { return index / 4 * kBlockSide + index % 4 * 2; }

  CompressedWord() = default;

  /// `units` are those of a strip, and `index` counts the words of the row.
  EVERKERNEL_PORTABLE CompressedWord(const void* matrix, unsigned units, unsigned row, unsigned index)
      : name_((row % 8 * 4 + index % 4) | (index / 4 % 4) << 5 | (row / 8 % 2) << 7) {
    const std::size_t unit = std::size_t{row / kBlockSide} * units + index / 16;
    const auto* words = static_cast<const std::uint32_t*>(matrix) + unit * (CompressedFormat::kUnitBytes / 4);
    low_ = words[place()];
    nibbles_ = words[2 * kPlaneWords + place() % kPlaneWords];
    offsets_ = words[3 * kPlaneWords + row % 8 / 4] >> row % 4 * 8;
    notes_[0] = words[3 * kPlaneWords + 2];
    notes_[1] = words[3 * kPlaneWords + 3];
  }

  struct Weights {
    Bf16 values[4];
  };

  EVERKERNEL_PORTABLE Weights weights(const void* matrix) const {
    const bool has_record = (notes_[0] & 0xFF00) != 0;
    const std::uint32_t high =
        has_record ? static_cast<const std::uint32_t*>(matrix)[std::size_t{notes_[1]} * 4 + place()] : decoded();
    Weights all;
    EVERKERNEL_UNROLL
    for (int i = 0; i < 4; ++i) all.values[i].bits = (high >> 8 * i & 0xFF) << 8 | (low_ >> 8 * i & 0xFF);
    return all;
  }

 private:
  static constexpr unsigned kPlaneWords = CompressedFormat::kPlaneBytes / 4;

  /// Among the words of the upper and the lower rows' planes.
  EVERKERNEL_PORTABLE unsigned place() const { return name_ / 128 * kPlaneWords + name_ % 32 * 4 + name_ / 32 % 4; }

  /// What an entry of UnitNotes::exceptions, in the low half of `entry`, adds to this word's high bytes.
  EVERKERNEL_PORTABLE std::uint32_t correction(std::uint32_t entry) const {
    const auto eights = static_cast<std::uint32_t>(static_cast<std::int32_t>(entry << 16) >> 26);
    return (entry & 0xFF) == name_ ? eights * 8 << (entry >> 8 & 3) * 8 : 0;
  }

  EVERKERNEL_PORTABLE std::uint32_t decoded() const {
    const bool is_lower = name_ >= 128;
    const std::uint32_t codes = (is_lower ? nibbles_ << 4 | nibbles_ >> 28 : nibbles_) & 0x87878787;
    const std::uint32_t base = (notes_[0] & 0xFF) + (offsets_ >> (is_lower ? 4 : 0) & 15);
    return codes + base * 0x01010101 + correction(notes_[0] >> 16) + correction(notes_[1]) +
           correction(notes_[1] >> 16);
  }

  unsigned name_;  // Its lane, block and row, as an exception has them.
  std::uint32_t low_;
  std::uint32_t nibbles_;
  std::uint32_t offsets_;
  std::uint32_t notes_[2];  // From UnitNotes::base on.
};

}  // namespace everkernel::detail
