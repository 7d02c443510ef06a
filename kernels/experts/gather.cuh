// Puts the pairs' inputs into their sorted order, so that a group's can stream through the ring. A warp takes 8 pairs
// over some pieces of columns at a time.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/experts/arguments.hpp>

namespace everkernel::detail {

struct GatherPairs {
  using Arguments = GatherArguments;
  static constexpr bool kCompiledApart = true;
  static constexpr int kPieces = 8;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile) {
    const Groups<const std::int32_t> groups{arguments.groups.data(), arguments.shape.pairs()};
    const unsigned places = groups.sorted_count(), lane = tile.thread % 32;
    const unsigned parts = ceil_div(arguments.padded_columns, kPieces * kTiledColumns);
    const unsigned items = (places + 7) / 8 * parts, stride = tile.count * kComputeWarps;
    const auto place_of = [&](unsigned item) { return item / parts * 8 + lane % 8; };
    // The last pair fills its block.
    const auto pair_of = [&](unsigned item) { return groups.sorted_pairs()[min(place_of(item), places - 1)]; };
    unsigned item = tile.index + tile.thread / 32 * tile.count;
    if (item >= items) return;
    int pair = pair_of(item);
#pragma unroll 1
    for (; item < items; item += stride) {
      const int first = item % parts * kPieces * kTiledColumns + lane / 8 * 8;
      const std::uint16_t* from =
          arguments.input.as<const std::uint16_t>() + first +
          input_of(pair, arguments.shape.choices, arguments.columns, arguments.input_per_choice);
      uint4 words[kPieces] = {};
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        load_past_l1(words[i], reinterpret_cast<const uint4*>(from + i * kTiledColumns),
                     first + i * kTiledColumns < arguments.columns);
      }
      pair = pair_of(item + stride);
      std::uint16_t* to = arguments.tiled.as<std::uint16_t>() + square_index(place_of(item), first, groups.pairs);
      const std::size_t pitch = square_index(0, kTiledColumns, groups.pairs);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (first + i * kTiledColumns < arguments.padded_columns) *reinterpret_cast<uint4*>(to + i * pitch) = words[i];
      }
    }
  }
};

}  // namespace everkernel::detail
