// The task types of the GEMM. `Weights` is Constant<void> or Streamed<void>.
#pragma once

#include <everkernel/gemm.hpp>

#include <fmt/core.h>

#include <algorithm>

#include "kernels/built_in.hpp"
#include "kernels/gemm/cpu.hpp"

namespace everkernel::detail {

inline std::string format_parameter(const GemmTypes& types) {
  if (types.reads_compressed) return "everkernel::detail::CompressedWeights";
  return fmt::format("everkernel::detail::WeightFormat<{}, everkernel::Quantization::{}, {}>", parameter(types.weights),
                     quantization_names().at(static_cast<int>(types.layout.quantization)), types.layout.group);
}

template <class Weights>
std::vector<std::string> weight_parameters(const GemmTypes& types) {
  return {std::is_same_v<Weights, Constant<void>> ? "everkernel::Constant<void>" : "everkernel::Streamed<void>",
          format_parameter(types)};
}

/// The tiles that share the strips of each `tile_rows` rows.
inline int strip_tiles(const GemmShape& shape, int tile_rows, int sms) {
  return std::clamp(sms / ceil_div(shape.rows, tile_rows), 1, shape.strips);
}

template <class Weights>
TaskType<NarrowArguments<Weights>> narrow_type(const GemmTypes& types, bool one_row, bool norm, bool matches) {
  using Arguments = NarrowArguments<Weights>;
  std::vector<std::string> parameters = weight_parameters<Weights>(types);
  parameters.insert(parameters.end(),
                    {parameter(types.input), parameter(one_row), parameter(types.layout.columns), parameter(norm)});
  if (matches) parameters.push_back(parameter(true));
  const auto tiles = [](const Arguments& given, int sms) {
    // If fewer tiles would be no longer, the SMs that they leave can get ready for the next task.
    const int most = strip_tiles(given.shape, kNarrowRows, sms), each = ceil_div(given.shape.strips, most);
    return ceil_div(given.shape.rows, kNarrowRows) *
           (given.shape.strips % each == 0 ? given.shape.strips / each : most);
  };
  return built_in<Arguments>("kernels/gemm/narrow.cuh", {.name = "NarrowGemm",
                                                         .scope = Scope::streaming,
                                                         .parameters = std::move(parameters),
                                                         .tiles = tiles,
                                                         .cpu = [types](const Arguments& given, Tile tile) {
                                                           gemm_on_cpu(types, CpuGemm(given), tile);
                                                         }});
}

/// The medium and the wide GEMM have one variant for all shapes.
template <class Arguments>
auto tiled_gemm_on_cpu(const GemmTypes& types) {
  return [types](const Arguments& given, Tile tile) {
    GemmTypes own{types.weights, types.weights, types.layout};
    own.layout.columns = given.shape.units * own.layout.unit_columns();
    gemm_on_cpu(own, CpuGemm(given), tile);
  };
}

template <class Weights>
TaskType<MediumArguments<Weights>> medium_type(const GemmTypes& types, int patches) {
  using Arguments = MediumArguments<Weights>;
  std::vector<std::string> parameters = weight_parameters<Weights>(types);
  parameters.push_back(parameter(patches));
  if (types.only_logits) parameters.push_back(parameter(true));
  return built_in<Arguments>("kernels/gemm/medium.cuh", {.name = "MediumGemm",
                                                         .scope = Scope::streaming,
                                                         .parameters = std::move(parameters),
                                                         .tiles =
                                                             [patches](const Arguments& given, int sms) {
                                                               return ceil_div(given.shape.rows, 8 * patches) *
                                                                      strip_tiles(given.shape, 8 * patches, sms);
                                                             },
                                                         .cpu = tiled_gemm_on_cpu<Arguments>(types)});
}

template <class Weights>
TaskType<WideArguments<Weights>> wide_type(const GemmTypes& types) {
  using Arguments = WideArguments<Weights>;
  std::vector<std::string> parameters = weight_parameters<Weights>(types);
  if (types.only_logits) parameters.push_back(parameter(true));
  return built_in<Arguments>("kernels/gemm/wide.cuh", {.name = "WideGemm",
                                                       .scope = Scope::streaming,
                                                       .parameters = std::move(parameters),
                                                       .cpu = tiled_gemm_on_cpu<Arguments>(types)});
}

inline TaskType<TilingArguments> tiling_type(DataType input, DataType weights, bool norm) {
  return built_in<TilingArguments>(
      "kernels/gemm/tiling.cuh",
      {.name = "TileRows",
       .scope = Scope::streaming,
       .parameters = {parameter(input), parameter(weights), parameter(norm)},
       .cpu = [=](const TilingArguments& given, Tile tile) { tile_rows_on_cpu(input, weights, given, tile); }});
}

}  // namespace everkernel::detail
