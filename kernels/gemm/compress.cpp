#include "kernels/gemm/compress.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/built_in.hpp"
#include "kernels/gemm/compress_arguments.hpp"
#include "kernels/gemm/layout.hpp"

namespace everkernel::detail {
namespace {

using WarpCoders = std::array<LaneCoder, 32>;

std::size_t count_units(const PackedMatrix& matrix) {
  return CompressArguments{.rows = matrix.rows, .columns = matrix.columns}.units();
}

/// Returns the unit's.
int agree_on_bases(WarpCoders& lanes) {
  int least = LaneCoder::kNoBase, largest = 0;
  for (std::size_t first = 0; first < lanes.size(); first += 4) {
    LaneCoder* row = &lanes[first];
    for (int half = 0; half < 2; ++half) {
      const int base = std::max({row[0].bases[half], row[1].bases[half], row[2].bases[half], row[3].bases[half]});
      for (int i = 0; i < 4; ++i) row[i].bases[half] = base;
      largest = std::max(largest, base);
    }
    least = std::min(least, row->least_base());
  }
  const int unit_base = std::max(least, largest - LaneCoder::kMostOffset);
  for (LaneCoder& lane : lanes) {
    for (int& base : lane.bases) base = std::max(base, unit_base);
  }
  return unit_base;
}

/// Returns whether the unit takes the record.
bool compress_unit(const CompressArguments& arguments, std::uint32_t unit, std::uint32_t record) {
  WarpCoders lanes;
  for (unsigned lane = 0; lane < lanes.size(); ++lane) lanes[lane] = LaneCoder(arguments, unit, lane);
  UnitNotes notes{.base = static_cast<std::uint8_t>(agree_on_bases(lanes))};
  int count = 0;
  for (const LaneCoder& lane : lanes) {
    for (std::uint32_t set = lane.exceptions(); set != 0; set &= set - 1, ++count) {
      if (count < CompressedFormat::kUnitExceptions) notes.exceptions[count] = lane.exception(std::countr_zero(set));
    }
  }
  const bool has_record = count > CompressedFormat::kUnitExceptions;
  if (arguments.compressed.empty()) return has_record;

  auto* matrix = arguments.compressed.as<std::uint8_t>();
  if (has_record) {
    const std::uint32_t place = arguments.record_place(record);
    for (const LaneCoder& lane : lanes) lane.write_record(matrix + std::size_t{place} * 16);
    notes.has_record = 1;
    notes.exceptions[0] = 0;
    std::memcpy(&notes.exceptions[1], &place, sizeof(place));
  }
  std::uint8_t* to = matrix + std::size_t{unit} * CompressedFormat::kUnitBytes;
  for (const LaneCoder& lane : lanes) lane.write_planes(to);
  for (std::size_t row = 0; row < 8; ++row) notes.offsets[row] = lanes[4 * row].offsets(notes.base);
  std::memcpy(to + CompressedFormat::kUnitBytes - sizeof(notes), &notes, sizeof(notes));
  return has_record;
}

void compress_on_cpu(const CompressArguments& arguments, Tile tile) {
  const bool writes = !arguments.compressed.empty();
  for (std::uint32_t warp = tile.index * kCompressingWarps; warp < (tile.index + 1) * kCompressingWarps; ++warp) {
    const auto [begin, end] = Tile{warp, tile.count * kCompressingWarps}.share(arguments.units());
    std::uint32_t record = writes ? arguments.records[warp] : 0;
    for (std::size_t unit = begin; unit < end; ++unit) record += compress_unit(arguments, unit, record) ? 1 : 0;
    if (!writes) arguments.records[warp] = record;
  }
}

Task compress_task(const PackedMatrix& plain, Span<std::uint32_t> records, Span<void> to) {
  const auto type = built_in<CompressArguments>(
      "kernels/gemm/compress.cuh",
      {.name = "Compress",
       .tiles = [](const CompressArguments& given, int) { return given.records.size() / kCompressingWarps; },
       .cpu = compress_on_cpu});
  return type({plain.data.slice(0, layout_of(plain).bytes()), records, to, plain.rows, plain.columns});
}

}  // namespace

bool is_compressed_by(Compression choice, DataType type, Quantization quantization) {
  require_rule(choice <= Compression::always, "The choice of compression must be automatic, off or always.");
  return choice != Compression::off && type == DataType::bf16 && quantization == Quantization::none;
}

std::size_t compressed_bytes(const PackedMatrix& matrix, std::size_t records) {
  return count_units(matrix) * CompressedFormat::kUnitBytes + records * CompressedFormat::kRecordBytes;
}

std::size_t most_records(const PackedMatrix& matrix) {
  // A GEMM reads a record straight from global memory, and its warp waits for that.
  constexpr std::size_t kUnitsForRecord = 32;
  // The place of a record has 32 bits.
  constexpr std::size_t kMostBytes = std::size_t{16} << 32;
  const std::size_t records = (count_units(matrix) + kUnitsForRecord - 1) / kUnitsForRecord;
  return compressed_bytes(matrix, records) < std::min(packed_bytes(matrix), kMostBytes) ? records : 0;
}

std::size_t compression_parts(const PackedMatrix& matrix, int sms) {
  constexpr std::size_t kLeastTileUnits = std::size_t{4} * kCompressingWarps;
  return kCompressingWarps * std::clamp<std::size_t>(count_units(matrix) / kLeastTileUnits, 1, sms);
}

Task count_records(const PackedMatrix& plain, Span<std::uint32_t> counts) { return compress_task(plain, counts, {}); }

Task write_compressed(const PackedMatrix& plain, Span<std::uint32_t> firsts, Span<void> to) {
  return compress_task(plain, firsts, to);
}

}  // namespace everkernel::detail
