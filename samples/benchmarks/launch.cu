// The peer of latency.cpp: an empty kernel from its launch to the return of a synchronise. Prints JSON.
#include <cuda_runtime.h>

#include <cstdio>
#include <exception>
#include <stdexcept>

#include "../support/median.hpp"

namespace {

__global__ void empty() {}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

int main() try {
  check(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const auto round_trip = [&] {
    empty<<<1, 32, 0, stream>>>();
    check(cudaStreamSynchronize(stream));
  };
  const double us = median_us(round_trip, 20000);
  check(cudaGetLastError());
  std::printf("{\"us\": %.3f}\n", us);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "launch: %s\n", error.what());
  return 1;
}
