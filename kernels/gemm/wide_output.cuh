// The wide GEMM's epilogue: adds up the splits, and finishes an item's patches.
#pragma once

#include <kernels/gemm/patch_output.cuh>
#include <kernels/gemm/wide_splits.cuh>

namespace everkernel::detail {

/// Where a warp is in its tile.
struct WideProgress {
  WidePlan plan;
  std::uint32_t index;
  WideItem item;
};

struct WideShared {
  WideProgress of[kWideStrips];
  alignas(8) float scales[kMostHeight];  // Of the item's rows.
  float squares[kWideStrips][kMostHeight];
};

/// A warp finishes its strip's patches four at a time.
template <class Weight, class Arguments>
class WideOutput {
  static constexpr int kBatch = 4;
  using Batch = float4[kBatch];
  template <Ending kEnding>
  using Output = PatchOutput<Weight, kBatch, Arguments, kEnding>;

 public:
  __device__ WideOutput(const Arguments& arguments, WideShared& shared, std::uint32_t thread)
      : arguments_(arguments),
        shared_(shared),
        progress_(shared.of[thread / 32]),
        item_(progress_.item),
        thread_(thread) {}

  /// Comes before the products, if the norm's scale is left to this GEMM and the tile's last item had other rows.
  __device__ void find_scales(StreamingTile& tile) const {
    constexpr int kAtOnce = 32;
    const GemmShape& shape = arguments_.shape;
    const int pitch = tiled_rows(shape.rows), parts = shape.square_parts;
    const float* squares =
        reinterpret_cast<const float*>(arguments_.input.template as<const char>() + arguments_.input.bytes()) -
        parts * pitch + item_.first_row + thread_;
    float sum = shape.norm_epsilon;
#pragma unroll 1
    for (int first = 0; first < parts && thread_ < item_.rows; first += kAtOnce) {
      float some[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) some[i] = first + i < parts ? squares[(first + i) * pitch] : 0;
#pragma unroll
      for (const float part : some) sum += part;
    }
    tile.sync();
    if (thread_ < kMostHeight) shared_.scales[thread_] = rsqrtf(sum);
    tile.sync();
  }

  /// This is half of the wide GEMM's code and has no wgmma, so it is compiled apart.
  __device__ void finish(const float (&sums)[kMostSums]) const { pass_on(sums); }

 private:
  /// An array would be passed on the stack, while single numbers stay in their registers.
  template <class... Floats>
  __device__ __forceinline__ void pass_on(const float* rest, Floats... sums) const {
    if constexpr (sizeof...(sums) == kMostSums) {
      converge_warp();
      finish_apart(shared_address(&arguments_), reinterpret_cast<Byte*>(&shared_) - shared_memory, sums...);
    } else {
      pass_on(rest + 8, sums..., rest[0], rest[1], rest[2], rest[3], rest[4], rest[5], rest[6], rest[7]);
    }
  }

  /// The offset is a constant of the kernel, and so takes no register.
  template <class... Floats>
  static __device__ __noinline__ void finish_apart(std::uint32_t arguments, std::uint32_t shared_offset,
                                                   Floats... sums) {
    static_assert(sizeof(Arguments) <= kStagedArgumentBytes, "The arguments must lie in shared memory.");
    std::uint32_t thread = threadIdx.x;
    forget(thread);
    auto& shared = *reinterpret_cast<WideShared*>(shared_memory + shared_offset);
    WideOutput(at_shared_address<const Arguments>(arguments), shared, thread).finish_item({sums...});
  }

