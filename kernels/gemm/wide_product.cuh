// The sums of one item of a wide product, whose time is that of the tensor cores. Each warp has one strip of the item
// and all its rows. Stages come as some columns of all 8 strips, then the tiled input for those.
#pragma once

#include <kernels/common/wgmma.cuh>
#include <kernels/gemm/compressed.cuh>
#include <kernels/gemm/wide_plan.cuh>
#include <kernels/gemm/wide_reader.cuh>

namespace everkernel::detail {

/// `Arguments` have the weights, the input and the shape of WideArguments, and an `Item` the ranges of a WideItem.
template <class Format>
struct WideProduct {
  using Weight = typename Format::Number;

  static constexpr int kStageCapacity = kWideStrips * Format::kMostUnitBytes;
  static constexpr int kUnitColumns = Format::kUnitSteps * kBlockSide;

  /// Whether a unit comes a round early, so that a warp can unpack it while the tensor cores work on the one before.
  static constexpr bool kComesEarly = Format::kVaries && EVERKERNEL_SM90A;

  // A piece is the item's rows over kTiledColumns.
  static constexpr int kUnitPieces = kUnitColumns / kTiledColumns;
  static constexpr int kRowBytes = 2 * kTiledColumns;

  /// Whether each piece needs a stage of its own. Otherwise two share one.
  static __device__ constexpr bool is_tall(int height) { return kMostHeight > 128 && height > 128; }

  /// With several `row_tiles`, other SMs read the same weights.
  template <bool kTall, class Arguments, class Item>
  static __device__ void load(const Arguments& arguments, std::uint32_t row_tiles, const Item& item,
                              LoadingTile& tile) {
    const auto& shape = arguments.shape;
    const std::uint32_t piece_stride = uniform(kRowBytes * tiled_rows(shape.rows));
    const auto matrix = Format::matrix_of(arguments);
    const std::uint32_t unit_bytes = Format::kVaries ? uniform(matrix.unit_bytes) : matrix.unit_bytes;
    const std::uint32_t strip_bytes = uniform(unit_bytes * shape.units);
    const char* weights = uniform(matrix.unit(std::size_t{1} * item.first_strip * shape.units + item.first_unit));
    const char* input = uniform(arguments.input.template as<const char>() + std::size_t{kRowBytes} * item.first_row +
                                std::size_t{piece_stride} * item.first_unit * kUnitPieces);
    const int last_strip = uniform(shape.strips - 1 - item.first_strip);
    const std::uint32_t piece_bytes = uniform(tiled_rows(item.rows) * kRowBytes);
    const bool rereads = uniform(row_tiles) > 1;
    // Missing strips repeat the last, since a branch between two copies costs more than a copy.
    const auto strip_at = [&](int strip) {
      return weights + std::size_t{strip_bytes} * static_cast<std::uint32_t>(min(strip, last_strip));
    };
    const auto input_from = [&](int first) {
      const auto piece_at = [=](int piece) { return input + std::size_t{piece_stride} * (first + piece); };
      constexpr int kCount = kTall ? 1 : 2;
      return pieces<kCount>(piece_at, kCount, piece_bytes, true);
    };
    const auto fill = [&](const auto&... stages) {
      tile.ring().reserve(sizeof...(stages));
      tile.ring().fill(stages...);
    };
    const auto unit = [&] { return pieces<kWideStrips>(strip_at, kWideStrips, unit_bytes, rereads); };
    if constexpr (kComesEarly) fill(unit());
#pragma unroll 1
    for (int left = uniform(item.units); left > 0; --left, input += std::size_t{piece_stride} * kUnitPieces) {
      // The last round has its own unit again, for nobody's use.
      if (kComesEarly && left > 1) weights += unit_bytes;
      kTall ? fill(unit(), input_from(0), input_from(1)) : fill(unit(), input_from(0));
      if (kUnitPieces > 2) kTall ? fill(input_from(2), input_from(3)) : fill(input_from(2));
      if (!kComesEarly) weights += unit_bytes;
    }
  }

