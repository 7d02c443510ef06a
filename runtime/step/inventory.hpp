// All that a model's blocks have declared. The handles of <everkernel/declarations.hpp> index these lists.
#pragma once

#include <everkernel/declarations.hpp>
#include <everkernel/gemm_kinds.hpp>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace everkernel::detail {

/// One module's weights, and the rows of a matrix that they become.
struct MatrixPart {
  std::string name;  ///< Of the module, or of the tensor that holds a whole stack.
  int member;
  int first_row;
  int rows;
  bool transposed;
  bool interleaved = false;  ///< It has every other row of its member: the even ones if it is the first part.
};

/// A `table` is only looked up. The `embeddings` may be the head as well.
enum class MatrixRole : std::uint8_t { embeddings, table, projection, head };

struct MatrixFormat {
  Quantization quantization = Quantization::none;
  int group = 128;
  bool reordered = false;  ///< Its columns are packed in an order of their own.
  bool compress = false;   ///< If it gains, which shows only once it is packed.
};

struct DeclaredMatrix {
  int rows;
  int columns;
  bool gated;
  int members;
  std::size_t vectors_before;  ///< How many were declared earlier.
  std::vector<MatrixPart> parts{};
  bool in_one_tensor = false;
  family::Vector bias{};  ///< [members][rows]
  bool sensitive = false;
  family::Tally tally{};  ///< If a step reads only some members.
  MatrixRole role = MatrixRole::projection;
  MatrixFormat format{};  ///< Chosen once the checkpoint has been seen.
};

/// It has either parts or a constant.
struct DeclaredVector {
  std::size_t size;
  std::vector<family::StoredVector> parts{};
  std::vector<float> constant{};
  family::Matrix stack{};  ///< If a step reads as much of the vector as of this stack.
};

struct Inventory {
  std::vector<DeclaredMatrix> matrices;
  std::vector<DeclaredVector> vectors;
  std::vector<family::PagedKv> pages;
  std::vector<std::size_t> states;  ///< The bytes of each.
  std::vector<int> tallies;         ///< The choices of each.
};

/// What a state takes in ModelInfo::state_bytes, so that each block's array is aligned.
inline std::size_t padded_state_bytes(std::size_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace everkernel::detail
