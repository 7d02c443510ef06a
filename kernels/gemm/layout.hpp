// Checks a PackedMatrix that a caller gave.
#pragma once

#include <everkernel/gemm.hpp>

#include "kernels/gemm/packed_layout.hpp"

namespace everkernel::detail {

/// Throws InvalidArgument if the matrix is malformed.
PackedLayout layout_of(const PackedMatrix& matrix);

}  // namespace everkernel::detail