  __device__ void finish_item(const float (&sums)[kMostSums]) {
    const Ending ending = arguments_.ending;
    if (item_.splits > 1) {
      const WideSplits splits(arguments_.scratch.data(), item_, progress_.index - progress_.plan.wholes,
                              progress_.plan.height, thread_);
      splits.share(sums);
      const auto totals = [&](Batch& patches, int first) { splits.add_up(patches, first); };
      if constexpr (Arguments::kOnlyLogits) return finish_as<Ending::logits>(totals);
      ending == Ending::floats ? finish_as<Ending::floats>(totals) : finish_as<Ending::any>(totals);
    } else {
      const auto own = [&](Batch& patches, int first) { pick<0, kMostSums / 4>(patches, sums, first); };
      if constexpr (Arguments::kOnlyLogits) return finish_as<Ending::logits>(own);
      if (ending == Ending::gate) return finish_as<Ending::gate>(own);
      ending == Ending::floats ? finish_as<Ending::floats>(own) : finish_as<Ending::any>(own);
    }
    if (!arguments_.normed.empty()) store_squares();
  }

  template <Ending kEnding>
  __device__ Output<kEnding> output() const {
    return {arguments_, item_.first_strip + static_cast<int>(thread_ / 32), 8 * static_cast<int>(item_.splits),
            item_.first_row + item_.rows, thread_ % 32};
  }

  template <Ending kEnding, class Source>
  __device__ void finish_as(Source source) {
    forget(thread_);
    const OutputFactors factors = output<kEnding>().load_factors();
    const int step = 8 * item_.splits;
    float4 residual[kBatch];
    output<kEnding>().load_residual(residual, item_.first_row + 8 * item_.split);
#pragma unroll 1
    for (int batch = 0, row = 8 * item_.split; row < item_.rows; batch += kBatch, row += kBatch * step) {
      // With all of its choices, this ending has no registers for what follows from the thread.
      if (kEnding == Ending::any) forget(thread_);
      const Output<kEnding> out = output<kEnding>();
      float4 patches[kBatch];
      source(patches, batch);
      if (arguments_.shape.square_parts > 0) scale(patches, row, step);
      out.combine(patches, factors.bias, residual);
      if (kEnding != Ending::any) out.load_residual(residual, item_.first_row + row + kBatch * step);
      if (out.is_normed()) {
        const float squares = out.sum_squares(patches);
        if (row + out.square_row() < item_.rows) shared_.squares[thread_ / 32][row + out.square_row()] = squares;
      }
      out.store(patches, item_.first_row + row, factors.next_gains);
      if (kEnding == Ending::any) out.load_residual(residual, item_.first_row + row + kBatch * step);
    }
  }

  /// Registers have no run-time index, so this is a search by branches.
  template <int kFirst, int kCount>
  static __device__ void pick(float4 (&patches)[kBatch], const float (&sums)[kMostSums], int first) {
    if constexpr (kCount == kBatch) {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        asm volatile("mov.f32 %0, %1;" : "=f"((&patches[i / 4].x)[i % 4]) : "f"(sums[4 * kFirst + i]));
      }
    } else if (first < kFirst + kCount / 2) {
      pick<kFirst, kCount / 2>(patches, sums, first);
    } else {
      pick<kFirst + kCount / 2, kCount / 2>(patches, sums, first);
    }
  }

  __device__ void scale(float4 (&patches)[kBatch], unsigned row, int step) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float2 two =
          reinterpret_cast<const float2*>(shared_.scales)[(row + i * step) % kMostHeight / 2 + thread_ % 4];
      patches[i] = {patches[i].x * two.x, patches[i].y * two.y, patches[i].z * two.x, patches[i].w * two.y};
    }
  }

  /// A thread adds up one row's over the strips.
  __device__ void store_squares() const {
    const std::uint32_t splits = item_.splits;
    sync_compute_warps();
    if (thread_ < item_.rows && thread_ / 8 - quotient(thread_ / 8, splits) * splits == item_.split) {
      float sum = 0;
#pragma unroll
      for (const auto& of_strip : shared_.squares) sum += of_strip[thread_];
      output<Ending::any>().store_squares(item_.first_strip / kWideStrips, item_.first_row + thread_, sum);
    }
    sync_compute_warps();
  }

  const Arguments& arguments_;
  WideShared& shared_;
  const WideProgress& progress_;
  const WideItem& item_;
  std::uint32_t thread_;
};

}  // namespace everkernel::detail
