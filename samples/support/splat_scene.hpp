// What the splats sample and its peer both draw, and the check of their pictures. nvcc reads it as C++17.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <random>
#include <vector>

#include "../splats_math.cuh"

/// Six dense clouds, each of its own hue, in a thin haze. So some patches have far more work than others.
inline std::vector<Gaussian> make_scene(std::size_t count) {
  constexpr std::array<Vector, 6> kClouds{
      {{0, 0, 0}, {1.8F, 0.6F, 0.5F}, {-1.5F, -0.8F, 1}, {0.4F, 1.1F, -1.9F}, {-1.1F, 0.7F, -1.2F}, {1, -1, 1.7F}}};
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::uniform_real_distribution<float> uniform;
  const auto scattered = [&](float by) {
    return Vector{by * normal(random), by * normal(random), by * normal(random)};
  };
  const auto within = [&](float size) { return size * (uniform(random) - 0.5F); };

  std::vector<Gaussian> scene(count);
  for (std::size_t i = 0; i < count; ++i) {
    const bool in_cloud = uniform(random) < 0.6F;
    const float size = 0.3F / std::cbrt(static_cast<float>(count)) * std::exp(0.5F * normal(random));
    const float hue = in_cloud ? static_cast<float>(i % kClouds.size()) + within(0.8F) : within(7);
    const float light = (in_cloud ? 127 : 60) * (0.6F + 0.4F * uniform(random));
    const auto channel = [&](float phase) { return static_cast<std::uint8_t>(light * (1 + std::cos(hue + phase))); };
    Gaussian& gaussian = scene[i];
    gaussian.centre =
        in_cloud ? kClouds[i % kClouds.size()].minus(1, scattered(0.25F)) : Vector{within(8), within(5), within(8)};
    for (Vector& axis : gaussian.axes) axis = scattered(size);
    gaussian.opacity = 0.03F + 0.5F * std::pow(uniform(random), 2.0F);
    gaussian.colour = {channel(0), channel(2.1F), channel(4.2F)};
  }
  return scene;
}

inline Camera circling(int degrees) {
  const float angle = static_cast<float>(degrees) * std::acos(-1.0F) / 180;
  const Vector ahead{std::sin(angle), 0, std::cos(angle)};
  return {Vector{}.minus(6, ahead), {ahead.z, 0, -ahead.x}, {0, 1, 0}, ahead};
}

/// Blends all splats into a sample of the pixels, without patches, and compares.
inline bool is_picture_of(const std::vector<Colour>& picture, std::vector<Splat> splats) {
  std::stable_sort(splats.begin(), splats.end(), [](const Splat& a, const Splat& b) { return a.depth < b.depth; });
  for (int place = 0; place < kWidth * kHeight; place += 4099) {
    Pixel pixel(place % kWidth, place / kWidth);
    for (const Splat& splat : splats) pixel.add(splat);
    const Colour wanted = pixel.colour();
    const Colour got = picture[place];
    const int error = std::max(
        {std::abs(got.red - wanted.red), std::abs(got.green - wanted.green), std::abs(got.blue - wanted.blue)});
    // Rounding may carry a channel to the next level, and a splat across kFaintest.
    if (error > 2) return false;
  }
  return true;
}

/// Timings for a median, on a GPU.
inline constexpr int kFrameTrials = 15;
