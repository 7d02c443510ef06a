// The jobs of a tile of the narrow grouped product, and the order in which their weights come.
//
// Without gates, the tiles share all jobs evenly. With gates, a tile takes some strips of every group instead. It then
// has all terms of its outputs, and adds them up itself.
#pragma once

#include <kernels/common/quotient.cuh>
#include <kernels/experts/expert_matrix.cuh>

namespace everkernel::detail {

/// Some of the jobs that the same strips of each group make, group by group.
struct JobPass {
  int first_strip;
  int strips;
  int jobs;
  int group;  // Of the next job.
  int strip;  // Likewise, from `first_strip`.

  /// Goes to the next job. Returns whether that is of another group.
  __device__ bool advance() {
    --jobs;
    if (++strip < strips) return false;
    strip = 0;
    ++group;
    return true;
  }
};

template <class Visit>
__device__ void for_each_pass(const NarrowGroupedArguments& arguments, int groups, Tile tile, Visit visit) {
  const GroupedShape& shape = arguments.shape;
  const bool mixes = !arguments.gates.empty();
  const Range share = tile.share(static_cast<std::uint32_t>(mixes ? shape.strips : groups * shape.strips));
  const int end = share.end;
  const int most = mixes ? quotient(kMostNarrowPairs, shape.rows * shape.choices) : end;
#pragma unroll 1
  for (int first = share.begin; first < end; first += most) {
    const int count = min(most, end - first);
    const int group = static_cast<unsigned>(first) / shape.strips;
    visit(mixes ? JobPass{first, count, groups * count, 0, 0}
                : JobPass{0, shape.strips, count, group, first - group * shape.strips});
  }
}

/// A stage is a run of one strip's units, and so a single copy.
template <class Format>
class JobStages {
 public:
  static constexpr int kPieces = 1;
  static constexpr int kUnits = kComputeWarps * (64 / Format::kCodeBits / Format::kUnitSteps);

  /// `expert` is that of the first job.
  __device__ JobStages(const NarrowGroupedArguments& arguments, const JobPass& pass, int expert)
      : arguments_(&arguments),
        pass_(pass),
        unit_bytes_(Format::matrix_of(arguments).unit_bytes),
        units_left_(arguments.shape.units) {
    enter(expert);
  }

  __device__ bool has_ended() const { return pass_.jobs <= 0; }
  __device__ int pieces() const { return 1; }
  __device__ std::uint32_t piece_bytes() const { return min(kUnits, units_left_) * unit_bytes_; }
  __device__ const char* piece(int /*index*/) const { return next_; }

  /// Goes to the next stage. No empty ones come before it.
  __device__ int advance() {
    next_ += piece_bytes();
    units_left_ -= kUnits;
    if (units_left_ > 0) return 0;
    units_left_ = arguments_->shape.units;
    if (pass_.advance()) enter(next_expert_);
    return 0;
  }

 private:
  /// Past the last group, an expert's number is anything, and nobody uses it.
  __device__ void enter(int expert) {
    const auto groups = arguments_->grouped();
    next_expert_ = groups.group(min(pass_.group + 1, groups.pairs - 1)).expert;
    next_ = static_cast<const char*>(arguments_->weights_of(expert).data()) +
            std::size_t{unit_bytes_ * arguments_->shape.units} * (pass_.first_strip + pass_.strip);
  }

  const NarrowGroupedArguments* arguments_;
  JobPass pass_;
  std::uint32_t unit_bytes_;
  int units_left_;
  int next_expert_;
  const char* next_;
};

}  // namespace everkernel::detail
