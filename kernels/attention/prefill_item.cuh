// The prefill's unit of work: one band for one bundle of heads, whose queries are its columns.
#pragma once

#include <kernels/attention/variant.cuh>

namespace everkernel::detail {

/// A warp has sixteen columns, and a lane two of them. Columns that the item lacks repeat others.
template <class Variant>
struct PrefillItem {
  static constexpr int kBundleHeads = prefill_packing(Variant::layout()).bundle_heads();
  static constexpr int kBundles = prefill_packing(Variant::layout()).bundles();

  Band band;
  Bundle<Variant, kBundleHeads> heads;

  /// A tile's turns are `tile.count` apart. Tiles go round the SMs and items come longest first, so every other round
  /// goes backwards. From the first turn that has no item on, the bands have no rows.
  static __device__ PrefillItem at(const AttentionOperands& operands, unsigned turn) {
    const unsigned items = operands.scratch.as<int>()[ScratchLayout::kBandCount / 4] * kBundles;
    // Or the compiler would keep its reciprocal for the kernel's whole life.
    const unsigned sms = sms_anew();
    const unsigned round = turn / sms, index = round % 2 == 0 ? turn : (2 * round + 1) * sms - 1 - turn;
    // The band's load does not wait for the count's.
    const Band* bands = reinterpret_cast<const Band*>(operands.scratch.as<Byte>() + ScratchLayout::kBands);
    PrefillItem item{bands[min(index / kBundles, static_cast<unsigned>(operands.rows.size()) - 1)], {index % kBundles}};
    if (index >= items) item.band = {};
    return item;
  }

  __device__ int columns() const { return band.rows * kBundleHeads; }
  __device__ int first_token(int window) const { return max(0, band.first.position - window + 1); }
  __device__ int first_leaf(int window) const { return first_token(window) / kLeafTokens; }
  __device__ int end_token() const { return band.first.position + band.rows; }
  __device__ int end_leaf() const { return ceil_div(end_token(), kLeafTokens); }
  __device__ int position(unsigned column) const { return band.first.position + row_of(column); }

  /// How far the positions of a lane's columns are ahead of the first of its tokens from `token` on.
  __device__ int2 ahead(unsigned first_column, unsigned lane, int token) const {
    const int own = token + lane % 4 * 2;
    return {position(first_column + lane / 4) - own, position(first_column + lane / 4 + 8) - own};
  }

  __device__ int qkv_index(unsigned column) const {
    return Variant::layout().qkv_index(band.first_row + row_of(column), head_of(column));
  }

  __device__ const Byte* query(const AttentionOperands& operands, unsigned column) const {
    return operands.scratch.as<Byte>() + ScratchLayout{Variant::layout()}.query(
                                             operands.rows.size(), band.first_row + row_of(column), head_of(column));
  }

  /// The tokens from which on all of some columns see the next `tokens`: the first, and how many there are.
  struct Inner {
    int first;
    unsigned count;
    __device__ bool has(int token) const { return static_cast<unsigned>(token - first) < count; }
  };

  __device__ Inner inner(unsigned first_column, int columns, int tokens, int window) const {
    const int first = position(first_column + columns - 1) - window + 1;
    return {first, static_cast<unsigned>(max(0, position(first_column) - tokens + 2 - first))};
  }

  /// Stores a warp's results, which are of the dimensions from `first_block` on.
  template <class Softmax>
  __device__ void store(const typename Variant::Arguments& arguments, const Softmax& softmax, unsigned first_column,
                        int first_block, unsigned lane) const {
    typename Variant::Output* output = arguments.operands.output.template as<typename Variant::Output>();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned column = first_column + lane / 4 + 8 * i;
      const bool exists = column < columns() && column % kBundleHeads < heads.heads();
      const OutputHead<Variant> order(arguments.operands, band.first_row + row_of(column), head_of(column));
      float sink = 0;
      if constexpr (Variant::kSinks) sink = arguments.sinks[head_of(column)] * kLog2E;
      softmax.finish(i, sink, [&](unsigned offset, std::uint32_t pair) {
        const unsigned eight = first_block * kBlockSide + offset, own = lane % 4 * 2;
        const bool is_padding = Variant::kHeadDim % kBlockSide != 0 && eight + own >= Variant::kHeadDim;
        // With more than 32 rows, eight columns lie together in either order. Only sliced heads come here with fewer.
        constexpr bool kInEights = Variant::kHeadDim % 8 == 0 && !Variant::layout().is_sliced();
        const unsigned index = kInEights ? own + order.index(eight) : order.index(eight + own);
        if (exists && !is_padding) *reinterpret_cast<std::uint32_t*>(output + index) = pair;
      });
    }
  }

  __device__ int row_of(unsigned column) const { return min(static_cast<int>(column / kBundleHeads), band.rows - 1); }
  __device__ int head_of(unsigned column) const {
    return heads.first_head() + min(static_cast<int>(column % kBundleHeads), heads.heads() - 1);
  }
};

}  // namespace everkernel::detail
