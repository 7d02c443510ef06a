// Tiny seeded random checkpoints, written as transformers writes them.
#pragma once

#include <everkernel/numbers.hpp>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace everkernel::test {

/// The defaults are awkward on purpose.
struct CheckpointShape {
  int hidden = 40;
  int layers = 2;
  int heads = 6;
  int kv_heads = 2;
  int head_dim = 12;
  int ffn = 72;
  int vocabulary = 101;
  int context = 256;
  DataType type = DataType::bf16;
  bool tied = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  std::vector<std::int32_t> eos_ids{};
  int shards = 1;
  std::uint32_t seed = 1;
  /// If there are any, it is an LFM2, and these layers have a short convolution in the place of attention.
  std::vector<int> convolutions{};
  /// If there are any, it is a Qwen3.5, and these layers have a DeltaNet: 2 key heads of 16, and 4 value heads of 32.
  std::vector<int> delta_nets{};
};

struct StoredTensor {
  std::vector<int> shape;
  std::vector<float> values;  ///< Rounded to `type` already.
  DataType type;
};

struct RawTensor {
  std::string dtype;
  std::vector<int> shape;
  std::string bytes;
};

/// A temporary folder that goes when this does. Its tensors start at odd offsets. Greedy output from it varies, and
/// depends on the whole context.
class TinyCheckpoint {
 public:
  static constexpr double kRopeTheta = 1000;
  static constexpr double kNormEpsilon = 1e-3;

  explicit TinyCheckpoint(const CheckpointShape& shape = {});
  TinyCheckpoint(const TinyCheckpoint&) = delete;
  TinyCheckpoint& operator=(const TinyCheckpoint&) = delete;
  ~TinyCheckpoint();

  [[nodiscard]] std::string folder() const { return folder_.string(); }
  [[nodiscard]] const CheckpointShape& shape() const { return shape_; }

  /// Writes the members of a JSON object over those of config.json, nulls too, and takes out the keys in `removed`.
  void edit_config(const std::string& members, const std::vector<std::string>& removed = {}) const;

  /// Writes the weights again, after a change to `tensors`.
  void write_tensors() const;

  [[nodiscard]] std::string read(const std::string& file) const;
  void write(const std::string& file, const std::string& bytes) const;

  std::map<std::string, StoredTensor> tensors;
  /// Written in place of the tensor that each list is for, or as well if there is no such tensor.
  std::map<std::string, std::map<std::string, RawTensor>> substitutes;

 private:
  CheckpointShape shape_;
  std::filesystem::path folder_;
};

RawTensor to_raw(const StoredTensor& tensor);

/// A safetensors file with this header and data.
std::string safetensors_file(const std::string& header, const std::string& data);

}  // namespace everkernel::test
