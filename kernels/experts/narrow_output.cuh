// The narrow grouped product's epilogue: adds up the warps' sums, and with gates also each row's choices.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/experts/job_output.cuh>
#include <kernels/experts/narrow_stages.cuh>

namespace everkernel::detail {

/// An *entry* is one pair's part of one job. So many share their two barriers.
inline constexpr int kJobEntries = 16;

struct JobSums {
  float2 of_warps[kComputeWarps][kJobEntries][8];
  float gates[kMostNarrowPairs];
  alignas(16) float terms[kMostNarrowPairs][kBlockSide];  // [strip of the pass][pair]
};

/// Eight threads finish each entry.
template <class Number>
class NarrowJobOutput {
 public:
  __device__ NarrowJobOutput(const NarrowGroupedArguments& arguments, JobSums& shared, StreamingTile& tile)
      : arguments_(arguments), shared_(shared), tile_(tile) {}

  /// A choice of none has no job, so its terms are zeros. A barrier must follow.
  __device__ void prepare() {
    if (!mixes()) return;
    gate_ = arguments_.gates[min(static_cast<int>(tile_.thread), arguments_.grouped().pairs - 1)];
#pragma unroll
    for (int i = 0; i < kMostNarrowPairs * kBlockSide / 4; i += kStreamingThreads) {
      reinterpret_cast<float4*>(shared_.terms)[i + tile_.thread] = {};
    }
  }

  __device__ void begin_pass(const JobPass& pass) {
    residual_ = 0;
    if (arguments_.residual.empty()) return;
    const int index = output_index(pass, tile_.thread);
    poll(residual_, arguments_.residual.data() + index, index >= 0);
  }

  __device__ bool has_room(int entries) const { return used_ + entries <= kJobEntries; }

  /// The sums' first column is that of the sorted pair `window`.
  __device__ void add_job(const float (&sums)[4], int strip, const PairGroup& group, int window) {
    const unsigned thread = tile_.thread, count = group.count;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned place = window + thread % 4 * 2 + i - group.first;
      if (place < count) shared_.of_warps[thread / 32][used_ + place][thread % 32 / 4] = {sums[i], sums[2 + i]};
    }
    const unsigned place = entry() - used_;
    if (place < count) sorted_ = group.first + place, strip_ = strip, expert_ = group.expert;
    used_ += count;
  }

  /// Finishes all entries. `pairs` are the sorted ones.
  __device__ void flush(const JobPass& pass, const std::uint8_t* pairs) {
    const unsigned row = tile_.thread % 32 / 4;
    const int pair = entry() < used_ ? pairs[sorted_] : -1;
    const JobOutput<Number> output(arguments_, expert_, pass.first_strip + strip_, tile_.thread % 32);
    if (tile_.thread < kMostNarrowPairs) shared_.gates[tile_.thread] = gate_;
    tile_.sync();
    if (tile_.thread / 32 * 4 < used_) {
      float2 sum{};
#pragma unroll
      for (const auto& of_warp : shared_.of_warps) sum.x += of_warp[entry()][row].x, sum.y += of_warp[entry()][row].y;
      if (!mixes()) {
        output.store(arguments_.shape, arguments_.output.data(), pair, sum.x, sum.y);
      } else if (pair >= 0) {
        const float2 both = output.values(arguments_.shape, sum.x, sum.y);
        float* terms = shared_.terms[strip_ * arguments_.grouped().pairs + pair];
        terms[row] = shared_.gates[pair] * both.x;
        terms[row + 8] = shared_.gates[pair] * both.y;
      }
    }
    used_ = 0;
    strip_ = 0;
    tile_.sync();
  }

  /// Follows a flush.
  __device__ void end_pass(const JobPass& pass) {
    if (!mixes()) return;
    const GroupedShape& shape = arguments_.shape;
    const Handed<float>& residuals = arguments_.residual;
    const unsigned width = pass.strips * kBlockSide;
#pragma unroll 1
    for (unsigned item = tile_.thread; item < shape.rows * width; item += kStreamingThreads) {
      const int index = output_index(pass, item);
      if (index >= 0) {
        if (residual_ == 0 && !residuals.empty()) {
          tile_.wait_until(
              [&] { return poll(residual_, residuals.data() + index), residual_ != 0 || !residuals.polled(); });
        }
        const unsigned row = quotient(item, width);
        const int first = ((item - row * width) / kBlockSide * shape.rows + row) * shape.choices;
        float sum = 0;
#pragma unroll 4
        for (int choice = 0; choice < shape.choices; ++choice) sum += shared_.terms[first + choice][item % kBlockSide];
        hand(arguments_.output.as<float>() + index, __uint_as_float(residual_) + sum, shape.hands_off);
      }
      residual_ = 0;
    }
    __syncwarp();
  }

 private:
  __device__ bool mixes() const { return !arguments_.gates.empty(); }

  /// The one that this thread finishes, if there are so many.
  __device__ unsigned entry() const { return tile_.thread / 32 * 4 + tile_.thread % 4; }

  /// The items of a pass are [row][strip][column]. It is negative for one that is no output.
  __device__ int output_index(const JobPass& pass, unsigned item) const {
    const GroupedShape& shape = arguments_.shape;
    const int row = quotient(item, pass.strips * kBlockSide);
    const int column = (pass.first_strip - row * pass.strips) * kBlockSide + item;
    const bool is_output = row < GemmShape{shape.rows}.live_rows(arguments_.live_rows) && column < shape.outputs;
    return is_output ? row * shape.outputs + column : -1;
  }

  const NarrowGroupedArguments& arguments_;
  JobSums& shared_;
  StreamingTile& tile_;
  unsigned used_ = 0;
  float gate_ = 0;              // Of the pair with the thread's number. Only a flush waits for it.
  std::uint32_t residual_ = 0;  // Of the thread's first item, or 0.

  // Of this thread's entry.
  int sorted_ = 0;
  int strip_ = 0;
  int expert_ = 0;
};

}  // namespace everkernel::detail
