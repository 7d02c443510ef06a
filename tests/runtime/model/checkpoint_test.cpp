#include "tests/support/checkpoint.hpp"

#include <everkernel/model.hpp>

#include <utility>

#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kShard = "model-00002-of-00002.safetensors";

// A Runtime that has compiled nothing shows that the refusal came first.
void expect_refused(const std::string& source, const std::string& text) {
  const Runtime runtime({.device = Device::cpu, .sms = 1});
  EXPECT_THAT([&] { Model::load(runtime, source); }, refuses<CheckpointError>(text));
  EXPECT_EQ(runtime.statistics().kernel_builds, 0);
}

class Checkpoint : public ::testing::Test {
 protected:
  void expect_bad_file(const std::string& file, const std::string& bytes, const std::string& text) const {
    const std::string before = checkpoint.read(file);
    checkpoint.write(file, bytes);
    expect_refused(checkpoint.folder(), text);
    checkpoint.write(file, before);
  }

  // Tensor "a" has these fields, and "b" takes the last 4 of 12 bytes.
  void expect_bad_entry(const std::string& fields, const std::string& text) const {
    const std::string header =
        R"({"b": {"dtype": "F32", "shape": [], "data_offsets": [8, 12]}, "a": {)" + fields + "}}";
    expect_bad_file(kWeights, safetensors_file(header, std::string(12, 'x')), text);
  }

  [[nodiscard]] fs::path path(const std::string& file) const { return fs::path(checkpoint.folder()) / file; }

  TinyCheckpoint checkpoint{{.layers = 1}};
};

TEST_F(Checkpoint, ASourceThatIsNoModelIsExplained) {
  expect_refused("llama-3.2-1", "The presets are smollm2-135m, ");
  expect_refused(path(kWeights), "Give the folder");
  fs::rename(path(kWeights), path("pytorch_model.bin"));
  expect_refused(checkpoint.folder(), ".bin files");
  fs::remove(path("pytorch_model.bin"));
  expect_refused(checkpoint.folder(), "neither model.safetensors nor");
  fs::create_symlink("nowhere", path(kWeights));
  expect_refused(checkpoint.folder(), "model.safetensors: the file is missing");
  fs::remove(path(kWeights));
  fs::create_directory(path(kWeights));
  expect_refused(checkpoint.folder(), "cannot be read");
  fs::remove(path("config.json"));
  expect_refused(checkpoint.folder(), "no config.json");
}

TEST_F(Checkpoint, OtherFormatsAreRefusedWithAdvice) {
  expect_bad_file(kWeights, std::string("GGUF\3\0\0\0", 8), "GGUF files are not read");
  expect_bad_file(kWeights, "PK\3\4archive/data.pkl", "call save_pretrained");
  fs::remove(path(kWeights));
  fs::remove(path("config.json"));
  checkpoint.write("consolidated.00.pth", "x");
  expect_refused(checkpoint.folder(), "call save_pretrained");
  expect_refused(path("consolidated.00.pth"), "call save_pretrained");
  checkpoint.write("tiny-Q4_K_M.gguf", "GGUF");
  expect_refused(checkpoint.folder(), "GGUF files are not read");
  expect_refused(path("tiny-Q4_K_M.gguf"), "GGUF files are not read");
}

TEST_F(Checkpoint, WeightsOfAnotherNameAreFoundAmongStrayFilesUnlessTwoCouldBeMeant) {
  fs::rename(path(kWeights), path("4bit 128g.safetensors"));
  for (const char* stray : {"._4bit 128g.safetensors", "4bit 128g.safetensors:Zone.Identifier", "desktop.ini",
                            "training_args.bin", "pytorch_model.bin", "tiny.gguf", "adapter_model.safetensors"}) {
    checkpoint.write(stray, "x");
  }
  EXPECT_EQ(Model::inspect(checkpoint.folder()).hidden, 40);
  checkpoint.write("other.safetensors", "x");
  expect_refused(checkpoint.folder(), R"(both "4bit 128g.safetensors" and "other.safetensors")");
  checkpoint.edit_config(R"({"transformers_weights": "4bit 128g.safetensors"})");
  EXPECT_EQ(Model::inspect(checkpoint.folder()).hidden, 40);
  checkpoint.edit_config(R"({"transformers_weights": "../model.safetensors"})");
  expect_refused(checkpoint.folder(), "inside the checkpoint's folder");
}

