// The piece in which weights travel from a file, through staging memory, to the task that packs them.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/gemm/pack.hpp"
#include "runtime/model/checkpoint.hpp"
#include "runtime/model/weights.hpp"

namespace everkernel::detail {

/// Some rows of one slot. It refers to the slot and its source.
class Chunk {
 public:
  /// Cuts a slot into chunks of at most `bytes`, or of 8 rows if those take more.
  static std::vector<Chunk> cut(const MatrixSlot& slot, const MatrixSource& source, std::size_t bytes);

  [[nodiscard]] const MatrixSlot& slot() const { return *slot_; }
  [[nodiscard]] int first_row() const { return first_row_; }
  [[nodiscard]] int rows() const { return rows_; }
  /// What it takes in staging memory.
  [[nodiscard]] std::size_t bytes() const { return place({}).bytes; }

  /// Reads the checkpoint into host memory. Any thread may.
  void read(Span<void> staging) const;

  /// Packs from a copy of what `read` wrote.
  [[nodiscard]] Task pack(Span<void> staging) const;

 private:
  struct Places {
    Span<void> values;
    Span<float> scales;
    Span<std::uint8_t> zeros;
    std::size_t bytes;
  };

  Chunk(const MatrixSlot& slot, const MatrixSource& source, int first_row, int rows)
      : slot_(&slot), source_(&source), first_row_(first_row), rows_(rows) {}

  /// Codes that the matrix cannot keep are turned into floats by the host.
  [[nodiscard]] bool is_expanded() const;
  [[nodiscard]] std::size_t value_bits() const;
  [[nodiscard]] Places place(Span<void> staging) const;
  void copy_values(Span<void> to) const;
  void copy_scales(const Places& to) const;

  const MatrixSlot* slot_;
  const MatrixSource* source_;
  int first_row_;
  int rows_;
};

}  // namespace everkernel::detail
