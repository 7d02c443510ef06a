// The gated delta rule. A tile takes one value head of one sequence at a time, through all its rows in the step:
//
//   q, k, v = silu(convolve(input))                      all threads, each with its channels
//   the lengths of q and k, the decay and the strength   a warp for each row
//   S = decay S + k (strength (v - decay k S)); o = q S  all threads, row after row
//   output = norm(o) silu(gate)                          a warp for each row
//
// The state is loaded while the input may still be on its way, and stored after the output has left. A row's result
// does not depend on where steps end.
#pragma once

#include <kernels/delta/convolution.cuh>
#include <kernels/delta/memory.cuh>

namespace everkernel::detail {

template <class Number, int kKeyHeads, int kValueHeads, int kKeyDim, int kValueDim, int kTaps>
struct GatedDeltaRule {
  using Arguments = DeltaArguments;
  static constexpr bool kCompiledApart = true;

  struct Sizes {
    static EVERKERNEL_PORTABLE constexpr DeltaShape shape() {
      return {kKeyHeads, kValueHeads, kKeyDim, kValueDim, kTaps};
    }
  };

  struct Shared {
    DeltaInputs<Sizes> inputs;
    DeltaFactors factors[DeltaRows::kMost];
  };

  /// A lane has this many pairs of a head's outputs.
  static constexpr int kPairs = (kValueDim + 63) / 64;

  struct HeadConstants {
    __device__ HeadConstants(const Arguments& on, int head, unsigned lane)
        : forgetting(__expf(on.constants[head])), bias(on.constants[kValueHeads + head]) {
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        gains[i] = on.constants[2 * kValueHeads + min(i / 2 * 64 + 2 * lane + i % 2, kValueDim - 1)];
      }
    }

    float forgetting;
    float bias;
    float gains[2 * kPairs];
  };

  static __device__ DeltaFactors factors_of(const float* channels, const float* rates, const HeadConstants& constants,
                                            unsigned lane) {
    float query_squares = 0, key_squares = 0, overlap = 0;
#pragma unroll
    for (int first = 0; first < kKeyDim; first += 32) {
      if (first + lane >= kKeyDim) continue;
      const float query = channels[first + lane], key = channels[kKeyDim + first + lane];
      query_squares += query * query;
      key_squares += key * key;
      overlap += query * key;
    }
    const float step = rates[1] + constants.bias;
    const float softplus = fmaxf(step, 0) + log1pf(__expf(-fabsf(step)));
    return {.decay = expf(-constants.forgetting * softplus),
            .strength = __fdividef(1, 1 + __expf(-rates[0])),
            .query_scale = rsqrtf((sum_across_lanes<1, 16>(query_squares) + kDeltaLengthEpsilon) * kKeyDim),
            .key_scale = rsqrtf(sum_across_lanes<1, 16>(key_squares) + kDeltaLengthEpsilon),
            .overlap = sum_across_lanes<1, 16>(overlap)};
  }

  static __device__ void write_pair(const Arguments& on, int row, int head, int column, float2 pair) {
    Number* output = on.output.template as<Number>() + (static_cast<std::size_t>(row) * kValueHeads + head) * kValueDim;
    hand_pair(output + column, Number(pair.x), Number(pair.y), on.hands_off);
  }

  static __device__ void write_row(const Arguments& on, int row, int head, const float* channels,
                                   const HeadConstants& constants, unsigned lane) {
    const auto pair_at = [&](int first, int i) {
      const int column = 64 * i + 2 * lane;
      return column < kValueDim ? *reinterpret_cast<const float2*>(channels + first + column) : float2{0, 0};
    };
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 output = pair_at(2 * kKeyDim, i);
      squares += output.x * output.x + output.y * output.y;
    }
    const float factor = rsqrtf(sum_across_lanes<1, 16>(squares) * (1.0F / kValueDim) + on.norm_epsilon);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 output = pair_at(2 * kKeyDim, i), gate = pair_at(2 * kKeyDim + kValueDim, i);
      const float2 gated{output.x * factor * constants.gains[2 * i] * gate.x,
                         output.y * factor * constants.gains[2 * i + 1] * gate.y};
      if (64 * i + 2 * lane < kValueDim) write_pair(on, row, head, 64 * i + 2 * lane, gated);
    }
  }

  static __device__ void run_sequence(const Arguments& on, int first, int head, StreamingTile& tile, Shared& shared) {
    const unsigned warp = tile.thread / 32, lane = tile.thread % 32;
    const auto state = [&](int index) { return on.state(Sizes::shape(), index, head); };
    const int from = on.state_rows[first].from;
    DeltaMemory<kKeyDim, kValueDim> memory(from >= 0 ? state(from) : nullptr, tile.thread);
    DeltaConvolution<Sizes> convolution(on, head, from, tile.thread);
    const HeadConstants constants(on, head, lane);
    auto& [channels, rates] = shared.inputs;

#pragma unroll 1
    for (;; first += DeltaRows::kMost) {
      const DeltaRows rows(on, first, lane);
      if (rows.count == 1) {
        convolution.template advance<1>(on, rows, tile, shared.inputs);
      } else {
        convolution.template advance<DeltaRows::kMost>(on, rows, tile, shared.inputs);
      }
      tile.sync();
      if (warp < rows.count) {
        const DeltaFactors factors = factors_of(channels[warp], rates[warp], constants, lane);
        if (lane == 0) shared.factors[warp] = factors;
      }
      tile.sync();
#pragma unroll 1
      for (int row = 0; row < rows.count; ++row) {
        memory.advance(channels[row], shared.factors[row]);
        if (row + 1 == rows.count) {
          tile.sync();
          if (warp < rows.count) write_row(on, first + warp, head, channels[warp], constants, lane);
        }
        if (const int to = rows.to(row); to >= 0) memory.store(state(to));
      }
      if (rows.is_last) return;
    }
  }

  static __device__ void run(const Arguments& on, StreamingTile& tile, Shared& shared) {
    const unsigned items = on.rows.size() * kValueHeads;
#pragma unroll 1
    for (unsigned item = tile.index; item < items; item += tile.count) {
      const int row = item / kValueHeads, head = item % kValueHeads;
      if (on.rows[row].position < 0) {
        if (on.hands_off && 2 * tile.thread < kValueDim) write_pair(on, row, head, 2 * tile.thread, {0, 0});
      } else if (!on.continues(row)) {
        run_sequence(on, row, head, tile, shared);
      }
    }
  }
};

}  // namespace everkernel::detail
