// What the kernel cache keeps, and what its keys cover.
#include "jit/cache.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include "jit/type_source.hpp"
#include "tests/jit/toolkits.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

namespace fs = std::filesystem;
using detail::KernelCache;

detail::CacheKey key_of(const std::string& inputs, bool ahead = false) { return {90, ahead, inputs}; }

void age_all_in(const Folder& folder) {
  for (const auto& file : detail::files_in(folder.path)) {
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(2));
  }
}

TEST(KernelCache, ReturnsWhatWasStoredAndIgnoresADamagedEntry) {
  const Folder folder;
  const KernelCache cache(folder.path);
  const detail::NvrtcResult stored{std::string("cu\0\nbin", 7), "a\nlog", {12, 4}, "", {2, 6000, {0, 17}}};
  cache.store(key_of("other inputs"), stored);
  const fs::path other = detail::files_in(folder.path).at(0);
  const std::string misplaced = detail::read_file(other).value();
  EXPECT_FALSE(cache.find(key_of("inputs")));
  fs::remove(other);

  cache.store(key_of("inputs"), stored);
  const fs::path entry = detail::files_in(folder.path).at(0);
  const std::string whole = detail::read_file(entry).value();
  std::vector<std::string> damages{whole + "x", misplaced};
  for (std::size_t i = 0; i < whole.size(); ++i) {
    damages.push_back(whole.substr(0, i));
    damages.emplace_back(whole)[i] ^= 1;
  }
  for (const std::string& damaged : damages) {
    folder.write(entry.filename(), damaged);
    EXPECT_FALSE(cache.find(key_of("inputs")));
  }
  cache.store(key_of("inputs"), stored);
  const detail::NvrtcResult found = cache.find(key_of("inputs")).value();
  EXPECT_EQ(found.cubin, stored.cubin);
  EXPECT_EQ(found.log, stored.log);
  EXPECT_EQ(found.compiler, stored.compiler);
  EXPECT_EQ(found.occupancy.blocks, 2);
  EXPECT_EQ(found.occupancy.shared_bytes, 6000);
  EXPECT_EQ(found.occupancy.spreading, stored.occupancy.spreading);
}

TEST(KernelCache, AFolderThatCannotBeWrittenOnlyCostsTheHit) {
  const Folder folder;
  for (const fs::path& place : {folder.write("a file", "") / "cache", fs::path()}) {
    const KernelCache cache(place);
    EXPECT_FALSE(cache.is_writable());
    EXPECT_FALSE(cache.store(key_of("inputs"), {"cubin", "log"}));
    EXPECT_FALSE(cache.find(key_of("inputs")));
  }
}

TEST(KernelCache, DropsWhatWasUsedLongestAgoAndNoOtherFiles) {
  const Folder folder;
  const fs::path foreign = folder.write("notes.draft", std::string(5000, 'x'));
  const fs::path abandoned = folder.write("sm_90-0.everkernel.123.draft", "half");
  const KernelCache cache(folder.path, 3500);
  const detail::NvrtcResult result{std::string(1000, 'c'), ""};
  for (const auto& key : {key_of("oldest", true), key_of("first"), key_of("second")}) {
    cache.store(key, result);
    age_all_in(folder);
  }
  EXPECT_TRUE(cache.find(key_of("first")));
  cache.store(key_of("third"), result);
  EXPECT_TRUE(cache.find(key_of("oldest", true)));
  EXPECT_TRUE(cache.find(key_of("first")));
  EXPECT_FALSE(cache.find(key_of("second")));
  EXPECT_TRUE(cache.find(key_of("third")));
  EXPECT_TRUE(fs::exists(foreign));
  EXPECT_FALSE(fs::exists(abandoned));
}

TEST(KernelCache, ProcessesThatRewriteOneEntryAlwaysFindAWholeOne) {
  const Folder folder;
  const KernelCache cache(folder.path);
  const auto rewrite = [&](char letter) {
    for (int round = 0; round < 40; ++round) {
      const bool stored = cache.store(key_of("shared"), {std::string(200000, letter), std::string(1, letter)});
      const auto found = cache.find(key_of("shared"));
      if (!stored || !found || found->cubin != std::string(200000, found->log.at(0))) return false;
    }
    return true;
  };
  std::vector<pid_t> children;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    if (children.emplace_back(fork()) == 0) _exit(rewrite(letter) ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(detail::files_in(folder.path).size(), 1U);
}

TEST(KernelCache, IsAmongTheUsersCachesUnlessTheVariableMovesIt) {
  const ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  const ScopedVariable no_folder("EVERKERNEL_CACHE_DIR", "");
  EXPECT_EQ(KernelCache().folder(), "/caches/everkernel");
  const ScopedVariable folder("EVERKERNEL_CACHE_DIR", "/elsewhere");
  EXPECT_EQ(KernelCache().folder(), "/elsewhere");
}

TEST(CacheKeys, ChangeWithEachThingThatTheKernelDependsOnAndWithNothingElse) {
  const Folder root;
  pretend_toolkit(root, "cuda", {12, 8});
  pretend_cccl(root, "cuda/include", {2, 7});
  root.write("cuda/include/cuda/std/cstdint", "#  include <cuda/std/deep.h>\n");
  root.write("user/library.cuh",
             "#define PART \"parts/named.cuh\"\n#include PART\n#if __has_include(<optional.h>)\n#endif\n");
  detail::NvrtcJob job{
      "#include <everkernel/portable.hpp>\n#include <library.cuh>\n", detail::usual_target(90), {root.path / "user"}};
  fs::path home = root.path / "cuda";
  const auto key = [&] {
    detail::IncludeScanner scanner;
    return detail::digest_of(job) + detail::digest_of(job, detail::toolkits_in(home).at(0), scanner);
  };
  std::string last = key();
  const auto changed = [&] { return std::exchange(last, key()) != key(); };

  for (const char* file : {"cuda/include/cuda/std/deep.h", "cuda/include/nv/target", "user/parts/named.cuh",
                           "user/optional.h", "cuda/lib64/libnvrtc.so.12", "cuda/lib64/libnvrtc-builtins.so.12.8"}) {
    for (const char* contents : {"one", "two"}) {
      root.write(file, contents);
      EXPECT_TRUE(changed()) << file;
    }
  }
  // The limit on a type's own source does not hold for its libraries.
  for (const char* end : {"one", "two"}) {
    root.write("user/optional.h", std::string(detail::kMaxSourceBytes, ' ') + end);
    EXPECT_TRUE(changed());
  }
  job.source += ' ';
  EXPECT_TRUE(changed());
  job.target.architecture = 100;
  EXPECT_TRUE(changed());
  job.target.acts_as = 89;
  EXPECT_TRUE(changed());
  job.target.acts_as = 80;
  EXPECT_TRUE(changed());
  job.line_information = true;
  EXPECT_TRUE(changed());

  root.write("cuda/include/unused.h", "");
  fs::rename(root.path / "cuda", home = root.path / "moved");
  EXPECT_FALSE(changed());
}

TEST(CacheKeys, WithoutAToolkitStillCoverAFileThatIsIncludedByItsFullPath) {
  const Folder root;
  const detail::NvrtcJob job{"#include <" + root.write("library.cuh", "one").string() + ">\n",
                             detail::usual_target(90)};
  const std::string before = detail::digest_of(job);
  root.write("library.cuh", "two");
  EXPECT_NE(detail::digest_of(job), before);
}

}  // namespace
}  // namespace everkernel::test
