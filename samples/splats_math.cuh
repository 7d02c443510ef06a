// The arithmetic of a Gaussian-splatting frame, for tasks, ordinary kernels and the host alike. nvcc reads it as C++17.
#pragma once

#include <everkernel/portable.hpp>

#ifndef __CUDACC__
#include <cmath>
#include <cstring>
#endif

// A block draws a patch of the picture, with one pixel for each thread.
inline constexpr int kPatchWidth = 24;
inline constexpr int kPatchHeight = 16;
inline constexpr int kPatchPixels = kPatchWidth * kPatchHeight;
inline constexpr int kColumns = 80;
inline constexpr int kRows = 68;
inline constexpr int kPatches = kColumns * kRows;
inline constexpr int kWidth = kColumns * kPatchWidth;
inline constexpr int kHeight = kRows * kPatchHeight;
inline constexpr float kFocalLength = 0.73F * kWidth;
// A splat ends where it covers less than this of a pixel.
inline constexpr float kFaintest = 1.0F / 255;

struct Vector {
  float x, y, z;

  EVERKERNEL_PORTABLE float dot(const Vector& other) const { return x * other.x + y * other.y + z * other.z; }
  EVERKERNEL_PORTABLE Vector minus(float times, const Vector& other) const {
    return {x - times * other.x, y - times * other.y, z - times * other.z};
  }
};

struct alignas(4) Colour {
  std::uint8_t red, green, blue;
};

/// Its covariance is the sum of each axis's outer product with itself.
struct alignas(16) Gaussian {
  Vector centre;
  Vector axes[3];
  float opacity;
  Colour colour;
};

struct Camera {
  Vector eye, right, down, ahead;
};

/// A Gaussian on the screen. At (dx, dy) from its centre it covers opacity * 2^(xx dx^2 + xy dx dy + yy dy^2).
struct alignas(16) Splat {
  float x, y, xx, xy, yy, opacity, depth;
  Colour colour;
};

/// The patches that a splat reaches.
struct alignas(4) Footprint {
  std::uint8_t left, top, columns, rows;
};

/// The first patch that lies beyond `pixel`, or around it if `past` is 0.
EVERKERNEL_PORTABLE std::uint8_t patch_at(float pixel, int past, int size, int patches) {
  return static_cast<std::uint8_t>(fminf(fmaxf(floorf(pixel / size) + past, 0), patches));
}

/// Leaves both outputs as they are if the Gaussian is out of sight.
EVERKERNEL_PORTABLE void project(const Gaussian& gaussian, const Camera& camera, Splat& splat, Footprint& footprint) {
  const Vector seen = gaussian.centre.minus(1, camera.eye);
  const float depth = seen.dot(camera.ahead);
  if (depth < 0.5F || gaussian.opacity <= kFaintest) return;
  const float u = seen.dot(camera.right) / depth;
  const float v = seen.dot(camera.down) / depth;
  // Far to the side, the linear approximation below would smear it over the whole picture.
  if (fabsf(u) * kFocalLength > 0.65F * kWidth || fabsf(v) * kFocalLength > 0.65F * kHeight) return;

  // The covariance on the screen. It starts with a blur of about a pixel.
  float xx = 0.3F, xy = 0, yy = 0.3F;
  for (const Vector& axis : gaussian.axes) {
    const float across = axis.dot(camera.right.minus(u, camera.ahead)) * (kFocalLength / depth);
    const float along = axis.dot(camera.down.minus(v, camera.ahead)) * (kFocalLength / depth);
    xx += across * across;
    xy += across * along;
    yy += along * along;
  }
  const float scale = -0.5F * 1.442695F / (xx * yy - xy * xy);  // That number is log2(e).
  const float x = 0.5F * kWidth + u * kFocalLength;
  const float y = 0.5F * kHeight + v * kFocalLength;
  splat = {x, y, scale * yy, -2 * scale * xy, scale * xx, gaussian.opacity, depth, gaussian.colour};

  const float reach = 2 * logf(gaussian.opacity / kFaintest);
  footprint.left = patch_at(x - sqrtf(reach * xx), 0, kPatchWidth, kColumns);
  footprint.top = patch_at(y - sqrtf(reach * yy), 0, kPatchHeight, kRows);
  footprint.columns = patch_at(x + sqrtf(reach * xx), 1, kPatchWidth, kColumns) - footprint.left;
  footprint.rows = patch_at(y + sqrtf(reach * yy), 1, kPatchHeight, kRows) - footprint.top;
}

