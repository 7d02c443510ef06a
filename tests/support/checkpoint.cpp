#include "tests/support/checkpoint.hpp"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <numeric>
#include <random>
#include <sstream>

#include "kernels/built_in.hpp"

namespace everkernel::test {
namespace {

using Json = nlohmann::json;

std::filesystem::path make_temporary_folder() {
  std::random_device entropy;
  while (true) {
    auto folder = std::filesystem::temp_directory_path() / fmt::format("everkernel-tiny-{:08x}", entropy());
    if (std::filesystem::create_directory(folder)) return folder;
  }
}

std::map<std::string, StoredTensor> random_tensors(const CheckpointShape& shape) {
  std::map<std::string, StoredTensor> tensors;
  // The standard fixes this engine's output, but not what its distributions make of it.
  std::mt19937 engine(shape.seed);
  const auto add = [&](const std::string& name, const std::vector<int>& sizes, double centre, double limit) {
    std::vector<float> values(std::accumulate(sizes.begin(), sizes.end(), std::size_t{1}, std::multiplies()));
    detail::with_type(shape.type, [&]<class T>(T /*element*/) {
      for (float& value : values) {
        const double uniform = static_cast<double>(engine()) * 0x1p-31 - 1;
        value = static_cast<float>(T{static_cast<float>(centre + limit * uniform)});
      }
    });
    tensors[name] = {sizes, std::move(values), shape.type};
  };
  const auto add_linear = [&](const std::string& name, int rows, int columns, bool bias, double gain = 1) {
    add(name + ".weight", {rows, columns}, 0, gain * std::sqrt(3.0 / columns));
    if (bias) add(name + ".bias", {rows}, 0, 0.25);
  };

  add_linear("model.embed_tokens", shape.vocabulary, shape.hidden, false);
  for (int layer = 0; layer < shape.layers; ++layer) {
    const std::string prefix = fmt::format("model.layers.{}.", layer);
    const int queries = shape.heads * shape.head_dim;
    const int keys = shape.kv_heads * shape.head_dim;
    const bool is_lfm2 = !shape.convolutions.empty();
    add(prefix + (is_lfm2 ? "operator_norm.weight" : "input_layernorm.weight"), {shape.hidden}, 1, 0.5);
    if (std::ranges::count(shape.convolutions, layer) > 0) {
      add_linear(prefix + "conv.in_proj", 3 * shape.hidden, shape.hidden, false);
      add(prefix + "conv.conv.weight", {shape.hidden, 1, 3}, 0, 1);
      add_linear(prefix + "conv.out_proj", shape.hidden, shape.hidden, false);
    } else if (std::ranges::count(shape.delta_nets, layer) > 0) {
      const std::string net = prefix + "linear_attn.";
      for (const auto& [part, rows] : {std::pair("qkv", 192), {"z", 128}, {"b", 4}, {"a", 4}}) {
        add_linear(net + "in_proj_" + part, rows, shape.hidden, false);
      }
      add(net + "conv1d.weight", {192, 1, 4}, 0, 1);
      add(net + "A_log", {4}, -3, 2);
      add(net + "dt_bias", {4}, 0, 1);
      add(net + "norm.weight", {32}, 1, 0.5);
      add_linear(net + "out_proj", shape.hidden, 128, false, 0.5);
    } else {
      const std::string attention = prefix + "self_attn.";
      const bool is_gated = !shape.delta_nets.empty();
      if (is_gated) add(attention + "q_norm.weight", {shape.head_dim}, 1, 0.5);
      if (is_gated) add(attention + "k_norm.weight", {shape.head_dim}, 0, 0.5);
      add_linear(attention + "q_proj", is_gated ? 2 * queries : queries, shape.hidden, shape.attention_bias, 2);
      add_linear(attention + "k_proj", keys, shape.hidden, shape.attention_bias);
      add_linear(attention + "v_proj", keys, shape.hidden, shape.attention_bias);
      add_linear(attention + (is_lfm2 ? "out_proj" : "o_proj"), shape.hidden, queries, shape.attention_bias, 0.25);
      if (is_lfm2) add(attention + "q_layernorm.weight", {shape.head_dim}, 2, 0.5);
      if (is_lfm2) add(attention + "k_layernorm.weight", {shape.head_dim}, 1, 0.5);
    }
    add(prefix + (is_lfm2 ? "ffn_norm.weight" : "post_attention_layernorm.weight"), {shape.hidden}, 1, 0.5);
    add_linear(prefix + (is_lfm2 ? "feed_forward.w1" : "mlp.gate_proj"), shape.ffn, shape.hidden, shape.mlp_bias);
    add_linear(prefix + (is_lfm2 ? "feed_forward.w3" : "mlp.up_proj"), shape.ffn, shape.hidden, shape.mlp_bias);
    add_linear(prefix + (is_lfm2 ? "feed_forward.w2" : "mlp.down_proj"), shape.hidden, shape.ffn, shape.mlp_bias);
  }
  add(shape.convolutions.empty() ? "model.norm.weight" : "model.embedding_norm.weight", {shape.hidden}, 1, 0.5);
  if (!shape.tied) add_linear("lm_head", shape.vocabulary, shape.hidden, false);
  return tensors;
}

std::string config_text(const CheckpointShape& shape) {
  Json config;
  config["architectures"].push_back("LlamaForCausalLM");
  config["model_type"] = "llama";
  config["hidden_act"] = "silu";
  config["hidden_size"] = shape.hidden;
  config["num_hidden_layers"] = shape.layers;
  config["num_attention_heads"] = shape.heads;
  config["num_key_value_heads"] = shape.kv_heads;
  config["head_dim"] = shape.head_dim;
  config["intermediate_size"] = shape.ffn;
  config["vocab_size"] = shape.vocabulary;
  config["max_position_embeddings"] = shape.context;
  config["tie_word_embeddings"] = shape.tied;
  config["attention_bias"] = shape.attention_bias;
  config["mlp_bias"] = shape.mlp_bias;
  config["eos_token_id"] = shape.eos_ids;
  config["rope_theta"] = TinyCheckpoint::kRopeTheta;
  config[shape.convolutions.empty() ? "rms_norm_eps" : "norm_eps"] = TinyCheckpoint::kNormEpsilon;
  if (!shape.convolutions.empty()) {
    config["architectures"][0] = "Lfm2ForCausalLM";
    config["model_type"] = "lfm2";
    config["block_auto_adjust_ff_dim"] = false;
    for (int layer = 0; layer < shape.layers; ++layer) {
      config["layer_types"].push_back(std::ranges::count(shape.convolutions, layer) > 0 ? "conv" : "full_attention");
    }
  }
  if (!shape.delta_nets.empty()) {
    config.update(Json::parse(R"({"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text",
        "partial_rotary_factor": 0.5, "linear_num_key_heads": 2, "linear_key_head_dim": 16,
        "linear_num_value_heads": 4, "linear_value_head_dim": 32})"));
    for (int layer = 0; layer < shape.layers; ++layer) {
      const bool is_delta = std::ranges::count(shape.delta_nets, layer) > 0;
      config["layer_types"].push_back(is_delta ? "linear_attention" : "full_attention");
    }
  }
  return config.dump(2);
}

void append(const std::string& name, const RawTensor& tensor, Json& header, std::string& data) {
  header[name]["dtype"] = tensor.dtype;
  header[name]["shape"] = tensor.shape;
  header[name]["data_offsets"] = std::vector{data.size(), data.size() + tensor.bytes.size()};
  data += tensor.bytes;
}

}  // namespace

RawTensor to_raw(const StoredTensor& tensor) {
  const char* const half = tensor.type == DataType::bf16 ? "BF16" : "F16";
  RawTensor raw{tensor.type == DataType::fp32 ? "F32" : half, tensor.shape, {}};
  detail::with_type(tensor.type, [&]<class T>(T /*element*/) {
    for (const float value : tensor.values) {
      const T element(value);
      raw.bytes.append(reinterpret_cast<const char*>(&element), sizeof element);
    }
  });
  return raw;
}

TinyCheckpoint::TinyCheckpoint(const CheckpointShape& shape)
    : tensors(random_tensors(shape)), shape_(shape), folder_(make_temporary_folder()) {
  write("config.json", config_text(shape));
  write_tensors();
}

TinyCheckpoint::~TinyCheckpoint() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void TinyCheckpoint::edit_config(const std::string& members, const std::vector<std::string>& removed) const {
  Json config = Json::parse(read("config.json"));
  config.update(Json::parse(members));
  for (const std::string& key : removed) config.erase(key);
  write("config.json", config.dump(2));
}

void TinyCheckpoint::write_tensors() const {
  std::map<std::string, RawTensor> written;
  for (const auto& [name, tensor] : tensors) {
    if (!substitutes.contains(name)) written[name] = to_raw(tensor);
  }
  for (const auto& [name, list] : substitutes) written.insert(list.begin(), list.end());

  Json index;
  for (int shard = 0; shard < shape_.shards; ++shard) {
    const std::string file = shape_.shards == 1
                                 ? "model.safetensors"
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shape_.shards);
    Json header;
    header["__metadata__"]["format"] = "pt";
    std::string data;
    int turn = 0;
    for (const auto& [name, tensor] : written) {
      if (turn++ % shape_.shards != shard) continue;
      append(name, tensor, header, data);
      index["weight_map"][name] = file;
    }
    std::string text = header.dump();
    if (text.size() % 2 == 0) text += ' ';
    write(file, safetensors_file(text, data));
  }
  if (shape_.shards > 1) write("model.safetensors.index.json", index.dump(2));
}

std::string TinyCheckpoint::read(const std::string& file) const {
  std::ostringstream bytes;
  bytes << std::ifstream(folder_ / file, std::ios::binary).rdbuf();
  return bytes.str();
}

void TinyCheckpoint::write(const std::string& file, const std::string& bytes) const {
  std::ofstream out(folder_ / file, std::ios::binary);
  out.exceptions(std::ios::failbit | std::ios::badbit);
  out << bytes << std::flush;
}

std::string safetensors_file(const std::string& header, const std::string& data) {
  const std::uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

}  // namespace everkernel::test
