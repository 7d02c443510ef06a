// The sort tasks give what std::stable_sort gives.
#include <everkernel/sort.hpp>

#include <rapidcheck.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(SortProperties);

struct Case {
  std::size_t size;
  std::size_t skew;  // Elements between an aligned address and the first item.
  std::optional<std::uint64_t> count;
  std::vector<std::uint32_t> offsets;
  int shape;
  bool descending;
  bool in_place;
  bool argsort;
  int begin_bit;
  int end_bit;
  std::uint32_t seed;
};

template <class T>
T pick(T low, T high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(low, high + 1));
}

bool one_in(int times) { return pick(1, times) == times; }

std::size_t pick_size(int most_bits) { return pick<std::size_t>(0, std::size_t{1} << pick(0, most_bits)); }

Case pick_case(int size_bits, int key_bits, bool with_bit_range) {
  Case chosen{.size = pick_size(size_bits),
              .skew = pick<std::size_t>(0, 3),
              .shape = pick(0, 5),
              .descending = one_in(2),
              .in_place = one_in(2),
              .argsort = one_in(3),
              .begin_bit = 0,
              .end_bit = key_bits,
              .seed = pick<std::uint32_t>(0, 1000)};
  if (one_in(3)) chosen.count = pick<std::size_t>(0, chosen.size + 1);
  if (with_bit_range && one_in(3)) {
    chosen.end_bit = pick(0, key_bits);
    chosen.begin_bit = pick(0, chosen.end_bit);
  }
  std::size_t offset = 0;
  for (int left = one_in(3) ? pick(1, 30) : 0; left > 0; --left) {
    offset = std::min(chosen.size, offset + pick_size(static_cast<int>(std::bit_width(chosen.size))));
    chosen.offsets.push_back(offset);
  }
  return chosen;
}

// The bits of each key, in the low end of a word.
std::vector<std::uint64_t> make_bits(const Case& chosen, int key_bits) {
  const std::uint64_t sign = std::uint64_t{1} << (key_bits - 1);
  const std::array<std::uint64_t, 7> zeros_and_nans{0, sign, 1, sign + 1, sign - 1, sign - 2, 2 * sign - 1};
  std::mt19937_64 random(chosen.seed);
  std::vector<std::uint64_t> bits(chosen.size);
  for (std::size_t i = 0; i < bits.size(); ++i) {
    const std::uint64_t any = random();
    const std::array<std::uint64_t, 6> shapes{
        any, 77, i, bits.size() - i, any & random() & random(), i % 3 == 0 ? any : zeros_and_nans[any % 7]};
    bits[i] = shapes[chosen.shape] & (2 * sign - 1);
  }
  return bits;
}

template <class T>
std::vector<T> from_bits(const std::vector<std::uint64_t>& bits) {
  std::vector<T> items(bits.size());
  for (std::size_t i = 0; i < bits.size(); ++i) std::memcpy(static_cast<void*>(&items[i]), &bits[i], sizeof(T));
  return items;
}

template <class T>
std::vector<std::uint64_t> to_bits(const std::vector<T>& items) {
  std::vector<std::uint64_t> bits(items.size());
  for (std::size_t i = 0; i < bits.size(); ++i) std::memcpy(&bits[i], &items[i], sizeof(T));
  return bits;
}

// Numbers compare as C++ compares them. NaNs lie beyond the infinity of their sign, further out for a larger payload.
template <class Key>
std::vector<std::pair<long double, long double>> magnitudes(const Case& chosen,
                                                            const std::vector<std::uint64_t>& bits) {
  constexpr std::uint64_t kSign = std::uint64_t{1} << (8 * sizeof(Key) - 1);
  const std::vector<Key> keys = from_bits<Key>(bits);
  std::vector<std::pair<long double, long double>> result;
  for (std::size_t i = 0; i < bits.size(); ++i) {
    if constexpr (std::is_integral_v<Key>) {
      const std::uint64_t above_least = bits[i] ^ (std::is_signed_v<Key> ? kSign : 0);
      const int width = chosen.end_bit - chosen.begin_bit;
      if (width == 8 * sizeof(Key)) {
        result.emplace_back(keys[i], 0);
      } else {
        result.emplace_back(width == 0 ? 0 : (above_least >> chosen.begin_bit) % (std::uint64_t{1} << width), 0);
      }
    } else {
      const auto number = static_cast<std::conditional_t<sizeof(Key) == 8, double, float>>(keys[i]);
      const long double sign = bits[i] >= kSign ? -1 : 1;
      result.emplace_back(std::isnan(number) ? sign * HUGE_VALL : number, std::isnan(number) ? sign * bits[i] : 0);
    }
  }
  return result;
}

// For each position of the output, where its item comes from; nothing where the sort must not write.
std::vector<std::optional<std::size_t>> origins(const Case& chosen,
                                                const std::vector<std::pair<long double, long double>>& keys) {
  const std::size_t count = std::min<std::size_t>(chosen.count.value_or(chosen.size), chosen.size);
  std::vector<std::size_t> bounds(chosen.offsets.begin(), chosen.offsets.end());
  if (bounds.empty()) bounds = {0, count};
  std::vector<std::optional<std::size_t>> order(chosen.size);
  for (std::size_t i = 1; i < bounds.size(); ++i) {
    const auto begin = order.begin() + std::min(bounds[i - 1], count);
    const auto end = order.begin() + std::min(bounds[i], count);
    std::iota(begin, end, bounds[i - 1]);
    std::stable_sort(begin, end,
                     [&](auto a, auto b) { return chosen.descending ? keys[*b] < keys[*a] : keys[*a] < keys[*b]; });
  }
  return order;
}