TEST_F(Checkpoint, ADownloadThatWentWrongIsRecognised) {
  const std::string whole = checkpoint.read(kWeights);
  expect_bad_file(kWeights, "", "empty");
  for (const std::size_t size :
       {std::size_t{1}, std::size_t{8}, std::size_t{100}, whole.size() / 2, whole.size() - 1}) {
    expect_bad_file(kWeights, whole.substr(0, size), "cut short");
  }
  expect_bad_file(kWeights, whole + whole.substr(100), "too long");
  expect_bad_file(kWeights, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull");
  expect_bad_file(kWeights, "<!DOCTYPE html><title>Sign in</title>", "no safetensors file");
  expect_bad_file(kWeights, std::string(64, '\xFF'), "no safetensors file");
  expect_bad_file(kWeights, std::string(64, '\0'), "JSON is damaged");
}

TEST_F(Checkpoint, DamagedJsonIsRefusedWhateverItsSizeOrDepth) {
  expect_bad_file("config.json", "{\n\"hidden_size\": 40,\n}",
                  "config.json: its JSON is damaged (parse error at line 3");
  expect_bad_file("config.json", R"({"a": 1e999})", "JSON is damaged");
  expect_bad_file("config.json", std::string("\xFF\xFE{\0}\0", 6), "Save it as UTF-8");
  expect_bad_file("config.json", "[]", "not an object");
  expect_bad_file("config.json", R"({"a\"": )" + std::string(1'000'000, '['), "nests more than 64");
  expect_bad_file("config.json", std::string(33 << 20, ' '), "the limit is");
  expect_bad_file(kWeights, safetensors_file(std::string(1000, '['), ""), "nests more than 64");
  checkpoint.write("generation_config.json", "{");
  expect_refused(checkpoint.folder(), "generation_config.json: its JSON is damaged");
}

TEST_F(Checkpoint, AByteOrderMarkAndBracketsInStringsAreNoDamage) {
  checkpoint.edit_config(R"({"note": "\")" + std::string(100, '[') + "\"}");
  checkpoint.write("config.json", "\xEF\xBB\xBF" + checkpoint.read("config.json"));
  EXPECT_EQ(Model::inspect(checkpoint.folder()).hidden, 40);
}

TEST_F(Checkpoint, ADamagedHeaderEntryIsRefused) {
  const std::string two = R"("dtype": "F32", "shape": [2], "data_offsets": )";
  expect_bad_entry(two + "[2, 10]", "gap");
  expect_bad_entry(two + "[0, 10]", "overlaps");
  expect_bad_entry(two + "[8, 0]", R"("a.data_offsets[1]" is 0)");
  expect_bad_entry(two + "[-8, 0]", R"("a.data_offsets[0]" is -8)");
  expect_bad_entry(two + "[18446744073709551608, 0]", "a.data_offsets[0]");
  expect_bad_entry(two + "[8]", "a begin and an end");
  const std::string placed = R"("data_offsets": [0, 8], )";
  expect_bad_entry(placed + R"("dtype": "F32", "shape": [3])", "has 8 bytes of F32");
  // Modulo 2^64 this is 2 elements.
  expect_bad_entry(placed + R"("dtype": "F32", "shape": [2, 274177, 67280421310721])", "has 8 bytes of F32");
  expect_bad_entry(placed + R"("dtype": "F32", "shape": 2)", "must be a list");
  expect_bad_entry(placed + R"("dtype": "I32", "shape": [3])", "has 8 bytes of I32");
  expect_bad_entry(placed + R"("dtype": "F8_E4M3", "shape": [9])", "has 8 bytes of F8_E4M3");
  expect_bad_entry(placed + R"("shape": [2])", R"("a.dtype" is missing)");
}

TEST_F(Checkpoint, AnyChangedByteOfTheHeaderIsRefusedOrHarmless) {
  const std::string whole = checkpoint.read(kWeights);
  const std::size_t sound = Model::inspect(checkpoint.folder()).step_weight_bytes;
  for (std::size_t at = 0; at < whole.find("}}") + 2; at += 3) {
    std::string bytes = whole;
    bytes[at] = static_cast<char>(bytes[at] ^ 1 << at % 8);
    checkpoint.write(kWeights, bytes);
    try {
      EXPECT_EQ(Model::inspect(checkpoint.folder()).step_weight_bytes, sound) << at;
    } catch (const CheckpointError& error) {
      EXPECT_THAT(error.what(), ::testing::StartsWith(checkpoint.folder()));
    }
  }
}

TEST_F(Checkpoint, TensorsThatDisagreeWithTheConfigAreNamed) {
  checkpoint.edit_config(R"({"intermediate_size": 80})");
  expect_refused(checkpoint.folder(),
                 R"(gate_proj.weight" has the shape [72, 40], but config.json calls for [80, 40])");
  checkpoint.edit_config(R"({"intermediate_size": 72, "num_hidden_layers": 1024})");
  expect_refused(checkpoint.folder(), R"("model.layers.1.self_attn.q_proj.weight" is missing)");
  checkpoint.edit_config(R"({"num_hidden_layers": 1})");

  std::string bytes = checkpoint.read(kWeights);
  expect_bad_file(kWeights, bytes.replace(bytes.find("\"BF16\""), 6, "\"I16\" "), R"(is of type "I16")");
  checkpoint.tensors["model.layers.0.self_attn.q_norm.weight"] = {{1}, {1}, DataType::bf16};
  checkpoint.write_tensors();
  expect_refused(checkpoint.folder(), R"(q_norm.weight" has no place)");
}

TEST_F(Checkpoint, TensorsThatDoNotEnterTheSumsArePassedOver) {
  checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = {{1}, {1}, DataType::fp32};
  checkpoint.tensors["value_head.weight"] = checkpoint.tensors["model"] = {{1}, {1}, DataType::fp16};
  checkpoint.write_tensors();
  EXPECT_EQ(Model::inspect(checkpoint.folder()).type, DataType::bf16);
}

TEST_F(Checkpoint, ThatABaseModelsClassSavedGetsItsPrefixBack) {
  checkpoint.edit_config(R"({"architectures": ["LlamaModel"], "tie_word_embeddings": true})");
  checkpoint.tensors.erase("lm_head.weight");
  checkpoint.write_tensors();
  const std::size_t bytes = Model::inspect(checkpoint.folder()).weight_bytes;
  for (const auto& [name, tensor] : std::exchange(checkpoint.tensors, {})) {
    checkpoint.tensors[name.substr(name.find('.') + 1)] = tensor;
  }
  checkpoint.write_tensors();
  EXPECT_EQ(Model::inspect(checkpoint.folder()).weight_bytes, bytes);
}

TEST(CheckpointType, IsTheOptionsOrElseTheConfigsOrElseTheIndexsOrElseTheTensors) {
  const TinyCheckpoint checkpoint({.layers = 1, .type = DataType::fp16, .shards = 2});
  const auto type = [&](const LoadOptions& options = {}) { return Model::inspect(checkpoint.folder(), options).type; };
  EXPECT_EQ(type(), DataType::fp16);
  const std::string index = checkpoint.read(kIndex);
  checkpoint.write(kIndex, R"({"metadata": {"dtype": "bfloat16"}, )" + index.substr(index.find("\"weight_map")));
  EXPECT_EQ(type(), DataType::bf16);
  checkpoint.edit_config(R"({"torch_dtype": "float16", "dtype": null})");
  EXPECT_EQ(type(), DataType::fp16);
  checkpoint.edit_config(R"({"dtype": "bfloat16"})");
  EXPECT_EQ(type(), DataType::bf16);
  EXPECT_EQ(type({.dtype = DataType::fp16}), DataType::fp16);
  checkpoint.edit_config(R"({"dtype": "float32"})");
  EXPECT_EQ(type(), DataType::fp16);
  EXPECT_THAT([&] { type({.dtype = DataType::fp32}); }, refuses<InvalidArgument>("must be bf16 or fp16"));
  EXPECT_EQ(Model::inspect("smollm2-135m", {.dtype = DataType::fp16}).type, DataType::fp16);
}

TEST_F(Checkpoint, WithoutItsWeightsIsCheckedAndNamesThem) {
  using Names = std::vector<std::string>;
  const auto missing = [&](const std::optional<Names>& listing = {}) {
    return Model::check_files(checkpoint.folder(), listing).missing;
  };
  EXPECT_EQ(missing(), Names{});
  fs::remove(path(kWeights));
  EXPECT_EQ(missing(), Names{kWeights});
  EXPECT_EQ(missing(Names{"4bit.safetensors", "old/model.safetensors", "a.gguf"}), Names{"4bit.safetensors"});
  EXPECT_THAT([&] { missing(Names{"a.gguf"}); }, refuses<CheckpointError>("GGUF"));
  EXPECT_THAT([&] { missing(Names{"pytorch_model.bin"}); }, refuses<CheckpointError>("pickles"));

  EXPECT_EQ(missing(Names{kIndex, "a", "b"}), Names{kIndex});
  checkpoint.write(kIndex, R"({"weight_map": {"x.weight": "a", "x.weight_scale": "b"}})");
  checkpoint.write("a", "x");
  EXPECT_EQ(missing(), Names{"b"});
  EXPECT_THAT([&] { missing(Names{kIndex, "a"}); }, refuses<CheckpointError>(R"(needs "b")"));

  checkpoint.write("hf_quant_config.json", R"({"quantization": {"quant_algo": "W4A16_AWQ"}})");
  EXPECT_THAT([&] { missing(); }, refuses<CheckpointError>("ModelOpt"));
  fs::remove(path(kIndex));
  checkpoint.edit_config(R"({"quantization_config": {"quant_method": "bitsandbytes"}})");
  EXPECT_THAT([&] { missing(); }, refuses<CheckpointError>("bitsandbytes"));
  checkpoint.edit_config(R"({"model_type": "unheard_of"})");
  EXPECT_THAT([&] { missing(); }, refuses<CheckpointError>("unheard_of"));
}

TEST_F(Checkpoint, AQuantisersFileIsLeftOverIfAllMatricesArePlain) {
  checkpoint.substitutes["position_ids"]["position_ids"] = {"I64", {1}, std::string(8, '\0')};
  checkpoint.write_tensors();
  for (const char* file : {"quantize_config.json", "hf_quant_config.json"}) {
    checkpoint.write(file, R"({"bits": 8, "sym": true})");
    EXPECT_EQ(Model::inspect(checkpoint.folder()).quantization, Quantization::none);
  }
}

TEST_F(Checkpoint, ATiedTensorMayBeStoredUnderEitherNameOrBoth) {
  const std::size_t bytes = Model::inspect(checkpoint.folder()).step_weight_bytes;
  checkpoint.edit_config(R"({"tie_word_embeddings": true})");
  checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"];
  checkpoint.write_tensors();
  EXPECT_EQ(Model::inspect(checkpoint.folder()).step_weight_bytes, bytes);
  checkpoint.tensors.erase("model.embed_tokens.weight");
  checkpoint.write_tensors();
  EXPECT_EQ(Model::inspect(checkpoint.folder()).step_weight_bytes, bytes);
}

TEST_F(Checkpoint, IsNamedAfterItsFolderOrItsRepositoryInTheCache) {
  const fs::path snapshot = path("models--owner--Tiny-1B/snapshots/0123abc");
  fs::create_directories(snapshot);
  for (const char* file : {"config.json", kWeights}) fs::create_symlink(path(file), snapshot / file);
  EXPECT_EQ(Model::inspect(snapshot).name, "Tiny-1B");
  fs::create_directory(path("models--owner--Tiny-1B/refs"));
  checkpoint.write("models--owner--Tiny-1B/refs/main", "0123abc\r\n");
  EXPECT_EQ(Model::inspect(path("models--owner--Tiny-1B")).name, "Tiny-1B");
  EXPECT_EQ(Model::inspect(checkpoint.folder() + '/').name, fs::path(checkpoint.folder()).filename());
}

TEST(ShardedCheckpoint, ABadIndexOrAMissingShardIsNamed) {
  const TinyCheckpoint checkpoint({.shards = 2});
  const std::string index = checkpoint.read(kIndex);
  const auto expect_bad_shard = [&](const std::string& shard, const std::string& text) {
    checkpoint.write(kIndex, R"({"weight_map": {"lm_head.weight": ")" + shard + "\"}}");
    expect_refused(checkpoint.folder(), text);
  };
  expect_bad_shard(kShard, R"(lacks tensor "lm_head.weight")");
  for (const std::string& shard : {std::string("../x"), std::string("a/../../x"), checkpoint.folder() + '/' + kShard,
                                   std::string(), kShard + std::string("\\u0000")}) {
    expect_bad_shard(shard, "inside the checkpoint's folder");
  }
  checkpoint.write(kIndex, "{}");
  expect_refused(checkpoint.folder(), R"("weight_map" is missing)");
  checkpoint.write(kIndex, index);
  fs::remove(fs::path(checkpoint.folder()) / kShard);
  expect_refused(checkpoint.folder(), kShard + std::string(": the file is missing"));
  fs::remove(fs::path(checkpoint.folder()) / kIndex);
  expect_refused(checkpoint.folder(), "index.json is missing");
}

