// Several rows that keep the bits which each has alone.
#include <string>
#include <vector>

#include "kernels/gemm/links.hpp"
#include "tests/kernels/gemm/gemm_trial.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(MatchingGemm);

std::vector<Task> row_by_row(const Gemm& all) {
  const auto row_of = [&](auto span, int row) {
    return span.slice(span.size() / all.rows * row, span.size() / all.rows);
  };
  std::vector<Task> tasks;
  for (int row = 0; row < all.rows; ++row) {
    Gemm one = all;
    one.rows = 1;
    one.input.data = row_of(all.input.data, row);
    one.output.data = row_of(all.output.data, row);
    one.residual = row_of(all.residual, row);
    tasks.push_back(gemm(one).front());
  }
  return tasks;
}

// One row's runs are 1, 2, 4 or 8 steps long, by its columns. Either side may take its input in slices.
TEST_P(MatchingGemm, GivesEachRowTheBitsThatItHasAlone) {
  constexpr DataType kBf16 = DataType::bf16, kFp16 = DataType::fp16;
  const std::vector<GemmCase> cases{
      {.rows = 8, .inputs = 584, .outputs = 40, .norm = true, .bias = true},
      {.rows = 3, .inputs = 2048, .outputs = 40, .input = kBf16, .residual = true},
      {.rows = 8, .inputs = 2880, .outputs = 48, .weights = kFp16, .norm = true, .gated = true},
      {.rows = 8, .inputs = 4096, .outputs = 176, .norm = true},
      {.rows = 5, .inputs = 5120, .outputs = 40, .norm = true, .quantization = Quantization::fp8},
      {.rows = 8, .inputs = 4608, .outputs = 24, .norm = true, .quantization = Quantization::nvfp4},
      {.rows = 8, .inputs = 8704, .outputs = 24, .norm = true},
      {.rows = 8, .inputs = 12288, .outputs = 80, .input = kBf16, .residual = true},
      {.rows = 8, .inputs = 6144, .outputs = 40, .input = kBf16, .quantization = Quantization::int4, .group = 32}};
  Runtime runtime = make_runtime(2);
  std::vector<GemmTrial> trials;
  std::vector<Graph> graphs;
  trials.reserve(cases.size());
  for (const GemmCase& given : cases) {
    const GemmTrial& trial = trials.emplace_back(runtime, given);
    Graph& together = graphs.emplace_back();
    for (const Task& task : trial.packing()) together.add(task);
    together.add(detail::linked_gemm(trial.description(), {.matches_one_row = true}));
    graphs.emplace_back().add(row_by_row(trial.description()));
  }
  const std::vector<Program> programs = runtime.compile(graphs);
  for (std::size_t i = 0; i < trials.size(); ++i) {
    runtime.submit(programs[2 * i]).wait();
    const Values together = trials[i].output();
    EXPECT_TRUE(matches(together, trials[i].expected())) << trials[i].name();
    trials[i].reset();
    runtime.submit(programs[2 * i + 1]).wait();
    EXPECT_EQ(trials[i].output(), together) << trials[i].name();
  }
}

}  // namespace
}  // namespace everkernel::test
