// For comparing a task's numbers with a double-precision reference.
#pragma once

#include <everkernel/gemm.hpp>
#include <everkernel/runtime.hpp>

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace everkernel::test {

using Values = std::vector<double>;

double rounded(double value, DataType type);

/// The most that rounding to `type` changes a normal number by, relative to its size.
double roundoff(DataType type);

/// Uniform between -limit and limit, and exact in `type`.
Values random_values(std::mt19937& engine, std::size_t count, double limit, DataType type = DataType::fp32);

/// What one element of an output must be. By default it must not have been written.
struct Expected {
  double value = 0;
  double tolerance = -1;
};

/// A NaN passes only as the poison of an element that must not have been written.
::testing::AssertionResult matches(const Values& actual, const std::vector<Expected>& expected);

/// Device memory between guard bytes, aligned to `alignment` and no better. Guards and elements without a value hold a
/// poison that is NaN in every type, so a stray read shows as well as a stray write.
class Guarded {
 public:
  Guarded(const Runtime& runtime, std::size_t count, DataType type = DataType::fp32, std::size_t alignment = 16);
  Guarded(const Runtime& runtime, const Values& values, DataType type = DataType::fp32);

  [[nodiscard]] Span<void> bytes() const { return inside_; }
  [[nodiscard]] Span<float> floats() const { return inside_.as<float>(); }
  [[nodiscard]] Numbers<const void> input() const { return {inside_, type_}; }
  [[nodiscard]] Numbers<void> output() const { return {inside_, type_}; }

  void poison();
  void write(const Values& values);
  /// Also fails the test if a guard byte has changed.
  Values read();

 private:
  Runtime runtime_;
  DataType type_;
  std::size_t guard_bytes_;
  Buffer<std::uint8_t> memory_;
  Span<void> inside_;
};

}  // namespace everkernel::test
