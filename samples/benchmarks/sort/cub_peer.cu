#include <thrust/equal.h>
#include <thrust/execution_policy.h>

#include <cub/device/device_radix_sort.cuh>
#include <memory>
#include <stdexcept>

#include "cub_peer.hpp"

namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

__device__ std::uint32_t noise(std::uint64_t index) {
  index = (index + 1) * 0x9E3779B97F4A7C15;
  index = (index ^ index >> 30) * 0xBF58476D1CE4E5B9;
  return (index ^ index >> 27) * 0x94D049BB133111EB >> 32;
}

__device__ std::uint32_t key_at(std::size_t i, std::size_t count, Distribution distribution, std::uint64_t seed) {
  const auto draw = [&](std::uint64_t which) { return noise((4 * seed + which) << 40 | i); };
  switch (distribution) {
    case Distribution::random: return draw(0);
    case Distribution::equal: return 77;
    case Distribution::sorted: return i;
    case Distribution::reversed: return (count - 1 - i) * ((1ULL << 32) / count);
    case Distribution::low_entropy: return draw(0) & draw(1) & draw(2) & draw(3);
    case Distribution::few_values: return noise(draw(0) % 16);
    default: return draw(0) >> draw(1) % 32;
  }
}

__global__ void fill(std::uint32_t* keys, std::size_t count, Distribution distribution, std::uint64_t seed) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    keys[i] = key_at(i, count, distribution, seed);
  }
}

class CubGraph {
 public:
  CubGraph(const SortProblem& problem, int sorts) {
    std::size_t bytes = 0;
    const auto sort = [&] {
      const auto& [keys, values, sorted_keys, sorted_values, count] = problem;
      check(values == nullptr
                ? cub::DeviceRadixSort::SortKeys(scratch_, bytes, keys, sorted_keys, count, 0, 32, stream_)
                : cub::DeviceRadixSort::SortPairs(scratch_, bytes, keys, sorted_keys, values, sorted_values, count, 0,
                                                  32, stream_));
    };
    check(cudaStreamCreate(&stream_));
    sort();
    check(cudaMalloc(&scratch_, bytes));
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < sorts; ++i) sort();
    check(cudaStreamEndCapture(stream_, &graph_));
    check(cudaGraphInstantiate(&replay_, graph_));
  }

  CubGraph(const CubGraph&) = delete;
  CubGraph& operator=(const CubGraph&) = delete;

  ~CubGraph() {
    cudaGraphExecDestroy(replay_);
    cudaGraphDestroy(graph_);
    cudaFree(scratch_);
    cudaStreamDestroy(stream_);
  }

  void run() const {
    check(cudaGraphLaunch(replay_, stream_));
    check(cudaStreamSynchronize(stream_));
  }

 private:
  cudaStream_t stream_ = nullptr;
  void* scratch_ = nullptr;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t replay_ = nullptr;
};

}  // namespace

void generate(std::uint32_t* keys, std::size_t count, Distribution distribution, std::uint64_t seed) {
  fill<<<1024, 256>>>(keys, count, distribution, seed);
  check(cudaGetLastError());
  check(cudaDeviceSynchronize());
}

bool are_equal(const std::uint32_t* a, const std::uint32_t* b, std::size_t count) {
  return thrust::equal(thrust::device, a, a + count, b);
}

std::function<void()> capture_cub(const SortProblem& problem, int sorts) {
  return [graph = std::make_shared<CubGraph>(problem, sorts)] { graph->run(); };
}
