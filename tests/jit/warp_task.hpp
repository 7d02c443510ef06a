// A user's task with generic lambdas and CUB's warp algorithms, on whole warps, partial ones and logical warps of 7.
#pragma once

namespace everkernel::test {

/// Lane i gives i + 1. The first four results are the sums over 32, 20 and 7 lanes, and over 5 of 7. Then come the
/// prefix sums over 32 lanes, and over 7.
inline constexpr const char* kWarpTaskSource = R"(#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#include <everkernel/tile.hpp>

struct WarpSums {
  struct Arguments { everkernel::Out<int> out; };
  struct Shared {
    cub::WarpReduce<int>::TempStorage reduce[2];
    cub::WarpReduce<int, 7>::TempStorage reduce_7[2];
    cub::WarpScan<int>::TempStorage scan;
    cub::WarpScan<int, 7>::TempStorage scan_7;
  };

  static __device__ void run(const Arguments& a, everkernel::Tile, Shared& shared) {
    const int lane = threadIdx.x;
    if (lane >= 32) return;
    const auto add = [](auto left, auto right) { return left + right; };
    const auto report = [&](int place, auto sum) { if (lane == 0) a.out[place] = sum; };
    report(0, cub::WarpReduce<int>(shared.reduce[0]).Reduce(lane + 1, add));
    report(1, cub::WarpReduce<int>(shared.reduce[1]).Sum(lane + 1, 20));
    cub::WarpScan<int>(shared.scan).InclusiveScan(lane + 1, a.out[4 + lane], add);
    if (lane >= 7) return;
    report(2, cub::WarpReduce<int, 7>(shared.reduce_7[0]).Sum(lane + 1));
    report(3, cub::WarpReduce<int, 7>(shared.reduce_7[1]).Reduce(lane + 1, add, 5));
    cub::WarpScan<int, 7>(shared.scan_7).InclusiveSum(lane + 1, a.out[36 + lane]);
  }
};
)";

}  // namespace everkernel::test
