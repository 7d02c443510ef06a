// How a type's source is read and wrapped. These compile it without the main loop, which is a hundred times quicker.
#include <fmt/core.h>

#include "jit/compiler.hpp"
#include "jit/shims.hpp"
#include "tests/jit/folder.hpp"
#include "tests/jit/toolkits.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;
using ::testing::StartsWith;
using Definition = TypeDefinition<const void*>;

/// The message that a user would get, or nothing if the types compile side by side.
std::string complaint_about(const std::vector<Definition>& definitions) {
  std::vector<detail::Variant> variants;
  std::vector<std::filesystem::path> folders;
  std::string source;
  for (const Definition& definition : definitions) {
    const auto wrapped = std::make_shared<detail::TypeSource>(detail::read_type_source(definition));
    source += fmt::format("#define EVERKERNEL_TYPE t{}\n{}#undef EVERKERNEL_TYPE\n", variants.size(), wrapped->text);
    variants.push_back({detail::make_record({definition, {}}), wrapped});
    folders.insert(folders.end(), wrapped->include_folders.begin(), wrapped->include_folders.end());
  }
  const detail::NvrtcResult result = usual_nvrtc().compile({source, detail::usual_target(90), folders});
  return result.cubin.empty() ? detail::explain_failure(result.log, variants) : "";
}

std::string complaint(const Definition& definition) { return complaint_about({definition}); }

auto begins_at(const std::filesystem::path& file, int line) {
  return StartsWith(fmt::format("{}:{}: error: ", file.string(), line));
}

TEST(CompileErrors, BeginWithTheFileAndLineWhateverThePathOrLineEndings) {
  const Folder folder;
  for (const char* name : {"plain.cuh", "two words/it's (1).cuh", "a \"quoted\" back\\slash.cuh", "größe.cuh"}) {
    for (const char* text :
         {"struct A {};\n\nint x = oops;\n", "\xEF\xBB\xBF#pragma once\r\nstruct A {};\r\nint x = oops;"}) {
      const auto file = folder.write(name, text);
      EXPECT_THAT(complaint({.name = "A", .file = file}), AllOf(begins_at(file, 3), HasSubstr("\"oops\"")));
    }
  }
  EXPECT_THAT(complaint({.name = "A", .source = "struct A {};\nint x = oops;"}), begins_at("A.source", 2));
}

TEST(CompileErrors, KeepTheirLinesInAndAfterIncludes) {
  const Folder folder;
  const auto bad = folder.write("parts/bad.cuh", "#pragma once\n\n\nint y = oops;\n");
  folder.write("parts/good.cuh", "#pragma once\nstruct A {};\n");
  const auto blames = [&](const char* text) { return complaint({.name = "A", .file = folder.write("a.cuh", text)}); };
  const auto main = folder.path / "a.cuh";

  EXPECT_THAT(blames("struct A {};\n#include \"parts/bad.cuh\"\n"), begins_at(bad, 4));
  EXPECT_THAT(blames("#include \"parts/good.cuh\"\n#include \"parts/good.cuh\" // again\nint x = oops;"),
              begins_at(main, 3));
  EXPECT_THAT(blames("#if 0\n#include \"parts/bad.cuh\"\n#else\nint x = oops;\n#endif\n"), begins_at(main, 4));
  EXPECT_THAT(blames("/*\n#include \"parts/bad.cuh\"\n*/\nint x = oops;"), begins_at(main, 4));
  EXPECT_THAT(blames("\n#include \"absent.cuh\"\n"), AllOf(begins_at(main, 2), HasSubstr("absent.cuh")));
  EXPECT_THAT(blames("\n\n#include <vector>\n"), begins_at(main, 3));
}

TEST(CompileErrors, FollowTheSourcesOwnLineDirectives) {
  const auto blames = [](const char* text) { return complaint({.name = "A", .source = text}); };
  EXPECT_THAT(blames("\n#line 7 \"other\"\n#include <cstdint>\n#define B\nint x = oops;"), begins_at("other", 9));
  EXPECT_THAT(blames("#line 20 // why\n#define B\nint x = oops;"), begins_at("A.source", 21));
}

