// Every supported NVRTC, on the library's tasks and on what users write.
//
// EVERKERNEL_TEST_NVRTCS names a folder with NVIDIA's wheels in 11.8/, 12.0/ and so on up to newest/, which
// `.ci/run nvrtc` installs. Without the variable these are skipped.
#include <everkernel/attention.hpp>
#include <everkernel/decoder.hpp>
#include <everkernel/gemm.hpp>
#include <everkernel/jit.hpp>
#include <everkernel/primitives.hpp>
#include <everkernel/sort.hpp>

#include <map>
#include <regex>
#include <set>

#include "jit/bundled_headers.hpp"
#include "kernels/bandwidth/read_memory.cuh"
#include "kernels/built_in.hpp"
#include "kernels/embedding/embedding.hpp"
#include "kernels/heads/heads.hpp"
#include "kernels/norm/add_normed.hpp"
#include "kernels/norm/norm.hpp"
#include "kernels/random/random.hpp"
#include "kernels/scale/scale.hpp"
#include "runtime/executor/engine.hpp"
#include "tests/jit/plain_loop.hpp"
#include "tests/jit/toolkits.hpp"
#include "tests/jit/warp_task.hpp"
#include "tests/support/checkpoint.hpp"
#include "tests/support/draft_checkpoint.hpp"
#include "tests/support/executors.hpp"
#include "tests/support/expert_checkpoint.hpp"
#include "tests/support/wrapped_cpu.hpp"

namespace everkernel::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

template <class Parameter>
class WithNvrtcs : public ::testing::TestWithParam<Parameter> {
 protected:
  void SetUp() override {
    if (!folder_) GTEST_SKIP() << "EVERKERNEL_TEST_NVRTCS is not set.";
  }

  [[nodiscard]] std::filesystem::path home_of(const std::string& version) const {
    return std::filesystem::path(folder_.value()) / version / "nvidia";
  }

 private:
  std::optional<std::string> folder_ = detail::environment("EVERKERNEL_TEST_NVRTCS");
};

std::string as_name(const std::string& version) { return std::regex_replace(version, std::regex("\\."), "_"); }

class UsersCode : public WithNvrtcs<std::string> {
 protected:
  /// The log, if `source` does not compile.
  std::string errors_in(const std::string& source) {
    const detail::NvrtcResult result =
        loaded(best_toolkit(home_of(GetParam()))).compile({source, detail::usual_target(86)});
    return result.cubin.empty() ? result.log : "";
  }
};

INSTANTIATE_TEST_SUITE_P(EveryNvrtc, UsersCode, ::testing::Values("12.0", "12.4", "12.8", "12.9", "13.0", "newest"),
                         [](const auto& info) { return as_name(info.param); });

TEST_P(UsersCode, FindsTheToolkitsHeadersAndWhatTheyInclude) {
  EXPECT_EQ(errors_in(R"(#include <cuda_fp16.h>
    #include <cuda_bf16.h>
    #include <cuda_fp8.h>
    __global__ void sum(float* out, __half2 a, __nv_bfloat16 b, __nv_fp8_e4m3 c) {
      *out = __half22float2(a).x + __bfloat162float(b) + float(c);
    })"),
            "");
}

TEST_P(UsersCode, SeesTheNewerArchitecturesInNvTarget) {
  EXPECT_EQ(errors_in(R"(#include <nv/target>
    __device__ constexpr int path() {
      NV_IF_TARGET(NV_PROVIDES_SM_120, (return 120;))
      NV_IF_TARGET(NV_IS_EXACTLY_SM_103, (return 103;))
      NV_IF_TARGET(NV_PROVIDES_SM_100, (return 100;))
      NV_IF_TARGET(NV_IS_EXACTLY_SM_86, (return 86;))
      return 0;
    }
    static_assert(path() == 86);)"),
            "");
}

TEST_P(UsersCode, HasGenericLambdasAndCubsWarpAlgorithms) {
  EXPECT_EQ(errors_in(std::string(kWarpTaskSource) + R"(
    __global__ void run(WarpSums::Arguments arguments) {
      __shared__ WarpSums::Shared shared;
      WarpSums::run(arguments, {}, shared);
    })"),
            "");
}

TEST_P(UsersCode, RunsAPlainLoopInPasses) {
  EXPECT_THAT(ptx_in_passes(loaded(best_toolkit(home_of(GetParam()))), loop_type(kPlainLoop), 80),
              HasSubstr("prefetch.global.L2"));
}

