#include "runtime/executor/trace_buffer.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace everkernel::detail {
namespace {

constexpr int kMostTasks = 1 << 20;

}  // namespace

TraceBuffer::TraceBuffer(Executor& executor, int tasks) : executor_(executor) {
  if (tasks < 0 || tasks > kMostTasks) {
    throw InvalidArgument(
        fmt::format("RuntimeOptions::trace_tasks is {}, but must be from 0 to {}.", tasks, kMostTasks));
  }
  if (tasks == 0) return;
  // The oldest record may belong to a run of which the others are gone, so it cannot count.
  memory_.capacity = static_cast<std::uint32_t>(tasks) + 1;
  grow(executor.info().sms);
}

void TraceBuffer::grow(int blocks) {
  const std::uint32_t tracks = track_number(blocks, Track::runs);
  if (memory_.capacity == 0 || tracks <= tracks_) return;
  const std::size_t records = std::size_t{tracks} * memory_.capacity;
  const Allocation larger =
      executor_.allocate(records * sizeof(TraceRecord) + tracks * sizeof(TrackCursor), Memory::device);
  auto* first = static_cast<TraceRecord*>(larger.address);
  const TraceMemory memory{first, reinterpret_cast<TrackCursor*>(first + records), memory_.capacity};
  if (tracks_ > 0) {
    executor_.copy(memory.records, memory_.records, std::size_t{tracks_} * memory_.capacity * sizeof(TraceRecord));
    executor_.copy(memory.cursors, memory_.cursors, tracks_ * sizeof(TrackCursor));
    executor_.free(allocation_);
  }
  tracks_ = tracks;
  allocation_ = larger;
  memory_ = memory;
}

TraceBuffer::~TraceBuffer() {
  if (allocation_.address != nullptr) executor_.free(allocation_);
}

std::vector<SmRecords> TraceBuffer::take() {
  std::vector<TrackCursor> cursors(tracks_);
  executor_.copy(cursors.data(), memory_.cursors, tracks_ * sizeof(TrackCursor));
  const auto read = [&](std::uint32_t track) {
    const auto [next, wrapped] = cursors[track];
    std::vector<TraceRecord> records(wrapped != 0 ? memory_.capacity : next);
    if (records.empty()) return records;
    executor_.copy(records.data(), memory_.records + std::size_t{track} * memory_.capacity,
                   records.size() * sizeof(TraceRecord));
    std::rotate(records.begin(), records.begin() + next, records.end());
    return records;
  };

  std::vector<SmRecords> sms(tracks_ / track_number(1, Track::runs));
  for (std::uint32_t sm = 0; sm < sms.size(); ++sm) {
    const std::uint32_t runs = track_number(sm, Track::runs);
    sms[sm] = {read(runs), read(track_number(sm, Track::loads)), cursors[runs].wrapped != 0};
  }
  std::ranges::fill(cursors, TrackCursor{});
  executor_.copy(memory_.cursors, cursors.data(), tracks_ * sizeof(TrackCursor));
  return sms;
}

}  // namespace everkernel::detail
