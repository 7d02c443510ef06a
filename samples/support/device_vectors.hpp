// Device memory for the peers of the benchmarks, which nvcc builds.
#pragma once

#include <thrust/device_vector.h>

#include <vector>

template <class T>
T* raw(thrust::device_vector<T>& values) {
  return values.data().get();
}

template <class T>
std::vector<T> download(const thrust::device_vector<T>& values) {
  std::vector<T> copy(values.size());
  thrust::copy(values.begin(), values.end(), copy.begin());
  return copy;
}
