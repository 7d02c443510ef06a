// GridSort with segments, with a count in device memory, and with more than 2^32 items.
#include <numeric>
#include <random>

#include "sort_support.cuh"

namespace everkernel::test {
namespace {

class SortSizes : public OnGpu {};

using Offsets = std::vector<std::uint64_t>;

// Argsorts in place the segments among `count` keys, of which `device_count` exist.
void expect_sorted(const Offsets& offsets, std::uint32_t count, std::uint32_t device_count, int blocks) {
  SCOPED_TRACE(::testing::Message() << device_count << " of " << count << " keys on " << blocks << " blocks");
  std::mt19937 random(count);
  std::vector<std::uint32_t> keys(count);
  for (auto& key : keys) key = random() & 0x0F0F0F;
  std::vector<std::uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  const DeviceArray device_keys(keys), device_order(order), limit(std::vector{device_count});
  const DeviceArray device_offsets(offsets);

  SortArguments<std::uint32_t, std::uint32_t> arguments{device_keys.data(), device_keys.data(), nullptr,
                                                        device_order.data(), count};
  arguments.device_count = limit.data();
  if (!offsets.empty()) {
    arguments.segment_offsets = device_offsets.data();
    arguments.segments = offsets.size() - 1;
  }
  ASSERT_TRUE((run_sort<256, 48 * 1024>(arguments, blocks)));

  const Offsets bounds = offsets.empty() ? Offsets{0, count} : offsets;
  const auto at = [&](std::size_t i) { return order.begin() + std::min<std::uint64_t>(bounds[i], device_count); };
  for (std::size_t i = 1; i < bounds.size(); ++i) {
    std::stable_sort(at(i - 1), at(i), [&](auto a, auto b) { return keys[a] < keys[b]; });
  }
  std::vector<std::uint32_t> sorted;
  for (const std::uint32_t position : order) sorted.push_back(keys[position]);
  ASSERT_TRUE(equal(device_keys.download(), sorted));
  ASSERT_TRUE(equal(device_order.download(), order));
}

TEST_F(SortSizes, SegmentsOfAnyMixAreSortedApart) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const int blocks = trial % 3 == 0 ? 1 : trial % 3 == 1 ? 7 : sm_count();
    const unsigned longest_bits = 1 + random() % 18;
    const unsigned goal = 1U << (8 + random() % 11);
    Offsets offsets = {random() % 2 * 5};
    while (offsets.back() < goal) {
      // Multiples of 768 end exactly where a block's share does.
      const unsigned size = random() % (1U << random() % (longest_bits + 1));
      offsets.push_back(offsets.back() + (trial % 4 == 0 ? size / 256 * 768 + size % 2 * 768 : size));
    }
    const std::uint32_t count = offsets.back() + random() % 3;
    ASSERT_NO_FATAL_FAILURE(expect_sorted(offsets, count, trial % 5 == 0 ? random() % count : count, blocks));
  }
}

TEST_F(SortSizes, SeveralTeamsStreamAtOnce) { expect_sorted({0, 3, 150000, 150300, 400000}, 400000, 400000, 7); }

TEST_F(SortSizes, NoSegmentsMeansNoWork) { expect_sorted({4}, 1000, 1000, 7); }

TEST_F(SortSizes, ItemsBeyondTheDeviceCountAreLeftAlone) {
  for (const std::uint32_t count : {0, 100, 3000, 50001, 100000, 100001}) expect_sorted({}, 100000, count, sm_count());
}

TEST_F(SortSizes, BadOffsetsAndBitRangesAreRefusedWithNothingChanged) {
  std::vector<std::uint32_t> keys(9000);
  std::iota(keys.rbegin(), keys.rend(), 0);
  const DeviceArray device_keys(keys), values(keys);
  const SortArguments<std::uint32_t, std::uint32_t> good{device_keys.data(), device_keys.data(), values.data(),
                                                         values.data(), keys.size()};
  for (const std::vector<int>& offsets : {std::vector{0, 8000, 10, 9000}, {0, 9001}, {-1, 9000}}) {
    const DeviceArray device_offsets(offsets);
    auto arguments = good;
    arguments.segment_offsets = device_offsets.data();
    arguments.segments = offsets.size() - 1;
    EXPECT_FALSE((run_sort<256, 48 * 1024>(arguments, 7)));
  }
  for (const auto& [begin, end] : {std::pair{-1, 8}, {9, 8}, {0, 33}}) {
    auto arguments = good;
    arguments.begin_bit = begin;
    arguments.end_bit = end;
    EXPECT_FALSE((run_sort<256, 48 * 1024>(arguments, 7)));
  }
  EXPECT_TRUE(equal(device_keys.download(), keys));
}

// Key k occurs once in every 251 positions, so it belongs at the positions p with p / each == k.
constexpr unsigned kPeriod = 251;

__global__ void fill_periodic(std::uint8_t* keys, std::size_t count) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    keys[i] = i * 97 % kPeriod;
  }
}

__global__ void count_misplaced(const std::uint8_t* keys, std::size_t each, unsigned long long* misplaced) {
  const std::size_t first = blockIdx.x * each;
  for (std::size_t i = threadIdx.x; i < each; i += blockDim.x) {
    if (keys[first + i] != blockIdx.x) atomicAdd(misplaced, 1);
  }
}

TEST_F(SortSizes, MoreThanFourBillionKeys) {
  constexpr std::size_t kEach = 18'000'001;
  constexpr std::size_t kCount = kEach * kPeriod;
  static_assert(kCount > 1ULL << 32);
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  if (free < 2 * kCount + (1 << 30)) GTEST_SKIP() << "The GPU has too little free memory.";

  const DeviceArray<std::uint8_t> keys(kCount);
  const DeviceArray misplaced(std::vector{0ULL});
  fill_periodic<<<1024, 1024>>>(keys.data(), kCount);
  const SortArguments<std::uint8_t> arguments{keys.data(), keys.data(), nullptr, nullptr, kCount};
  ASSERT_TRUE((run_sort<384, 48 * 1024>(arguments, sm_count())));
  count_misplaced<<<kPeriod, 1024>>>(keys.data(), kEach, misplaced.data());
  EXPECT_EQ(misplaced.download()[0], 0);
}

}  // namespace
}  // namespace everkernel::test