  /// A round is the steps that start together: four, or all of a unit if the registers allow.
  template <int kHeight, class Arguments, class Item>
  static __device__ void multiply(float* sums, const Arguments& arguments, const Item& item, StreamingTile& tile) {
#if EVERKERNEL_SM90A
    if (Format::kPlain && tile.stages() >= 6) return multiply_in_place<kHeight>(sums, item, tile);
#endif
    if constexpr (kComesEarly) {
      multiply_early<kHeight>(sums, arguments, item, tile);
    } else {
      multiply_unpacked<kHeight>(sums, arguments, item, tile);
    }
  }

#if EVERKERNEL_SM90A
  /// The tensor cores read the weights from the ring, and always have the next round waiting.
  template <int kHeight, class Item>
  static __device__ void multiply_in_place(float* sums, const Item& item, StreamingTile& tile) {
    constexpr int kHeld = is_tall(kHeight) ? 3 : 2;
    const int piece_bytes = tiled_rows(item.rows) * kRowBytes;
    Stage before[kHeld] = {};
    int units = item.units;
#pragma unroll 1
    do {
      Stage stages[kHeld];
#pragma unroll
      for (Stage& stage : stages) stage = tile.acquire();
      const char* unit = static_cast<const char*>(stages[0].data) + tile.thread / 128 * 4 * Format::kMostUnitBytes;
      const auto at = [&](int step) { return squares_at(shared_address(unit) / 16, step, Format::kMostUnitBytes / 2); };
      const std::uint64_t weights[4] = {at(0), at(1), at(2), at(3)};
      const std::uint32_t pieces[2] = {
          shared_address(stages[1].data) / 16,
          (shared_address(stages[kHeld - 1].data) + (is_tall(kHeight) ? 0 : piece_bytes)) / 16};
      start_product<Weight, kHeight>(sums, weights, pieces, 0);
      await_products<kHeight, 1>(sums);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) tile.release<false>(before[i]), before[i] = stages[i];
    } while (--units > 0);
    await_products<kHeight>(sums);
#pragma unroll
    for (const Stage& stage : before) tile.release<false>(stage);
  }
#endif

  /// While one warpgroup fetches and unpacks, the tensor cores work for the other.
  ///
  /// No branch may come between a product's start and its end: ptxas then reuses the weights' registers too early. And
  /// if a product is left unfinished across rounds, it keeps them for the kernel's whole life.
  template <int kHeight, class Arguments, class Item>
  static __device__ void multiply_unpacked(float* sums, const Arguments& arguments, const Item& item,
                                           StreamingTile& tile) {
    constexpr int kRoundSteps = is_tall(kHeight) ? 4 : Format::kUnitSteps;
    const int piece_bytes = tiled_rows(item.rows) * kRowBytes;
    const auto matrix = Format::matrix_of(arguments);
    const unsigned lane = tile.thread % 32;
    WideReader runs(tile.ring(), lane);
    bool has_come = false;
    int left = item.units;
#pragma unroll 1
    do {
      typename Format::Codes codes;
#pragma unroll
      for (int step = 0; step < Format::kUnitSteps; step += kRoundSteps) {
        const int weight_stages = step == 0 ? 1 : 0, stages = weight_stages + input_stages(kHeight, kRoundSteps);
        if (!has_come) runs.await(stages);
        const std::uint32_t first = runs.first();
        const auto unit_at = [&](int) {
          return static_cast<const char*>(tile.ring().data(first)) + tile.thread / 32 * matrix.unit_bytes;
        };
        const std::uint32_t seen = step == 0 ? Format::template read<1>(&codes, matrix, unit_at, lane) : 0;
        start_round<kHeight, kRoundSteps>(sums, codes, step, first, weight_stages, piece_bytes, tile);
        runs.take(stages);
        if (step + kRoundSteps < Format::kUnitSteps) runs.hold_for(seen);
        has_come = runs.peek((step + kRoundSteps == Format::kUnitSteps ? 1 : 0) + input_stages(kHeight, kRoundSteps));
        await_products<kHeight>(sums);
        // Without wgmma, the threads themselves have read the input.
        if constexpr (!EVERKERNEL_SM90A) fence_bulk_copies_to_shared();
        runs.release(stages);
        has_come = all_lanes(has_come);
      }
    } while (--left > 0);
    runs.finish();
  }

