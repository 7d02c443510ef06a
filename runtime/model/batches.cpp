#include "runtime/model/batches.hpp"

#include <algorithm>
#include <functional>

#include "kernels/gemm/compress.hpp"
#include "runtime/step/arena.hpp"
#include "runtime/step/weights.hpp"

namespace everkernel::detail {
namespace {

/// What some matrices take when plain, and at the least and the most when compressed.
struct StoredSizes {
  std::size_t plain = 0;
  std::size_t least = 0;
  std::size_t most = 0;

  StoredSizes operator+(const StoredSizes& other) const {
    return {plain + other.plain, least + other.least, most + other.most};
  }
};

StoredSizes stored_sizes(const DeclaredMatrix& matrix, DataType type) {
  const PackedMatrix shape = packed_shape(matrix, type);
  const auto of_all = [&](std::size_t bytes) { return matrix.members * Arena::padded(bytes); };
  return {of_all(packed_bytes(shape)), of_all(compressed_bytes(shape, 0)),
          of_all(compressed_bytes(shape, most_records(shape)))};
}

}  // namespace

Batches plan_batches(const Inventory& inventory, DataType type, std::size_t room) {
  Batches batches{.rest = {.plain_bytes = place_weights(inventory, type, {}, Placing::rest).bytes}};
  std::vector<std::size_t> order;
  std::vector<StoredSizes> sizes(inventory.matrices.size());
  StoredSizes all{batches.rest.plain_bytes, batches.rest.plain_bytes, batches.rest.plain_bytes};
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const DeclaredMatrix& matrix = inventory.matrices[index];
    (matrix.format.compress ? order : batches.rest.matrices).push_back(index);
    if (matrix.format.compress) sizes[index] = stored_sizes(matrix, type);
    all = all + sizes[index];
  }
  // A batch is held twice for a moment, so the largest come while little else is there.
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t index) { return sizes[index].plain; });

  // An allocation takes time and is rounded up, so batches are as large as this allows. That makes about five.
  const std::size_t wanted_peak = std::min({all.most + all.most / 16, all.plain, room});
  std::size_t least_peak = all.least;
  batches.most_bytes = all.plain;
  StoredSizes done;
  StoredSizes batch;
  for (const std::size_t index : order) {
    const StoredSizes grown = batch + sizes[index];
    if (batches.compressed.empty() || done.most + grown.plain + grown.most > wanted_peak) {
      batches.compressed.emplace_back();
      done = done + batch;
      batch = {};
    }
    // The bounds are those of batches of one matrix. No larger batch exceeds `wanted_peak`.
    const StoredSizes with_it = done + batch + sizes[index];
    least_peak = std::max(least_peak, with_it.least + sizes[index].plain);
    batches.most_bytes = std::max(batches.most_bytes, with_it.most + sizes[index].plain);
    batch = batch + sizes[index];
    batches.compressed.back().matrices.push_back(index);
    batches.compressed.back().plain_bytes = batch.plain;
  }
  batches.least_bytes = std::min(least_peak, all.plain);
  return batches;
}

}  // namespace everkernel::detail
