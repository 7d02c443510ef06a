// What the compiler refuses, reports and remembers.
#include "jit/cache.hpp"
#include "runtime/executor/executor.hpp"
#include "tests/jit/folder.hpp"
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
  const ScopedVariable cache("EVERKERNEL_CACHE", folder.path / "cache");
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
  EXPECT_THAT(add(other_scope), refuses<CompileError>("Task type OtherScope: its scope needs"));
  auto gpu_only = type_with("GpuOnly", kRunNothing);
  gpu_only.cpu = nullptr;
  EXPECT_THAT(add(gpu_only), refuses<InvalidArgument>("\"GpuOnly\" has no CPU version"));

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

  folder.write("include/cuda/atomic", "");
  folder.write("include/cooperative_groups.h", "");
  const fs::path library = folder.write("lib64/libnvrtc.so.13", "no library");
  EXPECT_THAT([] { compiling_runtime(); }, refuses<CompileError>(library.string() + ": "));
}

TEST(Compiler, RefusesAnArchitectureThatNvrtcDoesNotKnow) {
  EXPECT_THAT([] { compiling_runtime(999); }, refuses<CompileError>("does not know this architecture"));
}

TEST(UsableGpus, AreAmpereOrNewerAndLaunchCooperatively) {
  const auto check = [](int architecture, bool cooperative) {
    return [=] { detail::check_usable({Device::gpu, "Card", 40, architecture, 0}, cooperative); };
  };
  EXPECT_THAT(check(75, true), refuses<DeviceError>("Card is an sm_75 GPU, and everkernel needs sm_80"));
  EXPECT_THAT(check(90, false), refuses<DeviceError>("cooperative"));
  EXPECT_NO_THROW(check(80, true)());
}

TEST(KernelCache, ReturnsWhatWasStoredAndIgnoresADamagedEntry) {
  const Folder folder;
  const detail::KernelCache cache(folder.path);
  const detail::NvrtcResult stored{std::string("cu\0bin", 6), "log"};
  cache.store("inputs", stored);
  EXPECT_FALSE(cache.find("other inputs"));

  const fs::path entry = *fs::directory_iterator(folder.path);
  const std::string whole = detail::read_file(entry).value();
  for (const std::string& damaged :
       {std::string(), whole.substr(0, 32), whole.substr(0, 40), whole + "x", "x" + whole.substr(1)}) {
    folder.write(entry.filename(), damaged);
    EXPECT_FALSE(cache.find("inputs"));
  }
  cache.store("inputs", stored);
  EXPECT_EQ(cache.find("inputs").value().cubin, stored.cubin);
  EXPECT_EQ(cache.find("inputs").value().log, stored.log);
}

TEST(KernelCache, AFolderThatCannotBeWrittenOnlyCostsTheHit) {
  const Folder folder;
  const detail::KernelCache cache(folder.write("a file", "") / "cache");
  cache.store("inputs", {"cubin", "log"});
  EXPECT_FALSE(cache.find("inputs"));
}

TEST(KernelCache, DropsWhatWasUsedLongestAgoAndNoOtherFiles) {
  const Folder folder;
  const fs::path foreign = folder.write("notes.txt", std::string(5000, 'x'));
  const detail::KernelCache cache(folder.path, 2500);
  const detail::NvrtcResult result{std::string(1000, 'c'), ""};
  for (const char* inputs : {"first", "second"}) {
    cache.store(inputs, result);
    for (const auto& file : fs::directory_iterator(folder.path)) {
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    }
  }
  EXPECT_TRUE(cache.find("first"));
  cache.store("third", result);
  EXPECT_TRUE(cache.find("first"));
  EXPECT_FALSE(cache.find("second"));
  EXPECT_TRUE(cache.find("third"));
  EXPECT_TRUE(fs::exists(foreign));
}

}  // namespace
}  // namespace everkernel::test
