// cuBLAS, replayed in a CUDA graph.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <memory>
#include <span>
#include <stdexcept>
#include <string>

/// output = input weights^T, all bf16 and row-major, with fp32 sums.
struct Product {
  const void* weights;
  const void* input;
  void* output;
  int rows;
  int outputs;
  int columns;
};

class CublasPeer {
 public:
  /// 32 MiB of workspace let cuBLAS use all its kernels.
  explicit CublasPeer(std::span<std::byte> workspace) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check(cublasCreate(&handle_));
    check(cublasSetStream(handle_, stream_));
    check(cublasSetWorkspace(handle_, workspace.data(), workspace.size()));
  }
  CublasPeer(const CublasPeer&) = delete;
  CublasPeer& operator=(const CublasPeer&) = delete;
  ~CublasPeer() {
    cublasDestroy(handle_);
    cudaStreamDestroy(stream_);
  }

  /// Returns a function that makes the products, one after the other, and waits for them.
  auto capture(std::span<const Product> products) {
    const float one = 1, zero = 0;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (const Product& p : products) {
      check(cublasGemmEx(handle_, CUBLAS_OP_T, CUBLAS_OP_N, p.outputs, p.rows, p.columns, &one, p.weights, CUDA_R_16BF,
                         p.columns, p.input, CUDA_R_16BF, p.columns, &zero, p.output, CUDA_R_16BF, p.outputs,
                         CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    }
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t ready = nullptr;
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&ready, graph, 0));
    check(cudaGraphDestroy(graph));
    return [stream = stream_, owned = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(owned.get(), stream));
      check(cudaStreamSynchronize(stream));
    };
  }

 private:
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(status));
  }

  cudaStream_t stream_ = nullptr;
  cublasHandle_t handle_ = nullptr;
};
