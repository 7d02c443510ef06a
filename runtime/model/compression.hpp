// Compresses packed matrices into memory of just their size.
#pragma once

#include <everkernel/gemm.hpp>
#include <everkernel/runtime.hpp>

#include <cstddef>
#include <span>

namespace everkernel::detail {

/// Matrices of one shape, which stay evenly spaced and are compressed all or none.
using MatrixStack = std::span<PackedMatrix>;

/// The stacks lie in `plain`. Returns the memory in which they lie afterwards, which is still that if none gains, or if
/// the new memory would be more than `room` bytes or cannot be had. The kernel must have the type of `count_records`.
Buffer<std::byte> compress_stacks(Runtime& runtime, std::span<const MatrixStack> stacks, const Buffer<std::byte>& plain,
                                  std::size_t room);

}  // namespace everkernel::detail
