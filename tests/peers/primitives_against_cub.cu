// GridPrimitives gives what CUB's device-wide algorithms give, up to more than 2^32 items.
#include <thrust/equal.h>
#include <thrust/execution_policy.h>

#include <cub/cub.cuh>
#include <everkernel/primitives.cuh>
#include <functional>
#include <numeric>

#include "device_arrays.hpp"

namespace everkernel::test {
namespace {

using Byte = unsigned char;
using U64 = unsigned long long;

constexpr int kThreads = 256;
using Primitives = GridPrimitives<kThreads, 44 * 1024>;

enum class Call { fill, copy, reduce, scan, select, flagged, unique, run_lengths, histogram, top_k };

template <class T>
struct Job {
  Call call;
  const T* items;
  U64 count;
  T* output;
  U64* found = nullptr;
  U64* integers = nullptr;
  U64 room = 0;  ///< In `integers`.
};

struct IsOdd {
  template <class T>
  __device__ bool operator()(T item) const {
    return item % 2 == 1;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) run_job(Job<T> job, void* scratch) {
  __shared__ Primitives::Shared shared;
  const Primitives grid(shared, scratch);
  const auto [call, items, count, output, found, integers, room] = job;
  const Picked<T> picked{{output, count}, found};
  switch (call) {
    case Call::fill: return grid.fill(output, count, 0);
    case Call::copy: return grid.copy(items, count, output);
    case Call::reduce: return grid.reduce(items, count, found);
    case Call::scan: return grid.scan(items, count, output, false);
    case Call::select: return grid.select(items, count, IsOdd{}, picked);
    case Call::flagged: return grid.select_flagged(items, count, items, picked);
    case Call::unique: return grid.unique(items, count, picked);
    case Call::run_lengths: return grid.run_lengths(items, count, picked, {integers, room});
    case Call::histogram: return grid.histogram(items, count, {integers, room});
    case Call::top_k: return grid.top_k(items, count, room, {{output, room}, found, {integers, room}});
  }
}

template <class T>
void run(Job<T> job, int blocks) {
  const DeviceArray<Byte> scratch(primitive_scratch_bytes(blocks));
  void* memory = scratch.data();
  void* parameters[] = {&job, &memory};
  check(cudaLaunchCooperativeKernel(run_job<T>, blocks, kThreads, parameters));
  scratch.download();
}

template <class Algorithm>
void run_cub(Algorithm algorithm) {
  std::size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  const DeviceArray<uint4> scratch(bytes / sizeof(uint4) + 1);
  check(algorithm(scratch.data(), bytes));
}

// Items below 251, in runs of up to three.
template <class T>
__global__ void make_items(T* items, U64 count) {
  for (U64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const U64 mixed = (i / 3 + i / 7) * 0x9E3779B97F4A7C15;
    items[i] = (mixed ^ mixed >> 29) % 251;
  }
}

template <class T>
bool same(const T* a, const T* b, U64 count) {
  return thrust::equal(thrust::device, a, a + count, b);
}

/// A DeviceArray starts one element past an aligned address, so `aligned` skips to the next.
template <class T>
void expect_as_cub(U64 count, int blocks, bool aligned) {
  SCOPED_TRACE(::testing::Message() << count << " items of " << sizeof(T) << " bytes on " << blocks << " blocks");
  const U64 skip = aligned ? 16 / sizeof(T) - 1 : 0;
  const DeviceArray<T> item_memory(count + skip), our_memory(count + skip), their_memory(count + skip);
  T *items = item_memory.data() + skip, *ours = our_memory.data() + skip, *theirs = their_memory.data() + skip;
  const DeviceArray<U64> our_found(1), their_found(1), our_bins(256), their_bins(256);
  U64* found = their_found.data();
  make_items<<<64, 256>>>(items, count);
  const auto expect_same_picks = [&](Call call) {
    run<T>({call, items, count, ours, our_found.data()}, blocks);
    ASSERT_EQ(our_found.download(), their_found.download()) << static_cast<int>(call);
    EXPECT_TRUE(same(ours, theirs, their_found.download()[0])) << static_cast<int>(call);
  };

  run<T>({Call::copy, items, count, ours}, blocks);
  EXPECT_TRUE(same(ours, items, count));

  run<T>({Call::reduce, items, count, nullptr, our_found.data()}, blocks);
  run_cub([&](void* at, std::size_t& bytes) { return cub::DeviceReduce::Sum(at, bytes, items, found, count); });
  EXPECT_EQ(our_found.download(), their_found.download());

  run<T>({Call::scan, items, count, ours}, blocks);
  run_cub([&](void* at, std::size_t& bytes) { return cub::DeviceScan::ExclusiveSum(at, bytes, items, theirs, count); });
  EXPECT_TRUE(same(ours, theirs, count));

  run_cub([&](void* at, std::size_t& bytes) {
    return cub::DeviceSelect::If(at, bytes, items, theirs, found, count, IsOdd{});
  });
  expect_same_picks(Call::select);
  run_cub([&](void* at, std::size_t& bytes) {
    return cub::DeviceSelect::Flagged(at, bytes, items, items, theirs, found, count);
  });
  expect_same_picks(Call::flagged);
  run_cub(
      [&](void* at, std::size_t& bytes) { return cub::DeviceSelect::Unique(at, bytes, items, theirs, found, count); });
  expect_same_picks(Call::unique);
  expect_same_picks(Call::run_lengths);

  run<T>({Call::histogram, items, count, nullptr, nullptr, our_bins.data(), 256}, blocks);
  // In pieces whose size fits an int.
  std::vector<U64> bins(256);
  for (U64 first = 0; first < count; first += 1 << 30) {
    const int piece = std::min<U64>(count - first, 1 << 30);
    run_cub([&](void* at, std::size_t& bytes) {
      return cub::DeviceHistogram::HistogramEven(at, bytes, items + first, their_bins.data(), 257, 0, 256, piece);
    });
    const std::vector<U64> more = their_bins.download();
    std::transform(bins.begin(), bins.end(), more.begin(), bins.begin(), std::plus());
  }
  EXPECT_TRUE(equal(our_bins.download(), bins));
}

class PrimitivesAgainstCub : public OnGpu {};

TEST_F(PrimitivesAgainstCub, AgreeOnAnyGridAtAnyAlignment) {
  for (const int blocks : {1, 7, sm_count(), 2 * sm_count()}) {
    for (const U64 count : {0, 1, 2049, 16'385, 100'003, 9'000'001}) {
      expect_as_cub<unsigned>(count, blocks, blocks != 7);
      expect_as_cub<Byte>(count, blocks, blocks != 7);
    }
  }
}

TEST_F(PrimitivesAgainstCub, AgreeOnRunLengthsAndTopK) {
  const int count = 3'000'001;
  const int k = 20'000;
  const DeviceArray<unsigned> items(count), ours(count), theirs(count);
  const DeviceArray<U64> our_integers(count), their_integers(count), found(1);
  make_items<<<64, 256>>>(items.data(), count);

  run<unsigned>({Call::run_lengths, items.data(), count, ours.data(), found.data(), our_integers.data(), count},
                sm_count());
  run_cub([&](void* at, std::size_t& bytes) {
    return cub::DeviceRunLengthEncode::Encode(at, bytes, items.data(), theirs.data(), their_integers.data(),
                                              found.data(), count);
  });
  EXPECT_TRUE(equal(our_integers.download(), their_integers.download()));

  std::vector<U64> order(count);
  std::iota(order.begin(), order.end(), 0);
  const DeviceArray positions(order);
  run_cub([&](void* at, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairsDescending(at, bytes, items.data(), theirs.data(), positions.data(),
                                                     their_integers.data(), count);
  });
  order = their_integers.download();
  order.resize(k);
  std::sort(order.begin(), order.end());
  const DeviceArray<U64> best(k);
  run<unsigned>({Call::top_k, items.data(), count, ours.data(), found.data(), best.data(), k}, sm_count());
  EXPECT_TRUE(equal(best.download(), order));
}

class PrimitivesBeyond32Bits : public OnGpu {
 protected:
  static constexpr U64 kCount = (1ULL << 32) + (1 << 25) + 3;

