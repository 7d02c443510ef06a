#include "runtime/model/formats.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>

#include "kernels/gemm/compress.hpp"

namespace everkernel::detail {
namespace {

// The modules that are stacked into one matrix, such as the queries, keys and values.
using Parts = std::span<MatrixSource>;

bool has_fewer_bits(Quantization kind, Quantization other) {
  return format_sizes(kind).code_bits < format_sizes(other).code_bits;
}

// Whether each run of `group` columns, taken in `order`, has one scale in every row.
bool fits(Parts parts, const std::vector<std::int32_t>& order, std::size_t group) {
  return std::ranges::all_of(parts, [&](const MatrixSource& part) {
    const std::vector<std::int32_t>& groups = part.stored.groups;
    for (std::size_t column = 0; column < order.size(); ++column) {
      if (groups[order[column]] != groups[order[column - column % group]]) return false;
    }
    return true;
  });
}

// The format that holds the parts' codes and scales exactly, if there is one.
std::optional<MatrixFormat> keep_codes(Parts parts, bool may_reorder) {
  const Quantization kind = parts.front().stored.quantization;
  const auto is_alike = [&](const MatrixSource& part) { return part.stored.quantization == kind && !part.update; };
  if (kind == Quantization::none || !std::ranges::all_of(parts, is_alike)) return std::nullopt;

  // Activation order scatters a group's columns, and sorting brings them together again.
  const StoredMatrix& finest =
      std::ranges::max_element(parts, {}, [](const MatrixSource& part) { return part.stored.group_count; })->stored;
  std::vector<std::int32_t> order(finest.columns);
  std::iota(order.begin(), order.end(), 0);
  const bool reordered = !std::ranges::is_sorted(finest.groups);
  if (reordered && !may_reorder) return std::nullopt;
  if (reordered) std::ranges::stable_sort(order, {}, [&](std::int32_t column) { return finest.groups[column]; });

  for (int group = format_sizes(kind).most_group; group >= format_sizes(kind).least_group; group /= 2) {
    if (!fits(parts, order, group)) continue;
    for (MatrixSource& part : parts) {
      part.keeps_codes = true;
      part.group = group;
      if (reordered) part.order = order;
    }
    return MatrixFormat{kind, group, reordered};
  }
  return std::nullopt;
}

MatrixFormat choose_format(Parts parts, const DeclaredMatrix& matrix, Quantization wanted) {
  if (matrix.role == MatrixRole::embeddings || matrix.role == MatrixRole::table) return {};
  // Rounding the head changes the logits directly, so published quantisations leave it alone too.
  if (matrix.role == MatrixRole::head || matrix.sensitive) wanted = Quantization::none;
  const bool shrinks = has_fewer_bits(wanted, parts.front().stored.quantization);
  // The members of a stack are read by tasks of a family's own, which gather no columns.
  const std::optional<MatrixFormat> kept = shrinks ? std::nullopt : keep_codes(parts, matrix.members == 1);
  if (kept) return *kept;
  int group = format_sizes(wanted).most_group;
  while (matrix.columns % group != 0 && group > format_sizes(wanted).least_group) group /= 2;
  return {wanted, group};
}

// INT4 scales are packed in the model's type, so they decide if there are any.
DataType type_of_tensors(const std::vector<std::vector<MatrixSource>>& matrices, bool prefers_fp16) {
  std::vector<const StoredMatrix*> all;
  for (const std::vector<MatrixSource>& parts : matrices) {
    for (const MatrixSource& part : parts) all.push_back(&part.stored);
  }
  const bool has_int4 = std::ranges::count(all, Quantization::int4, &StoredMatrix::quantization) > 0;
  const Quantization deciding = has_int4 ? Quantization::int4 : Quantization::none;
  std::size_t fp16 = 0;
  std::size_t others = 0;
  for (const StoredMatrix* stored : all) {
    const bool is_fp16 = stored->type == DataType::fp16 || (prefers_fp16 && stored->type == DataType::fp32);
    if (stored->quantization == deciding) ++(is_fp16 ? fp16 : others);
  }
  return fp16 > 0 && others == 0 ? DataType::fp16 : DataType::bf16;
}

// The config comes before the tensors: a model whose activations need bf16's range may well be stored as F16.
DataType choose_type(const ModelSource& source) {
  const std::string& named = source.config.dtype;
  if (named == "bfloat16") return DataType::bf16;
  if (named == "float16" || named == "half") return DataType::fp16;
  return type_of_tensors(source.matrices, source.config.architecture.prefers_fp16);
}

}  // namespace

void choose_formats(ModelSource& source, const LoadOptions& options) {
  ModelInfo& info = source.config.info;
  info.type = options.dtype.value_or(choose_type(source));
  std::vector<DeclaredMatrix>& matrices = source.config.inventory.matrices;
  for (std::size_t index = 0; index < matrices.size(); ++index) {
    const std::optional<Quantization> own =
        matrices[index].tally.index < 0 ? std::nullopt : source.config.expert_format;
    MatrixFormat format = choose_format(source.matrices[index], matrices[index], own.value_or(options.quantize));
    format.compress = is_compressed_by(options.compress, info.type, format.quantization);
    matrices[index].format = format;
    if (has_fewer_bits(format.quantization, info.quantization)) info.quantization = format.quantization;
  }
}

void spare_small_layers(Config& config, const DeviceInfo& device) {
  // On an H100 a layer's chain of tasks takes as long as reading so much. The GPUs of sm_100 read faster still.
  constexpr std::size_t kChainBytes = std::size_t{36} << 20;
  // The shrunken models of tests take the path of those that they stand for.
  constexpr std::size_t kShrunkenBytes = std::size_t{32} << 20;
  std::size_t bytes = 0;
  for (const DeclaredMatrix& matrix : config.inventory.matrices) {
    if (matrix.role == MatrixRole::projection) bytes += sizeof(Bf16) * matrix.members * matrix.rows * matrix.columns;
  }
  const bool reads_fast = device.architecture / 10 == 9 || device.architecture / 10 == 10;
  if (!reads_fast || bytes < kShrunkenBytes || bytes >= kChainBytes * config.info.layers) return;
  for (DeclaredMatrix& matrix : config.inventory.matrices) {
    if (matrix.role == MatrixRole::projection) matrix.format.compress = false;
  }
}

}  // namespace everkernel::detail
