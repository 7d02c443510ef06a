// GEMMs that pass their values in the tiled order, as those of a model do.
#include "kernels/gemm/links.hpp"

#include <string>
#include <vector>

#include "kernels/common/tiled.hpp"
#include "runtime/graph/private.hpp"
#include "tests/kernels/gemm/gemm_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(LinkedGemm);

/// A GEMM whose weights are zero, so that its output is its residual.
struct Giver {
  // Enough for the wide GEMM to split.
  static constexpr int kColumns = 1024;

  Giver(Runtime runtime, const Gemm& taker)
      : matrix{.rows = taker.weights.columns, .columns = kColumns},
        weights(runtime.upload(std::vector<std::uint8_t>(packed_bytes(matrix)))),
        input(runtime.upload(std::vector<float>(taker.rows * kColumns, 1))),
        scratch(runtime.allocate<std::byte>(gemm_scratch_bytes(taker.rows, kColumns))),
        output(runtime, taker.rows * matrix.rows),
        normed(runtime, detail::normed_bytes(taker.rows, matrix.rows) / 2, DataType::bf16) {
    matrix.data = weights;
    gemm = {.weights = matrix,
            .rows = taker.rows,
            .input = input,
            .output = output.output(),
            .residual = taker.input.data.as<const float>(),
            .live_rows = taker.live_rows,
            .scratch = scratch};
  }

  PackedMatrix matrix;
  Buffer<std::uint8_t> weights;
  Buffer<float> input;
  Buffer<std::byte> scratch;
  Guarded output, normed;
  Gemm gemm;
};

Values untiled(const Values& tiled, int rows, int columns) {
  Values plain;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) plain.push_back(tiled[detail::tiled_index(row, column, rows)]);
  }
  return plain;
}

void expect_linked_reference(Runtime runtime, const GemmCase& given, int live) {
  GemmTrial trial(runtime, given);
  const auto live_rows = runtime.upload(std::vector{live});
  Gemm taker = trial.description();
  taker.live_rows = live_rows;
  Giver giver(runtime, taker);
  Guarded tiled(runtime, detail::tiled_rows(given.rows) * given.outputs, DataType::bf16);
  ASSERT_TRUE(detail::can_give_normed(giver.gemm) && detail::can_take_normed(taker) && detail::can_give_tiled(taker));
  taker.input = giver.normed.input();
  taker.output = tiled.output();

  Graph graph;
  graph.add(trial.packing());
  graph.add(detail::linked_gemm(giver.gemm, {.next_norm = taker.norm, .normed = giver.normed.bytes()}));
  graph.add(detail::linked_gemm(taker, {.tiled_input = true, .tiled_output = true}));
  runtime.submit(runtime.compile(graph)).wait();

  EXPECT_TRUE(matches(untiled(tiled.read(), given.rows, given.outputs), trial.expected(live)))
      << trial.name() << " on " << runtime.device().sms << " SMs";
  giver.output.read();
  giver.normed.read();
}

// A side of 128 or 256 has an epilogue of its own, and one of 96 or 192 the general one.
TEST_P(LinkedGemm, TakesItsNormFromTheGemmBeforeItAtEveryWidth) {
  for (const int sms : {1, 7, 0}) {
    const Runtime runtime = make_runtime(sms);
    for (const int rows : {9, 16, 17, 32, 33, 130, 300}) {
      for (const int inputs : {192, 256}) {
        const GemmCase given{.rows = rows,
                             .inputs = inputs,
                             .outputs = inputs / 2,
                             .output = DataType::bf16,
                             .norm = true,
                             .bias = true,
                             .gated = true,
                             .scratch = true};
        expect_linked_reference(runtime, given, sms == 7 ? rows - 3 : rows);
      }
    }
  }
}

/// Returns the parameters of the variant that computed it.
std::vector<std::string> expect_reference_in_own_format(Runtime runtime, const GemmCase& given) {
  GemmTrial trial(runtime, given);
  const std::vector<Task> tasks = detail::linked_gemm(trial.description(), {.has_own_format = true});
  Graph graph;
  graph.add(trial.packing());
  graph.add(tasks);
  runtime.submit(runtime.compile(graph)).wait();
  EXPECT_TRUE(matches(trial.output(), trial.expected())) << trial.name() << " on " << runtime.device().sms << " SMs";
  return detail::Private::type(tasks.back())->definition.parameters;
}

TEST_P(LinkedGemm, AHeadWithAFormatOfItsOwnTakesAVariantWithOnlyItsEpilogue) {
  // On one SM the wide GEMM does not split.
  for (const int sms : {1, 0}) {
    for (const int rows : {17, 130}) {
      const GemmCase head{.rows = rows, .inputs = 1024, .outputs = 128, .norm = true, .scratch = true};
      EXPECT_EQ(expect_reference_in_own_format(make_runtime(sms), head).back(), "true");

      GemmCase biased = head;
      biased.bias = true;
      EXPECT_NE(expect_reference_in_own_format(make_runtime(sms), biased).back(), "true");
    }
  }
}

}  // namespace
}  // namespace everkernel::test