  /// Compressed weights take too long for that. So all that needs no branch is done for the next unit while the tensor
  /// cores work on this one.
  template <int kHeight, class Arguments, class Item>
  static __device__ void multiply_early(float* sums, const Arguments& arguments, const Item& item,
                                        StreamingTile& tile) {
    constexpr int kStages = 1 + input_stages(kHeight, 4);
    const int piece_bytes = tiled_rows(item.rows) * kRowBytes;
    const auto matrix = Format::matrix_of(arguments);
    const unsigned lane = tile.thread % 32;
    const bool is_plain = matrix.unit_bytes == Format::kMostUnitBytes;
    const unsigned offset = tile.thread / 32 * matrix.unit_bytes;
    const auto unit_in = [&](std::uint32_t stage) {
      return static_cast<const char*>(tile.ring().data(stage)) + offset;
    };
    WideReader runs(tile.ring(), lane);
    typename Format::Codes codes;
    runs.await(1);
    const std::uint32_t seen = Format::template read<1>(
        &codes, matrix, [&](int) { return unit_in(runs.first()); }, lane);
    runs.take(1), runs.hold_for(seen), runs.release(1);
    bool has_come = false;
    int left = item.units;
#pragma unroll 1
    do {
      if (!has_come) runs.await(kStages);
      start_round<kHeight, 4>(sums, codes, 0, runs.first(), 1, piece_bytes, tile);
      const char* unit = unit_in(runs.first());
      CompressedUnit next(unit, lane);
      runs.take(kStages), runs.hold_for(next.digest());
      has_come = runs.peek(kStages);
      await_products<kHeight>(sums);
      runs.release(kStages, !is_plain);
      has_come = all_lanes(has_come);
      if (is_plain | (next.faults() != 0)) {
        if (is_plain) {
          next.take_apart(typename Format::Codes(unit, lane));
          runs.hold_for(next.digest()), runs.release(kStages);
        } else {
          next.mend(matrix.weights, lane);
        }
      }
      codes = next.codes();
    } while (--left > 0);
    runs.finish();
  }

  static __device__ constexpr int input_stages(int height, int steps) {
    return is_tall(height) ? steps / 2 : steps / 4;
  }

  /// Starts kSteps of a unit from its step `first` on. Their input follows `skipped` stages of the run that begins at
  /// `run`.
  template <int kHeight, int kSteps>
  static __device__ void start_round(float* sums, const typename Format::Codes& codes, int first, std::uint32_t run,
                                     int skipped, int piece_bytes, const StreamingTile& tile) {
    uint4 fragments[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fragments[step] = codes.scaled(first + step);
    const std::uint32_t base = shared_address(tile.ring().data(0)) / 16, stride = tile.ring().stage_bytes() / 16;
    std::uint32_t pieces[kSteps / 2];
#pragma unroll
    for (int piece = 0; piece < kSteps / 2; ++piece) {
      const int index = skipped + (is_tall(kHeight) ? piece : piece / 2);
      pieces[piece] = base + (index == 0 ? run : min(run + index, run + index - tile.stages())) * stride +
                      (is_tall(kHeight) ? 0 : piece % 2 * (piece_bytes / 16));
    }
    start_product<Weight, kHeight>(sums, fragments, pieces, tile.thread % 32);
  }
};

}  // namespace everkernel::detail
