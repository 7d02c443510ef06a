#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "kernels/gemm/layout.hpp"
#include "kernels/gemm/pack.hpp"
#include "kernels/gemm/pack_groups.hpp"
#include "tests/support/executors.hpp"
#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

using enum DataType;
using enum Quantization;

const std::array<PackedMatrix, 6> kShapes{{{{}, 21, 200, bf16, false, int4, 128},
                                           {{}, 48, 192, fp16, true, int4, 64},
                                           {{}, 16, 8, bf16, true, int4, 32},
                                           {{}, 500, 1056, fp16, false, int4, 32},
                                           {{}, 21, 200, bf16, false, fp8},
                                           {{}, 48, 384, fp16, true, fp8}}};

struct Packed {
  detail::PackedLayout layout;
  DataType type;
  std::vector<std::uint8_t> bytes;

  [[nodiscard]] double at(int row, int column) const {
    return type == bf16 ? detail::weight_at<Bf16>(layout, bytes.data(), row, column)
                        : detail::weight_at<Fp16>(layout, bytes.data(), row, column);
  }
};

// In two tasks, the later rows first, which parts rows that share their bytes.
Packed packed(Runtime& runtime, PackedMatrix matrix, const Values& values, DataType source_type = fp32) {
  const Guarded source(runtime, values, source_type);
  Guarded memory(runtime, packed_bytes(matrix) / 2, bf16);
  matrix.data = memory.bytes();
  const int split = matrix.rows / 3;
  const std::size_t split_bytes = size_of(source_type) * split * matrix.columns;
  const std::array tasks{pack(matrix, {source.bytes().slice(split_bytes), source_type}, split),
                         pack(matrix, {source.bytes().slice(0, split_bytes), source_type})};
  runtime.prepare(tasks);
  for (const Task& task : tasks) runtime.submit(task).wait();
  memory.read();
  return {detail::layout_of(matrix), matrix.type, runtime.download(matrix.data.as<std::uint8_t>())};
}

// Bell-shaped like real weights, with another size in each row.
Values weights_for(const PackedMatrix& matrix, DataType type) {
  std::mt19937 engine(matrix.rows);
  const std::size_t count = static_cast<std::size_t>(matrix.rows) * matrix.columns;
  const Values parts = random_values(engine, 3 * count, 0.02);
  Values values(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t size = 1 + i / matrix.columns % 7;
    values[i] = rounded((parts[i] + parts[count + i] + parts[2 * count + i]) * static_cast<double>(size), type);
  }
  return values;
}

// The squared error of the usual quantiser, whose codes span the group's range.
double plain_int4_error(std::span<const double> group) {
  const double low = std::min(std::ranges::min(group), 0.0), step = (std::max(std::ranges::max(group), 0.0) - low) / 15;
  const double zero = std::round(-low / step);
  double error = 0;
  for (const double value : group) {
    error += std::pow(std::clamp(std::round(value / step), -zero, 15 - zero) * step - value, 2);
  }
  return error;
}

// One compile for all.
void prepare(Runtime& runtime) {
  const auto memory = runtime.allocate<float>(1024);
  const std::array tasks{pack({memory, 1, 8, bf16, false, int4}, memory.slice(0, 8)),
                         pack({memory, 1, 8, bf16, false, fp8}, memory.slice(0, 8))};
  runtime.prepare(tasks);
}

EVERKERNEL_SUITE(QuantizingPack);

TEST_P(QuantizingPack, Int4ErrsLessThanCodesThatSpanTheRange) {
  Runtime runtime = make_runtime();
  prepare(runtime);
  for (const PackedMatrix& shape : std::span(kShapes).first(4)) {
    const Values values = weights_for(shape, shape.type);
    const Packed matrix = packed(runtime, shape, values, shape.type);
    double ours = 0, plain = 0;
    for (int row = 0; row < shape.rows; ++row) {
      for (int first = 0; first < shape.columns; first += shape.group) {
        const std::span<const double> group(&values[row * shape.columns + first],
                                            std::min(shape.group, shape.columns - first));
        double error = 0;
        for (std::size_t i = 0; i < group.size(); ++i) error += std::pow(matrix.at(row, first + i) - group[i], 2);
        // The scale is rounded to 16 bits, which the plain one is not.
        ASSERT_LE(error, 1.25 * plain_int4_error(group)) << row << ' ' << first;
        ours += error;
        plain += plain_int4_error(group);
      }
    }
    EXPECT_LT(ours, 0.95 * plain) << shape.columns;
  }
}

