#include "kernels/norm/norm.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "tests/support/executors.hpp"
#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(NormTask);

constexpr float kEpsilon = 0.25F;

std::vector<Expected> reference(const Values& input, const Values& gains, std::size_t live_rows) {
  std::vector<Expected> output(input.size());
  for (std::size_t first = 0; first < live_rows * gains.size(); first += gains.size()) {
    double squares = 0;
    for (std::size_t i = 0; i < gains.size(); ++i) squares += input[first + i] * input[first + i];
    const double scale = 1 / std::sqrt(squares / static_cast<double>(gains.size()) + kEpsilon);
    for (std::size_t i = 0; i < gains.size(); ++i) {
      const double value = input[first + i] * scale * gains[i];
      output[first + i] = {value, 4e-6 * std::abs(value)};
    }
  }
  return output;
}

void run(Runtime& runtime, const detail::RmsNorm& description) {
  const Task task = detail::rms_norm(description);
  runtime.prepare(task);
  runtime.submit(task).wait();
}

TEST_P(NormTask, MatchesTheReferenceApartAndInPlace) {
  // With few SMs, one runs several rows through the same shared memory.
  Runtime runtime = make_runtime(2);
  std::mt19937 engine(1);
  for (const auto& [rows, columns] : {std::pair(1, 1), {3, 40}, {32, 257}, {9, 4104}}) {
    const Values input = random_values(engine, rows * columns, 2);
    const Values gains = random_values(engine, columns, 2);
    Guarded input_buffer(runtime, input), gains_buffer(runtime, gains), output_buffer(runtime, input.size());
    for (Guarded* output : {&output_buffer, &input_buffer}) {
      run(runtime, {rows, input_buffer.floats(), gains_buffer.floats(), output->floats(), kEpsilon});
      EXPECT_TRUE(matches(output->read(), reference(input, gains, rows))) << rows << " by " << columns;
    }
  }
}

TEST_P(NormTask, WritesOnlyTheLiveRows) {
  Runtime runtime = make_runtime();
  std::mt19937 engine(2);
  const Values input = random_values(engine, 5 * 24, 2);
  const Values gains = random_values(engine, 24, 2);
  const Guarded input_buffer(runtime, input), gains_buffer(runtime, gains);
  for (const int live : {-1, 0, 2, 6}) {
    Guarded output(runtime, input.size());
    const auto live_rows = runtime.upload(std::array{live});
    run(runtime, {5, input_buffer.floats(), gains_buffer.floats(), output.floats(), kEpsilon, live_rows});
    EXPECT_TRUE(matches(output.read(), reference(input, gains, std::clamp(live, 0, 5)))) << live << " live";
  }
}

TEST(NormRefusal, NamesTheFieldAtFault) {
  std::array<float, 8> memory{};
  const Span<float> eight(memory.data(), 8), four(memory.data(), 4);
  EXPECT_THAT([&] { detail::rms_norm({0, eight, four, eight}); }, refuses<InvalidArgument>("RmsNorm::rows"));
  EXPECT_THAT([&] { detail::rms_norm({2, eight, {}, eight}); }, refuses<InvalidArgument>("RmsNorm::gains"));
  EXPECT_THAT([&] { detail::rms_norm({2, four, four, eight}); }, refuses<InvalidArgument>("RmsNorm::input"));
  EXPECT_THAT([&] { detail::rms_norm({2, eight, four, four}); }, refuses<InvalidArgument>("RmsNorm::output"));
}

}  // namespace
}  // namespace everkernel::test
