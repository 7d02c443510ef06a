// The order in which the narrow GEMM's weights come: for each group of strips and each slice of the input, the stages
// of one strip after another's.
#pragma once

#include <kernels/gemm/narrow_input.cuh>

namespace everkernel::detail {

template <class Format, class Slice, int kUnits>
class NarrowStages {
 public:
  static constexpr int kPieces = 1;
  static constexpr int kWarpUnits = Slice::kStageSteps / Format::kUnitSteps;
  static constexpr int kStageUnits = kWarpUnits * kGemmWarps;
  static constexpr int kCapacity = kStageUnits * Format::kMostUnitBytes;
  static constexpr int kGroupStrips = Slice::kGroupStrips;

  static __device__ int units_in(int stage) {
    return kUnits % (kStageUnits * Slice::kSliceStages) == 0 ? kStageUnits
                                                             : min(kStageUnits, kUnits - stage * kStageUnits);
  }

  template <class Matrix>
  __device__ NarrowStages(const Matrix& matrix, int begin, int end)
      : group_(matrix.unit(std::size_t{kUnits} * begin)), unit_bytes_(matrix.unit_bytes), strips_left_(end - begin) {}

  __device__ bool has_ended() const { return strips_left_ <= 0; }
  __device__ int pieces() const { return 1; }
  __device__ std::uint32_t piece_bytes() const { return units_in(stage_) * unit_bytes_; }
  __device__ const char* piece(int /*index*/) const {
    return group_ + std::size_t{unit_bytes_} * static_cast<std::uint32_t>(member_ * kUnits + stage_ * kStageUnits);
  }

  /// Goes to the next stage. No empty ones come before it.
  __device__ int advance() {
    ++stage_;
    if constexpr (kGroupStrips > 1) {
      if (stage_ % Slice::kSliceStages != 0 && stage_ < Slice::kStages) return 0;
      if (++member_ < min(kGroupStrips, strips_left_)) {
        stage_ = (stage_ - 1) / Slice::kSliceStages * Slice::kSliceStages;
        return 0;
      }
      member_ = 0;
    }
    if (stage_ < Slice::kStages) return 0;
    stage_ = 0;
    group_ += std::size_t{unit_bytes_} * (kGroupStrips * kUnits);
    strips_left_ -= kGroupStrips;
    return 0;
  }

 private:
  const char* group_;
  std::uint32_t unit_bytes_;
  int strips_left_;
  int member_ = 0;
  int stage_ = 0;
};

}  // namespace everkernel::detail
