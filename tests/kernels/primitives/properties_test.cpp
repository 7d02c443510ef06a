// Each primitive gives what the standard library gives, and writes nothing else.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <iterator>
#include <limits>
#include <numeric>
#include <random>
#include <type_traits>

#include "tests/kernels/primitives/support.hpp"

namespace everkernel::test {
namespace {

using functors::Affine;
using functors::Triple;
using std::int64_t;
using std::size_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

EVERKERNEL_SUITE(PrimitiveProperties);

constexpr uint8_t kUntouched = 0xA5;

/// An array between two guards, at any multiple of its type's alignment.
template <class T>
class Guarded : public Span<T> {
 public:
  Guarded(Runtime runtime, size_t size, size_t skew) : runtime_(std::move(runtime)), before_(32 + skew * alignof(T)) {
    memory_ = runtime_.upload(std::vector(before_ + size * sizeof(T) + 32, kUntouched));
    Span<T>::operator=(memory_.slice(before_, size * sizeof(T)).template as<T>());
  }

  /// Whether it starts with as much of `wanted` as it has room for, and nothing else was written.
  template <class Wanted>
  ::testing::AssertionResult holds(const std::vector<Wanted>& wanted) {
    std::vector expected(memory_.size(), kUntouched);
    for (size_t i = 0; i < std::min(wanted.size(), this->size()); ++i) {
      const auto item = static_cast<T>(wanted[i]);
      std::memcpy(&expected[before_ + i * sizeof(T)], &item, sizeof(T));
    }
    const std::vector got = runtime_.download(memory_);
    if (got == expected) return ::testing::AssertionSuccess();
    const size_t byte = std::ranges::mismatch(got, expected).in1 - got.begin();
    return ::testing::AssertionFailure() << "They differ at byte " << static_cast<int64_t>(byte - before_) << '.';
  }

 private:
  Runtime runtime_;
  size_t before_;
  Buffer<uint8_t> memory_;
};

/// One random case. The task is told to take `count` of `size` items.
class Trial {
 public:
  Trial(Runtime on, size_t items, unsigned seed)
      : runtime(std::move(on)), random(seed), size(items), count(items), skewed_(one_in(2)) {
    scratch_ = runtime.upload(std::vector(kPrimitiveScratchBytes / 4 + 1, static_cast<uint32_t>(below(4))));
    scratch = scratch_.as<std::byte>().slice(4 * below(2));
    if (one_in(2)) return;
    const uint64_t asked = one_in(4) ? size + 1 : size - below(size / 4 + 1);
    count = std::min<uint64_t>(asked, size);
    const bool wide = one_in(2);
    count_ = runtime.upload(std::vector{wide && asked > size ? uint64_t{1} << 32 : asked});
    device_count = wide ? NumbersIn(count_) : NumbersIn(count_.as<uint32_t>().slice(0, 1));
  }

  size_t below(size_t end) { return random() % end; }
  bool one_in(size_t times) { return below(times) == 0; }

  template <class T>
  Guarded<T> output(size_t room) {
    return {runtime, room, skewed_ ? below(4) : 0};
  }

  /// Mostly enough for all.
  size_t room() { return one_in(4) ? below(size / 2 + 1) : size; }

  /// Makes `size` items on the device, and leaves the first `count` in `taken`.
  template <class T, class Make>
  Guarded<T> input(std::vector<T>& taken, Make make) {
    taken.resize(size);
    std::ranges::generate(taken, make);
    Guarded<T> items = output<T>(size);
    runtime.upload(items, taken);
    taken.resize(count);
    return items;
  }

  template <class T>
  T any_bits() {
    const uint64_t bits[] = {random(), random()};
    T item;
    std::memcpy(static_cast<void*>(&item), bits, sizeof(T));
    return item;
  }

  template <class T>
  Guarded<T> input(std::vector<T>& taken) {
    return input(taken, [&] { return any_bits<T>(); });
  }

  void run(const Task& task) { run_task(runtime, task); }

  Runtime runtime;
  std::mt19937_64 random;
  size_t size;
  size_t count;
  NumbersIn device_count;
  Span<void> scratch;

