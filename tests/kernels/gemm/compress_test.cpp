// The making of compressed matrices.
#include "kernels/gemm/compress.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/gemm/layout.hpp"
#include "tests/support/compressed.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(CompressTask);

/// Written by the host, since `pack` would make all NaNs alike. The rows of padding hold anything.
OwnedMatrix dense_copy(Runtime runtime, const PackedMatrix& shape, const std::vector<Bf16>& weights) {
  const detail::PackedLayout layout{shape.rows, shape.columns, shape.gated};
  std::vector<std::uint16_t> bits(layout.bytes() / 2);
  std::ranges::generate(bits, std::mt19937());
  for (int row = 0; row < shape.rows; ++row) {
    for (int column = 0; column < layout.padded_columns(); ++column) {
      bits[layout.index<detail::DenseFormat>(row, column)] =
          column < shape.columns ? weights[row * shape.columns + column].bits : 0;
    }
  }
  OwnedMatrix owned{shape, runtime.allocate<std::byte>(layout.bytes())};
  runtime.upload(owned.memory, bits);
  owned.matrix.data = owned.memory;
  return owned;
}

::testing::AssertionResult holds_bits(const Runtime& runtime, const PackedMatrix& matrix,
                                      const std::vector<Bf16>& weights) {
  const std::vector<std::byte> bytes = Runtime(runtime).download(matrix.data.as<std::byte>());
  const detail::PackedLayout layout = detail::layout_of(matrix);
  for (int row = 0; row < matrix.rows; ++row) {
    for (int column = 0; column < layout.padded_columns(); ++column) {
      const Bf16 found = detail::compressed_weight_at(layout, bytes.data(), row, column);
      const bool is_right = column < matrix.columns ? found.bits == weights[row * matrix.columns + column].bits
                                                    : std::isfinite(static_cast<float>(found));
      if (!is_right) return ::testing::AssertionFailure() << '[' << row << "][" << column << "] is " << found.bits;
    }
  }
  return ::testing::AssertionSuccess();
}

TEST_P(CompressTask, KeepsArbitraryBitsInTheSameBytesOnAnyDevice) {
  Runtime runtime = make_runtime();
  Runtime other({.device = Device::cpu, .sms = 1});
  std::size_t units = 0, records = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 engine(seed);
    // The last ones give each warp several units.
    const bool gated = seed % 5 == 0;
    const auto rows = static_cast<int>(gated ? 16 + engine() % 4 * 16 : 1 + engine() % (seed < 57 ? 70 : 700));
    const auto columns = static_cast<int>(8 + engine() % 40 * 8 + (seed < 57 ? 0 : 512));
    const PackedMatrix shape{.rows = rows, .columns = columns, .gated = gated};
    const std::vector<Bf16> weights = arbitrary_weights(engine, rows, columns);
    const OwnedMatrix made = force_compression(runtime, dense_copy(runtime, shape, weights).matrix);
    ASSERT_TRUE(holds_bits(runtime, made.matrix, weights)) << "seed " << seed;
    const OwnedMatrix again = force_compression(other, dense_copy(other, shape, weights).matrix);
    ASSERT_TRUE(runtime.download(made.memory) == other.download(again.memory)) << "seed " << seed;
    units += packed_bytes(shape) / 2048;
    records += records_in(made.matrix);
  }
  EXPECT_GT(records, units / 10);
  EXPECT_LT(records, units / 2);
}

/// Ones, but for so many zeros at the start of each of the first units.
std::vector<Bf16> ones_with_zeros(const PackedMatrix& shape, int units, int zeros) {
  std::vector<Bf16> weights(std::size_t{1} * shape.rows * shape.columns, Bf16(1));
  for (int unit = 0; unit < units; ++unit) std::fill_n(&weights[std::size_t{64} * unit], zeros, Bf16(0));
  return weights;
}

