#include <everkernel/model.hpp>

#include <filesystem>

#include "tests/runtime/model/published.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

const std::string kModule = "model.layers.0.mlp.down_proj";

class QuantizationConfig : public ::testing::Test {
 protected:
  void set(const std::string& settings) const {
    checkpoint.edit_config(R"({"quantization_config": )" + settings + '}');
  }

  void expect_refused(const std::string& text) const {
    EXPECT_THAT([&] { Model::inspect(checkpoint.folder()); }, refuses<CheckpointError>(text));
  }

  void expect_bad(const std::string& method, const std::string& members, const std::string& text) const {
    set(R"({"quant_method": ")" + method + "\", " + members + '}');
    expect_refused(text);
  }

  void expect_bad_weights(const std::string& members, const std::string& text) const {
    expect_bad("compressed-tensors", R"("config_groups": {"g": {"weights": {)" + members + "}}}", text);
  }

  // With one of the module's tensors replaced, added or, if it has no type, taken out.
  void change(const std::string& part, const RawTensor& tensor) {
    auto& stored = checkpoint.substitutes.at(kModule + ".weight");
    stored[kModule + part] = tensor;
    if (tensor.dtype.empty()) stored.erase(kModule + part);
    checkpoint.write_tensors();
  }

  [[nodiscard]] Quantization kind() const { return Model::inspect(checkpoint.folder()).quantization; }

  TinyCheckpoint checkpoint{{.layers = 1, .type = DataType::fp16}};
};

TEST_F(QuantizationConfig, RefusesByNameWhatWouldBeComputedWrongly) {
  expect_bad("bitsandbytes", R"("load_in_4bit": true)", R"(quant_method" is "bitsandbytes", but only awq, gptq)");
  expect_bad("awq", R"("version": "gemv")", R"(version" is "gemv")");
  expect_bad("awq", R"("format": "marlin")", R"(format" is "marlin")");
  expect_bad("awq", R"("backend": "llm-awq")", R"(backend" is "llm-awq")");
  expect_bad("awq", R"("w_bit": 3)", R"(w_bit" is 3)");
  expect_bad("gptq", R"("bits": 8)", R"(bits" is 8)");
  expect_bad("gptq", R"("dynamic": {"+:.*down": {"bits": 2}})", R"(down.bits" is 2)");
  expect_bad("gptq", R"("checkpoint_format": "marlin")", R"(checkpoint_format" is "marlin")");
  expect_bad("gptq", R"("is_marlin_format": true)", "is_marlin_format");
  expect_bad("gptq", R"("pack_dtype": "int16")", "pack_dtype");
  expect_bad("gptq", R"("rotation": "hadamard")", "rotation");
  expect_bad("gptq", R"("adapter": {"rank": 8})", "adapter");
  expect_bad("fp8", R"("fmt": "e5m2")", R"(fmt" is "e5m2")");
  expect_bad("fp8", R"("weight_scale_semantics": "inverse")", "weight_scale_semantics");
  expect_bad("fp8", R"("kv_cache_scheme": "static")", "kv_cache_scheme");
  expect_bad("fp8", R"("weight_block_size": [128, 0])", "weight_block_size[1]");
  expect_bad("compressed-tensors", R"("kv_cache_scheme": {"num_bits": 8})", "kv_cache_scheme");
  expect_bad("compressed-tensors", R"("transform_config": {"config_groups": {}})", "transform_config");
  expect_bad("compressed-tensors", R"("sparsity_config": {"format": "sparse-24-bitmask"})", "sparsity_config.format");
  expect_bad("compressed-tensors", R"("format": "marlin-24", "config_groups": {"g": {}})", "marlin-24");
  expect_bad("compressed-tensors", R"("format": "dense", "config_groups": {"g": {}})", R"(format" is "dense")");
  expect_bad("compressed-tensors", R"("config_groups": {"g": {"output_activations": {"a": 1}}})", "output_activations");
  expect_bad_weights(R"("num_bits": 8)", R"(num_bits" is 8)");
  expect_bad_weights(R"("type": "int")", R"(num_bits" is missing)");
  expect_bad_weights(R"("type": "float", "num_bits": 4)", R"(num_bits" is 4)");
  expect_bad_weights(R"("type": "float", "symmetric": false)", "symmetric");
  expect_bad_weights(R"("num_bits": 4, "strategy": "tensor_group")", "tensor_group");
  const std::string nvfp4 = R"("type": "float", "num_bits": 4, "strategy": "tensor_group", )";
  expect_bad_weights(nvfp4 + R"("group_size": 32)", R"(group_size" is 32)");
  expect_bad_weights(nvfp4 + R"("symmetric": false)", "symmetric");
  expect_bad("modelopt", R"("quant_algo": "NVFP4_AWQ")", R"(quant_algo" is "NVFP4_AWQ")");
  expect_bad("modelopt", R"("quant_algo": "NVFP4", "group_size": 32)", R"(group_size" is 32)");
  expect_bad("modelopt", R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}})",
             "MXFP8");
  set(R"({"group_size": 64, "bits": 4})");  // MLX's
  expect_refused(R"(quant_method" is missing)");
  set("null");
  checkpoint.write("hf_quant_config.json", "{}");
  EXPECT_EQ(kind(), Quantization::none) << "It is left over: the weights are plain.";
  quantize_layers(checkpoint, {Packing::fp8, -1});
  set("null");
  expect_refused("ModelOpt");
}

