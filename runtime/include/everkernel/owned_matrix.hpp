// Packs a whole matrix into memory of its own, which lets it be compressed.
#pragma once

#include <everkernel/gemm.hpp>
#include <everkernel/runtime.hpp>

#include <cstddef>

namespace everkernel {

/// Keep it, or a copy, as long as any task uses `matrix`.
struct OwnedMatrix {
  PackedMatrix matrix;
  Buffer<std::byte> memory;
};

/// Packs all rows of a matrix like `shape`, whose `data` and `storage` are not read, and waits for that. Compression
/// applies to bf16 that is not quantised. Throws InvalidArgument, OutOfMemory or CompileError.
OwnedMatrix pack(Runtime runtime, const PackedMatrix& shape, const Numbers<const void>& source,
                 Compression compress = Compression::automatic);

}  // namespace everkernel
