// The first part of the gated delta rule: one head's inputs, convolved with those before them.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/common/hand_off.cuh>
#include <kernels/delta/arguments.hpp>

namespace everkernel::detail {

/// Neighbouring rows of one sequence, one for each warp at most. All lanes of a warp make it.
struct DeltaRows {
  static constexpr int kMost = kComputeWarps;

  __device__ DeltaRows(const DeltaArguments& on, int first_row, unsigned lane) : first(first_row) {
    const bool belongs = lane == 0 || (lane <= kMost && on.continues(first + lane));
    const int length = __ffs(~__ballot_sync(kAllLanes, belongs)) - 1;
    count = min(length, kMost);
    is_last = length <= kMost;
    own_to = lane < count ? on.state_rows[first + lane].to : StateRow::kNone;
  }

  /// StateRow::to of one of them.
  __device__ int to(int row) const { return __shfl_sync(kAllLanes, own_to, row); }

  int first;
  int count;
  bool is_last;
  int own_to;
};

/// What the threads pass to each other of those rows.
template <class Sizes>
struct DeltaInputs {
  /// The output takes the place of the value.
  alignas(16) float channels[DeltaRows::kMost][Sizes::shape().channels()];
  float rates[DeltaRows::kMost][2];
};

/// A thread has two of the head's channels, and keeps their last inputs.
template <class Sizes>
class DeltaConvolution {
 public:
  __device__ DeltaConvolution(const DeltaArguments& on, int head, int from, unsigned thread)
      : head_(head), thread_(thread) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      // With these weights a gate passes through.
      const bool convolves = channel(i) < kConvolved;
      const float* weights = on.convolution.data() + column(i) * kTaps;
#pragma unroll
      for (int age = 0; age < kTaps; ++age) weights_[i][age] = convolves ? weights[kTaps - 1 - age] : age == 0;
#pragma unroll
      for (int age = 1; age < kTaps; ++age) inputs_[i][age] = convolves && from >= 0 ? *kept(on, from, i, age) : 0;
    }
  }

  /// Waits for `rows`, which are kRows at most, and for all threads to be done with those before.
  template <int kRows>
  __device__ void advance(const DeltaArguments& on, const DeltaRows& rows, StreamingTile& tile,
                          DeltaInputs<Sizes>& shared) {
    std::uint32_t words[kRows][kEach] = {}, rate = 0;
    const float* input = on.input.data() + static_cast<std::size_t>(rows.first) * kColumns;
    const bool has_rate = thread_ < 2 * rows.count;
    const float* its_rate = on.rate(Sizes::shape(), rows.first + (has_rate ? thread_ / 2 : 0), head_, thread_ % 2 == 1);
    tile.wait_until([&] {
      poll(rate, its_rate, has_rate && rate == 0);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          poll(words[row][i], input + row * kColumns + column(i), row < rows.count && words[row][i] == 0);
        }
      }
      bool all = true;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) all &= row >= rows.count || words[row][i] != 0;
      }
      return (all || !on.input.polled()) && (rate != 0 || !has_rate || !on.rates.polled());
    });

    tile.sync();
    if (has_rate) shared.rates[thread_ / 2][thread_ % 2] = __uint_as_float(rate);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows.count) break;
      const int to = rows.to(row);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const float value = convolve(i, __uint_as_float(words[row][i]));
        if (channel(i) < kChannels) shared.channels[row][channel(i)] = __fdividef(value, 1 + __expf(-value));
#pragma unroll
        for (int age = 1; age < kTaps; ++age) {
          if (to >= 0 && channel(i) < kConvolved) *kept(on, to, i, age) = inputs_[i][age];
        }
      }
    }
  }

 private:
  static constexpr int kTaps = Sizes::shape().taps;
  static constexpr int kColumns = Sizes::shape().columns();
  static constexpr int kChannels = Sizes::shape().channels();
  static constexpr int kConvolved = Sizes::shape().convolved();
  static constexpr int kEach = (kChannels + kStreamingThreads - 1) / kStreamingThreads;

  __device__ int channel(int i) const { return i * kStreamingThreads + thread_; }
  __device__ int column(int i) const { return Sizes::shape().column(head_, min(channel(i), kChannels - 1)); }

  __device__ float* kept(const DeltaArguments& on, int state, int i, int age) const {
    constexpr DeltaShape kShape = Sizes::shape();
    return on.state(kShape, state, head_) + kShape.key_dim * kShape.value_dim + (age - 1) * kConvolved + channel(i);
  }

  /// Also makes each input a position older.
  __device__ float convolve(int i, float input) {
    inputs_[i][0] = input;
    float sum = 0;
#pragma unroll
    for (int age = kTaps - 1; age >= 0; --age) {
      sum += weights_[i][age] * inputs_[i][age];
      if (age > 0) inputs_[i][age] = inputs_[i][age - 1];
    }
    return sum;
  }

  int head_;
  unsigned thread_;
  float weights_[kEach][kTaps];
  float inputs_[kEach][kTaps];
};

}  // namespace everkernel::detail
