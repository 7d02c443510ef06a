#include "kernels/random/random.hpp"

#include <cmath>

#include "tests/support/executors.hpp"
#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

using detail::RandomSequence;

EVERKERNEL_SUITE(RandomTask);

TEST_P(RandomTask, GivesTheHostsBitsFromAnyPlaceInTheSequence) {
  Runtime runtime = make_runtime();
  constexpr RandomSequence kSequence{7, 0.3F};
  for (const std::size_t count : {0, 1, 100'003}) {
    for (const std::uint64_t first : {0ULL, 0xFFFF'FF00ULL}) {
      Guarded output(runtime, count, DataType::bf16);
      const Task task = detail::fill_random(output.bytes().as<Bf16>(), kSequence, first);
      runtime.prepare(task);
      runtime.submit(task);

      std::vector<Expected> expected(count);
      for (std::size_t i = 0; i < count; ++i) expected[i] = {rounded(kSequence[first + i], DataType::bf16), 0};
      EXPECT_TRUE(matches(output.read(), expected)) << count << " from " << first;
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
