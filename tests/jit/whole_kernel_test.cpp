// The kernel that users get, for a Decoder at a real model's shapes. The sort's tests check its kernel.
#include <fmt/format.h>

#include <everkernel/decoder.hpp>

#include "tests/support/checkpoint.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

/// Rewrites a checkpoint as one layer of Llama 3.2 1B. The weights are zeros, and a hole in the file.
void widen(const TinyCheckpoint& checkpoint) {
  checkpoint.edit_config(R"({"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
                             "num_key_value_heads": 8, "head_dim": 64})");
  const std::map<int, std::size_t> widths{{8, 2048}, {24, 2048}, {12, 512}, {16, 8192}, {1024, 1024}};
  std::vector<std::string> entries;
  std::size_t end = 0;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    std::vector<std::size_t> shape;
    std::size_t bytes = sizeof(Bf16);
    for (const int width : tensor.shape) bytes *= shape.emplace_back(widths.at(width));
    entries.push_back(fmt::format(R"("{}": {{"dtype": "BF16", "shape": [{}], "data_offsets": [{}, {}]}})", name,
                                  fmt::join(shape, ", "), end, end + bytes));
    end += bytes;
  }
  const std::string head = safetensors_file(fmt::format("{{{}}}", fmt::join(entries, ", ")), "");
  checkpoint.write("model.safetensors", head);
  std::filesystem::resize_file(checkpoint.folder() + "/model.safetensors", head.size() + end);
}

TEST(WholeKernel, HasNoSpillsNoStackAndNoSerialisedWgmma) {
  const TinyCheckpoint checkpoint({.hidden = 8,
                                   .layers = 1,
                                   .heads = 4,
                                   .kv_heads = 2,
                                   .head_dim = 6,
                                   .ffn = 16,
                                   .vocabulary = 1024,
                                   .tied = true});
  widen(checkpoint);
  Runtime runtime = compiling_runtime();
  const Decoder decoder(Model::load(runtime, checkpoint.folder()), {.final_hidden = true});

  const KernelReport report = runtime.kernel_report();
  EXPECT_GT(report.registers, 0) << report.log;
  EXPECT_EQ(report.spill_bytes, 0) << report.log;
  EXPECT_EQ(report.stack_bytes, 0) << report.log;
  EXPECT_THAT(report.log, ::testing::Not(::testing::HasSubstr("(C75")));
}

// Llama-3.2-1B's is the shape above.
using PresetKernel = ::testing::TestWithParam<const char*>;
INSTANTIATE_TEST_SUITE_P(Of, PresetKernel,
                         ::testing::Values("smollm2-135m", "qwen2.5-0.5b", "qwen3-0.6b", "llama-3.1-8b", "qwen3-8b",
                                           "qwen3-30b-a3b", "qwen3.5-0.8b", "qwen3.5-9b", "qwen3.5-35b-a3b",
                                           "gpt-oss-20b", "gemma-4-26b-a4b"));

void expect_clean_kernel(const char* preset, const LoadOptions& options) {
  // On the CPU executor the weights would really be made, which takes 16 GB.
  const Runtime runtime({.compile_for = 90});
  const Decoder decoder(Model::load(runtime, preset, options));
  const KernelReport report = runtime.kernel_report();
  EXPECT_GT(report.registers, 0) << report.log;
  EXPECT_EQ(report.spill_bytes, 0) << report.log;
  EXPECT_THAT(report.log, ::testing::Not(::testing::HasSubstr("(C75")));
}

TEST_P(PresetKernel, HasNoSpillsAndNoSerialisedWgmma) { expect_clean_kernel(GetParam(), {}); }

TEST(PlainPresetKernel, HasNoSpillsAndNoSerialisedWgmma) {
  expect_clean_kernel("qwen3-8b", {.compress = Compression::off});
}

TEST(DraftingPresetKernel, HasNoSpillsAndNoSerialisedWgmma) {
  expect_clean_kernel("qwen3-8b", {.draft = "qwen3-8b-dflash"});
}

TEST(Int4PresetKernel, HasNoSpillsAndNoSerialisedWgmma) {
  expect_clean_kernel("llama-3.1-8b", {.quantize = Quantization::int4});
}

TEST(Fp8PresetKernel, HasNoSpillsAndNoSerialisedWgmma) {
  expect_clean_kernel("llama-3.1-8b", {.quantize = Quantization::fp8});
}

}  // namespace
}  // namespace everkernel::test