using OldNvrtc = WithNvrtcs<std::string>;
INSTANTIATE_TEST_SUITE_P(EveryNvrtc, OldNvrtc, ::testing::Values("11.8"),
                         [](const auto& info) { return as_name(info.param); });

TEST_P(OldNvrtc, AmongNewHeadersIsRefusedInOneSentence) {
  const Folder mixed;
  std::filesystem::create_symlink(home_of(GetParam()) / "cuda_nvrtc", mixed.path / "cuda_nvrtc");
  std::filesystem::create_symlink(home_of("12.4") / "cuda_runtime", mixed.path / "cuda_runtime");
  EXPECT_THAT([&] { Runtime({.device = Device::cpu, .nvrtc_home = mixed.path, .check_architecture = 80}); },
              refuses<CompileError>(": NVRTC 11.8 is too old: everkernel needs 12.0 or later.\n"));
}

/// A compile of all types takes long, so an NVRTC with two architectures may share the types between them.
enum class Types : std::uint8_t { all, matrices, others };

/// The formats take turns, since each has PTX of its own.
struct Cell {
  std::string nvrtc;
  int architecture;
  Quantization weights;
  Types types;
};

void PrintTo(const Cell& cell, std::ostream* out) { *out << as_name(cell.nvrtc) << "_sm_" << cell.architecture; }

const Cell kCells[] = {
    {"12.0", 89, Quantization::fp8, Types::all},        {"12.0", 90, Quantization::int4, Types::matrices},
    {"12.4", 80, Quantization::fp8, Types::others},     {"12.4", 86, Quantization::none, Types::matrices},
    {"12.8", 100, Quantization::int4, Types::matrices}, {"12.8", 120, Quantization::none, Types::others},
    {"12.9", 103, Quantization::int4, Types::others},   {"12.9", 121, Quantization::fp8, Types::matrices},
    {"13.0", 87, Quantization::int4, Types::matrices},  {"13.0", 110, Quantization::none, Types::others},
    {"newest", 90, Quantization::fp8, Types::all}};

bool includes(Types types, const detail::Variant& variant) {
  const bool of_matrices = variant.type->definition.source.find("kernels/gemm/") != std::string::npos;
  return types == Types::all || (types == Types::matrices) == of_matrices;
}

/// The types in the bundled kernels that have a task's `run`.
std::set<std::string> built_in_types() {
  std::set<std::string> names;
  for (const auto& [name, contents] : detail::bundled_headers()) {
    const std::string_view text = std::string_view(name).starts_with("kernels/") ? contents : "";
    const char* run = " void run(const Arguments&";
    for (auto at = text.find(run); at != std::string_view::npos; at = text.find(run, at + 1)) {
      // Where one of the two is missing, its position wraps round to 0.
      const auto line = std::max(text.rfind("\nstruct ", at) + 1, text.rfind("\nclass ", at) + 1);
      const std::string_view from_name = text.substr(text.find(' ', line) + 1);
      const std::string type(from_name.substr(0, from_name.find(' ')));
      // The architecture chooses between these two.
      const bool is_prefill = type == "TeamPrefill" || type == "WarpPrefill";
      names.insert("everkernel::detail::" + (is_prefill ? "PrefillAttention" : type));
    }
  }
  return names;
}

void add_long_step(const Model& model, KvType kv_type) {
  Runtime runtime = model.runtime();
  const CacheFormat format{.type = kv_type};
  Graph graph;
  const auto memory = runtime.allocate<std::byte>(model.workspace_bytes(128, format));
  const auto cache = runtime.allocate<std::byte>(model.cache_bytes(8, format));
  const auto hidden = runtime.allocate<float>(128 * model.info().hidden);
  const auto sequences = runtime.allocate<AttentionRow>(128);
  const auto page_table = runtime.allocate<std::int32_t>(8);
  for (const int rows : {1, 128}) {
    model.forward(graph, {.rows = rows,
                          .hidden = hidden,
                          .sequences = sequences,
                          .page_table = page_table,
                          .cache = cache,
                          .workspace = memory,
                          .cache_format = format});
  }
  runtime.compile(graph);
}

void add_wide_gemm(Runtime& runtime, Quantization weights) {
  PackedMatrix matrix{.rows = 128, .columns = 128, .quantization = weights};
  const auto packed = runtime.allocate<std::byte>(packed_bytes(matrix));
  matrix.data = packed;
  runtime.prepare(gemm({.weights = matrix,
                        .rows = 128,
                        .input = runtime.allocate<float>(128 * 128),
                        .output = runtime.allocate<float>(128 * 128),
                        .scratch = runtime.allocate<std::byte>(gemm_scratch_bytes(128, 128))}));
}

