// What the compiler refuses, reports and remembers.
#include "tests/jit/folder.hpp"
#include "tests/jit/warp_task.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Scaled {
  Out<float> out;
  float factor;
};

/// A struct with the right Arguments, and `members`.
TypeDefinition<Scaled> type_with(const std::string& name, const std::string& members, const std::string& before = "") {
  return {.name = name,
          .source = before + "\nstruct " + name +
                    " {\nstruct Arguments { everkernel::Out<float> out; FACTOR factor; };\n" + members + "\n};",
          .defines = {{"FACTOR", "float"}},
          .cpu = [](const Scaled& a, Tile tile) { a.out[tile.index] = a.factor; }};
}

constexpr const char* kRunNothing = "static __device__ void run(const Arguments&, everkernel::Tile) {}";

TEST(Compiler, RefusesByNameAndStaysUsable) {
  const Folder folder;
  const ScopedVariable cache("EVERKERNEL_CACHE_DIR", folder.path / "cache");
  Runtime runtime = compiling_runtime();
  const auto add = [&](const TypeDefinition<Scaled>& definition) {
    return [&, definition] { runtime.add_type(definition); };
  };

  auto other_field = type_with("OtherField", kRunNothing);
  other_field.defines["FACTOR"] = "int";
  EXPECT_THAT(add(other_field), refuses<CompileError>("Task type OtherField: host and device disagree"));
  EXPECT_THAT(add(type_with("Greedy", "struct Shared { char bytes[everkernel::kSharedBytes + 1]; };")),
              refuses<CompileError>("Task type Greedy: its Shared takes too much shared memory"));
  auto other_scope =
      type_with("OtherScope", "static __device__ void run(const Arguments&, everkernel::StreamingTile&);");
  EXPECT_THAT(add(other_scope), refuses<CompileError>("Task type OtherScope: its scope needs 'static __device__"));

  folder.write("outer.cuh", "#include \"inner.cuh\"\n");
  folder.write("inner.cuh", "\n");
  auto good = type_with("Good", kRunNothing, "#include <outer.cuh>");
  good.include_folders = {folder.path};
  const auto out = runtime.allocate<float>(2);
  runtime.submit(runtime.add_type(good)({out, 3})).wait();
  EXPECT_THAT(runtime.download(out), ElementsAre(3, 3));
  EXPECT_FALSE(runtime.kernel_report().from_cache);
  EXPECT_THAT(runtime.kernel_report().log, ::testing::Not(HasSubstr("warning")));

  // The same compile also shows that the cache serves, until a file that the source only leads to is edited.
  const KernelReport compiled = runtime.kernel_report();
  runtime = compiling_runtime();
  runtime.add_type(good);
  EXPECT_TRUE(runtime.kernel_report().from_cache);
  EXPECT_EQ(runtime.kernel_report().registers, compiled.registers);
  folder.write("inner.cuh", "#error edited\n");
  runtime = compiling_runtime();
  EXPECT_THAT(add(good), refuses<CompileError>("edited"));
}

TEST(Compiler, ChecksATypeThatHasNoCpuVersionButDoesNotRunIt) {
  const auto good = type_with("GpuOnly", kRunNothing);
  auto gpu_only = good;
  gpu_only.cpu = nullptr;
  const auto named = refuses<InvalidArgument>("\"GpuOnly\" has no CPU version");
  EXPECT_THAT([&] { Runtime({.device = Device::cpu}).add_type(gpu_only); }, named);

  Runtime runtime = compiling_runtime();
  const auto type = runtime.add_type(gpu_only);
  EXPECT_GT(runtime.kernel_report().registers, 0);
  const auto out = runtime.allocate<float>(2);
  Graph graph;
  graph.add(type, {out, 3});
  const Program program = runtime.compile(graph);
  EXPECT_THAT([&] { runtime.submit(program); }, named);
  EXPECT_THAT([&] { runtime.submit(type({out, 3})); }, named);
  runtime.submit(runtime.compile(Graph())).wait();

  runtime.replace_type(type, good);
  runtime.submit(program).wait();
  EXPECT_THAT(runtime.download(out), ElementsAre(3, 3));
  runtime.replace_type(type, gpu_only);
  EXPECT_THAT([&] { runtime.submit(program); }, named);
}

