// How an SM records what it has run and loaded, when the Runtime traces.
#pragma once

#include <device/protocol/clock.hpp>
#include <device/protocol/lanes.hpp>

namespace everkernel::detail {

/// Writes one track of a trace, over its oldest records. One thread uses it.
class TrackWriter {
 public:
  TrackWriter() = default;

  EVERKERNEL_PORTABLE TrackWriter(const Launch& launch, std::uint32_t sm, Track track)
      : track_(track_number(sm, track)), cursor_(launch.trace.cursors[track_]) {}

  EVERKERNEL_PORTABLE void begin() { began_ = now_long_cycles(), bytes_ = 0; }
  EVERKERNEL_PORTABLE void add_bytes(std::uint64_t bytes) { bytes_ += bytes; }
  EVERKERNEL_PORTABLE void end() { ended_ = now_long_cycles(); }
  EVERKERNEL_PORTABLE std::uint64_t bytes() const { return bytes_; }

  /// The slow part, for when nothing waits for this thread.
  EVERKERNEL_PORTABLE void write(const Launch& launch, const Work& work) {
    const TraceMemory& trace = launch.trace;
    const std::uint64_t ns = now_ns();
    // On the CPU both are one clock, and the thread could be descheduled between two looks at it.
    const std::uint64_t cycles = kLanes > 1 ? now_long_cycles() : 2 * ns;
    const std::uint32_t at = cursor_.next;
    trace.records[std::size_t{track_} * trace.capacity + at] = {.ns = ns,
                                                                .cycles = cycles,
                                                                .began = began_,
                                                                .ended = ended_,
                                                                .bytes = bytes_,
                                                                .launch = launch.number,
                                                                .command = work.command,
                                                                .round = work.round,
                                                                .task = work.instruction.task,
                                                                .variant = work.instruction.variant};
    cursor_ = at + 1 == trace.capacity ? TrackCursor{0, 1} : TrackCursor{at + 1, cursor_.wrapped};
    trace.cursors[track_] = cursor_;
  }

 private:
  std::uint32_t track_;
  TrackCursor cursor_;
  std::uint64_t began_;
  std::uint64_t ended_;
  std::uint64_t bytes_;
};

}  // namespace everkernel::detail
