#include "tests/runtime/executor/probes.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

namespace everkernel::test {
namespace {

using namespace std::chrono_literals;

constexpr const char* kProbeBodies = R"(
struct Mix {
  using Arguments = MixArguments;
  static __device__ void run(const Arguments& a, Tile tile) {
    mix(a, a.streamed.data(), tile, threadIdx.x, kBlockThreads);
  }
};

struct StreamingMix {
  using Arguments = MixArguments;
  static __device__ void load(const Arguments& a, LoadingTile& tile) {
    tile.copy(a.streamed.data(), a.streamed.bytes());
    tile.commit();
  }
  static __device__ void run(const Arguments& a, StreamingTile& tile) {
    const Stage stage = tile.acquire();
    mix(a, static_cast<const std::uint8_t*>(stage.data), tile, tile.thread, kStreamingThreads);
    tile.release(stage);
  }
};

struct Append {
  using Arguments = AppendArguments;
  static __device__ void run(const Arguments& a, Tile) {
    if (threadIdx.x == 0) append(a);
  }
};

struct Visit {
  using Arguments = VisitArguments;
  static __device__ void run(const Arguments& a, Tile tile) { visit_counts(a, tile, threadIdx.x, kBlockThreads); }
};

struct Counted {
  using Arguments = CountedArguments;
  static __device__ void run(const Arguments& a, Tile tile) {
    if (threadIdx.x != 0) return;
    a.words[tile.index] += 1 + tile.count;
    if (a.ended == nullptr) return;
    const cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device> ended(*a.ended);
    ++ended;
    if (tile.index != 0) return;
    const std::uint64_t began = detail::now_ns();
    while (ended.load() < tile.count && detail::now_ns() - began < 5'000'000'000) __nanosleep(1000);
    a.words[a.words.size() - 1] += ended.load() == tile.count;
  }
};

struct Flag {
  using Arguments = FlagArguments;
  static __device__ void run(const Arguments& a, Tile tile) {
    if (threadIdx.x == 0) set_flag(a, tile);
  }
};

struct Triple {
  using Arguments = TripleArguments;
  static __device__ void run(const Arguments& a, Tile tile) { triple(a, tile); }
};

struct Meet {
  using Arguments = MeetArguments;
  static __device__ void run(const Arguments& a, Tile) {
    if (threadIdx.x != 0) return;
    using Flag = cuda::atomic_ref<std::uint32_t, cuda::thread_scope_system>;
    Flag(*a.raise).store(1);
    const std::uint64_t began = detail::now_ns();
    while (Flag(*a.await).load() == 0 && detail::now_ns() - began < 5'000'000'000) __nanosleep(1000);
    a.met[0] += Flag(*a.await).load();
  }
};

template <int kValues>
struct Unpack {
  using Arguments = UnpackArguments<kValues>;
  static __device__ void run(const Arguments& a, Tile tile) {
    const Range range = tile.share(kValues);
    for (std::size_t i = range.begin + threadIdx.x; i < range.end; i += kBlockThreads) a.out[i] = a.values[i];
  }
};

struct Misbehave {
  using Arguments = MisbehaveArguments;
  static __device__ void load(const Arguments& a, LoadingTile& tile) {
    for (std::uint32_t i = 0; i < a.commits; ++i) {
      tile.copy(a.data.data() + a.offset, a.bytes);
      tile.commit();
    }
  }
  static __device__ void run(const Arguments& a, StreamingTile& tile) {
    for (std::uint32_t i = 0; i < a.acquires; ++i) tile.release(tile.acquire());
    tile.wait_until([&] { return tile.thread >= a.stuck_threads; });
  }
};
)";

template <class Arguments>
TaskType<Arguments> probe(TypeDefinition<Arguments> definition) {
  definition.source =
      std::string("#include <cuda/atomic>\n#include <everkernel/for_each.hpp>\nusing namespace everkernel;\n") +
      kProbeArguments + kProbeBodies;
  return TaskType<Arguments>(std::move(definition));
}

constexpr auto kOneTile = [](const auto& /*arguments*/, int /*sms*/) { return 1; };
constexpr auto kTilesAsTold = [](const auto& arguments, int /*sms*/) { return arguments.tiles; };

TaskType<MixArguments> mix_type(Scope scope, int blocks_per_sm) {
  if (blocks_per_sm > 1 && scope == Scope::streaming) scope = Scope::block;
  TypeDefinition<MixArguments> definition{
      .name = scope == Scope::streaming ? "StreamingMix" : "Mix",
      .scope = scope,
      .cpu = [](const MixArguments& a, Tile tile) { mix(a, a.streamed.data(), tile, 0, 1); },
      .blocks_per_sm = blocks_per_sm};
  if (scope != Scope::grid) definition.tiles = kTilesAsTold;
  return probe(std::move(definition));
}

template <int kValues>
TaskType<UnpackArguments<kValues>> unpack_type() {
  return probe<UnpackArguments<kValues>>(
      {.name = "Unpack", .parameters = {std::to_string(kValues)}, .cpu = [](const auto& a, Tile tile) {
         const Range range = tile.share(kValues);
         std::copy(a.values + range.begin, a.values + range.end, a.out.data() + range.begin);
       }});
}

std::uint32_t await_flag(std::uint32_t& word, std::uint32_t least = 1) {
  const std::atomic_ref flag(word);
  const auto limit = std::chrono::steady_clock::now() + 5s;
  while (flag.load() < least && std::chrono::steady_clock::now() < limit) std::this_thread::sleep_for(100us);
  return flag.load();
}

void count_on_cpu(const CountedArguments& a, Tile tile) {
  a.words[tile.index] += 1 + tile.count;
  if (a.ended == nullptr) return;
  ++std::atomic_ref(*a.ended);
  if (tile.index == 0) a.words[a.words.size() - 1] += await_flag(*a.ended, tile.count) == tile.count ? 1 : 0;
}

void meet_on_cpu(const MeetArguments& a, Tile /*tile*/) {
  std::atomic_ref(*a.raise).store(1);
  std::atomic_ref(a.met[0]) += await_flag(*a.await);
}

}  // namespace

Probes::Probes(Runtime with, int blocks_per_sm)
    : runtime(std::move(with)),
      mixes{mix_type(Scope::block, blocks_per_sm), mix_type(Scope::grid, blocks_per_sm),
            mix_type(Scope::streaming, blocks_per_sm)},
      append(probe<AppendArguments>(
          {.name = "Append", .tiles = kOneTile, .cpu = [](const AppendArguments& a, Tile) { test::append(a); }})),
      visit(probe<VisitArguments>({.name = "Visit",
                                   .tiles = kTilesAsTold,
                                   .cpu = [](const VisitArguments& a, Tile tile) { visit_counts(a, tile, 0, 1); }})),
      counted(probe<CountedArguments>({.name = "Counted", .cpu = count_on_cpu})),
      flag(probe<FlagArguments>({.name = "Flag", .tiles = kOneTile, .cpu = set_flag})),
      triple(probe<TripleArguments>({.name = "Triple", .tiles = kTilesAsTold, .cpu = test::triple})),
      meet(probe<MeetArguments>({.name = "Meet", .tiles = kOneTile, .cpu = meet_on_cpu})),
      unpack_medium(unpack_type<24>()),
      unpack_largest(unpack_type<1020>()),
      misbehave(probe<MisbehaveArguments>(
          {.name = "Misbehave",
           .scope = Scope::streaming,
           .tiles = kOneTile,
           .cpu = [](const MisbehaveArguments&, Tile) { throw std::out_of_range("a reason of its own"); }})) {
  std::vector tasks{mixes[0]({}), mixes[1]({}), mixes[2]({}), append({}), visit({}), counted({}), flag({}), meet({})};
  if (blocks_per_sm <= 1) tasks.insert(tasks.end(), {triple({}), unpack_medium({}), unpack_largest({}), misbehave({})});
  runtime.prepare(tasks);
}

Probes crowded_probes(RuntimeOptions options) {
  const bool is_gpu = options.device == Device::gpu;
  options.sms = is_gpu ? 0 : 2;
  options.check_architecture = is_gpu ? 0 : 90;
  Probes probes(Runtime(options), 3);
  EXPECT_EQ(probes.runtime.kernel_report().blocks_per_sm, 3) << probes.runtime.kernel_report().log;
  return probes;
}

Latch::Latch(Probes& probes) : meet_(probes.meet), flags_(probes.runtime.allocate<std::uint32_t>(2, Memory::host)) {}

Task Latch::task(const Span<std::uint32_t>& met) const { return meet_({flags_.data(), flags_.data() + 1, met}); }

void Latch::await_entry() const { ASSERT_EQ(await_flag(flags_.data()[0]), 1U); }

void Latch::open() { std::atomic_ref(flags_.data()[1]).store(1); }

}  // namespace everkernel::test
