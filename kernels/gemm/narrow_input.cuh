// The narrow GEMM's prologue: brings a slice of the input into registers as mma's B operand, normalised on the way.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/hand_off.cuh>
#include <kernels/gemm/arguments.hpp>
#include <kernels/gemm/format.cuh>

namespace everkernel::detail {

inline constexpr int kGemmWarps = kStreamingThreads / 32;

struct alignas(16) RowSquares {
  float of[kNarrowRows][kGemmWarps];
};

/// Each warp takes kStageSteps in a row from each stage.
///
/// The 8 columns of B are 8 rows of input. A single row would leave 7 of them, and 28 lanes, idle, so it is folded: the
/// warp's steps are cut into runs, column c holds every eighth run, and of a run's product only that column counts.
///
/// So a single row has a chain of sums for each pair of columns, and a chain of squares for each column. With
/// kMatches, each of several rows has the same chains, and so gets the same bits.
template <class Format, class Input, bool kFolded, int kInputs, bool kNorm, bool kMatches = false>
class InputSlice {
  using Weight = typename Format::Number;
  using Four = Conditional<sizeof(Input) == 2, uint2, uint4>;

  // What must be converted takes more registers on its way.
  static constexpr bool kReady = !kNorm && kIsSame<Input, Weight>;
  static constexpr int kMostFoldedColumns = 8192 * (kReady ? 2 : 1);
  // Matching rows are those of large models, whose strips would otherwise fetch the input again and again.
  static constexpr bool kHoldsMore = kMatches && !kReady && !Format::kScaled && EVERKERNEL_SM90A;
  static constexpr int kMostColumns = kMostFoldedColumns / (kFolded ? 1 : kHoldsMore && kInputs <= 4096 ? 2 : 4);

 public:
  static constexpr int kStageSteps = 64 / Format::kCodeBits;
  static constexpr int kStageColumns = kStageSteps * kGemmWarps * kBlockSide;
  static constexpr int kStages = ceil_div(kInputs, kStageColumns);
  static constexpr int kSliceStages = smaller(kStages, kMostColumns / kStageColumns);
  static constexpr int kSlices = ceil_div(kStages, kSliceStages);
  static constexpr int kChains = kMatches ? 4 : 1;
  /// If registers hold only a slice of the input, so many strips use it before the next is fetched.
  static constexpr int kGroupStrips = kSlices == 1 ? 1 : kMatches && kReady ? 2 : 4;

 private:
  static constexpr int kSteps = kSliceStages * kStageSteps;
  static constexpr int kFoldedSteps = smaller(kStages, kMostFoldedColumns / kStageColumns) * kStageSteps;
  static constexpr int kRun = smaller(Format::kGroupSteps, !(kFolded || kMatches) || kFoldedSteps > 32 ? 8
                                                           : kFoldedSteps > 16                         ? 4
                                                           : kFoldedSteps > 8                          ? 2
                                                                                                       : 1);
  static constexpr int kSquareChains = kMatches ? 8 : 1;
  /// Registers have no run-time index, so after each slice the chains move on by its runs.
  static constexpr int kSliceRuns = kSlices > 1 ? kSteps / kRun : 0;
  static constexpr int kHeld = kFolded ? ceil_div(kSteps, 8 * kRun) * kRun : kSteps;
  static constexpr int kAtOnce = kReady || kHeld <= 8 ? kHeld : kHeld / (kHoldsMore && kHeld > 16 ? 4 : 2);
  static constexpr bool kInOneGo = kSlices == 1 && kAtOnce == kHeld;

 public:
  /// The most that it takes, until `prepare` is over.
  static constexpr int kRegisters = 2 * kHeld + kAtOnce * (sizeof(Four) / 4 + (kNorm ? 4 : 0));

  /// Starts the loads, if it can. `prepare` must follow.
  template <class Arguments>
  __device__ InputSlice(const Arguments& arguments, int first_row, int rows, RowSquares& squares, std::uint32_t& thread)
      : gains_(arguments.norm),
        thread_(thread),
        polled_(arguments.input.polled() && rows > first_row),
        shared_(squares),
        epsilon_(arguments.shape.norm_epsilon) {
    // An unused row repeats the last one, and nobody stores its sums.
    const int row = kFolded ? 0 : max(0, min(first_row + column(), rows - 1));
    input_ = arguments.input.template as<const Input>() + row * kInputs;
    make_opaque(polled_);
    if constexpr (kInOneGo) request(0, 0);
  }