TEST(ShardedCheckpoint, LoadsWithWindowsLineEndsAndAByteOrderMark) {
  const TinyCheckpoint checkpoint({.shards = 2});
  const std::size_t bytes = Model::inspect(checkpoint.folder()).weight_bytes;
  for (const char* file : {"config.json", kIndex}) {
    std::string text = "\xEF\xBB\xBF";
    for (const char next : checkpoint.read(file)) text += next == '\n' ? "\r\n" : std::string(1, next);
    checkpoint.write(file, text);
  }
  EXPECT_EQ(Model::inspect(checkpoint.folder()).weight_bytes, bytes);
}

TEST(ShardedCheckpoint, ATensorThatTheIndexOmitsIsUsedIfItHasAPlaceAndElsePassedOver) {
  TinyCheckpoint checkpoint({.shards = 2});
  const std::size_t bytes = Model::inspect(checkpoint.folder()).weight_bytes;
  const std::string module = "model.layers.0.self_attn.q_proj";
  checkpoint.tensors[module + ".bias"] = {{1}, {1}, DataType::bf16};
  checkpoint.substitutes["codes"][module + ".qweight"] = {"I32", {1}, "abcd"};
  checkpoint.write_tensors();
  expect_refused(checkpoint.folder(), R"(q_proj.bias" has no place)");

  std::string index = checkpoint.read(kIndex);
  for (const std::string& name : {module + ".bias", module + ".qweight", module + ".weight"}) {
    const std::size_t entry = index.find('"' + name);
    index.erase(entry, index.find('\n', entry) - entry);
  }
  checkpoint.write(kIndex, index);
  EXPECT_EQ(Model::inspect(checkpoint.folder()).weight_bytes, bytes);
}

