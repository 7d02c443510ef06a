#include <everkernel/numbers.hpp>

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace everkernel {
namespace {

template <class T>
T from_bits(unsigned bits) {
  T value;
  value.bits = static_cast<std::uint16_t>(bits);
  return value;
}

template <class T>
void expect_ties_to_even(unsigned infinity) {
  for (unsigned bits = 0; bits + 1 < infinity; ++bits) {
    const auto low = static_cast<float>(from_bits<T>(bits));
    const auto high = static_cast<float>(from_bits<T>(bits + 1));
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(T(low).bits, bits);
    ASSERT_EQ(T(-low).bits, bits | 0x8000);
    ASSERT_EQ(T(std::nextafter(middle, low)).bits, bits);
    ASSERT_EQ(T(middle).bits, bits + bits % 2);
    ASSERT_EQ(T(std::nextafter(middle, high)).bits, bits + 1);
  }
  EXPECT_EQ(T(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_TRUE(std::isinf(static_cast<float>(from_bits<T>(infinity))));
  EXPECT_TRUE(std::isnan(static_cast<float>(T(std::numeric_limits<float>::quiet_NaN()))));
}

TEST(Numbers, Bf16RoundsToNearestEven) { expect_ties_to_even<Bf16>(0x7F80); }

TEST(Numbers, Fp16RoundsToNearestEven) { expect_ties_to_even<Fp16>(0x7C00); }

TEST(Numbers, KnownBitsHaveTheirValues) {
  EXPECT_EQ(static_cast<float>(from_bits<Bf16>(0xBFC0)), -1.5F);
  EXPECT_EQ(static_cast<float>(from_bits<Fp16>(0xBE00)), -1.5F);
  EXPECT_EQ(static_cast<float>(from_bits<Fp16>(0x7BFF)), 65504.0F);
  EXPECT_EQ(static_cast<float>(from_bits<Fp16>(1)), 0x1p-24F);
}

}  // namespace
}  // namespace everkernel
