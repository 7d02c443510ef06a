// The order in which a model's matrices are loaded. Those to be compressed come first, a batch at a time: it is packed
// plain, then compressed into new memory, and its plain memory is freed. The rest of the weights come last.
#pragma once

#include <everkernel/numbers.hpp>

#include <cstddef>
#include <limits>
#include <vector>

#include "runtime/step/inventory.hpp"

namespace everkernel::detail {

struct Batch {
  std::vector<std::size_t> matrices;  ///< Indices into the Inventory.
  std::size_t plain_bytes = 0;
};

struct Batches {
  std::vector<Batch> compressed;
  Batch rest;  ///< Its bytes include the vectors.
  /// The most that the weights may take at any time. It is their plain size, unless one matrix is most of the model.
  std::size_t most_bytes = 0;
  /// With less than this they cannot be loaded, however well they compress.
  std::size_t least_bytes = 0;
};

/// The less `room` there is for the weights, the smaller the batches. It changes neither the order nor the two bounds.
Batches plan_batches(const Inventory& inventory, DataType type,
                     std::size_t room = std::numeric_limits<std::size_t>::max());

}  // namespace everkernel::detail
