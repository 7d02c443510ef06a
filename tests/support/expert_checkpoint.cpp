#include "tests/support/expert_checkpoint.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstddef>
#include <random>
#include <string>
#include <utility>

#include "tests/support/numeric.hpp"

namespace everkernel::test {

void add_experts(TinyCheckpoint& checkpoint, int experts, int choices, int ffn) {
  const CheckpointShape& shape = checkpoint.shape();
  std::mt19937 engine(shape.seed + 1);
  const auto add = [&](const std::string& module, int rows, int columns) {
    const Values values = random_values(engine, std::size_t{1} * rows * columns, std::sqrt(3.0 / columns), shape.type);
    checkpoint.tensors[module + ".weight"] = {{rows, columns}, {values.begin(), values.end()}, shape.type};
  };
  for (int layer = 0; layer < shape.layers; ++layer) {
    const std::string mlp = fmt::format("model.layers.{}.mlp.", layer);
    for (const char* part : {"gate_proj", "up_proj", "down_proj"}) {
      auto dense = checkpoint.tensors.extract(fmt::format("{}{}.weight", mlp, part));
      dense.key() = fmt::format("{}shared_expert.{}.weight", mlp, part);
      checkpoint.tensors.insert(std::move(dense));
    }
    add(mlp + "shared_expert_gate", 1, shape.hidden);
    add(mlp + "gate", experts, shape.hidden);
    for (int expert = 0; expert < experts; ++expert) {
      add(fmt::format("{}experts.{}.gate_proj", mlp, expert), ffn, shape.hidden);
      add(fmt::format("{}experts.{}.up_proj", mlp, expert), ffn, shape.hidden);
      add(fmt::format("{}experts.{}.down_proj", mlp, expert), shape.hidden, ffn);
    }
  }
  checkpoint.write_tensors();
  const bool is_qwen2 = shape.delta_nets.empty();
  checkpoint.edit_config(fmt::format(
      R"({{"model_type": "{}", "architectures": ["{}MoeForCausalLM"], "qkv_bias": {}, "num_experts": {},
           "num_experts_per_tok": {}, "moe_intermediate_size": {}, "shared_expert_intermediate_size": {}}})",
      is_qwen2 ? "qwen2_moe" : "qwen3_5_moe_text", is_qwen2 ? "Qwen2" : "Qwen3_5", shape.attention_bias, experts,
      choices, ffn, shape.ffn));
}

}  // namespace everkernel::test