void add_large_heads(Runtime& runtime) {
  const AttentionShape shape{.heads = 2, .kv_heads = 1, .head_dim = 512};
  runtime.prepare(attention({.shape = shape,
                             .qkv = runtime.allocate<float>(4 * 512),
                             .sequences = runtime.allocate<AttentionRow>(1),
                             .page_table = runtime.allocate<std::int32_t>(1),
                             .cache = runtime.allocate<std::byte>(page_bytes(shape)),
                             .output = runtime.allocate<Bf16>(2 * 512),
                             .scratch = runtime.allocate<std::byte>(attention_scratch_bytes(shape, 1))}));
}

/// The CPU executor, which also tells the task types that it was given last.
class NotingExecutor final : public WrappedCpu {
 public:
  explicit NotingExecutor(std::vector<detail::Variant>& loaded) : loaded_(loaded) {}

  void load(std::span<const detail::Variant> variants, const detail::Kernel* kernel) override {
    loaded_.assign(variants.begin(), variants.end());
    WrappedCpu::load(variants, kernel);
  }

 private:
  std::vector<detail::Variant>& loaded_;
};

Task read_memory_task() {
  return detail::built_in<detail::ReadArguments>(
      "kernels/bandwidth/read_memory.cuh",
      {.name = "ReadMemory", .scope = Scope::streaming, .parameters = {"3"}, .cpu = [](const auto&, Tile) {}})({});
}

void add_primitives(Runtime& runtime) {
  const auto a = runtime.allocate<float>(1);
  const auto b = runtime.allocate<float>(1);
  const auto found = runtime.allocate<int>(1);
  const auto scratch = runtime.allocate<std::byte>(kPrimitiveScratchBytes);
  runtime.prepare(std::vector{fill(a, 1), copy(a, b), everkernel::reduce(a, b, scratch),
                              everkernel::inclusive_scan(a, b, scratch), select(a, b, found, scratch),
                              histogram(a, found, {.bin_of = EvenBins{0, 1, 1}}), top_k(a, b, scratch)});
}

void add_delta_net_and_experts(const Runtime& runtime, Quantization weights) {
  TinyCheckpoint checkpoint(
      {.hidden = 128, .layers = 2, .heads = 2, .kv_heads = 1, .head_dim = 64, .ffn = 128, .delta_nets = {0}});
  add_experts(checkpoint, 4, 2, 128);
  const Decoder decoder(Model::load(runtime, checkpoint.folder(), {.quantize = weights}), {.cache_tokens = 256});
}

void add_drafters(const Runtime& runtime) {
  for (const DrafterKind kind : {DrafterKind::dspark, DrafterKind::mtp}) {
    const Decoder decoder(DraftingPair(kind).load(runtime), {.cache_tokens = 256});
  }
}

/// A variant of each built-in type, as a Runtime on the CPU comes to know them.
std::vector<detail::Variant> one_of_each_type(Quantization weights) {
  std::vector<detail::Variant> variants;
  Runtime runtime({.device = Device::cpu, .sms = 2});
  detail::Private::engine(runtime) = detail::Engine::make({}, 0, std::make_unique<NotingExecutor>(variants));
  const TinyCheckpoint checkpoint({.hidden = 128, .layers = 1, .heads = 2, .kv_heads = 1, .head_dim = 64, .ffn = 128});
  const Model model = Model::load(runtime, checkpoint.folder(), {.quantize = weights});
  add_long_step(model, weights == Quantization::none  ? KvType::same
                       : weights == Quantization::fp8 ? KvType::fp8
                                                      : KvType::int8);
  add_wide_gemm(runtime, weights);
  const Decoder decoder(model, {.cache_tokens = 256});
  Model::load(runtime, checkpoint.folder(), {.quantize = Quantization::int4});
  add_primitives(runtime);
  add_large_heads(runtime);
  add_delta_net_and_experts(runtime, weights);
  add_drafters(runtime);

  const auto numbers = runtime.allocate<float>(128);
  const auto scratch = runtime.allocate<std::byte>(sort_scratch_bytes<float>(numbers.size()));
  const char* probes = "kernels/bandwidth/read_memory.cuh";
  const auto nothing = [](const auto&, Tile) {};
  runtime.prepare(std::vector{
      sort_keys<float>(numbers, scratch), detail::fill_random(runtime.allocate<Bf16>(8), {.columns = 8}),
      detail::norm({.columns = 128, .input = numbers, .output = numbers, .gains = runtime.allocate<float>(128)}),
      detail::built_in<detail::FillProbeArguments>(probes, {.name = "FillProbe", .cpu = nothing})({}),
      detail::prepare_heads({.gains = numbers, .settings = {.head_dim = 128, .turning_pairs = 48}}),
      detail::scale_rows(numbers, {}), detail::known_tokens({}), detail::layer_input({.gains = numbers}),
      detail::norm_heads(512, {}), detail::add_normed({.second = numbers}), read_memory_task()});

  std::set<std::string> seen;
  std::erase_if(variants, [&](const auto& variant) { return !seen.insert(variant.type->definition.name).second; });
  return variants;
}

