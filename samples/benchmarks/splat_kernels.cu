// The peer of the splats sample: the same frame as ordinary kernels and CUB in a CUDA graph. Prints JSON.
// Usage: splat_kernels GAUSSIANS
#include <cuda_runtime.h>

#include <cstdio>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <exception>
#include <stdexcept>
#include <string>

#include "../support/cuda_graph.hpp"
#include "../support/device_vectors.hpp"
#include "../support/median.hpp"
#include "../support/splat_scene.hpp"

namespace {

using std::uint32_t;
using std::uint64_t;

constexpr uint32_t kThreads = 256;

uint32_t blocks_for(uint32_t items) { return (items + kThreads - 1) / kThreads; }

__global__ void project_all(uint32_t count, Camera camera, const Gaussian* gaussians, Splat* splats,
                            Footprint* footprints, uint32_t* areas) {
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= count) return;
  const Gaussian gaussian = gaussians[i];
  Splat splat{};
  Footprint footprint{};
  project(gaussian, camera, splat, footprint);
  splats[i] = splat;
  footprints[i] = footprint;
  areas[i] = footprint.columns * footprint.rows;
}

__global__ void list_all(uint32_t count, const Splat* splats, const Footprint* footprints, const uint32_t* first_pairs,
                         uint64_t* keys, uint32_t* owners, uint32_t pairs) {
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) list_pairs(i, {footprints[i], splats[i].depth, first_pairs[i]}, keys, owners, pairs);
}

__global__ void find_bounds(uint32_t pairs, const uint64_t* keys, uint32_t* bounds) {
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i <= pairs) set_bounds(i, patches_beginning_at(i, keys, pairs), bounds);
}

__global__ void __launch_bounds__(kPatchPixels)
    blend_all(const Splat* splats, const uint32_t* owners, const uint32_t* bounds, Colour* picture) {
  __shared__ Splat batch[kPatchPixels];
  blend_patch(blockIdx.x, splats, owners, bounds, picture, batch);
}

/// Gives one of CUB's algorithms its scratch memory. The result takes a stream.
template <class Algorithm>
auto with_scratch(Algorithm algorithm) {
  std::size_t bytes = 0;
  check_cuda(algorithm(nullptr, bytes, nullptr));
  return [algorithm, bytes, scratch = thrust::device_vector<char>(bytes + 1)](cudaStream_t stream) mutable {
    check_cuda(algorithm(raw(scratch), bytes, stream));
  };
}

double time_frame(uint32_t count) {
  thrust::device_vector<Gaussian> gaussians(make_scene(count));
  thrust::device_vector<Splat> splats(count);
  thrust::device_vector<Footprint> footprints(count);
  // With one more, so that the scan ends in the number of pairs.
  thrust::device_vector<uint32_t> areas(count + 1);
  thrust::device_vector<uint32_t> first_pairs(count + 1);
  auto scan = with_scratch([&](void* scratch, std::size_t& bytes, cudaStream_t stream) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, raw(areas), raw(first_pairs), count + 1, stream);
  });
  const auto count_pairs = [&](cudaStream_t stream) {
    project_all<<<blocks_for(count), kThreads, 0, stream>>>(count, circling(0), raw(gaussians), raw(splats),
                                                            raw(footprints), raw(areas));
    scan(stream);
  };

  // CUB's sort takes its count from the host, which learns it here and not in the timed frames.
  count_pairs(nullptr);
  const uint32_t pairs = first_pairs.back();
  thrust::device_vector<uint64_t> keys(pairs);
  thrust::device_vector<uint64_t> sorted_keys(pairs);
  thrust::device_vector<uint32_t> owners(pairs);
  thrust::device_vector<uint32_t> sorted_owners(pairs);
  thrust::device_vector<uint32_t> bounds(kPatches + 1);
  thrust::device_vector<Colour> picture(kWidth * kHeight);
  auto sort = with_scratch([&](void* scratch, std::size_t& bytes, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, raw(keys), raw(sorted_keys), raw(owners), raw(sorted_owners),
                                           pairs, 0, kKeyBits, stream);
  });

  const CudaGraph frame([&](cudaStream_t stream) {
    count_pairs(stream);
    list_all<<<blocks_for(count), kThreads, 0, stream>>>(count, raw(splats), raw(footprints), raw(first_pairs),
                                                         raw(keys), raw(owners), pairs);
    sort(stream);
    find_bounds<<<blocks_for(pairs + 1), kThreads, 0, stream>>>(pairs, raw(sorted_keys), raw(bounds));
    blend_all<<<kPatches, kPatchPixels, 0, stream>>>(raw(splats), raw(sorted_owners), raw(bounds), raw(picture));
    check_cuda(cudaGetLastError());
  });
  const double us = median_us(frame, kFrameTrials);
  if (!is_picture_of(download(picture), download(splats))) throw std::runtime_error("The picture is wrong.");
  return us;
}

}  // namespace

int main(int argc, char** argv) try {
  const long count = argc == 2 ? std::stol(argv[1]) : 0;
  if (count < 1 || count > 1 << 26) throw std::runtime_error("Give the number of Gaussians, from 1 to 2^26.");
  check_cuda(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
  std::printf("{\"us\": %.3f}\n", time_frame(count));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "splat_kernels: %s\n", error.what());
  return 1;
}
