// How a task that indexes a view beyond its end is reported, with RuntimeOptions::check_indices.
#pragma once

#include <device/protocol/waits.hpp>

namespace everkernel::detail {

/// Where the arguments of `work` have `view`, or else a view that equals it, since a task may index a copy.
EVERKERNEL_PORTABLE std::uint32_t offset_of_view(const Work& work, const void* view) {
  const std::uint32_t bytes = work.instruction.argument_bytes;
  const Byte* arguments = bytes <= kStagedArgumentBytes ? work.staged : work.arguments;
  const auto* wanted = static_cast<const Byte*>(view);
  std::uint32_t found = StrayIndex::kNoArgument;
  for (std::uint32_t offset = 0; offset + sizeof(In<void>) <= bytes; offset += alignof(In<void>)) {
    if (arguments + offset == wanted) return offset;
    std::uint32_t same = 0;
    while (same < sizeof(In<void>) && arguments[offset + same] == wanted[same]) ++same;
    if (same == sizeof(In<void>) && found == StrayIndex::kNoArgument) found = offset;
  }
  return found;
}

/// Aborts the launch. Only the first report counts.
EVERKERNEL_PORTABLE void report_stray_index(Health& health, const Work& work, const void* view, std::uint64_t index,
                                            std::uint64_t size) {
  StrayIndex& stray = health.stray;
  if (load_relaxed(stray.claimed) != 0 || compare_exchange(stray.claimed, 0, 1) != 0) return;
  store_relaxed(stray.variant, std::uint64_t{work.instruction.variant});
  store_relaxed(stray.offset, std::uint64_t{offset_of_view(work, view)});
  store_relaxed(stray.index, index);
  store_relaxed(stray.size, size);
  store_release(stray.status, status_of(work, Stall::running).word());
  store_release(health.aborted, std::uint64_t{1});
}

}  // namespace everkernel::detail