TEST_P(CompressTask, TakesThreeExceptionsInAUnitAndARecordInOneUnitOf32) {
  const Runtime runtime = make_runtime();
  // 96 units, with padding on two sides.
  const PackedMatrix shape{.rows = 37, .columns = 2008};
  const auto expect_stored = [&](int units, int zeros, Storage storage, std::size_t bytes) {
    const std::vector<Bf16> weights = ones_with_zeros(shape, units, zeros);
    const OwnedMatrix owned = pack(runtime, shape, Runtime(runtime).upload(weights));
    ASSERT_EQ(owned.matrix.storage, storage) << units << " units with " << zeros;
    EXPECT_EQ(owned.matrix.data.bytes(), bytes);
    EXPECT_LT(owned.memory.bytes(), bytes + 256);
    if (storage == Storage::compressed) {
      EXPECT_TRUE(holds_bits(runtime, owned.matrix, weights));
    }
  };
  expect_stored(32, 3, Storage::compressed, std::size_t{96} * 1552);
  expect_stored(3, 4, Storage::compressed, 96 * 1552 + 3 * 1024);
  expect_stored(4, 4, Storage::kept_plain, packed_bytes(shape));
}

TEST_P(CompressTask, LeavesAloneWhatWouldGrowOrIsNotPlainBf16) {
  Runtime runtime = make_runtime();
  const PackedMatrix shape{.rows = 16, .columns = 128};
  const auto ones = runtime.upload(ones_with_zeros(shape, 0, 0));
  EXPECT_EQ(pack(runtime, shape, ones).matrix.storage, Storage::compressed);
  EXPECT_EQ(pack(runtime, shape, runtime.upload(ones_with_zeros(shape, 1, 4))).matrix.storage, Storage::kept_plain);
  EXPECT_EQ(pack(runtime, shape, ones, Compression::off).matrix.storage, Storage::plain);
  for (const PackedMatrix& other : {PackedMatrix{.rows = 16, .columns = 128, .type = DataType::fp16},
                                    PackedMatrix{.rows = 16, .columns = 128, .quantization = Quantization::fp8}}) {
    const OwnedMatrix owned = pack(runtime, other, ones);
    EXPECT_EQ(owned.matrix.storage, Storage::plain);
    EXPECT_EQ(owned.matrix.data.bytes(), packed_bytes(other));
  }
}

TEST(CompressRefusal, NamesWhatIsWrong) {
  Runtime runtime({.device = Device::cpu, .sms = 1});
  const PackedMatrix shape{.rows = 16, .columns = 128};
  const auto ones = runtime.upload(ones_with_zeros(shape, 0, 0));
  const auto more = runtime.allocate<Bf16>(ones.size() + 128);
  EXPECT_THAT([&] { pack(runtime, shape, ones.slice(128)); }, refuses<InvalidArgument>("source of pack has 3840"));
  EXPECT_THAT([&] { pack(runtime, shape, more); }, refuses<InvalidArgument>("source of pack has 4352"));
  EXPECT_THAT([&] { pack(runtime, shape, ones, Compression{3}); },
              refuses<InvalidArgument>("automatic, off or always"));

  const OwnedMatrix owned = pack(runtime, shape, ones);
  EXPECT_THAT([&] { pack(owned.matrix, ones); }, refuses<InvalidArgument>("cannot be written"));
  const auto expect_refused = [&](void (*spoil)(PackedMatrix&), const std::string& text) {
    PackedMatrix matrix = owned.matrix;
    spoil(matrix);
    EXPECT_THAT([&] { gemm({.weights = matrix, .input = ones, .output = more}); }, refuses<InvalidArgument>(text));
  };
  expect_refused([](PackedMatrix& matrix) { matrix.storage = Storage::plain; }, "PackedMatrix::data has");
  expect_refused([](PackedMatrix& matrix) { matrix.data = matrix.data.slice(16); }, "PackedMatrix::data has");
  expect_refused([](PackedMatrix& matrix) { matrix.storage = Storage{3}; }, "PackedMatrix::storage is 3");
  expect_refused([](PackedMatrix& matrix) { matrix.type = DataType::fp16; }, "PackedMatrix::storage must be plain");
}

}  // namespace
}  // namespace everkernel::test
