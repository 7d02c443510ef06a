// y = a x + y. The host includes this file for the arguments, and NVRTC compiles all of it.
#pragma once

#include <everkernel/tile.hpp>

struct AxpyArguments {
  float a;
  everkernel::In<float> x;
  everkernel::InOut<float> y;
};

#ifdef __CUDACC__
struct Axpy {
  using Arguments = AxpyArguments;

  static __device__ void run(const Arguments& arguments, everkernel::Tile tile) {
    const auto [begin, end] = tile.share(arguments.y.size());
    for (std::size_t i = begin + threadIdx.x; i < end; i += everkernel::kBlockThreads) {
      arguments.y[i] += arguments.a * arguments.x[i];
    }
  }
};
#endif