TEST_P(QuantizingPack, Fp8KeepsFourBitsOfEachWeight) {
  Runtime runtime = make_runtime();
  prepare(runtime);
  for (const PackedMatrix& shape : std::span(kShapes).last(2)) {
    const Values values = weights_for(shape, fp32);
    const Packed matrix = packed(runtime, shape, values);
    for (std::size_t i = 0; i < values.size(); ++i) {
      // No weight reaches 0.42, so the steps between subnormal codes are below 0.42 / 448 / 512.
      ASSERT_NEAR(matrix.at(i / shape.columns, i % shape.columns), values[i], std::abs(values[i]) / 16 + 1e-6) << i;
    }
  }
}

TEST_P(QuantizingPack, PadsWithZerosAndGivesTheSameBitsOnEveryExecutor) {
  Runtime runtime = make_runtime();
  Runtime one_thread({.device = Device::cpu, .sms = 1});
  prepare(runtime);
  for (const PackedMatrix& shape : kShapes) {
    const Values values = weights_for(shape, fp32);
    const Packed matrix = packed(runtime, shape, values);
    EXPECT_TRUE(matrix.bytes == packed(one_thread, shape, values).bytes) << shape.columns;
    for (int column = shape.columns; column < matrix.layout.padded_columns(); ++column) {
      ASSERT_EQ(matrix.at(shape.rows - 1, column), 0) << column;
    }
  }
}

TEST_P(QuantizingPack, TakesGroupsOfOneSignOrOfNothingAndDoesNotHideDamage) {
  Runtime runtime = make_runtime();
  prepare(runtime);
  const std::array rows{0.0, 3.0, -3.0, 1e-36, 1e-9, 1000.0, std::nan(""), std::numeric_limits<double>::infinity()};
  Values values;
  for (const double value : rows) values.insert(values.end(), 32, value);
  for (const Quantization kind : {int4, fp8}) {
    for (const DataType type : {bf16, fp16}) {
      const Packed matrix = packed(runtime, {{}, rows.size(), 32, type, false, kind}, values);
      EXPECT_EQ(matrix.at(0, 5), 0);
      for (int row = 1; row < 6; ++row) EXPECT_NEAR(matrix.at(row, 5), rows[row], std::abs(rows[row]) / 256 + 1e-8);
      for (int row = 6; row < 8; ++row) EXPECT_TRUE(std::isnan(matrix.at(row, 5)));
    }
  }
}

TEST_P(QuantizingPack, Mxfp4TakesTheNearestCodeOfTheSmallestScaleThatClipsNothing) {
  Runtime runtime = make_runtime();
  const PackedMatrix shape{{}, 48, 200, bf16, true, mxfp4};
  Values values = weights_for(shape, fp32);
  values.back() = std::nan("");
  const Packed matrix = packed(runtime, shape, values);
  EXPECT_EQ(matrix.bytes.size(), 48 * 256 / 32 * 17);
  EXPECT_TRUE(std::isnan(matrix.at(47, 199)));
  EXPECT_EQ(matrix.at(0, 255), 0);
  const auto size = [](double value) { return std::abs(value); };
  for (int i = 0; i < 47 * 200; ++i) {
    const int first = i % 200 / 32 * 32;
    const auto group = std::span(values).subspan(i - i % 200 + first, std::min(32, 200 - first));
    const double scale = std::exp2(std::ceil(std::log2(size(std::ranges::max(group, {}, size)) / 6)));
    const auto miss = [&](double code) { return std::abs(code * scale - size(values[i])); };
    const double nearest = std::ranges::min(std::array{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}, {}, miss);
    ASSERT_EQ(matrix.at(i / 200, i % 200), std::copysign(nearest * scale, values[i])) << i;
  }
}

