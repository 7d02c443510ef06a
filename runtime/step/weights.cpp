#include "runtime/step/weights.hpp"

#include "runtime/step/arena.hpp"

namespace everkernel::detail {

PackedMatrix packed_shape(const DeclaredMatrix& matrix, DataType type) {
  const MatrixFormat& format = matrix.format;
  const Storage storage = format.compress ? Storage::kept_plain : Storage::plain;
  return {{}, matrix.rows, matrix.columns, type, matrix.gated, format.quantization, format.group, storage};
}

// In the order of their declaration, which is about that in which a step reads them.
Weights place_weights(const Inventory& inventory, DataType type, Span<void> memory, Placing which) {
  Arena arena(memory);
  Weights weights;
  const auto place_vectors_up_to = [&](std::size_t end) {
    for (std::size_t index = weights.vectors.size(); index < end; ++index) {
      weights.vectors.push_back(arena.take<float>(inventory.vectors[index].size));
    }
  };
  for (const DeclaredMatrix& matrix : inventory.matrices) {
    place_vectors_up_to(matrix.vectors_before);
    PlacedMatrix& placed = weights.matrices.emplace_back();
    placed.order = arena.take<std::int32_t>(matrix.format.reordered ? matrix.columns : 0);
    placed.members.resize(matrix.members, packed_shape(matrix, type));
    if (matrix.format.compress && which == Placing::rest) continue;
    for (PackedMatrix& member : placed.members) member.data = arena.take(packed_bytes(member));
  }
  place_vectors_up_to(inventory.vectors.size());
  weights.bytes = arena.used();
  return weights;
}

}  // namespace everkernel::detail
