// What a block declares is checked here, so that nothing later has to doubt a size.
#include <everkernel/declarations.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/attention/cache_layout.hpp"
#include "kernels/built_in.hpp"
#include "runtime/step/inventory.hpp"

namespace everkernel::family {
namespace {

using detail::DeclaredMatrix;
using detail::DeclaredVector;
using detail::require_range;

constexpr int kMostMembers = 4096;
constexpr int kLongestSide = 1 << 24;
constexpr std::int64_t kMostVectorElements = 1 << 28;
constexpr std::int64_t kMostStateBytes = 1 << 30;

DeclaredMatrix empty_matrix(const MatrixShape& shape, std::int64_t members, std::size_t vectors_before) {
  require_range("The number of matrices in a stack", members, 1, kMostMembers);
  require_range("MatrixShape::inputs", shape.inputs, 8, kLongestSide);
  if (shape.inputs % 8 != 0) {
    throw InvalidArgument(fmt::format("MatrixShape::inputs is {}, but must be a multiple of 8.", shape.inputs));
  }
  const std::vector<int>& outputs = shape.outputs;
  for (const int part : outputs) require_range("One of MatrixShape::outputs", part, 1, kLongestSide);
  const std::int64_t rows = std::accumulate(outputs.begin(), outputs.end(), std::int64_t{0});
  require_range("The sum of MatrixShape::outputs", rows, 1, kLongestSide);
  if (shape.gated && (outputs.size() != 2 || outputs[0] != outputs[1] || outputs[0] % 8 != 0)) {
    throw InvalidArgument("A gated MatrixShape needs two outputs of one size, which is a multiple of 8.");
  }
  return {.rows = static_cast<int>(rows),
          .columns = shape.inputs,
          .gated = shape.gated,
          .members = static_cast<int>(members),
          .vectors_before = vectors_before,
          .sensitive = shape.sensitive};
}

void add_parts(DeclaredMatrix& matrix, int member, const Projection& projection, const std::vector<int>& outputs) {
  const std::vector<std::string>& modules = projection.modules;
  if (modules.size() != 1 && modules.size() != outputs.size()) {
    throw InvalidArgument(fmt::format("The Projection \"{}\" has {} modules, but needs 1{}.",
                                      modules.empty() ? "" : modules.front(), modules.size(),
                                      outputs.size() > 1 ? fmt::format(" or {}", outputs.size()) : ""));
  }
  int first_row = 0;
  for (std::size_t i = 0; i < modules.size(); ++i) {
    const int rows = modules.size() == 1 ? matrix.rows : outputs[i];
    matrix.parts.push_back({modules[i], member, first_row, rows, projection.transposed});
    first_row += rows;
  }
}

std::vector<Matrix> add_matrix(detail::Inventory& inventory, DeclaredMatrix matrix) {
  std::vector<Matrix> members(matrix.members, {static_cast<int>(inventory.matrices.size())});
  for (int member = 0; member < matrix.members; ++member) members[member].member = member;
  inventory.matrices.push_back(std::move(matrix));
  return members;
}

Vector add_vector(detail::Inventory& inventory, DeclaredVector vector) {
  inventory.vectors.push_back(std::move(vector));
  return {static_cast<int>(inventory.vectors.size()) - 1};
}

}  // namespace

Matrix Declarations::matrix(const Projection& projection, const MatrixShape& shape) {
  return stack(std::vector{projection}, shape).front();
}

Matrix Declarations::table(const std::string& module, int rows, int width) {
  const Matrix table = matrix({{module}}, {{rows}, width});
  inventory_.matrices[table.index].role = detail::MatrixRole::table;
  return table;
}

std::vector<Matrix> Declarations::stack(const std::vector<Projection>& members, const MatrixShape& shape) {
  DeclaredMatrix matrix = empty_matrix(shape, std::ssize(members), inventory_.vectors.size());
  const bool has_bias = members.front().bias;
  for (int member = 0; member < matrix.members; ++member) {
    if (members[member].bias != has_bias) throw InvalidArgument("All members of a stack have a bias, or none.");
    add_parts(matrix, member, members[member], shape.outputs);
  }
  if (has_bias) {
    std::vector<StoredVector> biases;
    biases.reserve(matrix.parts.size());
    for (const detail::MatrixPart& part : matrix.parts) biases.push_back({part.name + ".bias", {part.rows}});
    matrix.bias = vector(biases);
  }
  return add_matrix(inventory_, std::move(matrix));
}

std::vector<Matrix> Declarations::stack(const std::string& tensor, int count, const MatrixShape& shape, bool transposed,
                                        bool interleaved) {
  DeclaredMatrix matrix = empty_matrix(shape, count, inventory_.vectors.size());
  matrix.in_one_tensor = true;
  if (interleaved && !shape.gated) throw InvalidArgument("Only a gated stack can be interleaved.");
  const int rows = interleaved ? matrix.rows / 2 : matrix.rows;
  for (int member = 0; member < count; ++member) {
    for (int first = 0; first < matrix.rows; first += rows) {
      matrix.parts.push_back({tensor, member, first, rows, transposed, interleaved});
    }
  }
  return add_matrix(inventory_, std::move(matrix));
}

Tally Declarations::tally(const std::vector<Matrix>& stacks, int choices, const std::vector<Vector>& biases) {
  const Tally tally{static_cast<int>(inventory_.tallies.size())};
  require_range("The number of a tally's stacks", std::ssize(stacks), 1, kMostMembers);
  for (const Matrix member : stacks) {
    require_range("Matrix::index", member.index, 0, std::ssize(inventory_.matrices) - 1);
    DeclaredMatrix& stack = inventory_.matrices[member.index];
    require_range("The number of a tally's choices", choices, 1, stack.members);
    stack.tally = tally;
  }
  for (const Vector bias : biases) {
    if (!bias) continue;
    require_range("Vector::index", bias.index, 0, std::ssize(inventory_.vectors) - 1);
    inventory_.vectors[bias.index].stack = stacks.front();
  }
  inventory_.tallies.push_back(choices);
  return tally;
}

Vector Declarations::vector(const std::vector<StoredVector>& parts) {
  std::int64_t size = 0;
  for (const StoredVector& part : parts) {
    std::int64_t elements = 1;
    for (const int side : part.shape) {
      elements *= side;
      require_range(fmt::format("The size of the vector \"{}\"", part.tensor), elements, 1, kMostVectorElements);
    }
    if (part.interleaved && (part.shape.empty() || part.shape.back() % 2 != 0)) {
      throw InvalidArgument(fmt::format("The interleaved vector \"{}\" needs an even last side.", part.tensor));
    }
    size += elements;
  }
  require_range("The size of a vector", size, 1, kMostVectorElements);
  return add_vector(inventory_, {.size = static_cast<std::size_t>(size), .parts = parts});
}

Vector Declarations::vector(const std::string& tensor, const std::vector<int>& shape) {
  return vector({StoredVector{tensor, shape}});
}

Vector Declarations::constant(const std::vector<float>& values) {
  if (values.empty()) return {};
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw InvalidArgument("A constant, such as Rope::frequencies, must be finite.");
  }
  // Layers that share a table find it in the cache.
  const auto known = std::ranges::find(inventory_.vectors, values, &DeclaredVector::constant);
  if (known != inventory_.vectors.end()) return {static_cast<int>(known - inventory_.vectors.begin())};
  return add_vector(inventory_, {.size = values.size(), .constant = values});
}