std::vector<detail::Variant> variants_of(const Cell& cell) {
  std::vector<detail::Variant> variants = one_of_each_type(cell.weights);
  std::erase_if(variants, [&](const auto& variant) { return !includes(cell.types, variant); });
  return variants;
}

TEST(NvrtcMatrix, CoversEveryArchitectureAndEveryBuiltInType) {
  for (const int architecture : parse_architectures("all")) {
    EXPECT_GT(std::ranges::count(kCells, architecture, &Cell::architecture), 0) << architecture;
  }
  std::map<std::string, std::set<std::string>> compiled;
  for (const Cell& cell : kCells) {
    for (const detail::Variant& variant : variants_of(cell)) compiled[cell.nvrtc].insert(variant.type->definition.name);
  }
  std::set<std::string> all = built_in_types();
  all.insert("SigmoidGate");  // The experts' block brings it, as a user's block would.
  for (const auto& [nvrtc, names] : compiled) EXPECT_THAT(names, ::testing::ContainerEq(all)) << nvrtc;
}

/// Such a call into the driver enlarges every thread's stack, which takes gigabytes on a large GPU.
bool calls_the_driver(const detail::Kernel& kernel) { return kernel.cubin.find("__cuda_syscall") != std::string::npos; }

using EveryArchitecture = ::testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Sm, EveryArchitecture, ::testing::ValuesIn(parse_architectures("all")),
                         ::testing::PrintToStringParamName());

TEST_P(EveryArchitecture, StreamsMemoryWithoutACallIntoTheDriver) {
  detail::Compiler compiler({detail::usual_target(GetParam())});
  const detail::Version first = detail::architecture_numbered(GetParam()).first_nvrtc;
  if (compiler.findings().best() == nullptr && best_toolkit().version < first) {
    GTEST_SKIP() << "This takes NVRTC " << first.text() << ".";
  }
  const auto type = detail::Private::type(read_memory_task());
  const detail::Variant variant{type,
                                std::make_shared<const detail::TypeSource>(detail::read_type_source(type->definition))};
  const detail::Kernel kernel = compiler.build({&variant, 1});
  EXPECT_NE(kernel.cubin.find(detail::kKernelName), std::string::npos) << "The cubin does not spell out its symbols.";
  EXPECT_FALSE(calls_the_driver(kernel));
}

using BuiltInTypes = WithNvrtcs<Cell>;
INSTANTIATE_TEST_SUITE_P(EveryNvrtc, BuiltInTypes, ::testing::ValuesIn(kCells), ::testing::PrintToStringParamName());

TEST_P(BuiltInTypes, CompileWithinTheArchitecturesResources) {
  const auto& [nvrtc, architecture, weights, types] = GetParam();
  const detail::Target target = detail::usual_target(architecture);
  const detail::Kernel kernel = detail::Compiler({target, home_of(nvrtc)}).build(variants_of(GetParam()));
  if (nvrtc != "newest") {
    EXPECT_EQ(kernel.compiler.text(), nvrtc);
  }
  EXPECT_THAT(kernel.log, HasSubstr(fmt::format("for 'sm_{}", architecture)));
  // The front end numbers its warnings. ptxas 12.4 has one of its own for any large kernel that makes calls.
  EXPECT_THAT(kernel.log, Not(HasSubstr("warning #")));
  EXPECT_THAT(kernel.log, Not(HasSubstr("Unknown command line argument")));
  EXPECT_LE(kernel.dynamic_shared_bytes + kernel.resources.static_shared_bytes, target.shared_bytes);
  EXPECT_LE(kernel.resources.registers * kBlockThreads, 65536);
  EXPECT_FALSE(calls_the_driver(kernel));
  RecordProperty("spill_bytes", kernel.resources.spill_bytes);
}

}  // namespace
}  // namespace everkernel::test
