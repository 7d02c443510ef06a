// How a block names its tensors and its state. docs/blocks.md is the guide.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace everkernel {
namespace detail {
struct Inventory;
}

namespace family {

struct Shape {
  int hidden = 0;  ///< A multiple of 8.
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;  ///< Divides `heads`.
  int head_dim = 0;  ///< Even, and all heads together a multiple of 8.
  int ffn = 0;       ///< A multiple of 8.
  int vocabulary = 0;
  int context = 0;
};

/// The most that each size may be. A float tells no more positions apart than this context has.
inline constexpr Shape kLargestShape{1 << 16, 1024, 256, 256, 256, 1 << 18, 1 << 22, 1 << 24};

enum class NormKind : std::uint8_t {
  rms,
  rms_plus_one,  ///< Its gains are stored less one.
  layer,         ///< LayerNorm, with a bias.
};

/// A module is a tensor's name without ".weight" or ".bias". Without a module there is no norm.
struct Norm {
  std::string module{};
  NormKind kind = NormKind::rms;
};

struct Projection {
  /// Their outputs, side by side: queries, keys and values, or gate and up. One module may also hold all parts.
  std::vector<std::string> modules{};
  bool bias = false;
  bool transposed = false;  ///< Stored as [inputs][outputs].
};

struct MatrixShape {
  std::vector<int> outputs{};  ///< Of each part.
  int inputs = 0;              ///< A multiple of 8.
  /// There are two parts of one size, a multiple of 8, and the activation of the first multiplies the second.
  bool gated = false;
  bool sensitive = false;  ///< LoadOptions::quantize leaves it alone, as a router needs.
};

struct StoredVector {
  std::string tensor{};
  std::vector<int> shape{};
  float offset = 0;          ///< Added to each value.
  bool interleaved = false;  ///< Along its last side, the even places are put before the odd ones.
  float factor = 1;          ///< Multiplies each value, before the offset.
};

struct PagedKv {
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;  ///< How many tokens each one sees, itself included; 0 for all.
  /// Optional. Blocks that give one name get the same pages, and must write the same keys and values there.
  std::string name{};
};

// Handles to what has been declared, for the StepBuilder. A default Vector stands for none.
struct Vector {
  int index = -1;

  explicit operator bool() const { return index >= 0; }
};

struct Matrix {
  int index = -1;
  int member = 0;  ///< Of a stack.
};

struct NormWeights {
  Vector gains{};
  Vector bias{};
};

struct Pages {
  int index = -1;
};

struct State {
  int index = -1;
};

struct Tally {
  /// Steps with more rows in use are not counted.
  static constexpr int kMostRows = 256;

  int index = -1;
};

/// Given to each block once, before any weights are read. Every function throws InvalidArgument for a bad size.
class Declarations {
 public:
  Declarations(const Shape& shape, detail::Inventory& inventory) : shape_(shape), inventory_(inventory) {}

  [[nodiscard]] const Shape& shape() const { return shape_; }

  /// A matrix for StepBuilder::linear, with its bias. It may be stored quantised.
  Matrix matrix(const Projection& projection, const MatrixShape& shape);

  /// A matrix for StepBuilder::embed, with a row for each token. It is never quantised.
  Matrix table(const std::string& module, int rows, int width);

  /// Matrices of one shape and format that lie evenly spaced in memory, as experts need.
  std::vector<Matrix> stack(const std::vector<Projection>& members, const MatrixShape& shape);
  /// The same from one tensor: [count][outputs][inputs], or if `transposed` [count][inputs][outputs].
  /// If `interleaved`, the outputs of a gated matrix's two parts take turns. MXFP4 is read from "<tensor>_blocks" and
  /// "<tensor>_scales", which are never transposed.
  std::vector<Matrix> stack(const std::string& tensor, int count, const MatrixShape& shape, bool transposed = false,
                            bool interleaved = false);

  /// Says that a row reads only `choices` members of these stacks, the same of each. Give any member of each stack.
  /// Pass the result's memory to `route`, and Model::expert_reads tells how many a step has read.
  /// Each of `biases` that is given has an equal part for every member, which is read only with that member.
  Tally tally(const std::vector<Matrix>& stacks, int choices, const std::vector<Vector>& biases = {});

  /// Tensors of any shape, one after the other, as fp32.
  Vector vector(const std::vector<StoredVector>& parts);
  Vector vector(const std::string& tensor, const std::vector<int>& shape);
  /// Numbers that follow from the config. Equal lists share their memory.
  Vector constant(const std::vector<float>& values);
  NormWeights norm(const Norm& norm, int size);

  /// Keys and values for each token of each sequence.
  Pages pages(const PagedKv& kv);
  /// A recurrent state of `bytes` for each sequence. StateRow says how a step uses it.
  State state(std::size_t bytes);

 private:
  Shape shape_;
  detail::Inventory& inventory_;
};

}  // namespace family
}  // namespace everkernel
