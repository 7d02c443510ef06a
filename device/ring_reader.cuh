// How the compute warps drain the load ring.
#pragma once

#include <device/ring.cuh>

namespace everkernel::detail {

/// Stages that follow each other in the ring.
struct StageRun {
  std::uint32_t first;
  bool came;
};

class RingReader {
 public:
  __device__ RingReader(RingCursor at, RingShape shape) : at_(at), shape_(shape) {}

  /// Waits for the next stage and, if it comes, moves past it and returns true.
  __device__ bool acquire(std::uint32_t& stage) {
    stage = at_.stage;
    const auto has_come = [&] { return block_state().full[stage].has_passed(at_.parity()); };
    if (!has_come()) [[unlikely]] {
      // A lap further on, its parity would pass for that of a stage that has come.
      if (!spin_until(has_come, Stall::stage)) return false;
    }
    at_.advance(shape_.stages);
    return true;
  }

  /// The same for several stages at once, in the time of one. Every ring has four.
  __device__ StageRun acquire_run(std::uint32_t count, std::uint32_t lane) {
    const std::uint32_t first = at_.stage;
    const std::uint32_t parity = at_.parity() ^ (first + lane >= shape_.stages ? 1 : 0);
    Mbarrier& full = block_state().full[place(first, lane)];
    const auto has_come = [&] { return full.has_passed(parity, lane < count); };
    if (!all_lanes(has_come()) && !warp_spin_until(has_come)) {
      block_state().stall.store(static_cast<std::uint32_t>(Stall::stage));
      count = 0;
    }
    at_.advance(shape_.stages, count);
    return {first, count != 0};
  }

  /// Waits for `count` stages whose copies all count as the first one's.
  __device__ StageRun acquire_joined(std::uint32_t count) {
    const std::uint32_t first = at_.stage;
    const auto has_landed = [&] { return block_state().full[first].has_passed(at_.parity()); };
    const bool came = has_landed() || spin_until(has_landed, Stall::stage);
    at_.advance(shape_.stages, came ? count : 0);
    return {first, came};
  }

  /// Whether the next stage is there. It does not wait.
  __device__ bool has_come() const { return block_state().full[at_.stage].has_passed_already(at_.parity(), true); }

  /// Takes stages that are known to have come.
  __device__ StageRun pass(std::uint32_t count) {
    const std::uint32_t first = at_.stage;
    at_.advance(shape_.stages, count);
    return {first, true};
  }

  /// Releases `count` of a run's stages, from its `begin`th on, with no fence.
  __device__ void release_run(StageRun run, std::uint32_t begin, std::uint32_t count, std::uint32_t lane) const {
    __syncwarp();
    block_state().empty[place(run.first, begin + lane)].arrive(run.came && lane < count);
  }

  /// A fence would wait for the warp's global loads too, so the release depends on
  /// `seen` instead, which must follow from all that was read.
  __device__ void release_seen(StageRun run, std::uint32_t count, std::uint32_t seen, std::uint32_t lane) const {
    release_run(run, 0, count, after(seen, lane));
  }

  /// Of the stage that is less than a lap `further` on.
  __device__ std::uint32_t place(std::uint32_t first, std::uint32_t further) const {
    return first + further - (first + further >= shape_.stages ? shape_.stages : 0);
  }

  __device__ int stages() const { return shape_.stages; }
  __device__ void* data(std::uint32_t stage) const { return shape_.memory(stage); }
  __device__ int stage_bytes() const { return shape_.stage_bytes; }

  static __device__ void release(std::uint32_t stage, bool came) {
    __syncwarp();
    block_state().empty[stage].arrive_once(came);
  }

  __device__ RingCursor position() const { return at_; }
  __device__ void move_to(RingCursor at) { at_ = at; }

 private:
  RingCursor at_;
  RingShape shape_;
};

}  // namespace everkernel::detail
