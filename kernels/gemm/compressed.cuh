// Unpacks compressed weights, from a unit in shared memory to the very bits that a dense one would give.
#pragma once

#include <kernels/gemm/format.cuh>
#include <kernels/gemm/formats/compressed.hpp>

namespace everkernel::detail {

using DenseWeights = WeightFormat<Bf16, Quantization::none, 128>;
using DenseCodes = DenseWeights::Codes;

/// A lane's part of a unit, as the low and the high bytes of its upper and its lower row.
class CompressedUnit {
 public:
  CompressedUnit() = default;

  __device__ CompressedUnit(const void* unit, unsigned lane) {
    const auto* planes = static_cast<const Plane*>(unit);
    const Plane notes = planes[3 * 32];
    notes_ = {notes.of[2], notes.of[3]};
    const Plane nibbles = planes[64 + lane];
    low_[0] = planes[lane], low_[1] = planes[32 + lane];
    digest_ = low_[0].of[0] | low_[1].of[0] | nibbles.of[0];
    // prmt ignores the upper half of its order. With the digest there, the loads share their waits: ptxas has only six,
    // and one that it shared with the input's loads would take as long as those.
    const std::uint32_t offsets =
        permute_bytes(notes.of[0], notes.of[1], mask_and_set(digest_, 0xFFFF0000, lane / 4 * 0x1111));

    // Each byte stays below 128, so one addition serves four weights.
    const std::uint32_t base = permute_bytes(notes_.x, 0, 0);
    const std::uint32_t upper = (offsets & 0x0F0F0F0F) + base, lower = (offsets & 0xF0F0F0F0) / 16 + base;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const std::uint32_t turned = nibbles.of[step] & 0x78787878;
      high_[0].of[step] = (nibbles.of[step] & 0x87878787) + upper;
      high_[1].of[step] = __funnelshift_l(turned, turned, 4) + lower;
    }
  }

  /// Not zero if `mend` has something to do.
  __device__ std::uint32_t faults() const { return notes_.x & 0xFFFFFF00; }

  /// Each product has several copies of this, so it is short rather than quick.
  template <class Weights>
  __device__ void mend(const Weights& matrix, unsigned lane) {
    std::uint32_t exception = notes_.x >> 16;
    if ((notes_.x & 0xFF00) != 0) {
      // After an abort the notes may be anything.
      const std::uint32_t last = (matrix.bytes() - CompressedFormat::kRecordBytes) / sizeof(Plane);
      const Plane* record = matrix.template as<const Plane>() + (min(notes_.y, last) + lane);
      high_[0] = record[0], high_[1] = record[32];
      // This adds zero. Or the wait for these loads would come after the branch, and be one for the input's too.
      high_[0].of[0] += exception, high_[1].of[0] += exception;
      return;
    }
#pragma unroll 1
    do {
      const std::uint32_t change = static_cast<std::uint32_t>(static_cast<std::int16_t>(exception) >> 10 << 3)
                                   << (exception >> 5 & 24);
      const std::uint32_t place = exception % 256 ^ lane;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) add_if(place == 32 * i, high_[i / kSteps].of[i % kSteps], change);
      exception = notes_.y % 65536, notes_.y >>= 16;
    } while (exception != 0);
  }

  __device__ DenseCodes codes() const {
    return DenseCodes([&](int step, int which) {
      return permute_bytes(low_[which % 2].of[step], high_[which % 2].of[step], which < 2 ? 0x5140 : 0x7362);
    });
  }

  /// The way back.
  __device__ void take_apart(const DenseCodes& codes) {
    digest_ = codes.digest();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 pairs = codes.unscaled(step);
      low_[0].of[step] = permute_bytes(pairs.x, pairs.z, 0x6420),
      high_[0].of[step] = permute_bytes(pairs.x, pairs.z, 0x7531);
      low_[1].of[step] = permute_bytes(pairs.y, pairs.w, 0x6420),
      high_[1].of[step] = permute_bytes(pairs.y, pairs.w, 0x7531);
    }
  }

  /// Depends on every load.
  __device__ std::uint32_t digest() const { return digest_ | notes_.x; }

 private:
  static constexpr int kSteps = CompressedFormat::kUnitColumns / kBlockSide;

  struct alignas(16) Plane {
    std::uint32_t of[kSteps];
  };

  /// In one instruction less than the compiler's choice between two addends.
  static __device__ void add_if(bool wanted, std::uint32_t& word, std::uint32_t addend) {
    asm("{.reg .pred p; setp.ne.u32 p, %1, 0; @p add.u32 %0, %0, %2;}"
        : "+r"(word)
        : "r"(std::uint32_t{wanted}), "r"(addend));
  }

  Plane low_[2];
  Plane high_[2];
  std::uint32_t digest_;
  uint2 notes_;  // From UnitNotes::base on.
};

/// It also reads a matrix that stayed plain, so that a kernel does not depend on the weights' values. Columns go to
/// warps as for dense weights, and so the sums are the same.
struct CompressedWeights : DenseWeights {
  static constexpr bool kPlain = false;
  static constexpr bool kVaries = true;

  template <class Arguments>
  static __device__ StoredMatrix<decltype(Arguments::weights)> matrix_of(const Arguments& arguments) {
    return {arguments.weights,
            static_cast<std::uint32_t>(arguments.compressed ? CompressedFormat::kUnitBytes : kMostUnitBytes)};
  }

  /// A warp that waits for a record holds up all that wait for its tile, so each tile asks L2 for some of them.
  template <class Arguments>
  static __device__ void prefetch(const Arguments& arguments, const LoadingTile& tile) {
    const std::size_t place =
        std::size_t{CompressedFormat::kUnitBytes} * arguments.shape.strips * arguments.shape.units +
        (tile.index + tile.lane / 8 * tile.count) * CompressedFormat::kRecordBytes + tile.lane % 8 * kCacheLine;
    if (arguments.compressed && place < arguments.weights.bytes())
      prefetch_to_l2(arguments.weights.template as<const char>() + place);
  }

  /// The units share their branches, so that their latencies overlap.
  template <int kCount, class Matrix, class Locate>
  static __device__ std::uint32_t read(Codes* codes, const Matrix& matrix, Locate unit_at, unsigned lane) {
    if (matrix.unit_bytes == kMostUnitBytes) return WeightFormat::read<kCount>(codes, matrix, unit_at, lane);
    CompressedUnit units[kCount];
    std::uint32_t faults = 0, seen = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      units[i] = {unit_at(i), lane}, faults |= units[i].faults(), seen |= units[i].digest();
    if (faults != 0) {
#pragma unroll
      for (CompressedUnit& unit : units) {
        if (kCount == 1 || unit.faults() != 0) unit.mend(matrix.weights, lane);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) codes[i] = units[i].codes();
    return seen;
  }
};

}  // namespace everkernel::detail
