// The peer of latency.cpp: an empty kernel from its launch to the return of a synchronise. Prints JSON.
#include <cuda_runtime.h>

#include <cstdio>
#include <exception>

#include "../support/cuda_graph.hpp"
#include "../support/median.hpp"

namespace {

__global__ void empty() {}

}  // namespace

int main() try {
  check_cuda(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const auto round_trip = [&] {
    empty<<<1, 32, 0, stream>>>();
    check_cuda(cudaStreamSynchronize(stream));
  };
  const double us = median_us(round_trip, 20000);
  check_cuda(cudaGetLastError());
  std::printf("{\"us\": %.3f}\n", us);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "launch: %s\n", error.what());
  return 1;
}
