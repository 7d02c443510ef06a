// Where the matrices and vectors of an Inventory lie in a model's memory.
#pragma once

#include <everkernel/gemm.hpp>

#include <cstdint>
#include <vector>

#include "runtime/step/inventory.hpp"

namespace everkernel::detail {

struct PlacedMatrix {
  std::vector<PackedMatrix> members;
  Span<std::int32_t> order;  ///< If it is reordered, packed column j multiplies column order[j] of the input.
};

struct Weights {
  std::vector<PlacedMatrix> matrices;
  std::vector<Span<float>> vectors;
  std::size_t bytes = 0;
  Span<std::uint64_t> tallies{};  ///< kTallyWords for each. Steps add to them.
};

/// For each number of rows: the steps, and the members that they read.
inline constexpr std::size_t kTallyWords = std::size_t{2} * family::Tally::kMostRows;

/// One member, without memory.
PackedMatrix packed_shape(const DeclaredMatrix& matrix, DataType type);

enum class Placing : std::uint8_t {
  all,   ///< As if none gained from compression.
  rest,  ///< The matrices that are to be compressed get no memory.
};

/// Without `memory` all spans are empty, and the rest is the same.
Weights place_weights(const Inventory& inventory, DataType type, Span<void> memory = {}, Placing which = Placing::all);

}  // namespace everkernel::detail
