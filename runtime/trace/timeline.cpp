#include "runtime/trace/timeline.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <tuple>

#include "runtime/trace/sm_clock.hpp"

namespace everkernel::detail {
namespace {

constexpr std::int64_t kLatest = std::numeric_limits<std::int64_t>::max();

/// Gives numbers, in the order of time, to the runs of which no record can have been overwritten.
class WholeRuns {
 public:
  WholeRuns(const std::vector<SmRecords>& sms, const std::vector<std::vector<Interval>>& times) {
    std::map<Key, std::int64_t> beginnings;
    std::int64_t lost_until = -1;
    for (std::size_t sm = 0; sm < sms.size(); ++sm) {
      if (sms[sm].overwritten) lost_until = std::max(lost_until, times[sm].front().begin);
      for (std::size_t i = 0; i < times[sm].size(); ++i) {
        std::int64_t& beginning = beginnings.try_emplace(key_of(sms[sm].runs[i]), kLatest).first->second;
        beginning = std::min(beginning, times[sm][i].begin);
      }
    }
    std::vector<std::pair<std::int64_t, Key>> whole;
    for (const auto& [key, beginning] : beginnings) {
      if (beginning > lost_until) whole.emplace_back(beginning, key);
    }
    std::ranges::sort(whole);
    for (std::uint32_t number = 0; number < whole.size(); ++number) numbers_[whole[number].second] = number;
  }

  [[nodiscard]] std::optional<std::uint32_t> number_of(const TraceRecord& record) const {
    const auto found = numbers_.find(key_of(record));
    return found != numbers_.end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  // Rounds are counted anew after a failure, so the command is part of it.
  using Key = std::uint64_t;
  static Key key_of(const TraceRecord& record) { return Cursor{record.command, record.round}.word(); }

  std::map<Key, std::uint32_t> numbers_;
};

std::vector<Slice> slices_of(const std::vector<SmRecords>& sms) {
  std::vector<std::vector<Interval>> run_times(sms.size());
  std::ranges::transform(sms, run_times.begin(), [](const SmRecords& sm) { return intervals_of(sm.runs); });
  const WholeRuns whole(sms, run_times);

  std::vector<Slice> slices;
  for (std::uint32_t sm = 0; sm < sms.size(); ++sm) {
    const auto add = [&](Activity activity, const TraceRecord& record, Interval time) {
      const std::optional<std::uint32_t> run = whole.number_of(record);
      const std::uint64_t bytes = activity == Activity::waiting ? 0 : record.bytes;
      if (run) slices.push_back({time.begin, time.end, bytes, sm, *run, record.task, record.variant, activity});
    };
    const std::vector<TraceRecord>& runs = sms[sm].runs;
    for (std::size_t i = 0; i < runs.size(); ++i) {
      const bool waited = i > 0 && runs[i - 1].launch == runs[i].launch && whole.number_of(runs[i - 1]);
      if (waited) add(Activity::waiting, runs[i], {run_times[sm][i - 1].end, run_times[sm][i].begin});
      add(Activity::running, runs[i], run_times[sm][i]);
    }
    const std::vector<Interval> load_times = intervals_of(sms[sm].loads);
    for (std::size_t i = 0; i < load_times.size(); ++i) add(Activity::loading, sms[sm].loads[i], load_times[i]);
  }

  std::int64_t origin = kLatest;
  for (const Slice& slice : slices) origin = std::min(origin, slice.begin);
  for (Slice& slice : slices) slice.begin -= origin, slice.end -= origin;
  return slices;
}

std::vector<PathStep> path_of(const std::vector<Slice>& slices) {
  std::map<std::uint64_t, PathStep> tasks;
  std::map<std::uint32_t, std::int64_t> run_begins;
  for (const Slice& slice : slices) {
    const PathStep unseen{0, kLatest, 0, 0, slice.run, slice.task, slice.variant};
    PathStep& step = tasks.try_emplace(std::uint64_t{slice.run} << 16 | slice.task, unseen).first->second;
    step.bytes += slice.bytes;
    if (slice.activity != Activity::running) continue;
    step.begin = std::min(step.begin, slice.begin);
    step.end = std::max(step.end, slice.end);
    std::int64_t& run_begin = run_begins.try_emplace(slice.run, kLatest).first->second;
    run_begin = std::min(run_begin, slice.begin);
  }

  std::vector<PathStep> path;
  for (const auto& [key, step] : tasks) {
    // A failure can come between a task's load and its run.
    if (step.begin != kLatest) path.push_back(step);
  }
  std::ranges::sort(path, {}, [](const PathStep& step) { return std::tuple(step.run, step.end, step.task); });
  for (std::size_t i = 0; i < path.size(); ++i) {
    PathStep& step = path[i];
    step.from = i > 0 ? path[i - 1].end : 0;
    if (i == 0 || path[i - 1].run != step.run) step.from = std::max(step.from, run_begins[step.run]);
    step.begin = std::max(step.begin, step.from);
    step.end = std::max(step.end, step.from);
  }
  return path;
}

}  // namespace

Timeline make_timeline(std::string device, std::vector<std::string> variants, const std::vector<SmRecords>& sms) {
  Timeline timeline{std::move(device), std::move(variants), static_cast<std::uint32_t>(sms.size()), slices_of(sms)};
  timeline.path = path_of(timeline.slices);
  return timeline;
}

}  // namespace everkernel::detail
