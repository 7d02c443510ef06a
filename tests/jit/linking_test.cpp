// Types that are compiled one by one: what an edit costs, their options, and what they still share.
#include <fmt/core.h>

#include <array>
#include <cmath>
#include <filesystem>
#include <string>

#include "jit/os/system.hpp"
#include "jit/ptx_linker.hpp"
#include "tests/jit/folder.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::HasSubstr;

struct LoneArguments {
  float x;
  Out<float> out;
};

/// One thread runs `body`.
TypeDefinition<LoneArguments> lone(std::string_view body, std::string_view before = "", Scope scope = Scope::block) {
  return {.name = "Lone",
          .source = fmt::format(R"({}
            struct Lone {{
              struct Arguments {{ float x; everkernel::Out<float> out; }};
              static __device__ void run(const Arguments& on, const everkernel::Tile&) {{
                if (threadIdx.x == 0) {{ {} }}
              }}
            }};)",
                                before, body),
          .scope = scope,
          .tiles = [](const LoneArguments&, int) { return 1; }};
}

/// Compiles the types together. On a GPU, it then runs each in turn and expects its results.
void expect_results(Device device, const std::vector<TypeDefinition<LoneArguments>>& definitions, float x,
                    const std::vector<std::vector<float>>& expected) {
  Runtime runtime = device == Device::gpu ? Runtime({.device = device}) : compiling_runtime();
  const auto out = runtime.allocate<float>(expected.front().size());
  std::vector<Task> tasks;
  tasks.reserve(definitions.size());
  for (const auto& definition : definitions) tasks.push_back(TaskType<LoneArguments>(definition)({x, out}));
  runtime.prepare(tasks);
  EXPECT_THAT(runtime.kernel_report().log, HasSubstr("everkernel_tile_1"));
  for (std::size_t i = 0; device == Device::gpu && i < tasks.size(); ++i) {
    runtime.submit(tasks[i]);
    EXPECT_EQ(runtime.download(out), expected[i]) << "type " << i;
  }
}

EVERKERNEL_SUITE(Linking);

TEST_P(Linking, TypesShareALibrarysVariablesAndKeepTheirOwn) {
  const Folder folder;
  folder.write("library.cuh", "#pragma once\n__device__ int shared_runs;\n");
  std::vector<TypeDefinition<LoneArguments>> definitions;
  for (const char* word : {"ab", "cd", "ab"}) {
    // The sine of a large number needs a table of the toolkit's.
    definitions.push_back(lone(
        "on.out[0] = ++shared_runs; on.out[1] = ++own_runs; on.out[2] = letter(on.x > 0); on.out[3] = sinf(on.x) < 0;",
        fmt::format("#include <library.cuh>\n__device__ int own_runs;\n"
                    "__device__ __noinline__ char letter(int i) {{ return \"{}\"[i]; }}",
                    word)));
    definitions.back().include_folders = {folder.path};
  }
  ASSERT_LT(std::sin(1e6), 0);
  expect_results(GetParam(), definitions, 1e6F, {{1, 1, 'b', 1}, {2, 1, 'd', 1}, {3, 1, 'b', 1}});
}

TEST_P(Linking, ALibrarysVariableIsOneEvenIfItIsStaticOrPointsSomewhere) {
  const Folder folder;
  folder.write("library.cuh", R"(
    static __device__ int plain;
    namespace library { static __device__ int named; }
    namespace { __device__ int unnamed; }
    inline __device__ int add(int x) { return x + 1; }
    __device__ int (*current)(int) = add;
    __device__ const char* word = "a";)");
  // What a source defines first gives the compiler its tag for static names.
  std::vector definitions{lone("plain = 1; library::named = 2; unnamed = 3; current = nullptr; word = \"b\";",
                               "__device__ int writer = 1;\n#include <library.cuh>"),
                          lone("on.out[0] = plain; on.out[1] = library::named; on.out[2] = unnamed; on.out[3] = "
                               "current == nullptr; on.out[4] = *word;",
                               "__device__ const char* of_the_reader = \"c\";\n#include <library.cuh>")};
  for (auto& definition : definitions) definition.include_folders = {folder.path};
  expect_results(GetParam(), definitions, 0, {{0, 0, 0, 0, 0}, {1, 2, 3, 1, 'b'}});
}

