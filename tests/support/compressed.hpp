// Weights that are hard to compress, and a way to compress them all the same.
#pragma once

#include <everkernel/owned_matrix.hpp>

#include <random>
#include <vector>

#include "tests/support/numeric.hpp"

namespace everkernel::test {

/// Adds zeros, subnormals and outlier rows and columns to rows of bf16. Units get from none to hundreds of exceptions,
/// and fewer than a third of them need a record.
void plant_outliers(std::mt19937& engine, Values& weights, int columns);

/// Rows of any bits, NaN and infinity too. Three units in four keep close enough to some size to need no record.
std::vector<Bf16> arbitrary_weights(std::mt19937& engine, int rows, int columns);

/// Compresses a packed matrix however many records that takes, into memory that was poisoned.
OwnedMatrix force_compression(Runtime runtime, const PackedMatrix& plain);

/// A task of the type that this needs, for a test that compiles all its types at once.
Task compression_task(const PackedMatrix& plain);

std::size_t records_in(const PackedMatrix& compressed);

}  // namespace everkernel::test
