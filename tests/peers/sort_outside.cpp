// The sort's header inside somebody else's NVRTC kernel, built as a renderer might build it.
#include <everkernel/sort/arguments.hpp>

#include <numeric>
#include <random>
#include <string>

#include "device_arrays.hpp"
#include "outside.hpp"

namespace everkernel::test {
namespace {

constexpr const char* kSource = R"(
#include <everkernel/sort.cuh>

using Sort = everkernel::GridSort<256, float, unsigned, 32 * 1024>;

extern "C" __global__ void __launch_bounds__(256, 2) by_depth(float* depths, unsigned* order, unsigned count, void* scratch) {
  __shared__ Sort::Shared shared;
  const unsigned first = blockIdx.x * blockDim.x + threadIdx.x;
  Sort::sort(shared, {depths, depths, nullptr, order, count, scratch});

  // A second sort, with no barrier of the caller's and the same scratch, turns the order round.
  for (unsigned i = first; i < count; i += gridDim.x * blockDim.x) reinterpret_cast<unsigned*>(depths)[i] ^= 1U << 31;
  Sort::sort(shared, {depths, depths, order, order, count, scratch});
}
)";

TEST(SortOutside, CompilesAndLinksWithLinkTimeOptimisation) {
  EXPECT_NE(build_cubin(kSource, 80).find("by_depth"), std::string::npos);
}

class SortOutsideOnGpu : public OnGpu {};

TEST_F(SortOutsideOnGpu, SortsWithSeveralBlocksPerSm) {
  const std::string cubin = build_cubin(
      kSource, 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor));
  cudaLibrary_t library = nullptr;
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  check(cudaLibraryGetKernel(&kernel, library, "by_depth"));
  const int blocks = 2 * sm_count();

  std::mt19937 random(1);
  for (unsigned count : {1000, 300001, 1500001}) {
    // Subnormal depths, which fast math would flush if the sort compared them as numbers.
    std::vector<float> depths(count);
    for (float& depth : depths) depth = static_cast<float>(static_cast<int>(random() % 200001) - 100000) * 1e-44F;
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](unsigned a, unsigned b) { return depths[a] > depths[b]; });

    const DeviceArray device_depths(depths);
    const DeviceArray<unsigned> device_order(count);
    const DeviceArray<char> scratch(sort_scratch_bytes<float, unsigned>(count, blocks));
    void* pointers[] = {device_depths.data(), device_order.data(), scratch.data()};
    void* parameters[] = {&pointers[0], &pointers[1], &count, &pointers[2]};
    check(cudaLaunchCooperativeKernel(kernel, blocks, 256, parameters, 0, nullptr));
    EXPECT_TRUE(equal(device_order.download(), order));
  }
  check(cudaLibraryUnload(library));
}

}  // namespace
}  // namespace everkernel::test
