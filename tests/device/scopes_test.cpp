// What each scope promises a user's device code: barriers, CUB, the grid, the ring.
#include <algorithm>
#include <numeric>

#include "tests/device/both_sides.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

// clang-format off
EVERKERNEL_BOTH_SIDES(kScopeArguments,
  struct ScanArguments { everkernel::InOut<std::uint32_t> values; };
  struct RotateArguments { everkernel::InOut<std::uint32_t> values, spare; std::uint32_t steps; };
  // A row is so many pieces of 256 values, which the loader fetches one by one, three to a stage.
  struct WeighArguments { everkernel::Streamed<std::uint32_t> rows; everkernel::Out<std::uint32_t> sums; };
  inline constexpr std::uint32_t kPiece = 256;
);
// clang-format on

constexpr const char* kScan = R"(
#include <cub/block/block_scan.cuh>
// Scans each run of kBlockThreads values, and stores it backwards.
struct Scan {
  using Arguments = ScanArguments;
  using BlockScan = cub::BlockScan<std::uint32_t, everkernel::kBlockThreads>;
  struct Shared {
    BlockScan::TempStorage scan;
    std::uint32_t all[everkernel::kSharedBytes / 4 - 1024];
  };
  static __device__ void run(const Arguments& a, everkernel::Tile tile, Shared& shared) {
    std::uint32_t& value = a.values[tile.index * everkernel::kBlockThreads + threadIdx.x];
    std::uint32_t* last = shared.all + sizeof(shared.all) / 4 - 1;
    BlockScan(shared.scan).InclusiveSum(value, *(last - threadIdx.x));
    __syncthreads();
    value = *(last - (everkernel::kBlockThreads - 1 - threadIdx.x));
  }
};)";

constexpr const char* kRotate = R"(
#include <cooperative_groups.h>
struct Rotate {
  using Arguments = RotateArguments;
  static __device__ void run(const Arguments& a, everkernel::Tile tile) {
    const auto grid = cooperative_groups::this_grid();
    const std::size_t size = a.values.size();
    const everkernel::Range mine = tile.share(size);
    for (std::uint32_t step = 0; step < a.steps; ++step) {
      for (auto i = mine.begin + threadIdx.x; i < mine.end; i += blockDim.x) a.spare[i] = a.values[(i + size / 3) % size];
      grid.sync();
      for (auto i = grid.thread_rank(); i < size; i += grid.num_threads()) a.values[i] = a.spare[i];
      grid.sync();
    }
  }
};)";

constexpr const char* kWeigh = R"(
#include <cub/warp/warp_reduce.cuh>
// Sums each row, its stages weighed 1, 2, 3 and so on. Only the notes tell `run` the weight and the pieces.
struct Weigh {
  using Arguments = WeighArguments;
  using WarpReduce = cub::WarpReduce<std::uint32_t>;
  static constexpr int kWarps = everkernel::kStreamingThreads / 32;
  struct Shared {
    WarpReduce::TempStorage reduce[kWarps];
    std::uint32_t sums[kWarps];
  };
  static __device__ std::uint32_t pieces(const Arguments& a) { return a.rows.size() / a.sums.size() / kPiece; }

  static __device__ void load(const Arguments& a, everkernel::LoadingTile& tile) {
    for (std::uint32_t first = 0; first < pieces(a); first += 3) {
      const std::uint32_t count = min(3U, pieces(a) - first);
      for (std::uint32_t i = 0; i < count; ++i) {
        tile.copy(&a.rows[(tile.index * pieces(a) + first + i) * kPiece], kPiece * 4);
      }
      tile.commit((first / 3 + 1) * 4 + count);
    }
  }

  static __device__ void run(const Arguments& a, everkernel::StreamingTile& tile, Shared& shared) {
    std::uint32_t sum = 0;
    for (std::uint32_t first = 0; first < pieces(a); first += 3) {
      const everkernel::Stage stage = tile.acquire();
      for (std::uint32_t i = 0; stage.valid && i < stage.note % 4; ++i) {
        sum += stage.note / 4 * static_cast<const std::uint32_t*>(stage.data)[i * kPiece + tile.thread];
      }
      tile.release(stage);
    }
    sum = WarpReduce(shared.reduce[tile.thread / 32]).Sum(sum);
    if (tile.thread % 32 == 0) shared.sums[tile.thread / 32] = sum;
    tile.sync();
    if (tile.thread != 0) return;
    for (int warp = 1; warp < kWarps; ++warp) sum += shared.sums[warp];
    a.sums[tile.index] = sum;
  }
};)";

void scan_on_cpu(const ScanArguments& a, Tile tile) {
  std::uint32_t* run = &a.values[std::size_t{tile.index} * kBlockThreads];
  std::partial_sum(run, run + kBlockThreads, run);
  std::reverse(run, run + kBlockThreads);
}

void rotate_on_cpu(const RotateArguments& a, Tile tile) {
  ASSERT_EQ(tile.count, 1U);
  const std::size_t size = a.values.size();
  std::rotate(a.values.data(), a.values.data() + size / 3 * a.steps % size, a.values.data() + size);
}

