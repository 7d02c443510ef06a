#include "kernels/random/random.hpp"

#include <cmath>

#include "tests/support/executors.hpp"
#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

using detail::RandomSequence;

EVERKERNEL_SUITE(RandomTask);

TEST_P(RandomTask, GivesTheHostsBitsFromAnyRowOn) {
  Runtime runtime = make_runtime();
  constexpr std::uint32_t kColumns = 5003;
  constexpr detail::RandomWeights kWeights{{7, 0.3F}, kColumns};
  for (const std::uint32_t rows : {0, 1, 20}) {
    for (const std::uint32_t first : {0, 0xFF'FF00}) {
      Guarded output(runtime, std::size_t{rows} * kColumns, DataType::bf16);
      const Task task = detail::fill_random(output.bytes().as<Bf16>(), kWeights, first);
      runtime.prepare(task);
      runtime.submit(task);

      std::vector<Expected> expected;
      for (std::uint32_t i = 0; i < rows * kColumns; ++i) {
        expected.push_back({rounded(kWeights(first + i / kColumns, i % kColumns), DataType::bf16), 0});
      }
      EXPECT_TRUE(matches(output.read(), expected)) << rows << " from " << first;
    }
  }
}

TEST(RandomSequence, IsUniformAndIndependentOfItsNeighbourAndOfTheNextSeed) {
  constexpr int kCount = 100'000;
  constexpr RandomSequence kOne{1, 2};
  constexpr RandomSequence kOther{2, 2};
  double sum = 0, squares = 0, with_neighbour = 0, with_other = 0;
  for (int i = 0; i < kCount; ++i) {
    ASSERT_LT(std::abs(kOne[i]), 2);
    sum += kOne[i];
    squares += kOne[i] * kOne[i];
    with_neighbour += kOne[i] * kOne[i + 1];
    with_other += kOne[i] * kOther[i];
  }
  // Four standard errors of the noisiest of these means.
  const double tolerance = 4 * (4.0 / 3) / std::sqrt(kCount);
  EXPECT_NEAR(sum / kCount, 0, tolerance);
  EXPECT_NEAR(squares / kCount, 4.0 / 3, tolerance);
  EXPECT_NEAR(with_neighbour / kCount, 0, tolerance);
  EXPECT_NEAR(with_other / kCount, 0, tolerance);
}

}  // namespace
}  // namespace everkernel::test
