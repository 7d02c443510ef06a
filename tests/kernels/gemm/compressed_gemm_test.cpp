// The three GEMMs on matrices for which compression was asked.
#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <span>

#include "kernels/gemm/links.hpp"
#include "tests/kernels/gemm/gemm_trial.hpp"
#include "tests/support/compressed.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(CompressedGemm);

Gemm with_storage(Gemm gemm, Storage storage) {
  gemm.weights.storage = storage;
  return gemm;
}

Values output_of(Runtime& runtime, GemmTrial& trial, const Gemm& description) {
  trial.reset();
  for (const Task& task : gemm(description)) runtime.submit(task);
  return trial.output();
}

void expect_as_dense(Runtime runtime, std::span<const GemmCase> cases, detail::GemmKind kind) {
  const bool is_exact = kind != detail::GemmKind::wide;
  std::vector<GemmTrial> trials;
  std::vector<Task> tasks;
  for (GemmCase given : cases) {
    given.outliers = true;
    const GemmTrial& trial = trials.emplace_back(runtime, given);
    ASSERT_EQ(detail::kind_of(trial.description()), kind) << trial.name();
    for (const Task& task : trial.packing()) tasks.push_back(task);
    tasks.push_back(compression_task(trial.description().weights));
    for (const Task& task : gemm(with_storage(trial.description(), Storage::kept_plain))) tasks.push_back(task);
    if (is_exact) tasks.push_back(gemm(trial.description()).back());
  }
  runtime.prepare(tasks);

  std::size_t records = 0;
  for (GemmTrial& trial : trials) {
    SCOPED_TRACE(trial.name() + " on " + std::to_string(runtime.device().sms) + " SMs");
    for (const Task& task : trial.packing()) runtime.submit(task).wait();
    Gemm compressed = trial.description();
    const OwnedMatrix owned = force_compression(runtime, compressed.weights);
    ASSERT_LT(owned.memory.bytes(), packed_bytes(owned.matrix));
    records += records_in(owned.matrix);
    compressed.weights = owned.matrix;

    const std::vector<Expected> expected = trial.expected();
    const Values from_compressed = output_of(runtime, trial, compressed);
    const Values from_kept = output_of(runtime, trial, with_storage(trial.description(), Storage::kept_plain));
    EXPECT_TRUE(matches(from_compressed, expected));
    EXPECT_TRUE(matches(from_kept, expected));
    if (!is_exact) continue;
    const Values from_dense = output_of(runtime, trial, trial.description());
    EXPECT_TRUE(from_compressed == from_dense);
    EXPECT_TRUE(from_kept == from_dense);
  }
  EXPECT_GT(records, 10U);
}

TEST_P(CompressedGemm, GivesTheBitsOfTheDenseNarrowOne) {
  // Each of these is a variant, and so is its dense twin.
  constexpr std::array<GemmCase, 6> kCases{{
      {.rows = 1, .inputs = 72, .outputs = 1203},
      {.rows = 1, .inputs = 1024, .outputs = 72, .norm = true, .gated = true, .constant_weights = true},
      {.rows = 1, .inputs = 12296, .outputs = 35, .input = DataType::bf16, .residual = true, .in_place = true},
      {.rows = 1, .inputs = 4096, .outputs = 147, .norm = true, .bias = true, .constant_weights = true},
      {.rows = 8, .inputs = 4104, .outputs = 45, .input = DataType::bf16, .residual = true},
      {.rows = 20, .inputs = 584, .outputs = 40, .output = DataType::bf16, .norm = true, .gated = true},
  }};
  for (const int sms : {1, 7, 0}) expect_as_dense(make_runtime(sms), kCases, detail::GemmKind::narrow);
}

TEST_P(CompressedGemm, GivesTheBitsOfTheDenseMediumOne) {
  constexpr std::array<GemmCase, 5> kCases{{
      {.rows = 9, .inputs = 8, .outputs = 1, .scratch = true},
      {.rows = 16, .inputs = 520, .outputs = 403, .scratch = true},
      {.rows = 17, .inputs = 4104, .outputs = 51, .norm = true, .bias = true, .residual = true, .scratch = true},
      {.rows = 32, .inputs = 1544, .outputs = 56, .output = DataType::bf16, .gated = true, .scratch = true},
      {.rows = 32, .inputs = 1024, .outputs = 128, .residual = true, .in_place = true, .scratch = true},
  }};
  for (const int sms : {1, 7, 0}) expect_as_dense(make_runtime(sms), kCases, detail::GemmKind::medium);
}

