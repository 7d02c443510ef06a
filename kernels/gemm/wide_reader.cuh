// How the wide GEMM reads the ring if it has weights to unpack. While wgmma runs, a warp issues only about one
// instruction in four cycles, so this has fewer than RingReader.
#pragma once

#include <device/ring_reader.cuh>

namespace everkernel::detail {

/// Takes runs of up to four stages, one run at a time. Lane i follows a run's stage i. A whole warp uses it, and the
/// ring only again after `finish`.
class WideReader {
 public:
  __device__ WideReader(RingReader& ring, std::uint32_t lane)
      : ring_(ring), next_(ring.position()), first_(next_.stage), lane_(lane) {
    next_.advance(ring.stages(), lane % 4);
  }

  /// Whether this lane's stage of the next run has come. It has no branch, and does not wait.
  __device__ bool peek(std::uint32_t count) const {
    return block_state().full[next_.stage].has_passed_already(next_.parity(), lane_ < count);
  }

  __device__ void await(std::uint32_t count) {
    const auto has_come = [&] { return block_state().full[next_.stage].has_passed(next_.parity(), lane_ < count); };
    if (warp_spin_until(has_come)) return;
    block_state().stall.store(static_cast<std::uint32_t>(Stall::stage));
    moves_ = 0, lane_ = 32;
  }

  /// The first stage of the next run.
  __device__ std::uint32_t first() const { return first_; }

  /// Moves past the next run, which has come.
  __device__ void take(std::uint32_t count) {
    const std::uint32_t step = count & moves_;
    held_ = next_.stage;
    next_.advance(ring_.stages(), step);
    first_ = min(first_ + step, first_ + step - ring_.stages());
  }

  /// Releases the run that was taken last, with no fence.
  __device__ void release(std::uint32_t count, bool wanted = true) const {
    __syncwarp();
    block_state().empty[held_].arrive(wanted && lane_ < count);
  }

  /// The next release waits for `word`, which follows from what was read.
  __device__ void hold_for(std::uint32_t word) { held_ = after(word, held_); }

  __device__ void finish() const { ring_.move_to({first_, __shfl_sync(0xFFFFFFFF, next_.lap, 0)}); }

 private:
  RingReader& ring_;
  RingCursor next_;
  std::uint32_t first_;
  std::uint32_t held_ = 0;
  // After an abort it neither waits nor moves nor releases.
  std::uint32_t lane_;
  std::uint32_t moves_ = ~0U;
};

}  // namespace everkernel::detail
