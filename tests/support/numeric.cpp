#include "tests/support/numeric.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/built_in.hpp"

namespace everkernel::test {
namespace {

constexpr std::uint8_t kPoison = 0xFF;

}  // namespace

double rounded(double value, DataType type) {
  detail::with_type(type, [&]<class T>(T /*element*/) { value = static_cast<float>(T{static_cast<float>(value)}); });
  return value;
}

double roundoff(DataType type) {
  if (type == DataType::fp32) return 0x1p-24;
  return type == DataType::bf16 ? 0x1p-8 : 0x1p-11;
}

Values random_values(std::mt19937& engine, std::size_t count, double limit, DataType type) {
  Values values(count);
  for (double& value : values) value = rounded(limit * (static_cast<double>(engine()) * 0x1p-31 - 1), type);
  return values;
}

::testing::AssertionResult matches(const Values& actual, const std::vector<Expected>& expected) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " elements instead of " << expected.size();
  }
  std::size_t wrong = 0;
  ::testing::AssertionResult failure = ::testing::AssertionFailure();
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const auto [value, tolerance] = expected[i];
    const bool is_poison = std::isnan(actual[i]) && std::signbit(actual[i]);
    if (tolerance < 0 ? is_poison : std::abs(actual[i] - value) <= tolerance) continue;
    if (++wrong > 3) continue;
    failure << '[' << i << "] is " << actual[i];
    if (tolerance < 0) failure << " and was to be left alone; ";
    if (tolerance >= 0) failure << ", not " << value << " within " << tolerance << "; ";
  }
  if (wrong == 0) return ::testing::AssertionSuccess();
  return failure << wrong << " of " << actual.size() << " are wrong";
}

Guarded::Guarded(const Runtime& runtime, std::size_t count, DataType type, std::size_t alignment)
    : runtime_(runtime),
      type_(type),
      guard_bytes_(1024 + alignment),
      memory_(runtime_.allocate<std::uint8_t>(count * size_of(type) + 2 * guard_bytes_)),
      inside_(memory_.slice(guard_bytes_, count * size_of(type))) {
  poison();
}

Guarded::Guarded(const Runtime& runtime, const Values& values, DataType type) : Guarded(runtime, values.size(), type) {
  write(values);
}

void Guarded::poison() { runtime_.upload(memory_, std::vector(memory_.size(), kPoison)); }

void Guarded::write(const Values& values) {
  detail::with_type(type_, [&]<class T>(T /*element*/) {
    std::vector<T> elements(values.size());
    std::ranges::transform(values, elements.begin(), [](double value) { return T{static_cast<float>(value)}; });
    runtime_.upload(inside_, elements);
  });
}

Values Guarded::read() {
  const std::vector<std::uint8_t> all = runtime_.download(memory_);
  const auto guard = static_cast<std::ptrdiff_t>(guard_bytes_);
  EXPECT_EQ(std::count(all.begin(), all.begin() + guard, kPoison), guard) << "Bytes before the buffer were written.";
  EXPECT_EQ(std::count(all.end() - guard, all.end(), kPoison), guard) << "Bytes after the buffer were written.";

  Values values(inside_.bytes() / size_of(type_));
  detail::with_type(type_, [&](auto element) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&element, &all[guard_bytes_ + i * sizeof element], sizeof element);
      values[i] = static_cast<float>(element);
    }
  });
  return values;
}

}  // namespace everkernel::test
