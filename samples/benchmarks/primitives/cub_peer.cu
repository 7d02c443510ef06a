#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>
#include <memory>

#include "../../support/cuda_graph.hpp"
#include "cub_peer.hpp"

namespace {

struct IsOdd {
  __device__ bool operator()(std::uint32_t word) const { return word % 2 == 1; }
};

}  // namespace

std::function<void()> capture_cub(const Problem& problem, int calls) {
  void* scratch = nullptr;
  std::size_t bytes = 0;
  const auto call = [&](cudaStream_t stream) {
    const auto& [algorithm, items, output, found, count] = problem;
    switch (algorithm) {
      case Algorithm::reduce: return cub::DeviceReduce::Sum(scratch, bytes, items, output, count, stream);
      case Algorithm::scan: return cub::DeviceScan::ExclusiveSum(scratch, bytes, items, output, count, stream);
      default: return cub::DeviceSelect::If(scratch, bytes, items, output, found, count, IsOdd{}, stream);
    }
  };
  check_cuda(call(nullptr));
  check_cuda(cudaMalloc(&scratch, bytes));
  const CudaGraph graph([&](cudaStream_t stream) {
    for (int i = 0; i < calls; ++i) check_cuda(call(stream));
  });
  return [graph, kept = std::shared_ptr<void>(scratch, cudaFree)] { graph(); };
}
