// From records, made up here, to times.
#include <everkernel/trace.hpp>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "runtime/graph/private.hpp"
#include "runtime/trace/sm_clock.hpp"
#include "runtime/trace/timeline.hpp"

namespace everkernel::detail {
namespace {

constexpr std::int64_t kEpoch = 1'700'000'000'000'000'000;

TEST(SmClock, IsFarFinerThanATimerThatStepsEachMicrosecond) {
  constexpr std::int64_t kStep = 1024;
  std::mt19937 random(1);
  std::vector<TraceRecord> records;
  std::vector<Interval> truth;
  std::int64_t now = 0;
  // The SM's clock is slower in the second launch, and counts from elsewhere.
  for (const std::uint32_t launch : {1, 2}) {
    const auto cycles = [&](std::int64_t ns) {
      return static_cast<std::uint64_t>(static_cast<double>(ns) * (launch == 1 ? 1.98 : 1.4)) + 1'000'000'007 / launch;
    };
    for (int i = 0; i < 1000; ++i) {
      const std::int64_t begin = now + 500 + static_cast<std::int64_t>(random() % 2000);
      const std::int64_t end = begin + 300 + static_cast<std::int64_t>(random() % 6000);
      now = end + 100;
      records.push_back({.ns = static_cast<std::uint64_t>((kEpoch + now) / kStep * kStep),
                         .cycles = cycles(now),
                         .began = cycles(begin),
                         .ended = cycles(end),
                         .launch = launch});
      truth.push_back({kEpoch + begin, kEpoch + end});
    }
  }
  const std::vector<Interval> found = intervals_of(records);
  ASSERT_EQ(found.size(), truth.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    // The timer is half a step behind on average, on all SMs alike.
    ASSERT_LT(std::abs(found[i].begin + kStep / 2 - truth[i].begin), kStep / 6) << i;
    ASSERT_LT(std::abs((found[i].end - found[i].begin) - (truth[i].end - truth[i].begin)), 10) << i;
  }
}

TEST(SmClock, FollowsAFineTimerWhenTheSmsSpeedWanders) {
  const auto cycles = [](std::int64_t ns) {
    const auto time = static_cast<double>(ns);
    return static_cast<std::uint64_t>(1.9 * time + 1000 * std::sin(time / 50'000) + 1000);
  };
  std::vector<TraceRecord> records;
  for (std::int64_t end = 5003; end < 3'000'000; end += 5003) {
    records.push_back(
        {static_cast<std::uint64_t>((kEpoch + end) / 32 * 32), cycles(end), cycles(end - 4600), cycles(end)});
  }
  std::int64_t end = kEpoch;
  for (const Interval& interval : intervals_of(records)) {
    end += 5003;
    ASSERT_LT(std::abs(interval.end - end), 50);
    ASSERT_LT(std::abs(interval.begin - (end - 4600)), 100);
  }
}

TraceRecord record(std::uint32_t round, std::uint16_t task, std::uint64_t begin_us, std::uint64_t end_us,
                   std::uint64_t bytes = 0) {
  return {kEpoch + 1000 * end_us, 2000 * end_us, 2000 * begin_us, 2000 * end_us, bytes, 1, 7, round, task, task};
}

Trace trace_of(const std::vector<SmRecords>& sms) {
  Trace trace;
  Private::state(trace) = std::make_shared<const Timeline>(make_timeline("GPU", {"First", "Second", "Aside"}, sms));
  return trace;
}

auto times(const std::string& type, std::uint64_t tasks, std::uint64_t bytes, double path_us, double waiting_us) {
  return ::testing::FieldsAre(type, tasks, bytes, path_us, waiting_us);
}

TEST(CriticalPath, GoesFromTheEndOfOneTaskOnItsLastSmToTheEndOfTheNext) {
  const Trace trace = trace_of({{.runs = {record(0, 0, 10, 14), record(0, 2, 14, 15), record(0, 1, 22, 26)},
                                 .loads = {record(0, 1, 11, 23, 3000)}},
                                {.runs = {record(0, 0, 11, 20), record(0, 1, 23, 31), record(1, 0, 40, 43)},
                                 .loads = {record(0, 1, 12, 24, 5000)}}});
  EXPECT_THAT(trace.times(), ::testing::ElementsAre(times("Second", 1, 8000, 11, 2), times("First", 2, 0, 5 + 3, 0),
                                                    times("Aside", 1, 0, 5, 4)));
  EXPECT_THAT(trace.summary(1e9), ::testing::HasSubstr("12.0       4.0  all, in 2 runs with 9.0 us between two"));
}

TEST(CriticalPath, LeavesOutARunOfWhichOneSmHasLostAPart) {
  const Trace trace = trace_of({{.runs = {record(4, 1, 20, 25), record(5, 0, 30, 32)}, .overwritten = true},
                                {.runs = {record(3, 0, 1, 2), record(4, 0, 10, 18), record(5, 0, 30, 33)}}});
  EXPECT_THAT(trace.times(), ::testing::ElementsAre(times("First", 1, 0, 3, 0)));
}

}  // namespace
}  // namespace everkernel::detail
