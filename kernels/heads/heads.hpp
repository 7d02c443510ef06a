// What some families do to queries and keys beyond what the attention task can: a norm over all heads, RoPE on a part
// of each head, queries that grow with their position, and a norm of the values.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/task.hpp>

#include "kernels/heads/arguments.hpp"

namespace everkernel::detail {

/// For views of exactly the sizes that HeadArguments names.
Task prepare_heads(const HeadArguments& arguments);
/// The same with a norm of each head, if any. It leaves out the gates of `gated` queries.
Task prepare_each_head(const HeadArguments& arguments, bool gated);

Task norm_heads(int head_dim, const NormHeadsArguments& arguments);

/// `type` is that of attention's output: bf16 or fp16.
Task gate_heads(DataType type, const GateArguments& arguments);

}  // namespace everkernel::detail