TEST(Nvfp4Checkpoint, MayHaveItsSettingsInModelOptsOwnFileAndIsRefusedIfItsTensorsDoNotFit) {
  TinyCheckpoint checkpoint({.hidden = 32, .layers = 1, .head_dim = 16, .ffn = 48});
  quantize_layers(checkpoint, {Packing::modelopt});
  checkpoint.edit_config("{}", {"quantization_config"});
  const auto expect_refused = [&](const std::string& text) {
    checkpoint.write_tensors();
    EXPECT_THAT([&] { Model::inspect(checkpoint.folder()); }, refuses<CheckpointError>(text));
  };
  expect_refused("there is no quantization_config");
  checkpoint.write("hf_quant_config.json",
                   R"({"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}})");
  const std::string keys = "model.layers.0.self_attn.k_proj";
  auto& stored = checkpoint.substitutes.at(keys + ".weight");
  stored[keys + ".k_scale"] = stored[keys + ".input_scale"] = stored.at(keys + ".weight_scale_2");
  checkpoint.write_tensors();
  EXPECT_EQ(Model::inspect(checkpoint.folder()).quantization, Quantization::nvfp4);

  stored[keys + ".pre_quant_scale"] = stored.at(keys + ".weight_scale_2");
  expect_refused("pre_quant_scale");
  stored[keys + ".weight_scale_2"] = {"F32", {2}, std::string(8, '\0')};
  expect_refused("weight_scale_2");
  stored[keys + ".weight_scale"].dtype = "U8";
  expect_refused("calls for F8_E4M3");
}

TEST_F(QuantizationConfig, MayLieBesideTheConfigUnderOlderNames) {
  quantize_layers(checkpoint, {Packing::awq});
  set("null");
  expect_refused("there is no quantization_config");
  checkpoint.write("quant_config.json", R"({"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"})");
  EXPECT_EQ(kind(), Quantization::int4);

  quantize_layers(checkpoint, {Packing::gptq_v2});
  checkpoint.write("quantize_config.json", R"({"bits": 4, "checkpoint_format": "gptq"})");
  expect_refused("config.json says gptq_v2");
  checkpoint.edit_config("{}", {"quantization_config"});
  checkpoint.write("quantize_config.json", R"({"bits": 4, "group_size": 32, "desc_act": false})");
  const std::filesystem::path folder = checkpoint.folder();
  std::filesystem::rename(folder / "model.safetensors", folder / "gptq_model-4bit-32g.safetensors");
  EXPECT_EQ(kind(), Quantization::int4);
}

TEST_F(QuantizationConfig, LetsSomeModulesHaveAnotherGroup) {
  quantize_layers(checkpoint, {Packing::gptq});
  quantize_module(checkpoint, kModule, {Packing::gptq, 64});
  checkpoint.write_tensors();
  expect_refused(R"(down_proj.scales" has the shape [2, 40], which does not follow)");
  set(R"({"quant_method": "gptq", "group_size": 32, "dynamic": {"-:head": {}, ".*down": {"group_size": 64}}})");
  EXPECT_EQ(kind(), Quantization::int4);
}

TEST_F(QuantizationConfig, ActivationOrderNeedsTheGroupIndexWhereItScattersGroups) {
  const std::string gptq = R"({"quant_method": "gptq", "group_size": 32, )";
  const std::string missing = R"(down_proj.g_idx" is missing, but "desc_act" is true)";
  quantize_layers(checkpoint, {Packing::gptq});
  change(".g_idx", {});
  for (const char* members : {R"("desc_act": true})", R"("dynamic": {".*down": {"desc_act": true}}})"}) {
    set(gptq + members);
    expect_refused(missing);
  }
  for (const char* members : {R"("desc_act": true, "static_groups": true})", R"("desc_act": false})"}) {
    set(gptq + members);
    EXPECT_EQ(kind(), Quantization::int4);
  }
  checkpoint.write("quantize_config.json", gptq + R"("desc_act": true})");
  expect_refused(missing);

  quantize_layers(checkpoint, {Packing::gptq, -1});
  change(".g_idx", {});
  EXPECT_EQ(kind(), Quantization::int4) << "There is only one group.";
}

TEST_F(QuantizationConfig, TensorsThatDisagreeWithItAreNamed) {
  quantize_layers(checkpoint, {Packing::gptq});
  change(".g_idx", {"I32", {72}, std::string(72 * 4 - 4, '\0') + std::string("\3\0\0\0", 4)});
  expect_refused("puts column 71 in group 3, but there are 3 groups");
  change(".g_idx", {});
  change(".qzeros", {"I32", {3, 4}, std::string(48, '\0')});
  expect_refused(R"(qzeros" has the shape [3, 4], but config.json calls for [3, 5])");
  change(".qweight", {"F32", {9, 40}, std::string(1440, '\0')});
  expect_refused(R"(qweight" is of type "F32")");
  set(quantization_config({Packing::fp8, -1}));
  expect_refused("not by the method in quantization_config");

  quantize_layers(checkpoint, {Packing::compressed});
  change(".weight_zero_point", {});
  expect_refused(R"(weight_zero_point" is missing)");
}

TEST_F(QuantizationConfig, ActivationScalesAndBiasesOfZeroArePassedOverButNoOtherExtras) {
  quantize_layers(checkpoint, {Packing::fp8, -1, -1});
  change(".input_scale", {"F32", {}, "abcd"});
  change(".bias", {"F16", {40}, std::string(80, '\0')});
  EXPECT_EQ(kind(), Quantization::fp8);
  change(".bias", {"F16", {40}, std::string(79, '\0') + '\1'});
  expect_refused(R"(down_proj.bias" has no place)");
  change(".bias", {});
  change(".k_scale", {"F32", {}, "abcd"});
  expect_refused(R"(k_scale" has no place)");
}

}  // namespace
}  // namespace everkernel::test