 private:
  bool skewed_;
  Buffer<uint32_t> scratch_;
  Buffer<uint64_t> count_;
};

/// On three SMs the longer cases take several rounds. A GPU also runs them on all of its own.
void for_trials(Device device, const std::function<void(Trial&)>& check, size_t longest = 230'000) {
  for (const int sms : {3, 0}) {
    if (sms == 0 && device == Device::cpu) break;
    const Runtime runtime({.device = device, .sms = sms});
    unsigned seed = 100 * sms;
    for (const size_t size : {size_t{0}, size_t{1}, size_t{5}, size_t{384}, size_t{1537}, size_t{13'824},
                              size_t{13'825}, longest / 5, longest}) {
      SCOPED_TRACE(::testing::Message() << size << " items, sms = " << sms);
      Trial trial(runtime, size, ++seed);
      check(trial);
    }
  }
}

template <class T>
void check_fill_and_copy(Trial& trial) {
  std::vector<T> taken;
  const auto items = trial.input(taken);
  auto copies = trial.output<T>(trial.size);
  auto filled = trial.output<T>(trial.size);
  const T value = trial.any_bits<T>();
  trial.run(copy(items, copies, {.count = trial.device_count}));
  trial.run(fill(filled, value, {.count = trial.device_count}));
  EXPECT_TRUE(copies.holds(taken));
  EXPECT_TRUE(filled.holds(std::vector(trial.count, value)));
}

TEST_P(PrimitiveProperties, FillAndCopy) {
  for_trials(GetParam(), check_fill_and_copy<uint8_t>, 60'000);
  for_trials(GetParam(), check_fill_and_copy<Affine>, 30'000);
  for_trials(GetParam(), check_fill_and_copy<Triple>, 30'000);
}

template <class T, class Sum, class Op>
void check_reduce(Trial& trial, const Operator<Sum>& on_device, Sum identity, Op op) {
  std::vector<T> taken;
  const auto items = trial.input(taken);
  auto result = trial.output<Sum>(1);
  trial.run(everkernel::reduce(items, result, trial.scratch, {.count = trial.device_count, .op = on_device}));
  EXPECT_TRUE(result.holds(std::vector{std::accumulate(taken.begin(), taken.end(), identity, op)}));
}

TEST_P(PrimitiveProperties, ReduceSumsBytesInAWiderType) {
  for_trials(GetParam(), [](Trial& trial) { check_reduce<std::int8_t, int64_t>(trial, {}, 0, std::plus()); });
}

TEST_P(PrimitiveProperties, ReduceFindsTheLeastAndPassesOverNans) {
  for_trials(GetParam(), [](Trial& trial) {
    const auto least = [](float a, float b) { return std::isnan(b) ? a : std::min(a, b); };
    check_reduce<float, float>(trial, Minimum{}, std::numeric_limits<float>::infinity(), least);
  });
}

TEST_P(PrimitiveProperties, ReduceTakesAUsersOperator) {
  const Operator<Triple> op(functors::AddTriples{}, {}, code_of("AddTriples"));
  for_trials(
      GetParam(), [&](Trial& trial) { check_reduce<Triple, Triple>(trial, op, {}, functors::AddTriples{}); }, 60'000);
}

template <class T, class Sum, class Op>
void check_scans(Trial& trial, const Operator<Sum>& on_device, Sum identity, Op op) {
  std::vector<T> taken;
  auto items = trial.input(taken, [&] {
    T item = trial.any_bits<T>();
    if constexpr (std::is_same_v<T, Affine>) item.scale |= 1;  // Or the product would soon forget the earlier items.
    return item;
  });
  auto sums = trial.output<Sum>(trial.size);
  auto total = trial.output<Sum>(1);
  std::vector<Sum> wanted(trial.count);
  std::exclusive_scan(taken.begin(), taken.end(), wanted.begin(), identity, op);
  trial.run(everkernel::exclusive_scan(items, sums, trial.scratch,
                                       {.count = trial.device_count, .op = on_device, .total = total}));
  EXPECT_TRUE(sums.holds(wanted));
  EXPECT_TRUE(total.holds(std::vector{std::accumulate(taken.begin(), taken.end(), identity, op)}));

  if constexpr (std::is_same_v<T, Sum>) {
    std::vector<T> in_place = trial.runtime.download(items);
    std::inclusive_scan(taken.begin(), taken.end(), in_place.begin(), op);
    trial.run(everkernel::inclusive_scan(items, items, trial.scratch, {.count = trial.device_count, .op = on_device}));
    EXPECT_TRUE(items.holds(in_place));
  }
}

TEST_P(PrimitiveProperties, ScansSumWords) {
  for_trials(GetParam(), [](Trial& trial) { check_scans<uint32_t, uint32_t>(trial, {}, 0, std::plus()); });
}

TEST_P(PrimitiveProperties, ScansTakeTheGreatestInAWiderType) {
  const auto greatest = [](int64_t a, int64_t b) { return std::max(a, b); };
  for_trials(
      GetParam(),
      [&](Trial& trial) {
        check_scans<std::int16_t, int64_t>(trial, Maximum{}, std::numeric_limits<int64_t>::min(), greatest);
      },
      60'000);
}

TEST_P(PrimitiveProperties, ScansKeepTheOrderOfAUsersOperator) {
  const Operator<Affine> op(functors::Compose{}, {1, 0}, code_of("Compose"));
  for_trials(
      GetParam(),
      [&](Trial& trial) {
        check_scans<Affine, Affine>(trial, op, {1, 0}, functors::Compose{});
      },
      120'000);
}

template <class T>
std::vector<T> items_at(const std::vector<T>& items, const std::vector<size_t>& positions) {
  std::vector<T> found;
  std::ranges::transform(positions, std::back_inserter(found), [&](size_t at) { return items[at]; });
  return found;
}

std::vector<size_t> all_positions(size_t count) {
  std::vector<size_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

template <class Index, class T>
void check_partition(Trial& trial, const Guarded<T>& items, const std::vector<T>& taken, SelectOptions<T> options,
                     const std::function<bool(size_t)>& is_kept) {
  std::vector<size_t> kept, others;
  std::ranges::partition_copy(all_positions(trial.count), back_inserter(kept), back_inserter(others), is_kept);
  auto picked = trial.output<T>(trial.room());
  auto rejected = trial.output<T>(trial.room());
  auto positions = trial.output<Index>(trial.room());
  auto found = trial.output<Index>(1);
  const bool partitions = !trial.one_in(3);
  const bool with_positions = !trial.one_in(3);
  options.count = trial.device_count;
  if (with_positions) options.positions = positions;
  trial.run(partitions ? partition(items, picked, rejected, found, trial.scratch, options)
                       : select(items, picked, found, trial.scratch, options));
  EXPECT_TRUE(found.holds(std::vector{kept.size()}));
  EXPECT_TRUE(picked.holds(items_at(taken, kept)));
  EXPECT_TRUE(rejected.holds(partitions ? items_at(taken, others) : std::vector<T>()));
  EXPECT_TRUE(positions.holds(with_positions ? kept : std::vector<size_t>()));
}

TEST_P(PrimitiveProperties, SelectAndPartitionByAUsersPredicate) {
  for_trials(GetParam(), [](Trial& trial) {
    std::vector<uint32_t> taken;
    const auto items = trial.input(taken, [&] { return trial.below(1000); });
    for (const uint32_t limit : {trial.one_in(2) ? 0U : 1000U, trial.one_in(3) ? 2U : 500U}) {
      check_partition<uint32_t>(trial, items, taken, {.keep = {functors::Below{limit}, code_of("Below")}},
                                [&](size_t i) { return taken[i] < limit; });
    }
  });
}

TEST_P(PrimitiveProperties, SelectAndPartitionByFlags) {
  const auto check = [](Trial& trial) {
    std::vector<Triple> taken;
    std::vector<uint8_t> flags;
    const auto items = trial.input(taken);
    const auto on_device = trial.input(flags, [&] { return 64 * trial.below(3); });
    check_partition<int64_t>(trial, items, taken, {.flags = on_device}, [&](size_t i) { return flags[i] != 0; });
  };
  for_trials(GetParam(), check, 140'000);
}

TEST_P(PrimitiveProperties, SelectTakesWhatIsNotZeroByDefault) {
  const auto check = [](Trial& trial) {
    const float values[] = {0.0F, -0.0F, 1.5F, -3.0F, std::numeric_limits<float>::quiet_NaN()};
    std::vector<Bf16> taken;
    const auto items = trial.input(taken, [&] { return Bf16(values[trial.below(5)]); });
    check_partition<int>(trial, items, taken, {}, [&](size_t i) { return static_cast<float>(taken[i]) != 0; });
  };
  for_trials(GetParam(), check, 70'000);
}

template <class T, class Index, class Same>
void check_runs(Trial& trial, const Predicate<T, 2>& on_device, Same same) {
  // Runs of a few items, and some that span whole tiles.
  std::vector<T> taken;
  T last{};
  size_t left = 0;
  const auto items = trial.input(taken, [&] {
    if (left == 0) {
      last = trial.any_bits<T>();
      left = 1 + trial.below(trial.one_in(4000) ? 50'000 : 6);
    }
    --left;
    if constexpr (std::is_same_v<T, Triple>) ++last.parts[1];
    return last;
  });
  std::vector<size_t> heads;
  std::ranges::unique_copy(all_positions(trial.count), back_inserter(heads),
                           [&](size_t a, size_t b) { return same(taken[a], taken[b]); });
  std::vector<size_t> sizes;
  sizes.reserve(heads.size());
  for (size_t i = 0; i < heads.size(); ++i)
    sizes.push_back((i + 1 < heads.size() ? heads[i + 1] : trial.count) - heads[i]);

  for (const bool with_lengths : {false, true}) {
    auto picked = trial.output<T>(trial.room());
    auto positions = trial.output<Index>(trial.room());
    auto lengths = trial.output<Index>(trial.room());
    auto found = trial.output<Index>(1);
    const RunOptions<T> options{.count = trial.device_count, .equal = on_device, .positions = positions};
    trial.run(with_lengths ? run_lengths(items, picked, lengths, found, trial.scratch, options)
                           : unique(items, picked, found, trial.scratch, options));
    EXPECT_TRUE(found.holds(std::vector{heads.size()}));
    EXPECT_TRUE(picked.holds(items_at(taken, heads)));
    EXPECT_TRUE(positions.holds(heads));
    EXPECT_TRUE(lengths.holds(with_lengths ? sizes : std::vector<size_t>()));
  }
}

TEST_P(PrimitiveProperties, UniqueAndRunLengthsOfNumbers) {
  for_trials(GetParam(), [](Trial& trial) { check_runs<int, uint32_t>(trial, {}, std::equal_to()); });
}

TEST_P(PrimitiveProperties, UniqueAndRunLengthsByAUsersEquality) {
  const Predicate<Triple, 2> same(functors::SameFirstPart{}, code_of("SameFirstPart"));
  for_trials(
      GetParam(), [&](Trial& trial) { check_runs<Triple, uint64_t>(trial, same, functors::SameFirstPart{}); }, 70'000);
}

template <class Count, class T, class Bin>
void check_histogram(Trial& trial, const Guarded<T>& items, const std::vector<T>& taken, int64_t bins,
                     const std::type_identity_t<BinOf<T>>& on_device, Bin bin_of) {
  std::vector<size_t> wanted(bins);
  for (const T& item : taken) {
    if (const int64_t bin = bin_of(item); bin >= 0 && bin < bins) ++wanted[bin];
  }
  auto counts = trial.output<Count>(bins);
  trial.run(histogram(items, counts, {.count = trial.device_count, .bin_of = on_device}));
  EXPECT_TRUE(counts.holds(wanted));
}

TEST_P(PrimitiveProperties, HistogramOfIntegers) {
  const auto check = [](Trial& trial) {
    std::vector<std::int16_t> taken;
    const auto items = trial.input(taken, [&] { return static_cast<int>(trial.below(400)) - 100; });
    check_histogram<int>(trial, items, taken, trial.below(350), {}, std::identity());
    // The reciprocal of 49, times 49, is less than one.
    check_histogram<int>(trial, items, taken, 3, EvenBins{-2, 145, 3},
                         [](int x) { return x < -2 ? -1 : (x + 2) / 49; });
  };
  for_trials(GetParam(), check, 70'000);
}

TEST_P(PrimitiveProperties, HistogramByAUsersBinsOfWhichSharedMemoryHoldsAllOrSome) {
  const auto check = [](Trial& trial) {
    std::vector<uint32_t> taken;
    const auto items = trial.input(taken);
    for (const int shift : {20, 15}) {
      const functors::HighBits bin_of{shift};
      check_histogram<uint64_t>(trial, items, taken, (1 << (32 - shift)) - 9, {bin_of, code_of("HighBits")}, bin_of);
    }
  };
  for_trials(GetParam(), check, 70'000);
}

template <class Key>
void check_top_k(Trial& trial) {
  // Many ties, and keys that differ in their last digit alone.
  std::vector<Key> taken;
  const size_t spread = trial.one_in(2) ? 9 : 100'000;
  const auto keys = trial.input(taken, [&] {
    const auto small = static_cast<int64_t>(trial.below(spread)) - 4;
    return static_cast<Key>(trial.one_in(2) ? small : small * (int64_t{1} << 30));
  });
  const bool smallest = trial.one_in(2);
  std::vector<size_t> order = all_positions(trial.count);
  std::ranges::stable_sort(order,
                           [&](size_t a, size_t b) { return smallest ? taken[a] < taken[b] : taken[b] < taken[a]; });
  for (const size_t k : {trial.below(3), trial.below(trial.size + trial.size / 8 + 3)}) {
    std::vector<size_t> best(order.begin(), order.begin() + std::min(k, trial.count));
    std::ranges::sort(best);
    auto picked = trial.output<Key>(k);
    auto positions = trial.output<uint32_t>(k);
    auto found = trial.output<uint32_t>(1);
    trial.run(top_k(keys, picked, trial.scratch,
                    {.count = trial.device_count, .smallest = smallest, .positions = positions, .found = found}));
    EXPECT_TRUE(found.holds(std::vector{best.size()}));
    EXPECT_TRUE(picked.holds(items_at(taken, best)));
    EXPECT_TRUE(positions.holds(best));
  }
}

TEST_P(PrimitiveProperties, TopKOfFloats) { for_trials(GetParam(), check_top_k<float>, 90'000); }
TEST_P(PrimitiveProperties, TopKOfLongIntegers) { for_trials(GetParam(), check_top_k<int64_t>, 30'000); }
TEST_P(PrimitiveProperties, TopKOfBytes) { for_trials(GetParam(), check_top_k<std::int8_t>, 30'000); }

}  // namespace
}  // namespace everkernel::test