void weigh_on_cpu(const WeighArguments& a, Tile tile) {
  const std::size_t length = a.rows.size() / a.sums.size();
  a.sums[tile.index] = 0;
  for (std::size_t i = 0; i < length; ++i) a.sums[tile.index] += (i / kPiece / 3 + 1) * a.rows[tile.index * length + i];
}

TaskType<ScanArguments> scan_type() {
  return TaskType<ScanArguments>({.name = "Scan",
                                  .source = std::string(kScopeArguments) + kScan,
                                  .tiles = [](const ScanArguments& a, int) { return a.values.size() / kBlockThreads; },
                                  .cpu = scan_on_cpu});
}

TaskType<RotateArguments> rotate_type() {
  return TaskType<RotateArguments>(
      {.name = "Rotate", .source = std::string(kScopeArguments) + kRotate, .scope = Scope::grid, .cpu = rotate_on_cpu});
}

TaskType<WeighArguments> weigh_type() {
  return TaskType<WeighArguments>({.name = "Weigh",
                                   .source = std::string(kScopeArguments) + kWeigh,
                                   .scope = Scope::streaming,
                                   .tiles = [](const WeighArguments& a, int) { return a.sums.size(); },
                                   .cpu = weigh_on_cpu});
}

/// The three types, and data for them both in a Runtime and on the host.
struct Stand {
  static constexpr std::uint32_t kRows = 150;
  static constexpr std::uint32_t kValues = kRows * 50 * kPiece;  // A row has more stages than the ring.
  static_assert(kValues % kBlockThreads == 0);

  explicit Stand(Runtime with) : runtime(std::move(with)) {
    runtime.prepare(std::vector{scan({}), rotate({}), weigh({})});
    for (std::uint32_t i = 0; i < kValues; ++i) expected[i] = i * 2654435761U;
    runtime.upload(values, expected);
  }

  // Each makes a task, and does its work on the host's copy.
  Task scan_task() {
    for (std::uint32_t i = 0; i < kValues / kBlockThreads; ++i) scan_on_cpu({on_host(expected)}, {i, 0});
    return scan({values});
  }
  Task rotate_task(std::uint32_t steps) {
    rotate_on_cpu({on_host(expected), {}, steps}, {0, 1});
    return rotate({values, spare, steps});
  }
  Task weigh_task() {
    for (std::uint32_t i = 0; i < kRows; ++i) weigh_on_cpu({on_host(expected), on_host(expected_sums)}, {i, kRows});
    return weigh({values, sums});
  }

  void expect_right(const Ticket& ticket) {
    ticket.wait();
    EXPECT_TRUE(runtime.download(values) == expected);
    EXPECT_EQ(runtime.download(sums), expected_sums);
  }

  static Span<std::uint32_t> on_host(std::vector<std::uint32_t>& vector) { return {vector.data(), vector.size()}; }

  Runtime runtime;
  TaskType<ScanArguments> scan = scan_type();
  TaskType<RotateArguments> rotate = rotate_type();
  TaskType<WeighArguments> weigh = weigh_type();
  Buffer<std::uint32_t> values = runtime.allocate<std::uint32_t>(kValues);
  Buffer<std::uint32_t> spare = runtime.allocate<std::uint32_t>(kValues);
  Buffer<std::uint32_t> sums = runtime.allocate<std::uint32_t>(kRows);
  std::vector<std::uint32_t> expected = std::vector<std::uint32_t>(kValues);
  std::vector<std::uint32_t> expected_sums = std::vector<std::uint32_t>(kRows);
};

EVERKERNEL_SUITE(Scopes);

TEST(AllScopes, CompileForAmpere) { EXPECT_EQ(Stand(compiling_runtime(80)).runtime.kernel_report().spill_bytes, 0); }

TEST_P(Scopes, ABlockTaskHasSyncthreadsCubAndAllSharedMemory) {
  Stand stand(make_runtime());
  stand.expect_right(stand.runtime.submit(stand.scan_task()));
}

TEST_P(Scopes, AGridTaskSynchronisesAllSms) {
  for (const int sms : {1, 0}) {
    Stand stand(make_runtime(sms));
    stand.expect_right(stand.runtime.submit(stand.rotate_task(5)));
  }
}

TEST_P(Scopes, AStreamingTaskGetsItsStagesAndNotesInOrder) {
  for (const int sms : {1, 0}) {
    Stand stand(make_runtime(sms));
    stand.expect_right(stand.runtime.submit(stand.weigh_task()));
  }
}

TEST_P(Scopes, TheLoaderWaitsForWhatTheSameGraphOrAnEarlierCommandWrites) {
  Stand stand(make_runtime());
  Graph graph;
  graph.add(stand.weigh_task());
  graph.add(stand.scan_task());
  graph.add(stand.weigh_task());
  graph.add(stand.rotate_task(1));
  graph.add(stand.weigh_task());
  stand.expect_right(stand.runtime.submit(stand.runtime.compile(graph)));

  const Task scan = stand.scan_task();
  const Task weigh = stand.weigh_task();
  stand.runtime.submit(scan);
  stand.expect_right(stand.runtime.submit(weigh));
}

}  // namespace
}  // namespace everkernel::test