TEST(ShardedCheckpoint, MayHaveMoreThanAThousandShards) {
  const TinyCheckpoint checkpoint(
      {.hidden = 8, .layers = 114, .heads = 1, .kv_heads = 1, .head_dim = 8, .ffn = 8, .shards = 114 * 9 + 3});
  EXPECT_EQ(Model::inspect(checkpoint.folder()).layers, 114);
}

TEST(HugeCheckpoint, IsRefusedWithTheMemoryThatItNeeds) {
  // Nearly all of it is one tied table of 512 GiB, in a sparse file.
  constexpr int kHidden = 1 << 16;
  constexpr std::uint64_t kTableBytes = std::uint64_t{kHidden} << 23;
  TinyCheckpoint checkpoint({.hidden = kHidden,
                             .layers = 1,
                             .heads = 1,
                             .kv_heads = 1,
                             .head_dim = 8,
                             .ffn = 8,
                             .vocabulary = 1,
                             .tied = true,
                             .shards = 2});
  checkpoint.edit_config(R"({"vocab_size": 4194304})");
  const std::string header = R"({"model.embed_tokens.weight": {"dtype": "BF16", "shape": [4194304, 65536], )"
                             R"("data_offsets": [0, )" +
                             std::to_string(kTableBytes) + "]}}";
  checkpoint.write("table", safetensors_file(header, ""));
  const fs::path table = fs::path(checkpoint.folder()) / "table";
  std::error_code error;
  fs::resize_file(table, fs::file_size(table) + kTableBytes, error);
  std::string index = checkpoint.read(kIndex);
  checkpoint.write(kIndex, index.replace(index.find("model-0"), std::string_view(kShard).size(), "table"));

  const Runtime runtime({.device = Device::cpu, .sms = 1});
  if (error || runtime.device().memory_bytes > kTableBytes) GTEST_SKIP() << "No sparse file outgrows this machine.";
  EXPECT_THAT([&] { Model::load(runtime, checkpoint.folder()); }, refuses<OutOfMemory>("needs 512.0 GiB"));
  EXPECT_EQ(runtime.statistics().peak_memory_bytes, 0);
  EXPECT_EQ(runtime.statistics().kernel_builds, 0);
}

}  // namespace
}  // namespace everkernel::test