NormWeights Declarations::norm(const Norm& norm, int size) {
  if (norm.module.empty()) return {};
  const float offset = norm.kind == NormKind::rms_plus_one ? 1 : 0;
  NormWeights weights{vector({StoredVector{norm.module + ".weight", {size}, offset}})};
  if (norm.kind == NormKind::layer) weights.bias = vector(norm.module + ".bias", {size});
  return weights;
}

Pages Declarations::pages(const PagedKv& kv) {
  require_range("PagedKv::kv_heads", kv.kv_heads, 1, kLargestShape.kv_heads);
  require_range("PagedKv::head_dim", kv.head_dim, 2, detail::kLargestSlicedHead);
  require_range("PagedKv::window", kv.window, 0, std::numeric_limits<int>::max());
  if (kv.head_dim % 2 != 0) throw InvalidArgument("PagedKv::head_dim must be even.");
  const PagedKv added{kv.kv_heads, kv.head_dim, kv.window < shape_.context ? kv.window : 0, kv.name};
  const auto named = std::ranges::find(inventory_.pages, kv.name, &PagedKv::name);
  if (!kv.name.empty() && named != inventory_.pages.end()) {
    if (named->kv_heads != added.kv_heads || named->head_dim != added.head_dim || named->window != added.window) {
      throw InvalidArgument(fmt::format("All PagedKv named \"{}\" need the same heads and window.", kv.name));
    }
    return {static_cast<int>(named - inventory_.pages.begin())};
  }
  // The layers of one cache share its page numbers, and a page is copied in all of them at once.
  for (const PagedKv& other : inventory_.pages) {
    const bool share_a_cache = (other.window > 0) == (added.window > 0);
    if (share_a_cache && (other.kv_heads != kv.kv_heads || other.head_dim != kv.head_dim)) {
      throw InvalidArgument("All PagedKv with a window need the same heads, and so do all without.");
    }
  }
  inventory_.pages.push_back(added);
  return {static_cast<int>(inventory_.pages.size()) - 1};
}

State Declarations::state(std::size_t bytes) {
  require_range("The size of a state", static_cast<std::int64_t>(bytes), 1, kMostStateBytes);
  inventory_.states.push_back(bytes);
  return {static_cast<int>(inventory_.states.size()) - 1};
}

}  // namespace everkernel::family
