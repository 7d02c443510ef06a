// New code for a task type that is in use.
#include "tests/runtime/executor/probes.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;

EVERKERNEL_BOTH_SIDES(
    kRaiseArguments, struct RaiseArguments { everkernel::InOut<int> values; };);

/// Each tile adds `step` to its own value.
TypeDefinition<RaiseArguments> raise_by(int step, int tiles) {
  return {.name = "Raise",
          .source = std::string(kRaiseArguments) + R"(
            struct Raise {
              using Arguments = RaiseArguments;
              static __device__ void run(const Arguments& a, everkernel::Tile tile) {
                if (threadIdx.x == 0) a.values[tile.index] += STEP;
              }
            };)",
          .defines = {{"STEP", std::to_string(step)}},
          .tiles = [tiles](const RaiseArguments&, int) { return tiles; },
          .cpu = [step](const RaiseArguments& a, Tile tile) { a.values[tile.index] += step; }};
}

EVERKERNEL_SUITE(Replacement);

TEST_P(Replacement, QueuedCommandsRunTheOldCodeAndLaterOnesTheNew) {
  Runtime runtime = make_runtime();
  const auto raise = runtime.add_type(raise_by(1, 2));
  const auto values = runtime.allocate<int>(4);
  Graph graph;
  graph.add(raise, {values});
  graph.add(raise, {values});
  const Program program = runtime.compile(graph);
  runtime.submit(program, {.runs = 20});
  runtime.replace_type(raise, raise_by(100, 3));
  runtime.submit(program);
  runtime.submit(raise({values})).wait();
  EXPECT_THAT(runtime.download(values), ElementsAre(340, 340, 300, 0));
}

TEST_P(Replacement, CodeThatIsRefusedLeavesTheOldInPlace) {
  Runtime runtime = on_gpu() ? make_runtime() : compiling_runtime();
  const auto raise = runtime.add_type(raise_by(1, 2));
  const auto values = runtime.allocate<int>(3);

  auto broken = raise_by(100, 3);
  broken.defines["STEP"] = "missing";
  EXPECT_THAT([&] { runtime.replace_type(raise, broken); }, refuses<CompileError>("\"missing\" is undefined"));
  auto other_scope = raise_by(100, 3);
  other_scope.scope = Scope::streaming;
  EXPECT_THAT([&] { runtime.replace_type(raise, other_scope); }, refuses<InvalidArgument>("cannot change its scope"));

  runtime.submit(raise({values})).wait();
  EXPECT_THAT(runtime.download(values), ElementsAre(1, 1, 0));
  EXPECT_EQ(runtime.statistics().kernel_builds, 1U);
}

}  // namespace
}  // namespace everkernel::test
