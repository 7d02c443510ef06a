// The medium GEMM's epilogue: adds up the warps' sums for a group of strips, and deals its patches out to finish.
#pragma once

#include <kernels/gemm/medium_stages.cuh>
#include <kernels/gemm/patch_output.cuh>

namespace everkernel::detail {

/// A strip has kPatches patches. Patch p of a group is finished by warp p % 8.
template <class Weight, int kPatches, class Arguments>
class MediumOutput {
  static constexpr int kRows = 8 * kPatches;
  static constexpr int kGroupStrips = group_strips(kPatches);
  static constexpr int kTurns = ceil_div(kGroupStrips * kPatches, kComputeWarps);
  template <Ending kEnding>
  using Output = PatchOutput<Weight, 1, Arguments, kEnding>;

 public:
  /// The products take all registers, so what the epilogue needs from memory waits here.
  struct Shared {
    float4 residual[kTurns][kStreamingThreads];
    OutputFactors factors[kTurns][kStreamingThreads / 4];
    float4 squares[kComputeWarps][kRows / 4];
    int live_rows;
  };

  __device__ MediumOutput(const Arguments& arguments, int tile_row, int first_strip, int members, std::uint32_t thread,
                          Shared& shared)
      : arguments_(arguments),
        tile_row_(tile_row),
        first_strip_(first_strip),
        members_(members),
        thread_(thread),
        shared_(shared) {}

  /// Comes before the group's products, while their first input is on its way.
  __device__ void prepare(bool is_first_group) const {
    const int live_rows = is_first_group ? arguments_.shape.live_rows(arguments_.live_rows) : 0;
    float4 residual[kTurns][1];
    OutputFactors factors[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      // A strip of another tile may be changing.
      constexpr Ending kEnding = Arguments::kOnlyLogits ? Ending::logits : Ending::any;
      const auto output = output_of<kEnding>(turn, member_of(turn) < members_ ? arguments_.shape.rows : 0);
      output.load_residual(residual[turn], first_row());
      factors[turn] = output.load_factors();
    }
    if (is_first_group && arguments_.shape.square_parts > 0) add_squares();
    if (is_first_group && thread_ == 0) shared_.live_rows = live_rows;
    __syncwarp();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      shared_.residual[turn][thread_] = residual[turn][0];
      if (thread_ % 4 == 0) shared_.factors[turn][thread_ / 4] = factors[turn];
    }
  }

  __device__ void finish(const float (&sums)[kGroupStrips][kPatches][4], StreamingTile& tile) const {
    RingReader& ring = tile.ring();
    const std::uint32_t stages = ceil_div(members_ * kPatches, kStagePatches);
    const StageRun run = ring.acquire_run(stages, thread_ % 32);
    // Where all warps put one of their patches.
    const auto slot = [&](unsigned index) {
      return static_cast<float4*>(ring.data(ring.place(run.first, index / kStagePatches))) +
             index % kStagePatches * kStreamingThreads;
    };
#pragma unroll
    for (int patch = 0; patch < kGroupStrips * kPatches; ++patch) {
      if (patch % kStagePatches == 0 && patch / kPatches >= members_) break;
      const float* four = sums[patch / kPatches][patch % kPatches];
      slot(patch)[thread_] = {four[0], four[1], four[2], four[3]};
    }
    tile.sync();
    float4 totals[kTurns] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (member_of(turn) >= members_) break;
      totals[turn] = add_warps(slot(turn * kComputeWarps + thread_ / 32) + thread_ % 32);
    }
    fence_bulk_copies_to_shared();
    ring.release_run(run, 0, stages, thread_ % 32);

    const float2 scales = row_scales();
#pragma unroll 1
    for (int turn = 0; turn < kTurns && member_of(turn) < members_; ++turn) {
      // Registers have no run-time index, so the totals move up.
      const float4 total = totals[0];
#pragma unroll
      for (int i = 1; i < kTurns; ++i) totals[i - 1] = totals[i];
      const float4 scaled{total.x * scales.x, total.y * scales.y, total.z * scales.x, total.w * scales.y};
      if constexpr (Arguments::kOnlyLogits) {
        store<Ending::logits>(turn, scaled);
      } else if (arguments_.ending == Ending::gate) {
        store<Ending::gate>(turn, scaled);
      } else {
        arguments_.ending == Ending::floats ? store<Ending::floats>(turn, scaled) : store<Ending::any>(turn, scaled);
      }
    }
  }

 private:
  __device__ int member_of(int turn) const { return (turn * kComputeWarps + thread_ / 32) / kPatches; }
  __device__ int first_row() const { return tile_row_ + thread_ / 32 % kPatches * 8; }
  template <Ending kEnding>
  __device__ Output<kEnding> output_of(int turn, int rows) const {
    return {arguments_, first_strip_ + member_of(turn), 8, rows, thread_ % 32};
  }

  __device__ void add_squares() const {
    constexpr int kBatch = 2 * kPatches;
    const GemmShape& shape = arguments_.shape;
    const int fours = shape.square_parts * (kRows / 4), pitch = square_pitch(shape.rows) / 4;
    const auto* squares =
        reinterpret_cast<const float4*>(arguments_.input.template as<const char>() + arguments_.input.bytes()) -
        shape.square_parts * pitch + tile_row_ / 4 + thread_ % (kRows / 4);
    float4 sum{};
#pragma unroll 1
    for (int first = thread_; first < fours; first += kBatch * kStreamingThreads) {
      float4 parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        parts[i] = first + i * kStreamingThreads < fours
                       ? squares[static_cast<unsigned>(first + i * kStreamingThreads) / (kRows / 4) * pitch]
                       : float4{};
      }
#pragma unroll
      for (const float4& part : parts) sum = plus(sum, part);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) (&sum.x)[i] = sum_across_lanes<kRows / 4, 16>((&sum.x)[i]);
    if (thread_ % 32 < kRows / 4) shared_.squares[thread_ / 32][thread_ % 32] = sum;
  }

  /// Of this lane's two rows.
  __device__ float2 row_scales() const {
    if (arguments_.shape.square_parts == 0) return {1, 1};
    float2 sum{arguments_.shape.norm_epsilon, arguments_.shape.norm_epsilon};
#pragma unroll
    for (const auto& of_warp : shared_.squares) {
      const float2 part = reinterpret_cast<const float2*>(of_warp)[(first_row() - tile_row_) / 2 + thread_ % 4];
      sum = {sum.x + part.x, sum.y + part.y};
    }
    return {rsqrtf(sum.x), rsqrtf(sum.y)};
  }

  static __device__ float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

  static __device__ float4 add_warps(const float4* patch) {
    float4 total = patch[0];
#pragma unroll
    for (int warp = 1; warp < kComputeWarps; ++warp) total = plus(total, patch[32 * warp]);
    return total;
  }

  template <Ending kEnding>
  __device__ void store(int turn, float4 total) const {
    const auto output = output_of<kEnding>(turn, shared_.live_rows);
    const OutputFactors factors = shared_.factors[turn][thread_ / 4];
    float4 patch[1] = {total};
    output.combine(patch, factors.bias, {shared_.residual[turn][thread_]});
    output.store(patch, first_row(), factors.next_gains);
    if (!output.is_normed()) return;
    const float squares = output.sum_squares(patch);
    if (thread_ % 32 < 8)
      output.store_squares(first_strip_ + member_of(turn), first_row() + output.square_row(), squares);
  }

  const Arguments& arguments_;
  int tile_row_;
  int first_strip_;
  int members_;
  std::uint32_t thread_;
  Shared& shared_;
};

}  // namespace everkernel::detail
