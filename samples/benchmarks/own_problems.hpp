// What own_tasks.cpp and its peer own_kernels.cu both compute, and the checks of their results. nvcc reads it as C++17.
#pragma once

#include <cstdint>
#include <random>
#include <stdexcept>
#include <vector>

/// y += 3 x over 2^bits floats; or y = x[places] for a quarter as many, from a 64th as many.
struct MapProblem {
  MapProblem(int bits, bool gathers) : x(std::size_t{1} << (gathers ? bits - 6 : bits)) {
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i % 1021);
    places.resize(gathers ? 16 * x.size() : 0);
    std::minstd_rand random;
    for (std::uint32_t& place : places) place = random() % x.size();
  }

  [[nodiscard]] std::size_t items() const { return places.empty() ? x.size() : places.size(); }

  /// After one run from zeros.
  void check(const std::vector<float>& y) const {
    for (std::size_t i = 0; i < items(); ++i) {
      if (!(y[i] == (places.empty() ? 3 * x[i] : x[places[i]]))) throw std::runtime_error("An item is wrong.");
    }
  }

  std::vector<float> x;
  std::vector<std::uint32_t> places;
};

/// A search from the corner of a square mesh, which has many small levels.
struct SearchProblem {
  explicit SearchProblem(std::uint32_t mesh_side) : side(mesh_side) {
    for (std::uint32_t vertex = 0; vertex < vertices(); ++vertex) {
      const std::uint32_t x = vertex % side;
      const std::uint32_t y = vertex / side;
      neighbours.insert(neighbours.end(), {x > 0 ? vertex - 1 : vertex, x + 1 < side ? vertex + 1 : vertex,
                                           y > 0 ? vertex - side : vertex, y + 1 < side ? vertex + side : vertex});
    }
  }

  [[nodiscard]] std::uint32_t vertices() const { return side * side; }
  [[nodiscard]] std::uint32_t levels() const { return 2 * side - 1; }

  void check(const std::vector<int>& found) const {
    for (std::uint32_t vertex = 0; vertex < vertices(); ++vertex) {
      if (found[vertex] != static_cast<int>(vertex % side + vertex / side))
        throw std::runtime_error("A level is wrong.");
    }
  }

  std::uint32_t side;
  std::vector<std::uint32_t> neighbours;  // Four for each vertex. At an edge, the vertex itself.
};

inline constexpr int kMapBits = 28;
inline constexpr std::uint32_t kMeshSide = 141;
/// Maps that are queued for one timing, and timings for a median.
inline constexpr int kQueuedMaps = 4;
inline constexpr int kOwnTrials = 7;