/// What it takes to list a splat's pairs.
struct Reach {
  Footprint footprint;
  float depth;
  std::uint64_t first_pair;
};

/// Lists each pair of a splat and a patch that it reaches. The key sorts by patch, and then by depth.
EVERKERNEL_PORTABLE void list_pairs(std::uint32_t splat, const Reach& reach, std::uint64_t* keys, std::uint32_t* owners,
                                    std::size_t room) {
  std::uint32_t depth = 0;  // Positive floats are in the order of their bits.
  memcpy(&depth, &reach.depth, sizeof(depth));
  const auto [left, top, columns, rows] = reach.footprint;
  std::uint64_t pair = reach.first_pair;
  for (int row = top; row < top + rows; ++row) {
    for (int column = left; column < left + columns && pair < room; ++column) {
      keys[pair] = static_cast<std::uint64_t>(row * kColumns + column) << 32 | depth;
      owners[pair++] = splat;
    }
  }
}

struct Patches {
  std::uint32_t first, last;
};

/// Those whose pairs begin at place i of the sorted keys, which may be their end. One past the last patch counts too.
EVERKERNEL_PORTABLE Patches patches_beginning_at(std::size_t i, const std::uint64_t* keys, std::size_t pairs) {
  return {i > 0 ? static_cast<std::uint32_t>(keys[i - 1] >> 32) + 1 : 0,
          i < pairs ? static_cast<std::uint32_t>(keys[i] >> 32) : kPatches};
}

EVERKERNEL_PORTABLE void set_bounds(std::size_t i, Patches patches, std::uint32_t* bounds) {
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Most often it has no turn at all.
#endif
  for (std::uint32_t patch = patches.first; patch <= patches.last; ++patch) bounds[patch] = i;
}

/// The bits that a key uses.
inline constexpr int kKeyBits = 32 + 13;
static_assert(kPatches <= 1 << (kKeyBits - 32));

/// Takes splats from front to back.
struct Pixel {
  float x, y;
  float red = 0, green = 0, blue = 0;
  float clear = 1;  ///< How much of what lies behind still shows.

  EVERKERNEL_PORTABLE Pixel(int column, int row) : x(column), y(row) {}

  EVERKERNEL_PORTABLE bool is_opaque() const { return clear < 1e-4F; }

  EVERKERNEL_PORTABLE void add(const Splat& splat) {
    const float dx = x - splat.x;
    const float dy = y - splat.y;
    const float cover = splat.opacity * exp2f(dx * (splat.xx * dx + splat.xy * dy) + splat.yy * dy * dy);
    if (cover < kFaintest) return;
    red += clear * cover * splat.colour.red;
    green += clear * cover * splat.colour.green;
    blue += clear * cover * splat.colour.blue;
    clear -= clear * cover;
  }

  EVERKERNEL_PORTABLE Colour colour() const {
    return {static_cast<std::uint8_t>(red), static_cast<std::uint8_t>(green), static_cast<std::uint8_t>(blue)};
  }
};

/// Where in the picture a patch's pixel lies.
EVERKERNEL_PORTABLE int place_of(int patch, int pixel) {
  return (patch / kColumns * kPatchHeight + pixel / kPatchWidth) * kWidth + patch % kColumns * kPatchWidth +
         pixel % kPatchWidth;
}

#ifdef __CUDACC__
/// A whole block calls it. Patch i has the pairs from bounds[i] up to bounds[i + 1]. `batch` is in shared memory.
__device__ __forceinline__ void blend_patch(int patch, const Splat* splats, const std::uint32_t* owners,
                                            const std::uint32_t* bounds, Colour* picture, Splat* batch) {
  const int place = place_of(patch, threadIdx.x);
  Pixel pixel(place % kWidth, place / kWidth);
  const std::uint32_t end = bounds[patch + 1];
  for (std::uint32_t first = bounds[patch]; first < end; first += kPatchPixels) {
    // Each thread fetches one splat for all.
    const std::uint32_t size = min(end - first, std::uint32_t{kPatchPixels});
    if (threadIdx.x < size) batch[threadIdx.x] = splats[owners[first + threadIdx.x]];
    __syncthreads();
    if (!pixel.is_opaque()) {
#pragma unroll 8
      for (std::uint32_t i = 0; i < size; ++i) pixel.add(batch[i]);
    }
    if (__syncthreads_and(pixel.is_opaque())) break;
  }
  picture[place] = pixel.colour();
}
#endif
