// What compiles but is refused, and the correct code that resembles it.
#include "tests/jit/folder.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

struct MisuseArguments {
  Out<float> out;
};

/// `body` is that of its `run`, which has the arguments in `a`.
TypeDefinition<MisuseArguments> doing(const std::string& name, const std::string& body, const std::string& before = "",
                                      Scope scope = Scope::block) {
  return {.name = name,
          .source = before + "\nstruct " + name + " {\nstruct Arguments { everkernel::Out<float> out; };\n" +
                    "static __device__ void run(const Arguments& a, everkernel::" +
                    (scope == Scope::streaming ? "StreamingTile&" : "Tile") + ") {\n" + body + "\n}\n};",
          .scope = scope};
}

void prepare_together(const std::vector<TypeDefinition<MisuseArguments>>& definitions) {
  std::vector<Task> tasks;
  tasks.reserve(definitions.size());
  for (const auto& definition : definitions) tasks.push_back(TaskType<MisuseArguments>(definition)({}));
  compiling_runtime().prepare(tasks);
}

TEST(Misuse, ExternSharedIsRefusedWhereverItIsDeclaredButOnlyIfItIsUsed) {
  const Folder folder;
  folder.write("pool.cuh", "extern __shared__ float pool[];\n");
  auto borrower = doing("Borrower", "a.out[0] = pool[threadIdx.x];", "#include <pool.cuh>");
  borrower.include_folders = {folder.path};
  const auto innocent = doing("Innocent", "a.out[0] = 1;  // No extern __shared__ here.",
                              "__device__ float unused() { extern __shared__ float pool[]; return pool[0]; }");

  EXPECT_THAT(
      [&] {
        prepare_together({borrower, innocent});
      },
      refuses<CompileError>("Task type Borrower: it uses `extern __shared__`"));
  EXPECT_NO_THROW(prepare_together({innocent}));
}

TEST(Misuse, AGridBarrierIsRefusedInABlockTaskButNotBesideOne) {
  const Folder folder;
  const std::string meet = R"(#include <cooperative_groups.h>
    __device__ inline void meet() { cooperative_groups::this_grid().sync(); })";
  folder.write("meet.cuh", meet);
  const auto meeting = doing("Meeting", "meet();", meet, Scope::grid);
  const auto bystander = doing("Bystander", "cooperative_groups::this_thread_block().sync();", meet);
  auto intruder = doing("Intruder", "meet();", "#include <meet.cuh>");
  intruder.include_folders = {folder.path};

  EXPECT_THAT(
      [&] {
        prepare_together({intruder, meeting, bystander});
      },
      refuses<CompileError>("Task type Intruder: it waits at a grid barrier"));
  EXPECT_NO_THROW(prepare_together({meeting, bystander}));
}

TEST(Misuse, AGridBarrierIsRefusedInABlockTaskThatTheCacheKnowsAsAGridTask) {
  auto meeting =
      doing("Meeting", "cooperative_groups::this_grid().sync();", "#include <cooperative_groups.h>", Scope::grid);
  meeting.blocks_per_sm = 1;
  EXPECT_NO_THROW(prepare_together({meeting}));
  meeting.scope = Scope::block;
  EXPECT_THAT([&] { prepare_together({meeting}); },
              refuses<CompileError>("Task type Meeting: it waits at a grid barrier"));
}

TEST(Misuse, AGridBarrierIsRefusedInAStreamingTaskAndTheKernelInUseStays) {
  Runtime runtime = compiling_runtime();
  const auto streamer =
      doing("Streamer", "cooperative_groups::this_grid().sync();", "#include <cooperative_groups.h>", Scope::streaming);
  EXPECT_THAT([&] { runtime.add_type(streamer); },
              refuses<CompileError>("Task type Streamer: it waits at a grid barrier"));
  EXPECT_EQ(runtime.statistics().kernel_builds, 0);
}

}  // namespace
}  // namespace everkernel::test
