// Compresses a dense bf16 matrix, with a warp for each unit, or only counts the records that this would take.
#pragma once

#include <kernels/gemm/compress_arguments.hpp>

namespace everkernel::detail {

struct Compress {
  using Arguments = CompressArguments;
  static constexpr bool kCompiledApart = true;
  static constexpr unsigned kAllLanes = 0xFFFFFFFF;

  static __device__ void run(const Arguments& given, Tile tile) {
    const Arguments arguments = given;
    const unsigned lane = threadIdx.x % 32;
    const Tile warp{tile.index * kCompressingWarps + threadIdx.x / 32, tile.count * kCompressingWarps};
    const auto [begin, end] = warp.share(arguments.units());
    const bool writes = !arguments.compressed.empty();
    auto* matrix = arguments.compressed.as<std::uint8_t>();
    std::uint32_t record = writes ? arguments.records[warp.index] : 0;

#pragma unroll 1
    for (std::uint32_t unit = begin; unit < end; ++unit) {
      LaneCoder coder(arguments, unit, lane);
      const int base = agree_on_bases(coder);
      const std::uint32_t exceptions = coder.exceptions();
      const bool has_record = __reduce_add_sync(kAllLanes, __popc(exceptions)) > CompressedFormat::kUnitExceptions;
      if (writes) {
        const std::uint64_t offsets = join(std::uint64_t{coder.offsets(base)} << lane / 4 * 8);
        std::uint64_t rest = 0;
        if (has_record) {
          const std::uint32_t place = arguments.record_place(record);
          coder.write_record(matrix + std::size_t{place} * 16);
          rest = std::uint64_t{place} << 32 | 1U << 8;
        } else {
          rest = list(coder, exceptions, lane) << 16;
        }
        std::uint8_t* to = matrix + std::size_t{unit} * CompressedFormat::kUnitBytes;
        coder.write_planes(to);
        if (lane == 0) *reinterpret_cast<ulonglong2*>(to + 3 * CompressedFormat::kPlaneBytes) = {offsets, rest | base};
      }
      record += has_record ? 1 : 0;
    }
    if (!writes && lane == 0) arguments.records[warp.index] = record;
  }

 private:
  /// Returns the unit's.
  static __device__ int agree_on_bases(LaneCoder& coder) {
#pragma unroll
    for (int& base : coder.bases) {
      base = max(base, __shfl_xor_sync(kAllLanes, base, 1));
      base = max(base, __shfl_xor_sync(kAllLanes, base, 2));
    }
    const int largest = __reduce_max_sync(kAllLanes, max(coder.bases[0], coder.bases[1]));
    const int unit_base = max(__reduce_min_sync(kAllLanes, coder.least_base()), largest - LaneCoder::kMostOffset);
#pragma unroll
    for (int& base : coder.bases) base = max(base, unit_base);
    return unit_base;
  }

  /// The bits of all lanes.
  static __device__ std::uint64_t join(std::uint64_t bits) {
    return std::uint64_t{__reduce_or_sync(kAllLanes, static_cast<unsigned>(bits >> 32))} << 32 |
           __reduce_or_sync(kAllLanes, static_cast<unsigned>(bits));
  }

  /// UnitNotes::exceptions, for a unit that needs no record.
  static __device__ std::uint64_t list(const LaneCoder& coder, std::uint32_t exceptions, unsigned lane) {
    const unsigned own = __popc(exceptions), earlier = (1U << lane) - 1;
    unsigned slot = __popc(__ballot_sync(kAllLanes, own & 1) & earlier);
    slot += 2 * __popc(__ballot_sync(kAllLanes, own & 2) & earlier);
    std::uint64_t entries = 0;
#pragma unroll 1
    for (; exceptions != 0; exceptions &= exceptions - 1) {
      entries |= std::uint64_t{coder.exception(__ffs(exceptions) - 1)} << 16 * slot++;
    }
    return join(entries);
  }
};

}  // namespace everkernel::detail
