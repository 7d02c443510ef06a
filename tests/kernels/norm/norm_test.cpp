#include "kernels/norm/norm.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/support/executors.hpp"
#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(NormTask);

constexpr float kEpsilon = 0.25F;

enum class Kind : std::uint8_t { copy, rms, layer };

struct Trial {
  Kind kind = Kind::rms;
  DataType input = DataType::fp32;
  DataType output = DataType::fp32;
  bool add = false;
  bool reorder = false;
  bool in_place = false;
  double mean = 0;
  std::vector<std::int32_t> picked_rows{};
  std::vector<std::int32_t> live_rows{};
};

Values reference_row(Kind kind, Values row, const Values& gains, const Values& bias) {
  if (kind == Kind::copy) return row;
  const auto count = static_cast<double>(row.size());
  const double mean = kind == Kind::layer ? std::accumulate(row.begin(), row.end(), 0.0) / count : 0;
  for (double& value : row) value -= mean;
  const double scale = 1 / std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / count + kEpsilon);
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = row[i] * scale * gains[i] + (kind == Kind::layer ? bias[i] : 0);
  return row;
}

void check(Runtime& runtime, const Trial& trial, int input_rows, int columns) {
  std::mt19937 engine(columns);
  const int rows = trial.picked_rows.empty() ? input_rows : static_cast<int>(trial.picked_rows.size());
  Values input = random_values(engine, input_rows * columns, 2);
  for (double& value : input) value = rounded(value + trial.mean, trial.input);
  const Values gains = random_values(engine, columns, 2), bias = random_values(engine, columns, 1);
  const Values before = random_values(engine, rows * columns, 1, trial.output);
  std::vector<std::int32_t> order(columns);
  std::iota(order.begin(), order.end(), 0);
  if (trial.reorder) std::ranges::shuffle(order, engine);

  Guarded input_buffer(runtime, input, trial.input), gains_buffer(runtime, gains), bias_buffer(runtime, bias);
  Guarded apart(runtime, before.size(), trial.output, size_of(trial.output));
  if (trial.add) apart.write(before);
  Guarded& output = trial.in_place ? input_buffer : apart;
  const auto upload = [&](const std::vector<std::int32_t>& words, bool wanted) {
    return wanted ? runtime.upload(words) : Buffer<std::int32_t>();
  };
  const auto picked = upload(trial.picked_rows, !trial.picked_rows.empty()), places = upload(order, trial.reorder);
  const auto live = upload(trial.live_rows, !trial.live_rows.empty());
  const Task task = detail::norm({.rows = rows,
                                  .columns = columns,
                                  .input = input_buffer.input(),
                                  .output = output.output(),
                                  .gains = trial.kind == Kind::copy ? Span<float>() : gains_buffer.floats(),
                                  .bias = trial.kind == Kind::layer ? bias_buffer.floats() : Span<float>(),
                                  .epsilon = kEpsilon,
                                  .add = trial.add,
                                  .picked_rows = picked,
                                  .order = places,
                                  .live_rows = live});
  runtime.prepare(task);
  runtime.submit(task).wait();

  // A float holds the mean only to its own precision.
  const double slack = trial.kind == Kind::copy ? 0 : 1e-5 + 2e-7 * trial.mean;
  std::vector<Expected> expected(before.size());
  for (int row = 0; row < (trial.live_rows.empty() ? rows : std::min(rows, trial.live_rows[0])); ++row) {
    const int source = trial.picked_rows.empty() ? row : std::clamp(trial.picked_rows[row], 0, input_rows - 1);
    const auto first = input.begin() + source * columns;
    const Values values = reference_row(trial.kind, {first, first + columns}, gains, bias);
    for (int i = 0; i < columns; ++i) {
      const double value = values[order[i]] + (trial.add ? before[row * columns + i] : 0);
      expected[row * columns + i] = {value, slack + roundoff(trial.output) * std::abs(value)};
    }
  }
  EXPECT_TRUE(matches(output.read(), expected)) << rows << " by " << columns;
}

// With few SMs, one runs several rows through the same shared memory. The last two shapes give each row a warp.
void check_shapes(Runtime runtime, const std::vector<Trial>& trials) {
  for (const Trial& trial : trials) {
    for (const auto& [rows, columns] : {std::pair(1, 1), {3, 40}, {32, 257}, {2, 16400}, {515, 9}, {512, 520}}) {
      check(runtime, trial, rows, columns);
    }
  }
}

TEST_P(NormTask, RmsNormWorksApartInPlaceAndOntoAResidual) {
  check_shapes(make_runtime(2), {{}, {.in_place = true}, {.add = true}});
}

TEST_P(NormTask, LayerNormKeepsItsPrecisionUnderALargeMean) {
  check_shapes(make_runtime(2), {{.kind = Kind::layer, .mean = 1000}, {.kind = Kind::layer, .output = DataType::bf16}});
}

TEST_P(NormTask, ReordersColumnsAfterTheNorm) {
  check_shapes(make_runtime(2),
               {{.output = DataType::fp16, .reorder = true},
                {.kind = Kind::copy, .input = DataType::bf16, .output = DataType::bf16, .reorder = true}});
}

TEST_P(NormTask, PicksRowsAndNeverReadsOutsideTheInput) {
  Runtime runtime = make_runtime();
  check(runtime, {.picked_rows = {4, 0, 2, 2, -1, 5, 1 << 30}}, 5, 24);
}

TEST_P(NormTask, WritesOnlyTheLiveRows) {
  Runtime runtime = make_runtime();
  for (const int live : {-1, 0, 2, 11, 600}) {
    for (const int rows : {5, 520}) check(runtime, {.live_rows = {live}}, rows, 24);
  }
}

TEST(NormRefusal, NamesTheFieldAtFault) {
  std::array<float, 12> memory{};
  const Span<float> eight(memory.data(), 8), four(memory.data(), 4), shifted(&memory[4], 8);
  const auto expect_refused = [](const detail::Norm& norm, const std::string& text) {
    EXPECT_THAT([&] { detail::norm(norm); }, refuses<InvalidArgument>(text));
  };
  expect_refused({0, 4, eight, eight}, "Norm::rows");
  expect_refused({1, 8, eight, eight, four}, "Norm::gains");
  expect_refused({2, 4, eight, eight, {}, four}, "Norm::bias");
  expect_refused({2, 4, four, eight}, "Norm::input");
  expect_refused({2, 4, eight, four}, "Norm::output");
  expect_refused({2, 4, eight, shifted}, "must not overlap");
}

}  // namespace
}  // namespace everkernel::test
