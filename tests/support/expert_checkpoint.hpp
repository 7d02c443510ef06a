// Turns a tiny dense checkpoint into a mixture of experts.
#pragma once

#include "tests/support/checkpoint.hpp"

namespace everkernel::test {

/// Makes it a Qwen2 MoE, or a Qwen3.5 MoE if it has DeltaNets, with a tensor for each expert. Each layer's feed-forward
/// network becomes its shared expert.
void add_experts(TinyCheckpoint& checkpoint, int experts, int choices, int ffn = 32);

}  // namespace everkernel::test