// An input and its output, at unaligned addresses.
template <class T>
struct Column {
  std::vector<std::uint64_t> before;  // Of the output.
  Buffer<T> memory;
  Span<T> in;
  Span<T> out;

  Column(Runtime& runtime, const Case& chosen, const std::vector<std::uint64_t>& bits)
      : before(chosen.in_place ? bits : std::vector<std::uint64_t>(bits.size(), 0x5A)),
        memory(runtime.allocate<T>(chosen.skew + 2 * bits.size())),
        in(memory.slice(chosen.skew, bits.size())),
        out(chosen.in_place ? in : memory.slice(chosen.skew + bits.size())) {
    runtime.upload(in, from_bits<T>(bits));
    runtime.upload(out, from_bits<T>(before));
  }

  bool holds(Runtime& runtime, const std::vector<std::uint64_t>& bits,
             const std::vector<std::optional<std::size_t>>& order) const {
    std::vector<std::uint64_t> wanted = before;
    for (std::size_t i = 0; i < order.size(); ++i) wanted[i] = order[i] ? bits[*order[i]] : before[i];
    return to_bits(runtime.download(out)) == wanted;
  }
};

template <class Key, class Value>
void check_case(Runtime& runtime, int size_bits) {
  constexpr int kKeyBits = 8 * sizeof(Key);
  const Case chosen = pick_case(size_bits, kKeyBits, std::is_integral_v<Key>);
  const std::vector<std::uint64_t> key_bits = make_bits(chosen, kKeyBits);
  const auto order = origins(chosen, magnitudes<Key>(chosen, key_bits));

  const Column<Key> keys(runtime, chosen, key_bits);
  const auto scratch = runtime.upload(std::vector<std::uint8_t>(sort_scratch_bytes<Key, Value>(chosen.size), 1));
  const auto count = runtime.upload(std::vector{chosen.count.value_or(0)});
  const auto offsets = runtime.upload(chosen.offsets);
  const SortOptions options{.count = chosen.count ? SortSpan(count) : SortSpan(),
                            .descending = chosen.descending,
                            .begin_bit = chosen.begin_bit,
                            .end_bit = chosen.end_bit,
                            .segment_offsets = offsets.empty() ? SortSpan() : SortSpan(offsets)};
  const auto run = [&](const Task& task) {
    runtime.prepare(task);
    runtime.submit(task).wait();
  };
  if constexpr (std::is_void_v<Value>) {
    run(sort_keys(keys.in, keys.out, scratch, options));
  } else {
    std::vector<std::uint64_t> positions(chosen.size);
    std::iota(positions.begin(), positions.end(), 0);
    std::vector<std::uint64_t> value_bits = positions;
    for (std::uint64_t& bits : value_bits) bits = static_cast<Value>(~bits * 0x9E3779B97F4A7C15);
    const Column<Value> values(runtime, chosen, value_bits);
    run(chosen.argsort ? argsort(keys.in, keys.out, values.out, scratch, options)
                       : sort_pairs(keys.in, values.in, keys.out, values.out, scratch, options));
    RC_ASSERT(values.holds(runtime, chosen.argsort ? positions : value_bits, order));
  }
  RC_ASSERT(keys.holds(runtime, key_bits, order));
}

template <class Key, class Value>
void check(Runtime runtime, int size_bits, int cases) {
  const auto result =
      rc::detail::checkTestable([&] { check_case<Key, Value>(runtime, size_bits); }, rc::detail::TestMetadata{},
                                rc::detail::TestParams{.seed = 1, .maxSuccess = cases});
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << report.str();
}

TEST_P(SortProperties, KeysEqualStableSort) {
  for (const int sms : {1, 7, 0})
    check<std::uint32_t, void>(make_runtime(sms), on_gpu() ? 18 : 12, on_gpu() ? 20 : 100);
}

TEST_P(SortProperties, FloatPairsEqualStableSort) {
  for (const int sms : {1, 7, 0})
    check<float, std::uint32_t>(make_runtime(sms), on_gpu() ? 18 : 12, on_gpu() ? 20 : 100);
}

TEST_P(SortProperties, WidePairsEqualStableSort) {
  check<std::int64_t, std::uint64_t>(make_runtime(2), on_gpu() ? 18 : 12, on_gpu() ? 30 : 100);
}

// The device's code for these types is compared with CUB, which spares a kernel build for each.
TEST(SortOnCpu, EveryKeyTypeEqualsStableSort) {
  const Runtime runtime({.device = Device::cpu, .sms = 2});
  check<std::uint8_t, void>(runtime, 10, 50);
  check<std::int16_t, void>(runtime, 10, 50);
  check<Fp16, void>(runtime, 10, 50);
  check<Bf16, std::uint32_t>(runtime, 10, 50);
  check<double, void>(runtime, 10, 50);
}

}  // namespace
}  // namespace everkernel::test