TEST(CompileErrors, PointAtTheUseOfALibrarysTemplate) {
  EXPECT_THAT(complaint({.name = "A", .source = R"(#include <cub/warp/warp_reduce.cuh>
    struct A {};
    __device__ A sum(cub::WarpReduce<A>::TempStorage& storage) {
      return cub::WarpReduce<A>(storage).Sum(A{});
    })"}),
              AllOf(begins_at("A.source", 4), HasSubstr("cub/")));
}

TEST(CompileErrors, SayWhyDeviceWideCubCannotWorkAndPointToTheGridSort) {
  const Folder folder;
  folder.write("library.cuh", "#include <cub/device/device_scan.cuh>\n");
  for (const char* header : {"<cub/cub.cuh>", "<cub/device/device_radix_sort.cuh>",
                             "<cub/device/dispatch/dispatch_radix_sort.cuh>", "\"cub/cub.cuh\"", "<library.cuh>"}) {
    const std::string message = complaint(
        {.name = "A", .source = fmt::format("#include {}\nstruct A {{}};", header), .include_folders = {folder.path}});
    EXPECT_THAT(message.substr(0, message.find('\n')),
                AllOf(HasSubstr("launch kernels of their own"), HasSubstr("grid sort")));
  }
  EXPECT_EQ(complaint({.name = "A", .source = "#ifndef __CUDACC_RTC__\n#include <cub/cub.cuh>\n#endif\nstruct A {};"}),
            "");
}

TEST(CompileErrors, SpareTheDispatchHeadersThatLaunchNothing) {
  const Folder cccl;
  cccl.write("cub/device/dispatch/dispatch_common.cuh", "enum class SelectImpl {};");
  cccl.write("cub/device/dispatch/dispatch_scan.cuh", "CUB_RUNTIME_FUNCTION cudaError_t Invoke();");
  EXPECT_THAT(detail::refused_headers({cccl.path}),
              ElementsAre(Key("cub/cub.cuh"), Key("cub/device/dispatch/dispatch_scan.cuh")));
}

TEST(CompileErrors, SkipAWarningThatQuotesTheWordError) {
  EXPECT_THAT(complaint({.name = "A", .source = "void f() { int unused; }  // error: none\nstruct A { oops x; };"}),
              begins_at("A.source", 2));
}

TEST(CompileErrors, NameAStructThatIsNotThere) {
  EXPECT_THAT(complaint({.name = "B", .source = "struct A {};"}), StartsWith("the registration of B"));
}

TEST(TypeSource, MacrosGuardsAndLibrariesOfOneTypeDoNotReachAnother) {
  const Folder folder;
  const auto type = [&](const std::string& number) -> Definition {
    folder.write(number + "/lib.cuh", fmt::format("#pragma once\nconstexpr int kLibrary{0} = {0};\n", number));
    folder.write(number + "/part.cuh", "#ifndef GUARD\n#define GUARD\n#include \"part.cuh\"\nint part;\n#endif\n");
    return {
        .name = "A",
        .source = fmt::format("#if defined(OWN) || defined(GIVEN_1) && GIVEN == 2\n#error leaked\n#endif\n"
                              "#define OWN {0}\n#include <lib.cuh>\n#include \"part.cuh\"\n"
                              "struct A {{ decltype(part) x; }};\nstatic_assert(OWN == GIVEN && kLibrary{0} == OWN);",
                              number),
        .defines = {{"GIVEN", number}, {"GIVEN_" + number, ""}},
        .include_folders = {folder.path / number}};
  };
  EXPECT_EQ(complaint_about({type("1"), type("2")}), "");
}

TEST(TypeSource, AFallbackForAMacroThatExistsLeavesItToLaterTypes) {
  const Definition type{.name = "A", .source = R"(#include <cuda/std/climits>
    #ifndef INT_MAX
    #define INT_MAX 0
    #endif
    #ifndef __CUDACC__
    #define __device__
    #endif
    struct A { static_assert(INT_MAX > 0 && __LINE__ == 8); __device__ void f(); };)"};
  EXPECT_EQ(complaint_about({type, type}), "");
}

TEST(TypeSource, AnInstalledCopyOfEverkernelsHeadersIsNotUsed) {
  const Folder folder;
  folder.write("everkernel/portable.hpp", "#error the installed copy\n");
  EXPECT_EQ(
      complaint({.name = "A",
                 .source = "#include <everkernel/portable.hpp>\n#include \"everkernel/portable.hpp\"\nstruct A {};",
                 .include_folders = {folder.path}}),
      "");
}

TEST(TypeSource, TextInDefinesAndParametersArrivesAsItIs) {
  EXPECT_EQ(complaint({.name = "inner::A",
                       .source = R"(namespace inner {
                         template <char kQuote, int kSize> struct A { static_assert(kQuote == 34 && kSize == 1000); };
                       }
                       template struct inner::A<'"', 1000>;
                       static_assert(sizeof(TEXT) == 19 && TEXT[0] == '{' && TEXT[17] == 92);)",
                       .parameters = {"'\"'", "1'000"},
                       .defines = {{"TEXT", R"("{0} %s // /* \" #x\\")"}}}),
            "");
}

TEST(TypeSource, TextThatWouldLeaveItsPlaceIsRefused) {
  const auto make = [](const Definition& definition) { return [=] { detail::make_record({definition, {}}); }; };
  for (const char* name : {"", "1A", "A B", "A;", "A<int>", "A::", "A\n#error", "A\""}) {
    EXPECT_THAT(make({.name = name, .source = ";"}), refuses<InvalidArgument>("`name`")) << name;
  }
  for (const char* text : {"1\n#error", "1\r", "1 \\", "1 /* x", "1 // x", "\"open", "'x", "R\"(", "\"x\\\""}) {
    EXPECT_THAT(make({.name = "A", .source = ";", .parameters = {text}}), refuses<InvalidArgument>("parameter"))
        << text;
    EXPECT_THAT(make({.name = "A", .source = ";", .defines = {{"X", text}}}), refuses<InvalidArgument>("define X"))
        << text;
  }
  EXPECT_THAT(make({.name = "A", .source = ";", .parameters = {"1>; int x"}}), refuses<InvalidArgument>("parameter"));
  EXPECT_THAT(make({.name = "A", .source = ";", .defines = {{"X(y)", ""}}}),
              refuses<InvalidArgument>("name of a define"));
  EXPECT_THAT(make({.name = "A"}), refuses<InvalidArgument>("either `file` or `source`"));
  EXPECT_THAT(make({.name = "A", .source = ";", .scope = Scope::grid, .tiles = [](auto, int) { return 1; }}),
              refuses<InvalidArgument>("one tile per SM"));
}

TEST(TypeSource, UnreadableAndUnboundedSourcesAreRefused) {
  const Folder folder;
  const auto read = [](const Definition& definition) { return [=] { detail::read_type_source(definition); }; };
  EXPECT_THAT(read({.name = "A", .file = folder.path / "absent"}),
              refuses<InvalidArgument>("absent is not a readable"));
  EXPECT_THAT(read({.name = "A", .file = folder.path}), refuses<InvalidArgument>("is not a readable"));
  EXPECT_THAT(read({.name = "A", .source = ";", .include_folders = {folder.path / "absent"}}),
              refuses<InvalidArgument>("absent does not exist"));
  EXPECT_THAT(read({.name = "A", .source = std::string("a\0b\0", 4)}), refuses<InvalidArgument>("UTF-8"));

  // Each file includes the next twice.
  for (int i = 0; i <= detail::kMaxIncludeDepth; ++i) {
    folder.write(std::to_string(i), fmt::format("{1:4096}\n#include \"{0}\"\n#include \"{0}\"\n", i + 1, ""));
  }
  EXPECT_THAT(read({.name = "A", .file = folder.path / "0"}), refuses<InvalidArgument>("deeper than 64"));
  EXPECT_THAT(read({.name = "A", .file = folder.path / "20"}), refuses<InvalidArgument>("over 16 MiB"));
}

}  // namespace
}  // namespace everkernel::test
