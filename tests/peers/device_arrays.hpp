// Device arrays for the tests that call the kernels' headers without the runtime.
#pragma once

#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace everkernel::test {

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

inline int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, 0));
  return value;
}

inline int sm_count() { return attribute(cudaDevAttrMultiProcessorCount); }

class OnGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) GTEST_SKIP() << "There is no GPU.";
  }
};

/// Starts one element past an aligned address, holds garbage at first, and notices writes just outside.
template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(std::size_t size) : size_(size) {
    void* memory = nullptr;
    check(cudaMallocAsync(&memory, (size + 2) * sizeof(T), nullptr));
    memory_.reset(static_cast<T*>(memory));
    check(cudaMemsetAsync(memory, kGarbage, (size + 2) * sizeof(T), nullptr));
  }

  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    check(cudaMemcpy(data(), values.data(), size_ * sizeof(T), cudaMemcpyDefault));
  }

  T* data() const { return memory_.get() + 1; }

  std::vector<T> download() const {
    std::vector<T> all(size_ + 2);
    check(cudaMemcpy(all.data(), memory_.get(), all.size() * sizeof(T), cudaMemcpyDefault));
    const std::vector<unsigned char> garbage(sizeof(T), kGarbage);
    EXPECT_EQ(std::memcmp(&all.front(), garbage.data(), sizeof(T)), 0) << "written before the start";
    EXPECT_EQ(std::memcmp(&all.back(), garbage.data(), sizeof(T)), 0) << "written after the end";
    return {all.begin() + 1, all.end() - 1};
  }

 private:
  static constexpr unsigned char kGarbage = 0x01;  // as a word, it passes for a finished exchange

  struct Free {
    void operator()(T* memory) const { cudaFreeAsync(memory, nullptr); }
  };
  std::unique_ptr<T, Free> memory_;
  std::size_t size_;
};

template <class T>
::testing::AssertionResult equal(const std::vector<T>& got, const std::vector<T>& wanted) {
  const auto [a, b] = std::mismatch(got.begin(), got.end(), wanted.begin(), wanted.end());
  if (a == got.end() && b == wanted.end()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "they first differ at " << a - got.begin() << " of " << wanted.size();
}

}  // namespace everkernel::test