  __device__ void prepare(StreamingTile& tile) {
    make_opaque(polled_);
    if constexpr (kInOneGo) await(0, 0);
    if constexpr (kNorm && !kScalesLate) {
#pragma unroll 1
      for (int slice = 0; !kInOneGo && slice < kSlices; ++slice) {
#pragma unroll
        for (int from = 0; from < kHeld; from += kAtOnce) request(slice, from), await(slice, from);
      }
      publish_squares();
      tile.sync();
      early_scale_ = scale_of(kFolded ? 0 : column());
    }
    if constexpr (kInOneGo) {
      convert(0);
    } else if constexpr (kSlices == 1) {
      move_to(0);
    }
  }

  __device__ void move_to(int slice) {
#pragma unroll
    for (int from = 0; from < kHeld; from += kAtOnce) {
      request(slice, from);
      await(slice, from);
      convert(from);
    }
  }

  /// Each slice has been fetched once. After the next barrier, `late_scale` may be used.
  __device__ void end_first_pass() {
    if constexpr (kScalesLate) publish_squares();
  }

  /// What the sums of one of the tile's rows are still to be multiplied by.
  __device__ float late_scale(int row) const { return kScalesLate ? scale_of(row) : 1; }

  /// For a strip's chains, after each slice.
  static __device__ void end_slice(float4 (&chains)[kChains]) { shift<kSliceRuns / 2>(chains); }

  static __device__ float4 total_of(const float4 (&chains)[kChains]) {
    const auto at = [&](int chain) { return chains[unshifted<kChains>(chain, kSliceRuns / 2)]; };
    const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
    return add(add(at(0), at(1)), add(at(2), at(3)));
  }

  /// Adds the product of one unit, which starts at the warp's step `first` of this slice. A folded row's sums are the
  /// x and z of four lanes together.
  template <class Codes>
  __device__ void accumulate(float4* chains, const Codes& codes, int first) const {
#pragma unroll
    for (int begin = 0; begin < Format::kUnitSteps; begin += kRun) {
      float product[4] = {};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint2 b = operands_[kFolded ? (first + begin) / (8 * kRun) * kRun + i : first + begin + i];
        mma<Weight>(product, codes.unscaled(begin + i), b.x, b.y);
      }
      const float2 scales = codes.scales(begin);
      const int run = (first + begin) / kRun % 8;
      float4& sums = chains[run / 2 % kChains];
      if constexpr (!kFolded) {
        sums.x += product[0] * scales.x, sums.y += product[1] * scales.x;
        sums.z += product[2] * scales.y, sums.w += product[3] * scales.y;
      } else if (thread_ % 4 == run / 2) {
        sums.x += product[run % 2] * scales.x, sums.z += product[2 + run % 2] * scales.y;
      }
    }
  }

 private:
  static constexpr bool kScalesLate = kNorm && scales_late(kTypeOf<Weight>);

  template <int kPlaces, class T, int kCount>
  static __device__ void shift(T (&chains)[kCount]) {
    T shifted[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) shifted[i] = chains[(i + kPlaces) % kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) chains[i] = shifted[i];
  }

  /// Where a chain is once all slices have shifted it.
  template <int kCount>
  static __device__ constexpr int unshifted(int chain, int places) {
    return (chain + kCount - kSlices * places % kCount) % kCount;
  }

  __device__ int column() const { return thread_ % 32 / 4; }

  /// Where a warp's step is, from its first.
  static __device__ constexpr int offset(int step) {
    return step / kStageSteps * kStageColumns + step % kStageSteps * kBlockSide;
  }

  /// The thread's first column in a slice. The others are constants from there, or each load would keep an address of
  /// its own.
  __device__ int first_of(int slice) const {
    return slice * kSliceStages * kStageColumns + thread_ / 32 * kStageSteps * kBlockSide + thread_ % 4 * 4 +
           (kFolded ? offset(column() * kRun) : 0);
  }