TEST(Compiler, NamesTheTypeWhoseSharedVariablesAreTooLarge) {
  const auto hoarder = type_with("Hoarder", R"(static __device__ void run(const Arguments& a, everkernel::Tile) {
    __shared__ float hoard[100000];
    hoard[threadIdx.x] = a.factor;
    __syncthreads();
    a.out[0] = hoard[a.out.size()];
  })");
  EXPECT_THAT([&] { compiling_runtime().add_type(hoarder); },
              refuses<CompileError>("Types that declare some: Hoarder"));
}

TEST(Compiler, RefusesAStreamingTypeWhenSharedVariablesLeaveNoRing) {
  auto hoarder = type_with("Hoarder", R"(static __device__ void run(const Arguments& a, everkernel::StreamingTile&) {
    __shared__ float hoard[12000];
    hoard[threadIdx.x] = a.factor;
    a.out[0] = hoard[a.out.size()];
  })");
  hoarder.scope = Scope::streaming;
  EXPECT_THAT([&] { compiling_runtime(86).add_type(hoarder); },
              refuses<CompileError>("Hoarder: its Shared takes too much"));
}

TEST(Compiler, WarnsOfSpillsAndSerialisedWgmma) {
  std::vector<std::string> warnings;
  Runtime runtime({.device = Device::cpu, .sms = 1, .check_architecture = 90, .on_warning = [&](const auto& text) {
                     warnings.push_back(text);
                   }});
  runtime.add_type(type_with("Clumsy", R"(static __device__ void run(const Arguments& a, everkernel::Tile) {
    volatile float* out = a.out.data();
    float held[200];
    _Pragma("unroll") for (int i = 0; i < 200; ++i) held[i] = out[i];
    _Pragma("unroll") for (int i = 0; i < 200; ++i) out[i] = held[199 - i];
    float sums[4] = {};
    asm volatile("wgmma.fence.sync.aligned;");
    _Pragma("unroll") for (int i = 0; i < 2; ++i) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                   : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "l"(a.out.size() + i));
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
    printf("%f", sums[0] + sums[1] + sums[2] + sums[3]);
  })"));
  EXPECT_GT(runtime.kernel_report().spill_bytes, 0);
  EXPECT_TRUE(runtime.kernel_report().serialised_wgmma) << runtime.kernel_report().log;
  EXPECT_THAT(warnings, ElementsAre(AllOf(HasSubstr("spills"), HasSubstr("serialises wgmma"), HasSubstr("Clumsy"))));
}

TEST(Compiler, SaysWhereItLookedForAMissingOrBrokenNvrtc) {
  const Folder folder;
  const ScopedVariable home("EVERKERNEL_CUDA_HOME", folder.path);
  EXPECT_THAT([] { compiling_runtime(); }, refuses<CompileError>(folder.path.string() + " has no NVRTC"));
  EXPECT_NO_THROW(Runtime({.device = Device::cpu}));

  const fs::path library = folder.write("lib64/libnvrtc.so.13", "no library");
  EXPECT_THAT([] { compiling_runtime(); }, refuses<CompileError>(library.string() + ": It cannot be loaded"));
}

TEST(Compiler, RefusesAnArchitectureThatNvrtcDoesNotKnow) {
  EXPECT_THAT([] { compiling_runtime(999); }, refuses<CompileError>("does not know this architecture"));
}

TEST(UsersTasks, GetRightSumsFromCubsWarpAlgorithmsOnTheGpu) {
  if (!has_gpu()) GTEST_SKIP() << "There is no GPU.";
  struct Arguments {
    Out<int> out;
  };
  Runtime runtime({.device = Device::gpu, .sms = 1});
  const auto out = runtime.allocate<int>(4 + 32 + 7);
  runtime.submit(runtime.add_type<Arguments>({.name = "WarpSums", .source = kWarpTaskSource})({out})).wait();
  std::vector<int> expected;
  const auto expect_sum_to = [&](int last) { expected.push_back(last * (last + 1) / 2); };
  for (const int lanes : {32, 20, 7, 5}) expect_sum_to(lanes);
  for (const int lanes : {32, 7}) {
    for (int last = 1; last <= lanes; ++last) expect_sum_to(last);
  }
  EXPECT_EQ(runtime.download(out), expected);
}

}  // namespace
}  // namespace everkernel::test