  void SetUp() override {
    OnGpu::SetUp();
    if (IsSkipped()) return;
    std::size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total));
    if (total < 4 * kCount) GTEST_SKIP() << "The GPU has too little memory.";
  }
};

TEST_F(PrimitivesBeyond32Bits, AgreeWithCub) { expect_as_cub<Byte>(kCount, 2 * sm_count(), true); }

TEST_F(PrimitivesBeyond32Bits, HaveLengthsCountsAndPositionsThatNeed64) {
  const DeviceArray<Byte> items(kCount), picked(std::vector<Byte>(3));
  const DeviceArray<U64> integers(3), found(1);
  const U64 odd_one = kCount - 10;
  run<Byte>({Call::fill, nullptr, kCount, items.data()}, sm_count());
  check(cudaMemset(items.data() + odd_one, 2, 1));
  const auto integers_of = [&](Call call) {
    run<Byte>({call, items.data(), kCount, picked.data(), found.data(), integers.data(), 3}, sm_count());
    return integers.download();
  };
  EXPECT_TRUE(equal(integers_of(Call::run_lengths), {odd_one, 1, 9}));
  EXPECT_TRUE(equal(integers_of(Call::histogram), {kCount - 1, 0, 1}));
  EXPECT_TRUE(equal(integers_of(Call::top_k), {0, 1, odd_one}));
}

}  // namespace
}  // namespace everkernel::test
