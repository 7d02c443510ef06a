// What some families do to queries and keys beyond what the attention task can: a norm over all heads, RoPE on a part
// of each head, and queries that grow with their position.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/task.hpp>

#include "kernels/heads/arguments.hpp"

namespace everkernel::detail {

/// For views of exactly the sizes that HeadArguments names.
Task prepare_heads(const HeadArguments& arguments);
/// The same with a norm of each head, if any. It leaves out the gates of `gated` queries.
Task prepare_each_head(const HeadArguments& arguments, bool gated);

/// `type` is that of attention's output: bf16 or fp16.
Task gate_heads(DataType type, const GateArguments& arguments);

}  // namespace everkernel::detail
