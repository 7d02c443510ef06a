#include "kernels/random/random.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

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

      std::vector<Expected> expected(std::size_t{rows} * kColumns);
      for (std::uint32_t i = 0; i < rows * kColumns; ++i) {
        expected[i] = {rounded(kWeights(first + i / kColumns, i % kColumns), DataType::bf16), 0};
      }
      EXPECT_TRUE(matches(output.read(), expected)) << rows << " from " << first;
    }
  }
}

TEST(RandomWeights, HaveMoreExceptionsThanTrainedOnesAndInClusters) {
  constexpr std::uint32_t kRows = 2048, kColumns = 4096;
  constexpr detail::RandomWeights kWeights{{1, 0.027F}, kColumns};
  // For each unit of the compressed format.
  std::vector<int> exceptions(kRows / 16 * kColumns / 64);
  for (std::uint32_t row = 0; row < kRows; ++row) {
    for (std::uint32_t first = 0; first < kColumns; first += 64) {
      int highs[64];
      int largest = 0;
      for (std::uint32_t i = 0; i < 64; ++i) {
        highs[i] = Bf16(kWeights(row, first + i)).bits >> 8 & 127;
        largest = std::max(largest, highs[i]);
      }
      int& count = exceptions[(row / 16 * kColumns + first) / 64];
      for (const int high : highs) count += high < largest - 7 ? 1 : 0;
    }
  }
  const auto share_with = [&](int least) {
    const auto units = std::ranges::count_if(exceptions, [&](int count) { return count >= least; });
    return static_cast<double>(units) / static_cast<double>(exceptions.size());
  };
  EXPECT_GT(std::accumulate(exceptions.begin(), exceptions.end(), 0), 1.3e-4 * kRows * kColumns);
  // SmolLM2-135M has 8.4%, 0.4% and none.
  EXPECT_GT(share_with(1), 0.11);
  EXPECT_GT(share_with(2), 0.008);
  EXPECT_GT(share_with(4), 0);
  EXPECT_LT(share_with(4), 0.01);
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
