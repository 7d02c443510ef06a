// How the peers of the benchmarks run ordinary kernels. nvcc reads this too, as C++17.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <memory>
#include <stdexcept>

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// What `record` puts into a stream. A call replays it, and waits for its end.
class CudaGraph {
 public:
  explicit CudaGraph(const std::function<void(cudaStream_t)>& record) {
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreate(&stream));
    stream_.reset(stream, cudaStreamDestroy);
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    record(stream);
    cudaGraph_t graph = nullptr;
    check_cuda(cudaStreamEndCapture(stream, &graph));
    cudaGraphExec_t replay = nullptr;
    check_cuda(cudaGraphInstantiate(&replay, graph, 0));
    replay_.reset(replay, cudaGraphExecDestroy);
    check_cuda(cudaGraphDestroy(graph));
  }

  void operator()() const {
    check_cuda(cudaGraphLaunch(replay_.get(), stream_.get()));
    check_cuda(cudaStreamSynchronize(stream_.get()));
  }

 private:
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUgraphExec_st> replay_;
};
