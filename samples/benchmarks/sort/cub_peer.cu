#include <thrust/equal.h>
#include <thrust/execution_policy.h>

#include <cub/device/device_radix_sort.cuh>
#include <memory>

#include "../../support/cuda_graph.hpp"
#include "cub_peer.hpp"

namespace {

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

}  // namespace

void generate(std::uint32_t* keys, std::size_t count, Distribution distribution, std::uint64_t seed) {
  fill<<<1024, 256>>>(keys, count, distribution, seed);
  check_cuda(cudaGetLastError());
  check_cuda(cudaDeviceSynchronize());
}

bool are_equal(const std::uint32_t* a, const std::uint32_t* b, std::size_t count) {
  return thrust::equal(thrust::device, a, a + count, b);
}

std::function<void()> capture_cub(const SortProblem& problem, int sorts) {
  void* scratch = nullptr;
  std::size_t bytes = 0;
  const auto sort = [&](cudaStream_t stream) {
    const auto& [keys, values, sorted_keys, sorted_values, count] = problem;
    check_cuda(values == nullptr
                   ? cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, sorted_keys, count, 0, 32, stream)
                   : cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values, count, 0,
                                                     32, stream));
  };
  sort(nullptr);
  check_cuda(cudaMalloc(&scratch, bytes));
  const CudaGraph graph([&](cudaStream_t stream) {
    for (int i = 0; i < sorts; ++i) sort(stream);
  });
  return [graph, kept = std::shared_ptr<void>(scratch, cudaFree)] { graph(); };
}
