#include "runtime/trace/sm_clock.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace everkernel::detail {
namespace {

constexpr double kLongestStretchNs = 1e6;
// In less time, the timer's steps would decide the slope.
constexpr double kShortestForSlopeNs = 2e4;
// SM clocks run at between 100 MHz and 4 GHz.
constexpr double kSlowest = 10;
constexpr double kFastest = 0.25;

double between(std::uint64_t from, std::uint64_t to) {
  return static_cast<double>(static_cast<std::int64_t>(to - from));
}

/// The first records, as far as one line can serve them.
std::span<const TraceRecord> first_stretch(std::span<const TraceRecord> records) {
  const auto is_apart = [&](const TraceRecord& record) {
    return record.launch != records[0].launch || between(records[0].ns, record.ns) > kLongestStretchNs;
  };
  return {records.begin(), std::ranges::find_if(records, is_apart)};
}

/// The least-squares line through a stretch, whose first record is the origin.
struct Line {
  double ns_per_cycle;
  double offset_ns;
};

Line fit(std::span<const TraceRecord> stretch, double usual_ns_per_cycle) {
  const auto count = static_cast<double>(stretch.size());
  double mean_cycles = 0;
  double mean_ns = 0;
  for (const TraceRecord& record : stretch) {
    mean_cycles += between(stretch[0].cycles, record.cycles) / count;
    mean_ns += between(stretch[0].ns, record.ns) / count;
  }
  double covariance = 0;
  double variance = 0;
  for (const TraceRecord& record : stretch) {
    const double cycles = between(stretch[0].cycles, record.cycles) - mean_cycles;
    covariance += cycles * (between(stretch[0].ns, record.ns) - mean_ns);
    variance += cycles * cycles;
  }
  const bool has_slope = between(stretch[0].ns, stretch.back().ns) >= kShortestForSlopeNs && variance > 0;
  const double slope = has_slope ? std::clamp(covariance / variance, kFastest, kSlowest) : usual_ns_per_cycle;
  return {slope, mean_ns - slope * mean_cycles};
}

/// Over all launches, for stretches that are too short to tell.
double usual_ns_per_cycle(std::span<const TraceRecord> records) {
  double ns = 0;
  double cycles = 0;
  for (std::size_t i = 1; i < records.size(); ++i) {
    if (records[i].launch != records[i - 1].launch) continue;
    ns += between(records[i - 1].ns, records[i].ns);
    cycles += between(records[i - 1].cycles, records[i].cycles);
  }
  if (ns < kShortestForSlopeNs && records.size() > 1) {
    ns = between(records.front().ns, records.back().ns);
    cycles = between(records.front().cycles, records.back().cycles);
  }
  const bool plausible = ns >= kShortestForSlopeNs && ns >= kFastest * cycles && ns <= kSlowest * cycles;
  return plausible ? ns / cycles : 0.5;
}

double timer_step_ns(std::span<const TraceRecord> records) {
  std::uint64_t step = 0;
  for (const TraceRecord& record : records) step = std::gcd(step, record.ns - records[0].ns);
  return static_cast<double>(step);
}

}  // namespace

std::vector<Interval> intervals_of(std::span<const TraceRecord> records) {
  const double usual = usual_ns_per_cycle(records);
  // Half a step either way, and a little for the error of the line itself.
  const double leeway = timer_step_ns(records) * 9 / 16;
  std::vector<Interval> intervals;
  while (!records.empty()) {
    const std::span<const TraceRecord> stretch = first_stretch(records);
    const Line line = fit(stretch, usual);
    const auto on_line = [&](std::uint64_t cycles) {
      return line.offset_ns + line.ns_per_cycle * between(stretch[0].cycles, cycles);
    };
    // Where the line strays further from the timer than its steps explain, the SM's speed has changed.
    const auto correction = [&](const TraceRecord& record) {
      const double stray = between(stretch[0].ns, record.ns) - on_line(record.cycles);
      return stray - std::clamp(stray, -leeway, leeway);
    };
    for (std::size_t i = 0; i < stretch.size(); ++i) {
      const TraceRecord& record = stretch[i];
      const TraceRecord& before = stretch[i > 0 ? i - 1 : 0];
      const auto time_of = [&](std::uint64_t cycles) -> std::int64_t {
        const double share = between(before.cycles, cycles) / std::max(1.0, between(before.cycles, record.cycles));
        const double corrected = on_line(cycles) + std::lerp(correction(before), correction(record), share);
        return static_cast<std::int64_t>(stretch[0].ns) + std::llround(corrected);
      };
      const std::int64_t begin = std::max(time_of(record.began), intervals.empty() ? 0 : intervals.back().end);
      intervals.push_back({begin, std::max(begin, time_of(record.ended))});
    }
    records = records.subspan(stretch.size());
  }
  return intervals;
}

}  // namespace everkernel::detail
