#include "tests/support/compressed.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/gemm/compress.hpp"
#include "kernels/gemm/formats/compressed.hpp"

namespace everkernel::test {

void plant_outliers(std::mt19937& engine, Values& weights, int columns) {
  const int rows = static_cast<int>(weights.size()) / columns;
  const auto at = [&](int row, int column) -> double& { return weights[std::size_t{1} * row * columns + column]; };
  for (int column = 0; column < columns; ++column) {
    if (rows > 2) at(2, column) *= 0x1p6, at(rows - 1, column) *= 0x1p-20;
    if (rows > 140) at(40, column) *= 0x1p-50;
  }
  for (int row = 0; row < rows && columns > 1000; ++row) at(row, 700) *= 0x1p9;

  // A gated strip takes 8 rows from each of two places.
  constexpr std::array<int, 11> kCounts{1, 0, 2, 0, 1, 300, 0, 0, 3, 0, 0};
  std::size_t patch = 0;
  for (int top = 0; top < rows; top += 8) {
    for (int left = 0; left < columns; left += 64, ++patch) {
      for (int i = 0; i < kCounts[patch % kCounts.size()]; ++i) {
        const int row = top + static_cast<int>(engine() % std::min(8, rows - top));
        double& weight = at(row, left + static_cast<int>(engine() % std::min(64, columns - left)));
        const std::array outliers{0.0, -0.0, 0x1p-133, -0x1.8p-130, weight * 0x1p-19, weight * 0x1p-70};
        weight = rounded(outliers[engine() % outliers.size()], DataType::bf16);
      }
    }
  }
}

std::vector<Bf16> arbitrary_weights(std::mt19937& engine, int rows, int columns) {
  const auto below = [&](int end) { return static_cast<int>(engine() % end); };
  std::vector<Bf16> weights(std::size_t{1} * rows * columns);
  const auto bits = [&](int row, int column) -> auto& { return weights[std::size_t{1} * row * columns + column].bits; };
  for (int top = 0; top < rows; top += 16) {
    for (int left = 0; left < columns; left += 64) {
      const int height = std::min(16, rows - top), width = std::min(64, columns - left);
      const int largest = std::array{7, 127, 7 + below(121), 7 + below(121)}[below(4)];
      for (int row = top; row < top + height; ++row) {
        const int base = std::max(largest - 7 - below(16), 0);
        for (int column = left; column < left + width; ++column) {
          bits(row, column) = (engine() & 0x80FF) | (base + (column == left ? 7 : below(8))) << 8;
        }
      }
      const int kind = below(8);
      const int strays = std::array{0, 1, 2, 3, 2, 3, 4, 2000}[kind];
      const bool share_a_word = (kind == 4 || kind == 5) && width > 8;
      for (int i = 0, row = top; i < strays; ++i) {
        if (i == 0 || !share_a_word) row = top + below(height);
        const int column = left + (share_a_word ? std::array{1, 8, 9}[i] : 1 + below(width - 1));
        const int high = below(kind == 7 ? 128 : std::max((bits(row, left) >> 8 & 127) - 7, 1));
        bits(row, column) = (engine() & 0x80FF) | high << 8;
      }
    }
  }
  return weights;
}

Task compression_task(const PackedMatrix& plain) { return detail::count_records(plain, {}); }

OwnedMatrix force_compression(Runtime runtime, const PackedMatrix& plain) {
  const auto firsts = runtime.allocate<std::uint32_t>(detail::compression_parts(plain, runtime.device().sms));
  runtime.prepare(compression_task(plain));
  runtime.submit(detail::count_records(plain, firsts));
  std::vector<std::uint32_t> counts = runtime.download(firsts);
  const std::size_t records = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0U);
  runtime.upload(firsts, counts);

  OwnedMatrix owned{plain, runtime.upload(std::vector(detail::compressed_bytes(plain, records), std::byte{0xFF}))};
  runtime.submit(detail::write_compressed(plain, firsts, owned.memory)).wait();
  owned.matrix.data = owned.memory;
  owned.matrix.storage = Storage::compressed;
  return owned;
}

std::size_t records_in(const PackedMatrix& compressed) {
  return (compressed.data.bytes() - detail::compressed_bytes(compressed, 0)) / detail::CompressedFormat::kRecordBytes;
}

}  // namespace everkernel::test
