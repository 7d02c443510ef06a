// The peer of own_tasks.cpp: the same work as ordinary kernels in CUDA graphs. Prints JSON.
#include <cuda_runtime.h>

#include <cstdio>
#include <exception>

#include "../support/cuda_graph.hpp"
#include "../support/device_vectors.hpp"
#include "../support/median.hpp"
#include "own_problems.hpp"
#include "own_search.cuh"

namespace {

constexpr unsigned kThreads = 256;
/// The host looks after so many levels whether the search has ended.
constexpr unsigned kLevelsInAGraph = 96;

__global__ void axpy(std::size_t items, const float* x, float* y) {
  const std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < items) y[i] += 3 * x[i];
}

__global__ void gather(std::size_t items, const unsigned* places, const float* x, float* y) {
  const std::size_t i = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < items) y[i] = x[places[i]];
}

__global__ void begin(unsigned vertices, int* levels, unsigned* queues, unsigned* sizes, unsigned* first_level) {
  begin_search(blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads, vertices, levels, queues, sizes);
  *first_level = 0;
}

__global__ void expand(const unsigned* first_level, unsigned step, unsigned vertices, const unsigned* neighbours,
                       int* levels, unsigned* queues, unsigned* sizes) {
  expand_level(blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads, *first_level + step, vertices, neighbours,
               levels, queues, sizes);
}

__global__ void advance(unsigned* first_level, const unsigned* sizes, unsigned* pinned_size) {
  *first_level += kLevelsInAGraph;
  *pinned_size = sizes[*first_level % 3];
}

double time_map(const MapProblem& problem) {
  const std::size_t items = problem.items();
  thrust::device_vector<unsigned> places(problem.places);
  thrust::device_vector<float> x(problem.x);
  thrust::device_vector<float> y(items);
  const auto queued = [&](int count) {
    return CudaGraph([&](cudaStream_t stream) {
      const unsigned blocks = (items + kThreads - 1) / kThreads;
      for (int i = 0; i < count; ++i) {
        if (places.empty()) axpy<<<blocks, kThreads, 0, stream>>>(items, raw(x), raw(y));
        if (!places.empty()) gather<<<blocks, kThreads, 0, stream>>>(items, raw(places), raw(x), raw(y));
      }
    });
  };
  queued(1)();
  problem.check(download(y));
  return median_us(queued(kQueuedMaps), kOwnTrials) / kQueuedMaps;
}

double time_level(const SearchProblem& problem) {
  const unsigned vertices = problem.vertices();
  thrust::device_vector<unsigned> neighbours(problem.neighbours);
  thrust::device_vector<int> levels(vertices);
  thrust::device_vector<unsigned> queues(2 * vertices);
  thrust::device_vector<unsigned> sizes(3);
  thrust::device_vector<unsigned> first_level(1);
  unsigned* size = nullptr;
  check_cuda(cudaMallocHost(&size, sizeof(*size)));
  const unsigned blocks = (4 * vertices + kThreads - 1) / kThreads;

  const CudaGraph beginning([&](cudaStream_t stream) {
    begin<<<blocks, kThreads, 0, stream>>>(vertices, raw(levels), raw(queues), raw(sizes), raw(first_level));
  });
  const CudaGraph some_levels([&](cudaStream_t stream) {
    for (unsigned step = 0; step < kLevelsInAGraph; ++step) {
      expand<<<blocks, kThreads, 0, stream>>>(raw(first_level), step, vertices, raw(neighbours), raw(levels),
                                              raw(queues), raw(sizes));
    }
    advance<<<1, 1, 0, stream>>>(raw(first_level), raw(sizes), size);
  });
  const auto search = [&] {
    beginning();
    do some_levels();
    while (*size != 0);
  };
  const double us = median_us(search, kOwnTrials);
  problem.check(download(levels));
  return us / problem.levels();
}

}  // namespace

int main() try {
  check_cuda(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
  const double axpy_us = time_map(MapProblem(kMapBits, false));
  const double gather_us = time_map(MapProblem(kMapBits, true));
  std::printf("{\"axpy\": {\"us\": %.3f}, \"gather\": {\"us\": %.3f}, \"level\": {\"us\": %.3f}}\n", axpy_us, gather_us,
              time_level(SearchProblem(kMeshSide)));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "own_kernels: %s\n", error.what());
  return 1;
}