  static __device__ constexpr int place_of(int held) {
    return offset(kFolded ? held / kRun * 8 * kRun + held % kRun : held);
  }

  static __device__ bool is_inside(int first, int held) {
    return (kInputs % (kSliceStages * kStageColumns) == 0 && (!kFolded || kSteps % (8 * kRun) == 0)) ||
           first < kInputs - place_of(held);
  }

  /// Every SM reads the same few lines, and L2 serves a line one request at a time. So the loads are as wide as they
  /// can be, and `convert` deals the values out.
  __device__ void request(int slice, int from) {
    const int first = first_of(slice);
    const auto gains = gains_.from(first);
    const Input* input = input_ + first;
#pragma unroll
    for (int i = 0; kNorm && i < kAtOnce; ++i) {
      gain_[i] = is_inside(first, from + i) ? gains.load_four(place_of(from + i)) : Several<float, 4>{};
    }
    if (!kFolded && polled_ && slice == 0 && from == 0) {
      // Polling all of several rows would crowd out the weights.
      Four sample{};
      const bool inside = is_inside(first, 0);
      warp_spin_until([&] { return poll(sample, input, inside), !inside || has_come(sample); }, Stall::peers);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      raw_[i] = {}, poll(raw_[i], input + place_of(from + i), is_inside(first, from + i));
  }

  __device__ void await(int slice, int from) {
    const int first = first_of(slice);
    const Input* input = input_ + first;
    const auto all_have_come = [&] {
      std::uint32_t missing = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) missing |= is_inside(first, from + i) && !has_come(raw_[i]) ? 1U << i : 0;
      if (all_lanes(missing == 0)) return true;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) poll(raw_[i], input + place_of(from + i), (missing >> i & 1) != 0);
      return false;
    };
    if (polled_) warp_spin_until(all_have_come, Stall::peers);
#pragma unroll
    for (int i = 0; kNorm && i < kAtOnce; ++i) {
      const auto four = reinterpret_cast<const Several<Input, 4>&>(raw_[i]);
      squares_[(from + i) / kRun % kSquareChains] +=
          four[0] * four[0] + four[1] * four[1] + (four[2] * four[2] + four[3] * four[3]);
    }
    if (kMatches && from + kAtOnce == kHeld) shift<kSliceRuns>(squares_);
  }

  __device__ void convert(int from) {
    forget(thread_);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto four = reinterpret_cast<const Several<Input, 4>&>(raw_[i]);
      const auto value = [&](int at) { return kNorm ? four[at] * early_scale_ * gain_[i][at] : four[at]; };
      if constexpr (kReady) {
        operands_[from + i] = to_operand(raw_[i], thread_ % 4);
      } else {
        operands_[from + i] =
            to_operand({pack_pair<Weight>(value(0), value(1)), pack_pair<Weight>(value(2), value(3))}, thread_ % 4);
      }
    }
  }

  __device__ void publish_squares() {
    constexpr int kLanes = kFolded ? 32 : 4;
    float sums[kSquareChains];
#pragma unroll
    for (int i = 0; i < kSquareChains; ++i) {
      sums[i] = sum_across_lanes<1, kLanes / 2>(squares_[unshifted<kSquareChains>(i, kSliceRuns)]);
    }
#pragma unroll
    for (int apart = 1; apart < kSquareChains; apart *= 2) {
#pragma unroll
      for (int i = 0; i < kSquareChains; i += 2 * apart) sums[i] += sums[i + apart];
    }
    if (thread_ % kLanes == 0) shared_.of[thread_ % 32 / kLanes][thread_ / 32] = sums[0];
  }

  __device__ float scale_of(int row) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kGemmWarps; ++warp) sum += shared_.of[row][warp];
    return rsqrtf(sum * (1.0F / kInputs) + epsilon_);
  }

  const Input* input_;
  Activations<const float> gains_;
  std::uint32_t& thread_;
  std::uint32_t polled_;
  RowSquares& shared_;
  float epsilon_;
  float squares_[kSquareChains] = {};
  float early_scale_ = 1;
  Several<float, 4> gain_[kAtOnce];
  Four raw_[kAtOnce];
  uint2 operands_[kHeld] = {};  // Or ptxas would keep their registers from the start of the kernel.
};

}  // namespace everkernel::detail
