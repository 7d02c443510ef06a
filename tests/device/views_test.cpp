// Views that are misaligned, and indices beyond their ends.
#include <everkernel/hand_off.hpp>

#include <array>

#include "tests/device/both_sides.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::ElementsAre;

// clang-format off
EVERKERNEL_BOTH_SIDES(kViewArguments,
  struct alignas(16) Quad { float parts[4]; };
  struct LooseQuad { float parts[4]; };
  struct QuadArguments { everkernel::In<LooseQuad> loose; everkernel::Out<Quad> tight; };
  // It is too large to be staged in shared memory if it has many spare bytes.
  template <int kSpare>
  struct PickArguments {
    everkernel::Streamed<int> from;
    everkernel::Out<int> to;
    everkernel::Handed<int> more;
    int read, write, handed, loaded;
    char spare[kSpare];
  };
  template <class Arguments>
  EVERKERNEL_PORTABLE void pick(const Arguments& a) {
    const auto copy = a.to;
    copy[a.write] = a.from[a.read] + a.more[a.handed];
  }
);
// clang-format on

TEST(ArgumentStructs, TellTheAlignmentOfEachViewsElements) {
  struct Inner {
    char first;
    Handed<double> handed;
    In<void> bytes[2];
  };
  struct Outer {
    QuadArguments quads;
    Inner inner;
    Constant<short> last;
  };
  std::vector<std::size_t> alignments;
  for (const auto& view : detail::layout_of<Outer>().views) alignments.push_back(view.alignment);
  EXPECT_THAT(alignments, ElementsAre(4, 16, 8, 1, 1, 2));
}

EVERKERNEL_SUITE(Views);

TEST_P(Views, AMisalignedOneIsRefusedInATaskAGraphAndAChange) {
  Runtime runtime = make_runtime();
  const auto quads = runtime.add_type<QuadArguments>({.name = "Quads",
                                                      .source = std::string(kViewArguments) + R"(struct Quads {
                                                        using Arguments = QuadArguments;
                                                        static __device__ void run(const Arguments&, everkernel::Tile) {}
                                                      };)",
                                                      .cpu = [](const QuadArguments&, Tile) {}});
  const auto floats = runtime.allocate<float>(16);
  const QuadArguments right{floats.slice(1, 4).as<LooseQuad>(), floats.slice(8, 4).as<Quad>()};
  const QuadArguments wrong{right.loose, floats.slice(10, 4).as<Quad>()};
  const auto named = refuses<InvalidArgument>("type Quads, view 1 (at byte 16 of the arguments) is misaligned");

  EXPECT_THAT([&] { runtime.submit(quads(wrong)); }, named);
  Graph graph;
  const TaskId task = graph.add(quads, right);
  const Program program = runtime.compile(graph);
  EXPECT_THAT([&] { runtime.submit(program, std::array{Change(task, wrong)}, {}); }, named);
  graph.add(quads, wrong);
  EXPECT_THAT([&] { runtime.compile(graph); }, named);
  const auto word = floats.as<char>().slice(2, 4).as<const std::uint32_t>();
  EXPECT_THAT([&] { runtime.submit(program, {.until = word, .runs = 2}); },
              refuses<InvalidArgument>("until has a word that is not aligned"));
  EXPECT_EQ(runtime.statistics().commands, 0);

  runtime.submit(program).wait();
  runtime.submit(quads({.tight = floats.slice(1, 0).as<Quad>()})).wait();  // It is empty.
}

constexpr const char* kPick = R"(
template <int kSpare>
struct Pick {
  using Arguments = PickArguments<kSpare>;
  static __device__ void run(const Arguments& a, everkernel::Tile tile) {
    if (tile.index + 1 == tile.count && threadIdx.x == 37) pick(a);
  }
  static __device__ void load(const Arguments& a, everkernel::LoadingTile& tile) {
    tile.copy(&a.from[a.loaded], 16);
    tile.commit();
  }
  static __device__ void run(const Arguments& a, everkernel::StreamingTile& tile) {
    tile.release(tile.acquire());
    if (tile.index + 1 == tile.count && tile.thread == 37) pick(a);
  }
};)";

