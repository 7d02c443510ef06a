// Two task types of a user's: one projects and culls points, and one blends them from back to front.
#pragma once

#include <everkernel/tile.hpp>

inline constexpr int kWidth = 720;
inline constexpr int kHeight = 480;
// Each tile of Draw is a patch of the picture, with one pixel per thread.
inline constexpr int kPatchWidth = 24;
inline constexpr int kPatchHeight = everkernel::kBlockThreads / kPatchWidth;
inline constexpr int kPatches = kWidth / kPatchWidth * (kHeight / kPatchHeight);
inline constexpr int kRadius = 2;

struct Colour {
  std::uint8_t red, green, blue;
};

struct alignas(16) Point {
  float x, y, z;
  Colour colour;
};

// A point on the screen. It is the value that travels with its depth through the sort.
struct alignas(8) Splat {
  std::int16_t x, y;
  Colour colour;
};

struct CullArguments {
  everkernel::In<Point> points;
  everkernel::Out<float> depths;
  everkernel::Out<Splat> splats;
  everkernel::Out<std::uint32_t> visible;
  everkernel::Out<std::uint32_t> visible_per_tile;
};

struct DrawArguments {
  everkernel::In<Splat> splats;
  everkernel::In<std::uint32_t> visible;
  everkernel::Out<Colour> picture;
};

// The camera sits at the origin and looks along z. Returns whether it sees the point.
EVERKERNEL_PORTABLE bool project(const Point& point, Splat& splat) {
  if (point.z < 0.1F) return false;
  const float x = 0.5F * kWidth + point.x / point.z * kHeight;
  const float y = 0.5F * kHeight - point.y / point.z * kHeight;
  if (x < 0 || x >= kWidth || y < 0 || y >= kHeight) return false;
  splat = {static_cast<std::int16_t>(x), static_cast<std::int16_t>(y), point.colour};
  return true;
}

struct Patch {
  int left;
  int top;

  EVERKERNEL_PORTABLE explicit Patch(int index)
      : left(index % (kWidth / kPatchWidth) * kPatchWidth), top(index / (kWidth / kPatchWidth) * kPatchHeight) {}

  EVERKERNEL_PORTABLE bool touches(const Splat& splat) const {
    return splat.x + kRadius >= left && splat.x - kRadius < left + kPatchWidth && splat.y + kRadius >= top &&
           splat.y - kRadius < top + kPatchHeight;
  }
};

// Paints a translucent disc over the pixel, which is why the order matters.
EVERKERNEL_PORTABLE void blend(Colour& pixel, int x, int y, const Splat& splat) {
  const int squared = (x - splat.x) * (x - splat.x) + (y - splat.y) * (y - splat.y);
  if (squared > kRadius * kRadius) return;
  const int cover = 160 - 32 * squared;
  pixel.red = (pixel.red * (256 - cover) + splat.colour.red * cover) / 256;
  pixel.green = (pixel.green * (256 - cover) + splat.colour.green * cover) / 256;
  pixel.blue = (pixel.blue * (256 - cover) + splat.colour.blue * cover) / 256;
}

#ifdef __CUDACC__
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

using Scan = cub::BlockScan<std::uint32_t, everkernel::kBlockThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// A grid task. The survivors keep their order, so that every frame has the same bits.
struct Cull {
  using Arguments = CullArguments;
  using Shared = Scan::TempStorage;

  static __device__ void run(const Arguments& arguments, everkernel::Tile tile, Shared& shared) {
    const auto [begin, end] = tile.share(arguments.points.size());
    Splat splat;
    std::uint32_t mine = 0;
    std::uint32_t before = 0;
    std::uint32_t total = 0;
    for (std::size_t i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads) {
      mine += project(arguments.points[i], splat);
    }
    Scan(shared).ExclusiveSum(mine, before, total);
    if (threadIdx.x == 0) arguments.visible_per_tile[tile.index] = total;
    cooperative_groups::this_grid().sync();

    std::uint32_t next = 0;
    for (std::uint32_t earlier = 0; earlier < tile.index; ++earlier) next += arguments.visible_per_tile[earlier];
    for (std::size_t first = begin; first < end; first += everkernel::kBlockThreads) {
      const std::size_t i = first + threadIdx.x;
      const bool seen = i < end && project(arguments.points[i], splat);
      Scan(shared).ExclusiveSum(seen, before, total);
      if (seen) {
        arguments.depths[next + before] = arguments.points[i].z;
        arguments.splats[next + before] = splat;
      }
      next += total;
      __syncthreads();
    }
    if (tile.index + 1 == tile.count && threadIdx.x == 0) arguments.visible[0] = next;
  }
};

// A block task. The threads pick out the splats that touch the patch, then each blends them into its own pixel.
struct Draw {
  using Arguments = DrawArguments;
  static constexpr int kEach = 8;

  struct Shared {
    Scan::TempStorage scan;
    Splat touching[kEach * everkernel::kBlockThreads];
  };

  static __device__ void run(const Arguments& arguments, everkernel::Tile tile, Shared& shared) {
    const Patch patch(tile.index);
    const int x = patch.left + threadIdx.x % kPatchWidth;
    const int y = patch.top + threadIdx.x / kPatchWidth;
    const std::size_t visible = arguments.visible[0];
    Colour pixel{};
    for (std::size_t first = 0; first < visible; first += kEach * everkernel::kBlockThreads) {
      Splat splats[kEach];
      std::uint32_t mine = 0;
      for (int i = 0; i < kEach; ++i) {
        const std::size_t index = first + threadIdx.x * kEach + i;
        splats[i] = index < visible ? arguments.splats[index] : Splat{-kWidth};
        mine += patch.touches(splats[i]);
      }
      std::uint32_t next = 0;
      std::uint32_t total = 0;
      Scan(shared.scan).ExclusiveSum(mine, next, total);
      for (const Splat& splat : splats) {
        if (patch.touches(splat)) shared.touching[next++] = splat;
      }
      __syncthreads();
      for (std::uint32_t i = 0; i < total; ++i) blend(pixel, x, y, shared.touching[i]);
      __syncthreads();
    }
    arguments.picture[y * kWidth + x] = pixel;
  }
};
#else
#include <algorithm>
#include <span>

inline void cull_on_cpu(const CullArguments& arguments, everkernel::Tile /*tile*/) {
  std::uint32_t next = 0;
  for (std::size_t i = 0; i < arguments.points.size(); ++i) {
    if (project(arguments.points[i], arguments.splats[next])) arguments.depths[next++] = arguments.points[i].z;
  }
  arguments.visible[0] = next;
}

inline void draw_on_cpu(const DrawArguments& arguments, everkernel::Tile tile) {
  const Patch patch(static_cast<int>(tile.index));
  for (int y = patch.top; y < patch.top + kPatchHeight; ++y) {
    std::fill_n(&arguments.picture[y * kWidth + patch.left], kPatchWidth, Colour{});
  }
  for (const Splat& splat : std::span(arguments.splats.data(), arguments.visible[0])) {
    if (!patch.touches(splat)) continue;
    for (int y = std::max(patch.top, splat.y - kRadius); y < patch.top + kPatchHeight && y <= splat.y + kRadius; ++y) {
      for (int x = std::max(patch.left, splat.x - kRadius); x < patch.left + kPatchWidth && x <= splat.x + kRadius;
           ++x) {
        blend(arguments.picture[y * kWidth + x], x, y, splat);
      }
    }
  }
}
#endif
