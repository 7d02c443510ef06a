// y = a x + y. The host includes this file for the arguments, and NVRTC compiles all of it.
#pragma once

#include <everkernel/for_each.hpp>

struct AxpyArguments {
  float a;
  everkernel::In<float> x;
  everkernel::InOut<float> y;
};

#ifdef __CUDACC__
struct Axpy {
  using Arguments = AxpyArguments;

  static __device__ void run(const Arguments& arguments, everkernel::Tile tile) {
    const auto read = [&](std::size_t i) { return arguments.a * arguments.x[i] + arguments.y[i]; };
    const auto write = [&](std::size_t i, float sum) { arguments.y[i] = sum; };
    everkernel::for_each_item(tile, arguments.y.size(), read, write);
  }
};
#endif
