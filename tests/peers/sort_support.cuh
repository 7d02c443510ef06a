// A cooperative kernel of a user's that calls GridSort.
#pragma once

#include <everkernel/sort.cuh>

#include "device_arrays.hpp"

namespace everkernel::test {

template <int kThreads, class Sort>
__global__ void __launch_bounds__(kThreads, 1) sort_kernel(typename Sort::Arguments arguments, int* valid) {
  extern __shared__ __align__(16) char shared[];
  *valid = Sort::sort(*reinterpret_cast<typename Sort::Shared*>(shared), arguments);
}

/// Supplies the scratch memory, sorts on `blocks` blocks, and returns what the sort returned.
template <int kThreads, int kSharedBytes, class Key, class Value>
bool run_sort(SortArguments<Key, Value> arguments, int blocks) {
  using Sort = GridSort<kThreads, Key, Value, kSharedBytes>;
  const std::size_t bytes = sort_scratch_bytes<Key, Value>(arguments.count, blocks);
  const DeviceArray<unsigned char> scratch(bytes);
  const DeviceArray<int> valid(1);
  arguments.scratch = scratch.data();
  int* valid_data = valid.data();
  void* parameters[] = {&arguments, &valid_data};
  const auto kernel = sort_kernel<kThreads, Sort>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  check(cudaLaunchCooperativeKernel(kernel, blocks, kThreads, parameters, sizeof(typename Sort::Shared)));
  if (bytes < 4 << 20) scratch.download();
  return valid.download()[0] == 1;
}

}  // namespace everkernel::test