TEST_P(QuantizingPack, Nvfp4GivesEachBlockTheNearestScaleAndEachWeightTheNearestCode) {
  Runtime runtime = make_runtime();
  const PackedMatrix shape{{}, 48, 200, bf16, true, nvfp4};
  Values values = weights_for(shape, fp32);
  std::fill_n(values.begin(), 16, 0.0);
  values.back() = std::nan("");
  const Packed matrix = packed(runtime, shape, values);
  EXPECT_EQ(matrix.bytes.size(), 48 * 2 * (64 + 8 + 4));
  EXPECT_TRUE(std::isnan(matrix.at(47, 199)));
  EXPECT_EQ(matrix.at(0, 255), 0);
  const auto size = [](double value) { return std::abs(value); };
  for (int i = 0; i < 47 * 200; ++i) {
    const auto largest_of = [&](int columns) {
      const int first = i % 200 / columns * columns;
      const auto run = std::span(values).subspan(i - i % 200 + first, std::min(columns, 200 - first));
      return size(std::ranges::max(run, {}, size));
    };
    const double scale = largest_of(128) / (6 * 448);
    const double step = scale * detail::e4m3_value(detail::e4m3_code(static_cast<float>(largest_of(16) / 6 / scale)));
    const auto miss = [&](double code) { return std::abs(code * step - size(values[i])); };
    const double nearest = std::ranges::min(std::array{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}, {}, miss);
    ASSERT_NEAR(matrix.at(i / 200, i % 200), std::copysign(nearest * step, values[i]), 2e-6 * step) << i;
  }
}

TEST(WeightFormats, AreNamedInTheOrderOfTheirKindsAndAnUnknownOneIsRefused) {
  EXPECT_THAT(quantization_names(), ::testing::ElementsAre("none", "int4", "fp8", "mxfp4", "nvfp4"));
  const auto unknown = static_cast<Quantization>(quantization_names().size());
  EXPECT_THAT([&] { packed_bytes({.rows = 16, .columns = 128, .quantization = unknown}); },
              refuses<InvalidArgument>("PackedMatrix::quantization is 5, which is no format"));
  EXPECT_THAT([&] { detail::visit_format(unknown, [](auto) {}); }, refuses<InvalidArgument>("no format"));
}

TEST(E4m3, RoundsToTheNearestCodeWithTiesToEven) {
  for (int code = 0; code < 0x7E; ++code) {
    const float value = detail::e4m3_value(code), middle = (value + detail::e4m3_value(code + 1)) / 2;
    EXPECT_EQ(detail::e4m3_code(value), code);
    EXPECT_EQ(detail::e4m3_code(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(detail::e4m3_code(middle), code + code % 2);
    EXPECT_EQ(detail::e4m3_code(-std::nextafter(middle, 1000.0F)), 0x80 + code + 1);
  }
  EXPECT_EQ(detail::e4m3_code(448.001F), 0x7E);
}

TEST(PackKernels, CompileWithoutSpillsOrAStack) {
  Runtime runtime = compiling_runtime(80);
  const auto memory = runtime.allocate<float>(1024);
  const PackedMatrix matrix{memory, 1, 8, bf16, false, int4};
  const Span<float> row = memory.slice(0, 8);
  runtime.prepare(std::array{
      pack(matrix, row), pack({memory, 1, 8, bf16, false, fp8}, row), pack({memory, 1, 8}, row),
      pack({memory, 1, 8, bf16, false, mxfp4}, row), pack({memory, 1, 8, bf16, false, nvfp4}, row),
      detail::pack_rows(matrix, {.values = row, .rows = 1, .scales = row, .zeros = row.as<std::uint8_t>()}, 0)});
  EXPECT_EQ(runtime.kernel_report().spill_bytes, 0);
  EXPECT_EQ(runtime.kernel_report().stack_bytes, 0);
}

}  // namespace
}  // namespace everkernel::test
