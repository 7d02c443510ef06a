// Attention whose output a wide GEMM can read as it is.
#pragma once

#include <everkernel/attention.hpp>

namespace everkernel::detail {

/// `attention`. With `tiled_output` the output, of heads * head_dim columns, is in the order of `tiled_index`.
std::vector<Task> attention_tasks(const Attention& description, bool tiled_output);

}  // namespace everkernel::detail
