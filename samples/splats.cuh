// The four task types of a Gaussian-splatting frame. The host includes this file too.
#pragma once

#include <everkernel/for_each.hpp>

// NVRTC is given both files as one text.
#ifndef __CUDACC__
#include "splats_math.cuh"
#endif

// The first three types have one `run` for both executors. Where an item is much work, a batch of one is quickest.
struct Project {
  struct Arguments {
    Camera camera;
    everkernel::In<Gaussian> gaussians;
    everkernel::Out<Splat> splats;
    everkernel::Out<Footprint> footprints;
    everkernel::Out<std::uint32_t> areas;
  };

  static EVERKERNEL_PORTABLE void run(const Arguments& on, everkernel::Tile tile) {
    const auto read = [&](std::size_t i) { return on.gaussians[i]; };
    everkernel::for_each_item<1>(tile, on.gaussians.size(), read, [&](std::size_t i, const Gaussian& gaussian) {
      Splat splat{};
      Footprint footprint{};
      project(gaussian, on.camera, splat, footprint);
      on.splats[i] = splat;
      on.footprints[i] = footprint;
      on.areas[i] = footprint.columns * footprint.rows;
    });
  }
};

struct ListPairs {
  struct Arguments {
    everkernel::In<Splat> splats;
    everkernel::In<Footprint> footprints;
    everkernel::In<std::uint64_t> first_pairs;
    everkernel::Out<std::uint64_t> keys;
    everkernel::Out<std::uint32_t> owners;
  };

  static EVERKERNEL_PORTABLE void run(const Arguments& on, everkernel::Tile tile) {
    const auto read = [&](std::size_t i) { return Reach{on.footprints[i], on.splats[i].depth, on.first_pairs[i]}; };
    everkernel::for_each_item<1>(tile, on.splats.size(), read, [&](std::size_t i, const Reach& reach) {
      list_pairs(i, reach, on.keys.data(), on.owners.data(), on.keys.size());
    });
  }
};

struct FindBounds {
  struct Arguments {
    everkernel::In<std::uint64_t> keys;
    everkernel::In<std::uint64_t> pairs;
    everkernel::Out<std::uint32_t> bounds;
  };

  static EVERKERNEL_PORTABLE void run(const Arguments& on, everkernel::Tile tile) {
    const std::size_t pairs = on.pairs[0] < on.keys.size() ? on.pairs[0] : on.keys.size();
    const auto read = [&](std::size_t i) { return patches_beginning_at(i, on.keys.data(), pairs); };
    everkernel::for_each_item<4>(tile, pairs + 1, read,
                                 [&](std::size_t i, Patches patches) { set_bounds(i, patches, on.bounds.data()); });
  }
};

/// Each tile is a patch.
struct Blend {
  static_assert(kPatchPixels == everkernel::kBlockThreads);

  struct Arguments {
    everkernel::In<Splat> splats;
    everkernel::In<std::uint32_t> owners;
    everkernel::In<std::uint32_t> bounds;
    everkernel::Out<Colour> picture;
  };

  struct Shared {
    Splat batch[kPatchPixels];
  };

#ifdef __CUDACC__
  static __device__ void run(const Arguments& on, everkernel::Tile tile, Shared& shared) {
    blend_patch(tile.index, on.splats.data(), on.owners.data(), on.bounds.data(), on.picture.data(), shared.batch);
  }
#else
  static void run(const Arguments& on, everkernel::Tile tile) {
    for (int thread = 0; thread < kPatchPixels; ++thread) {
      const int place = place_of(tile.index, thread);
      Pixel pixel(place % kWidth, place / kWidth);
      for (auto pair = on.bounds[tile.index]; pair < on.bounds[tile.index + 1] && !pixel.is_opaque(); ++pair) {
        pixel.add(on.splats[on.owners[pair]]);
      }
      on.picture[place] = pixel.colour();
    }
  }
#endif
};
