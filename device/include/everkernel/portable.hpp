// What a header needs in order to compile for both the host and the device.
#pragma once

#include <cstddef>
#include <cstdint>

/// Marks a function that both sides call.
#ifdef __CUDACC__
#define EVERKERNEL_PORTABLE __host__ __device__ __forceinline__
#else
#define EVERKERNEL_PORTABLE inline
#endif