TEST_P(CompressedGemm, GivesThoseBitsForFewRowsOfALargeMatrixToo) {
  constexpr GemmCase kCase{.rows = 2, .inputs = 3080, .outputs = 3075, .constant_weights = true, .scratch = true};
  expect_as_dense(make_runtime(7), {&kCase, 1}, detail::GemmKind::medium);
}

TEST_P(CompressedGemm, MatchesTheReferenceWhenWide) {
  // On 1, 7 and all SMs these reach every height of an item, split and whole.
  constexpr std::array<GemmCase, 6> kCases{{
      {.rows = 33, .inputs = 8, .outputs = 1},
      {.rows = 67, .inputs = 4104, .outputs = 51, .norm = true, .bias = true, .residual = true, .in_place = true},
      {.rows = 128, .inputs = 2560, .outputs = 24, .output = DataType::bf16, .norm = true, .gated = true},
      {.rows = 190, .inputs = 264, .outputs = 144, .output = DataType::bf16, .bias = true},
      {.rows = 256, .inputs = 136, .outputs = 256},
      {.rows = 509, .inputs = 128, .outputs = 72, .bias = true, .gated = true, .residual = true},
  }};
  for (const int sms : {1, 7, 0}) expect_as_dense(make_runtime(sms), kCases, detail::GemmKind::wide);
}

// A sum hides a small weight that is slightly wrong, and a huge one would hide all others.
TEST_P(CompressedGemm, ReadsEveryFiniteWeightExactlyAtEveryWidth) {
  constexpr int kRows = 147, kColumns = 168;
  Runtime runtime = make_runtime(3);
  std::mt19937 engine(1);
  std::vector<Bf16> weights = arbitrary_weights(engine, kRows, kColumns);
  for (Bf16& weight : weights) {
    if (!std::isfinite(static_cast<float>(weight))) weight.bits = (weight.bits & 0x8000) | 0x7F7F;
  }
  Values identity(std::size_t{kColumns} * kColumns);
  std::vector<Expected> transposed;
  for (int column = 0; column < kColumns; ++column) {
    identity[column * kColumns + column] = 1;
    for (int row = 0; row < kRows; ++row) {
      const float weight = static_cast<float>(weights[row * kColumns + column]);
      transposed.push_back({weight, 0});
    }
  }

  const Guarded input(runtime, identity);
  Guarded output(runtime, transposed.size());
  const auto scratch = runtime.allocate<std::byte>(gemm_scratch_bytes(kColumns, kColumns));
  const OwnedMatrix plain = pack(runtime, {.rows = kRows, .columns = kColumns}, runtime.upload(weights));
  ASSERT_EQ(plain.matrix.storage, Storage::kept_plain);
  const OwnedMatrix owned = force_compression(runtime, plain.matrix);
  ASSERT_LT(owned.memory.bytes(), packed_bytes(owned.matrix));
  const auto product = [&](int first, int rows) {
    return gemm({.weights = owned.matrix,
                 .rows = rows,
                 .input = input.floats().slice(std::size_t{kColumns} * first),
                 .output = output.floats().slice(std::size_t{kRows} * first),
                 .scratch = scratch});
  };
  constexpr std::array kWidths{1, 8, 12, 28, kColumns};
  std::vector<Task> tasks;
  for (const int rows : kWidths) std::ranges::copy(product(0, rows), std::back_inserter(tasks));
  runtime.prepare(tasks);
  for (const int rows : kWidths) {
    output.poison();
    for (int first = 0; first < kColumns; first += rows) {
      for (const Task& task : product(first, rows)) runtime.submit(task);
    }
    EXPECT_TRUE(matches(output.read(), transposed)) << rows << " rows";
  }
}

}  // namespace
}  // namespace everkernel::test