TEST_P(Linking, AnOptionHoldsForOneTypeEvenBesideAStreamingOne) {
  // A product that is not rounded, and one that is subnormal.
  constexpr const char* kBody = "on.out[0] = on.x * on.x - 1; on.out[1] = (on.x - 1) * 0x1p-120F;";
  std::vector definitions{lone(kBody, "", Scope::streaming), lone(kBody), lone(kBody)};
  definitions[1].compiler_options = {"--fmad=false", "--ftz=true"};
  constexpr float kX = 1 + 0x1p-12F;
  const float fused = 0x1p-11F + 0x1p-24F;
  expect_results(GetParam(), definitions, kX, {{fused, 0x1p-132F}, {0x1p-11F, 0}, {fused, 0x1p-132F}});
}

TEST(PtxLinker, KeepsOneOfEachVariableAndAllFunctionsAndStrings) {
  const auto module = [](const std::string& tag, int letter) {
    return fmt::format(
        ".func add() {{ ret; }}\n.global .b8 $str[2] = {{{1}}};\n.global .u64 current = add;\n"
        ".global .u64 word = generic($str);\n.global .u32 _ZN11_INTERNAL_{0}7library5countE;\n"
        ".func use_{0}() {{ st.global.u32 [_ZN11_INTERNAL_{0}7library5countE], 1; }}\n",
        tag, letter);
  };
  const std::string first = module("a", 97);
  const std::string source = detail::linked_source(std::array{detail::PtxPart{"tile", first}}, module("b", 98));
  EXPECT_THAT(source, HasSubstr(".func add_in_2()"));
  EXPECT_THAT(source, HasSubstr("$str_in_2[2] = {98}"));
  EXPECT_THAT(source, HasSubstr("use_b() { st.global.u32 [_ZN11_INTERNAL_a7library5countE]"));
  for (const char* second : {"current_in_2", "word_in_2", "_INTERNAL_b"})
    EXPECT_THAT(source, ::testing::Not(HasSubstr(second)));
}

TEST(Turnaround, AnEditCompilesOnlyItsOwnType) {
  const Folder folder;
  const ScopedVariable cache("EVERKERNEL_CACHE_DIR", folder.path);
  // Each entry that has been seen gets a second name. One that is compiled again is a new file, which has none.
  const Folder seen;
  int names = 0;
  const auto new_entries = [&] {
    const int before = names;
    for (const std::filesystem::path& file : detail::files_in(folder.path)) {
      if (hard_link_count(file) == 1) create_hard_link(file, seen.path / std::to_string(names++));
    }
    return names - before;
  };
  Runtime runtime = compiling_runtime();
  const TaskType<LoneArguments> first(lone("on.out[0] = 1;"));
  const TaskType<LoneArguments> second(lone("int idle; on.out[0] = 2;"));
  runtime.prepare(std::array{first({}), second({})});
  EXPECT_EQ(new_entries(), 4);  // Two types, the core and the kernel.

  auto edited = lone("on.out[0] = 3;");
  runtime.replace_type(first, edited);
  EXPECT_EQ(new_entries(), 2);
  EXPECT_THAT(runtime.kernel_report().log, HasSubstr("\"idle\" was declared but never referenced"));

  edited.compiler_options = {"--use_fast_math"};
  runtime.replace_type(first, edited);
  EXPECT_EQ(new_entries(), 2);

  // Another kernel takes the type from the cache too, wherever it stands.
  runtime = compiling_runtime();
  runtime.prepare(std::array{second({}), first({})});
  EXPECT_EQ(new_entries(), 1);
}

TEST(CompilerOptions, ThoseThatCannotHoldForOneTypeAreRefused) {
  const auto with = [](const std::string& option, Scope scope = Scope::block) {
    auto definition = lone("", "", scope);
    definition.compiler_options = {option};
    return [definition] { compiling_runtime().add_type(definition); };
  };
  for (const char* option : {"--maxrregcount=32", "-G", "--include-path=.", "", "--ftz=true\n", "--ftz=true -G"}) {
    EXPECT_THAT(with(option), refuses<InvalidArgument>("These can: --use_fast_math, --ftz")) << option;
  }
  EXPECT_THAT(with("--ftz=true", Scope::streaming), refuses<InvalidArgument>("It may set `fast_math`"));
  EXPECT_THAT(with("--ftz=perhaps"), refuses<CompileError>("--ftz"));
}

}  // namespace
}  // namespace everkernel::test
