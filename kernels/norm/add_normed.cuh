// Each row has a team of threads: a whole tile if there are enough of those, and else one warp.
#pragma once

#include <everkernel/hand_off.cuh>
#include <kernels/common/quotient.cuh>

#include <kernels/common/mma.cuh>
#include <kernels/norm/add_normed_arguments.hpp>

namespace everkernel::detail {

template <bool kBoth>
struct AddNormed {
  using Arguments = AddNormedArguments;
  static constexpr bool kCompiledApart = true;

  /// With a and b for the inputs, and c and d for the same times their gains: the sums of aa, bb, cc, dd and cd. The
  /// outer norm follows from those, so the row is measured only once.
  static constexpr int kSums = kBoth ? 5 : 1;
  /// How many columns a thread asks for before it uses one.
  static constexpr int kBatch = 12;

  struct Shared {
    float warp_sums[kComputeWarps][kSums];
  };

  struct Team {
    int row;
    int member;
    int size;
  };

  /// The columns of one thread from `first` on. Those past the end repeat the last.
  struct Batch {
    int indices[kBatch];
    float values[2][kBatch];
    float gains[2][kBatch];
    float outer_gains[kBatch];
    float residual[kBatch];

    /// Only one that `is_written` has the last two.
    __device__ void load(const Arguments& on, const Team& team, int first, bool is_written, StreamingTile& tile) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = min(first + i * team.size, on.width - 1);
        indices[i] = team.row * on.width + column;
        gains[0][i] = kBoth ? on.inner_gains[column] : 1;
        if constexpr (kBoth) gains[1][i] = on.inner_gains[on.width + column];
        outer_gains[i] = is_written ? on.gains[column] : 0;
        residual[i] = 0;
      }
      if (is_written) receive(residual, on.residual, indices, tile);
      receive(values[0], on.first, indices, tile);
      if constexpr (kBoth) receive(values[1], on.second, indices, tile);
    }
  };

  static __device__ void run(const Arguments& on, StreamingTile& tile, Shared& shared) {
    const int rows = on.rows.size(), thread = tile.thread;
    // Up to 8 rows must have the sums of a single one, however few the SMs.
    const bool alone = rows <= tile.count || rows <= kComputeWarps;
    Team team = alone ? Team{static_cast<int>(tile.index), thread, kStreamingThreads}
                      : Team{static_cast<int>(thread / 32 * tile.count + tile.index), thread % 32, 32};
    const float scale = on.scale.empty() ? 1 : on.scale[0];
#pragma unroll 1
    for (; team.row < rows; team.row += tile.count * (alone ? 1 : kComputeWarps)) {
      if (alone && team.row >= tile.count) tile.sync();
      if (on.rows[team.row].position >= 0) {
        Batch batch;
        const float2 factors = measure(on, team, batch, tile, shared);
        write(on, team, batch, factors, scale, tile);
        continue;
      }
#pragma unroll 1
      for (int column = team.member; column < on.width; column += team.size) {
        send(&on.output[team.row * on.width + column], 0, on.hands_off);
      }
    }
  }

  /// What the two inputs are multiplied by, besides their gains. It goes backwards and ends with the first batch, so a
  /// row that has only one is loaded once.
  static __device__ float2 measure(const Arguments& on, const Team& team, Batch& batch, StreamingTile& tile,
                                   Shared& shared) {
    float sums[kSums] = {};
    const int stride = kBatch * team.size;
    int column = team.member + quotient(on.width - 1, stride) * stride;
#pragma unroll 1
    do {
      batch.load(on, team, column, column == team.member, tile);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (column + i * team.size >= on.width) continue;
        const float a = batch.values[0][i];
        sums[0] += a * a;
        if constexpr (kBoth) {
          const float b = batch.values[1][i], c = a * batch.gains[0][i], d = b * batch.gains[1][i];
          sums[1] += b * b;
          sums[2] += c * c;
          sums[3] += d * d;
          sums[4] += c * d;
        }
      }
      column -= stride;
    } while (column >= 0);
    add_up(sums, team, tile, shared);

    const float share = __fdividef(1, static_cast<float>(on.width));
    const auto factor_of = [&](float squares) { return rsqrtf(squares * share + on.epsilon); };
    const float first = factor_of(sums[0]);
    if constexpr (kBoth) {
      const float second = factor_of(sums[1]);
      const float squares = first * first * sums[2] + second * second * sums[3] + 2 * first * second * sums[4];
      const float outer = factor_of(squares < 0 ? 0 : squares);
      return {first * outer, second * outer};
    }
    return {first, 0};
  }

  static __device__ void add_up(float (&sums)[kSums], const Team& team, StreamingTile& tile, Shared& shared) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = sum_across_lanes<1, 16>(sums[i]);
    if (team.size == 32) return;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (tile.thread % 32 == 0) shared.warp_sums[tile.thread / 32][i] = sums[i];
    }
    tile.sync();
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      sums[i] = 0;
#pragma unroll
      for (int warp = 0; warp < kComputeWarps; ++warp) sums[i] += shared.warp_sums[warp][i];
    }
  }

  static __device__ void write(const Arguments& on, const Team& team, Batch& batch, float2 factors, float scale,
                               StreamingTile& tile) {
#pragma unroll 1
    for (int first = team.member; first < on.width; first += kBatch * team.size) {
      if (first != team.member) batch.load(on, team, first, true, tile);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float value = batch.values[0][i] * batch.gains[0][i] * factors.x;
        if constexpr (kBoth) value += batch.values[1][i] * batch.gains[1][i] * factors.y;
        if (first + i * team.size < on.width) {
          send(&on.output[batch.indices[i]], (batch.residual[i] + value * batch.outer_gains[i]) * scale, on.hands_off);
        }
      }
    }
  }
};

}  // namespace everkernel::detail