template <int kSpare>
TaskType<PickArguments<kSpare>> pick_type(Scope scope) {
  return TaskType<PickArguments<kSpare>>({.name = "Pick",
                                          .source = std::string(kViewArguments) + kPick,
                                          .scope = scope,
                                          .parameters = {std::to_string(kSpare)},
                                          .cpu = [=](const PickArguments<kSpare>& a, Tile tile) {
                                            if (scope == Scope::streaming) static_cast<void>(a.from[a.loaded]);
                                            if (tile.index + 1 == tile.count) pick(a);
                                          }});
}

template <int kSpare>
void expect_stray_indices_named(Runtime& runtime, const TaskType<PickArguments<kSpare>>& type, bool loads) {
  const auto from = runtime.upload(std::vector{1, 2, 3, 4});
  const auto more = runtime.upload(std::vector{10, 20});
  const auto to = runtime.allocate<int>(4);
  const PickArguments<kSpare> right{.from = from, .to = to.slice(0, 3), .more = more, .read = 3, .write = 2};
  Graph graph;
  graph.add(type, right);
  const TaskId second = graph.add(type, right);
  const Program program = runtime.compile(graph);
  const auto with = [&](int PickArguments<kSpare>::*member, int index) {
    auto changed = right;
    changed.*member = index;
    return [=, &runtime] { runtime.submit(program, std::array{Change(second, changed)}, {}).wait(); };
  };
  const auto names = [](const std::string& index, const std::string& view) {
    return refuses<DeviceError>("Index " + index + " is out of range in task 1 (Pick): view " + view);
  };

  using Arguments = PickArguments<kSpare>;
  EXPECT_THAT(with(&Arguments::read, 1 << 30), names("1073741824", "0 (at byte 0 of the arguments) has 4 elements"));
  EXPECT_THAT(with(&Arguments::write, 3), names("3", "1 (at byte 16 of the arguments) has 3 elements"));
  EXPECT_THAT(with(&Arguments::handed, -1), names("-1", "2 (at byte 32 of the arguments) has 2 elements"));
  if (loads) {
    EXPECT_THAT(with(&Arguments::loaded, 4), names("4", "0 ("));
  }
  auto lone = right;
  lone.write = 3;
  EXPECT_THAT([&] { runtime.submit(type(lone)).wait(); }, refuses<DeviceError>("Index 3 is out of range in task 0"));

  with(&Arguments::handed, 1)();
  EXPECT_THAT(runtime.download(to), ElementsAre(0, 0, 24, 0));
}

TEST_P(Views, ACheckedIndexBeyondTheEndFailsOnlyItsCommandInEveryScope) {
  RuntimeOptions checking = options();
  checking.check_indices = true;
  if (!on_gpu()) checking.check_architecture = 90;
  Runtime runtime(checking);
  const auto block = pick_type<8>(Scope::block);
  const auto grid = pick_type<256>(Scope::grid);
  const auto streaming = pick_type<8>(Scope::streaming);
  runtime.prepare(std::array{block({}), grid({}), streaming({})});

  expect_stray_indices_named(runtime, block, false);
  expect_stray_indices_named(runtime, grid, false);
  expect_stray_indices_named(runtime, streaming, true);
}

TEST_P(Views, IndicesAreNotCheckedByDefault) {
  Runtime runtime = make_runtime();
  const auto values = runtime.upload(std::vector{1, 2, 3, 0});
  const Task task = pick_type<8>(Scope::block)(
      {.from = values.slice(0, 1), .to = values.slice(2, 1), .more = values.slice(0, 1), .read = 1, .write = 1});
  runtime.prepare(task);
  runtime.submit(task).wait();
  EXPECT_THAT(runtime.download(values), ElementsAre(1, 2, 3, 3));
}

}  // namespace
}  // namespace everkernel::test
