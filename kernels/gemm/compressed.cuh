// Unpacks compressed weights, from a unit in shared memory to the very bits that a dense one would give.
#pragma once

#include <kernels/gemm/format.cuh>
#include <kernels/gemm/formats/compressed.hpp>

namespace everkernel::detail {

/// It also reads a matrix that stayed plain, so that a kernel does not depend on the weights' values. Columns go to
/// warps as for dense weights, and so the sums are the same.
struct CompressedWeights : WeightFormat<Bf16, Quantization::none, 128> {
  static constexpr bool kPlain = false;
  static constexpr bool kVaries = true;

  template <class Arguments>
  static __device__ StoredMatrix<decltype(Arguments::weights)> matrix_of(const Arguments& arguments) {
    return {arguments.weights,
            static_cast<std::uint32_t>(arguments.compressed ? CompressedFormat::kUnitBytes : kMostUnitBytes)};
  }

  template <int kSteps>
  class Codes : public WeightFormat::Codes<kSteps> {
    static_assert(kSteps == kUnitSteps);
    using Plain = WeightFormat::Codes<kSteps>;

   public:
    Codes() = default;

    template <class Matrix>
    __device__ Codes(const Matrix& matrix, const void* unit, int first, unsigned lane) {
      if (matrix.unit_bytes == kMostUnitBytes) [[unlikely]] {
        static_cast<Plain&>(*this) = {matrix, unit, first, lane};
        return;
      }
      const auto* planes = static_cast<const uint4*>(unit);
      const auto* notes = reinterpret_cast<const UnitNotes*>(planes + 3 * 32);
      const uint2 shared_notes = reinterpret_cast<const uint2&>(notes->base);
      const std::uint32_t offsets = notes->offsets[lane / 4];
      const Plane nibbles{planes[64 + lane]}, low[2] = {{planes[lane]}, {planes[32 + lane]}};

      // Each byte stays below 128, so one addition serves four weights.
      const std::uint32_t base = permute_bytes(shared_notes.x, 0, 0);
      const std::uint32_t upper = offsets % 16 * 0x01010101 + base, lower = offsets / 16 * 0x01010101 + base;
      Plane high[2];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const std::uint32_t turned = nibbles.of[step] & 0x78787878;
        high[0].of[step] = (nibbles.of[step] & 0x87878787) + upper;
        high[1].of[step] = __funnelshift_l(turned, turned, 4) + lower;
      }
      if (shared_notes.x >> 8 != 0) [[unlikely]] {
        mend(high, shared_notes, matrix, lane);
      }
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) {
        this->words_[i] = permute_bytes(low[i % 2].of[i / 4], high[i % 2].of[i / 4], i % 4 < 2 ? 0x5140 : 0x7362);
      }
    }

    __device__ std::uint32_t digest() const { return Plain::digest() | this->words_[1]; }

   private:
    union Plane {
      uint4 all;
      std::uint32_t of[kSteps];
    };

    /// Each product has several copies of this, so it is short rather than quick.
    template <class Matrix>
    static __device__ void mend(Plane (&high)[2], uint2 notes, const Matrix& matrix, unsigned lane) {
      if ((notes.x & 0xFF00) != 0) {
        // After an abort the notes may be anything.
        const std::uint32_t last = (matrix.weights.bytes() - CompressedFormat::kRecordBytes) / sizeof(uint4);
        const uint4* record = matrix.weights.template as<const uint4>() + min(notes.y, last) + lane;
        high[0].all = record[0], high[1].all = record[32];
        return;
      }
      std::uint32_t exception = notes.x >> 16;
#pragma unroll 1
      do {
        const std::uint32_t change = static_cast<std::uint32_t>(static_cast<std::int16_t>(exception) >> 10 << 3)
                                     << (exception >> 5 & 24);
        const std::uint32_t place = exception % 256 ^ lane;
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) {
          if (place == 32 * i) high[i / kSteps].of[i % kSteps] += change;
        }
        exception = notes.y % 65536, notes.y >>= 16;
      } while (exception != 0);
    }
  };
};

}  // namespace everkernel::detail
