// Compiling ahead of time, starting without NVRTC, and keeping files for profilers.
#include <everkernel/model.hpp>

#include <sys/resource.h>

#include "jit/compiler.hpp"
#include "tests/jit/toolkits.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

class WithOwnCache : public ::testing::Test {
 protected:
  /// Builds the kernel without tasks, which is the quickest.
  detail::Kernel build(const detail::Search& search, bool ahead_of_time = false) {
    detail::Compiler compiler(search, {ahead_of_time, [this](const std::string& text) { notices.push_back(text); }});
    compiler.require_usable();
    return compiler.build({});
  }

  Folder folder;
  ScopedVariable cache{"EVERKERNEL_CACHE_DIR", folder.path / "cache"};
  std::vector<std::string> notices;
};

TEST_F(WithOwnCache, AKernelCompiledAheadServesAnyCardOfItsArchitectureWithoutNvrtc) {
  detail::Search there{.target = detail::usual_target(90), .nvrtc_home = "none"};
  EXPECT_THAT([&] { build(there); }, refuses<CompileError>("`everkernel compile`"));
  const detail::Kernel ahead = build({.target = detail::usual_target(90)}, true);

  there.target.bytes_in_flight *= 2;
  there.target.driver_major = ahead.compiler.major;
  EXPECT_EQ(build(there).cubin, ahead.cubin);
  EXPECT_EQ(notices.size(), 1U);

  there.target.driver_major = ahead.compiler.major - 1;
  EXPECT_THAT([&] { build(there); }, refuses<CompileError>("NVRTC " + ahead.compiler.text() + ", which is too new"));
  there.target = detail::usual_target(90);
  there.target.trace = true;
  EXPECT_THAT([&] { build(there); }, refuses<CompileError>("not among those that were compiled ahead of time"));
  there.target = detail::usual_target(89);
  EXPECT_THAT([&] { build(there); }, refuses<CompileError>("nothing can be compiled for sm_89"));
  EXPECT_THAT([&] { build({.target = detail::usual_target(90), .nvrtc_home = folder.path}); },
              refuses<CompileError>("has no NVRTC"));
}

TEST_F(WithOwnCache, CompilingAheadForALargeModelTakesNoMemoryForItsWeights) {
  const auto peak_kib = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  const auto before = peak_kib();
  const Runtime runtime({.compile_for = 89, .on_compile = [](const auto&) {}});
  EXPECT_GT(Model::load(runtime, "llama-3.1-8b").info().step_weight_bytes, std::size_t{10} << 30);
  EXPECT_LT(peak_kib() - before, 1 << 20);
  EXPECT_GT(detail::KernelCache().count_ahead(89), 0U);
  EXPECT_THAT(runtime.kernel_report().compiler, StartsWith("NVRTC 1"));
}

TEST_F(WithOwnCache, ACacheThatCannotBeWrittenFailsOnlyCompilingAhead) {
  const ScopedVariable nowhere("EVERKERNEL_CACHE_DIR", folder.write("a file", "") / "cache");
  EXPECT_FALSE(build({detail::usual_target(80)}).cubin.empty());
  EXPECT_THAT(notices, ElementsAre(HasSubstr("It cannot be kept")));
  EXPECT_THAT([&] { build({detail::usual_target(80)}, true); }, refuses<CompileError>("Cannot write the kernel"));
}

TEST_F(WithOwnCache, AColdStartSaysThatItCompilesAndAWarmOneLoadsNoNvrtc) {
  // A copy of the toolkit, in a folder with an awkward name.
  const detail::Toolkit real = best_toolkit();
  const fs::path home = folder.path / "my CUDA (größe 中)";
  fs::create_directories(home / "lib64");
  fs::create_directories(home / "include");
  const fs::path library = home / "lib64" / real.nvrtc.filename();
  fs::copy_file(real.nvrtc, library);
  fs::create_symlink(real.builtins, home / "lib64" / real.builtins.filename());
  std::error_code exists;
  fs::create_symlink(real.cccl.folder, home / "include/cccl");
  for (const fs::path& include : real.include_folders) {
    for (const fs::path& file : detail::files_in(include))
      fs::create_symlink(file, home / "include" / file.filename(), exists);
  }

  const detail::Search search{.target = detail::usual_target(80), .nvrtc_home = home};
  EXPECT_FALSE(build(search).from_cache);
  EXPECT_THAT(notices, ElementsAre(AllOf(StartsWith("Compiling the kernel for sm_80 with NVRTC " + real.version.text()),
                                         HasSubstr(folder.path / "cache"))));

  // Under another name the loader would have to map it anew.
  fs::rename(home, folder.path / "moved");
  fs::copy_file(real.nvrtc, folder.path / "copy");
  fs::rename(folder.path / "copy", folder.path / "moved/lib64" / library.filename());
  EXPECT_TRUE(build({.target = search.target, .nvrtc_home = folder.path / "moved"}).from_cache);
  EXPECT_EQ(notices.size(), 1U);
  const std::string mapped = detail::read_file("/proc/self/maps").value();
  const std::string line_end = (folder.path / "moved/lib64" / library.filename()).string();
  EXPECT_THAT(mapped, HasSubstr(line_end + " (deleted)\n"));
  EXPECT_THAT(mapped, ::testing::Not(HasSubstr(line_end + '\n')));
}

TEST_F(WithOwnCache, AnNvrtcThatFailsToLoadGivesWayToTheNext) {
  pretend_nvrtc(folder, "nvidia/cu13/lib", {13, 0});
  pretend_headers(folder, "nvidia/cu13/include", {13, 0});
  const auto named = detail::environment("EVERKERNEL_CUDA_HOME");
  const ScopedVariable anywhere("EVERKERNEL_CUDA_HOME", "");
  const ScopedVariable next("CUDA_HOME", named.value_or(detail::environment("CUDA_HOME").value_or("")));
  detail::Compiler compiler({.target = detail::usual_target(80), .wheels = {folder.path / "nvidia"}});
  EXPECT_FALSE(compiler.build({}).cubin.empty());
  EXPECT_THAT(compiler.findings().candidates.at(0).objection, HasSubstr("cannot be loaded"));
}

TEST_F(WithOwnCache, TheSwitchForProfilersKeepsSourceAndACubinWithLineInformation) {
  const ScopedVariable keep("EVERKERNEL_KEEP_DIR", folder.path / "kept");
  const detail::Kernel kernel = build({detail::usual_target(80)});
  EXPECT_THAT(kernel.cubin, AllOf(HasSubstr(".debug_line"), HasSubstr("main_loop.cuh")));

  fs::remove_all(folder.path / "kept");
  EXPECT_TRUE(build({detail::usual_target(80)}).from_cache);
  const fs::path kept = detail::files_in(folder.path / "kept").at(0);
  EXPECT_EQ(detail::read_file(kept / "everkernel.cubin"), kernel.cubin);
  EXPECT_THAT(detail::read_file(kept / "everkernel.cu").value(), HasSubstr(detail::kKernelName));
  EXPECT_TRUE(fs::exists(kept / "device/main_loop.cuh"));
}

}  // namespace
}  // namespace everkernel::test
