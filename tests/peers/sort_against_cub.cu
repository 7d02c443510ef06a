// GridSort gives the bits that cub::DeviceRadixSort gives.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/device/device_radix_sort.cuh>
#include <numeric>
#include <random>

#include "sort_support.cuh"

namespace everkernel::test {
namespace {

class SortAgainstCub : public OnGpu {};

enum class Shape { random, equal, sorted, reversed, low_entropy, special, one_digit };
constexpr int kShapes = 7;

template <class Bits>
std::vector<Bits> make_keys(Shape shape, std::size_t count, std::mt19937_64& random) {
  constexpr auto kSign = Bits(Bits(1) << (8 * sizeof(Bits) - 1));
  // As floating-point numbers: both zeros, the least subnormals, and NaNs of both signs.
  constexpr Bits kSpecial[] = {0, kSign, 1, Bits(kSign + 1), Bits(kSign - 1), Bits(kSign - 2), Bits(~Bits(0))};
  std::vector<Bits> keys(count);
  for (std::size_t i = 0; i < count; ++i) {
    switch (shape) {
      case Shape::random: keys[i] = random(); break;
      case Shape::equal: keys[i] = 77; break;
      case Shape::sorted: keys[i] = i; break;
      case Shape::reversed: keys[i] = count - i; break;
      case Shape::low_entropy: keys[i] = random() & random() & random() & random(); break;
      case Shape::special: keys[i] = i % 3 == 0 ? Bits(random()) : kSpecial[random() % std::size(kSpecial)]; break;
      case Shape::one_digit: keys[i] = random() & Bits(0xFF) << (8 * sizeof(Bits) - 8); break;
    }
  }
  return keys;
}

template <class Key, class Value>
void cub_sort(const SortArguments<Key, Value>& like, Key* keys, const std::uint32_t* positions, std::uint32_t* order) {
  std::size_t bytes = 0;
  const auto call = [&](void* scratch) {
    const int count = static_cast<int>(like.count);
    check(like.descending ? cub::DeviceRadixSort::SortPairsDescending(scratch, bytes, like.keys_in, keys, positions,
                                                                      order, count, like.begin_bit, like.end_bit)
                          : cub::DeviceRadixSort::SortPairs(scratch, bytes, like.keys_in, keys, positions, order, count,
                                                            like.begin_bit, like.end_bit));
  };
  call(nullptr);
  call(DeviceArray<char>(bytes).data());
}

// Direction, bit range, argsort and sorting in place are drawn at random.
template <int kThreads, int kSharedBytes, class Key, class Bits, class Value>
void compare(Shape shape, std::size_t count, int blocks, std::mt19937_64& random) {
  using Payload = std::conditional_t<std::is_void_v<Value>, std::uint32_t, Value>;
  constexpr auto kSpread = Payload(0x9E3779B97F4A7C15);
  const bool in_place = random() % 2 == 0;
  const bool argsort = random() % 3 == 0;
  std::vector<std::uint32_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<Payload> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = argsort ? i : i * kSpread;

  const std::vector<Bits> keys = make_keys<Bits>(shape, count, random);
  const DeviceArray<Bits> keys_in(keys), keys_apart(count), cub_keys(count);
  const DeviceArray<Payload> values_in(values), values_apart(count);
  const DeviceArray<std::uint32_t> cub_order(count);
  const auto& keys_out = in_place ? keys_in : keys_apart;
  const auto& values_out = in_place && !argsort ? values_in : values_apart;
  SortArguments<Key, Value> arguments{reinterpret_cast<Key*>(keys_in.data()), reinterpret_cast<Key*>(keys_out.data()),
                                      argsort ? nullptr : values_in.data(), values_out.data(), count};
  arguments.descending = random() % 2 == 0;
  // Here CUB gives zeros the bits of +0 in short inputs and those of -0 in long ones.
  const bool cub_is_ambiguous = arguments.descending && !std::is_integral_v<Key>;
  if (random() % 3 == 0 && !cub_is_ambiguous) {
    arguments.end_bit = 1 + random() % (8 * sizeof(Key));
    arguments.begin_bit = random() % arguments.end_bit;
  }
  SCOPED_TRACE(::testing::Message() << count << " keys of shape " << int(shape) << " on " << blocks << " blocks, bits "
                                    << arguments.begin_bit << " to " << arguments.end_bit << ", descending "
                                    << arguments.descending << ", in place " << in_place << ", argsort " << argsort);

  cub_sort(arguments, reinterpret_cast<Key*>(cub_keys.data()), DeviceArray(positions).data(), cub_order.data());
  ASSERT_TRUE((run_sort<kThreads, kSharedBytes>(arguments, blocks)));
  ASSERT_TRUE(equal(keys_out.download(), cub_keys.download()));
  if (!in_place) ASSERT_TRUE(equal(keys_in.download(), keys));
  if (std::is_void_v<Value>) return;
  std::vector<Payload> wanted;
  for (const std::uint32_t position : cub_order.download()) wanted.push_back(values[position]);
  ASSERT_TRUE(equal(values_out.download(), wanted));
}

template <int kThreads, int kSharedBytes, class Key, class Bits, class Value>
void compare_all() {
  if (kSharedBytes > attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) GTEST_SKIP() << "Too little shared memory.";
  std::mt19937_64 random(1);
  for (const int blocks : {1, 7, sm_count()}) {
    // On each side of the sizes at which a warp, a block, and one tile per block no longer suffice.
    const std::size_t streamed = blocks * (kSharedBytes / sizeof(Key)) + 1;
    for (const std::size_t count : {0UL, 1UL, 33UL, 256UL, 257UL, 2304UL, 6145UL, 40001UL, streamed / 5, streamed}) {
      const int shapes = count > 1000000 ? 1 : count > 100000 ? 3 : kShapes;
      for (int i = 0; i < shapes; ++i) {
        const auto shape = Shape(shapes == kShapes ? i : i == 0 ? 0 : random() % kShapes);
        ASSERT_NO_FATAL_FAILURE((compare<kThreads, kSharedBytes, Key, Bits, Value>(shape, count, blocks, random)));
      }
    }
  }
}

constexpr int kKiB = 1024;

TEST_F(SortAgainstCub, UnsignedKeys) { compare_all<384, 220 * kKiB, std::uint32_t, std::uint32_t, void>(); }
TEST_F(SortAgainstCub, FloatPairs) { compare_all<384, 220 * kKiB, float, std::uint32_t, std::uint32_t>(); }
TEST_F(SortAgainstCub, SignedBytesWithWideValues) {
  compare_all<256, 48 * kKiB, std::int8_t, std::uint8_t, std::uint64_t>();
}
TEST_F(SortAgainstCub, HalfPairs) { compare_all<512, 96 * kKiB, __half, std::uint16_t, std::uint32_t>(); }
TEST_F(SortAgainstCub, Bfloat16Keys) { compare_all<1024, 64 * kKiB, __nv_bfloat16, std::uint16_t, void>(); }
TEST_F(SortAgainstCub, SignedWideKeys) { compare_all<256, 32 * kKiB, std::int64_t, std::uint64_t, void>(); }
TEST_F(SortAgainstCub, DoublesWithWideValues) { compare_all<384, 96 * kKiB, double, std::uint64_t, std::uint64_t>(); }

}  // namespace
}  // namespace everkernel::test
