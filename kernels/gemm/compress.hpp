// Compresses a packed matrix in two passes. The first counts its records, which tells the size that the second writes.
#pragma once

#include <everkernel/gemm.hpp>

#include <cstddef>
#include <cstdint>

namespace everkernel::detail {

/// Whether matrices of this type and quantisation have a compressed form. Throws InvalidArgument for an unknown choice.
bool is_compressed_by(Compression choice, DataType type, Quantization quantization);

/// These read only the matrix's shape.
std::size_t compressed_bytes(const PackedMatrix& matrix, std::size_t records);
/// With more records than this, it is better kept plain.
std::size_t most_records(const PackedMatrix& matrix);
/// The parts in which a device of `sms` SMs compresses it.
std::size_t compression_parts(const PackedMatrix& matrix, int sms);

/// Writes the number of records in each of those parts. Both tasks are of one type.
Task count_records(const PackedMatrix& plain, Span<std::uint32_t> counts);

/// `firsts` has the sum of the counts before each part, and `to` has compressed_bytes.
Task write_compressed(const PackedMatrix& plain, Span<std::uint32_t> firsts, Span<void> to);

}  // namespace everkernel::detail
