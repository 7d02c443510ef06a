#include <everkernel/sampling.hpp>

#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

TEST(SamplingKernel, CompilesWithoutStackOrSpills) {
  Runtime runtime = compiling_runtime();
  const auto logits = runtime.upload(std::vector{1.0F, 3.0F, 2.0F});
  const auto requests = runtime.upload(std::vector<SamplingRow>{{.parameters = {.temperature = 0}}});
  const auto results = runtime.allocate<SamplingResult>(1);
  const auto scratch = runtime.allocate<void>(sampling_scratch_bytes());
  const Task task =
      sample({.vocabulary = 3, .logits = logits, .requests = requests, .results = results, .scratch = scratch});
  runtime.prepare(task);
  EXPECT_GT(runtime.kernel_report().registers, 0);
  EXPECT_EQ(runtime.kernel_report().stack_bytes, 0);
  EXPECT_EQ(runtime.kernel_report().spill_bytes, 0);
  runtime.submit(task).wait();
  EXPECT_EQ(runtime.download(results)[0].token, 1);
}

}  // namespace
}  // namespace everkernel::test
