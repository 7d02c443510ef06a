// The floating-point formats of weights and activations, for host and device code alike.
#pragma once

#include <everkernel/portable.hpp>

#ifndef __CUDACC_RTC__
#include <bit>
#endif

namespace everkernel {

enum class DataType : std::uint8_t { bf16, fp16, fp32 };

EVERKERNEL_PORTABLE constexpr std::size_t size_of(DataType type) { return type == DataType::fp32 ? 4 : 2; }

/// bfloat16. Conversion from float rounds to nearest, ties to even.
class Bf16 {
 public:
  Bf16() = default;

  EVERKERNEL_PORTABLE explicit Bf16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto word = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<std::uint16_t>(is_nan ? 0x7FFFU : (word + 0x7FFFU + (word >> 16 & 1U)) >> 16);
#endif
  }

  EVERKERNEL_PORTABLE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __uint_as_float(std::uint32_t{bits} << 16);
#else
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
#endif
  }

  std::uint16_t bits;
};

/// IEEE binary16. Conversion from float rounds to nearest, ties to even.
class Fp16 {
 public:
  Fp16() = default;

  EVERKERNEL_PORTABLE explicit Fp16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = word & 0x7FFFFFFFU;
    std::uint32_t result = 0;
    if (size >= 0x47800000U) {
      result = size > 0x7F800000U ? 0x7FFFU : 0x7C00U;
    } else if (size < 0x38800000U) {
      // Floats near one half are spaced like the subnormals, so the adder does the rounding.
      result = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3F000000U;
    } else {
      result = (size - 0x38000000U + 0xFFFU + (size >> 13 & 1U)) >> 13;
    }
    bits = static_cast<std::uint16_t>(result | (word >> 16 & 0x8000U));
#endif
  }

  EVERKERNEL_PORTABLE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    // Without branches, so that loops over weights vectorise.
    const std::uint32_t size = (bits & 0x7FFFU) << 13;
    const auto scaled = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) * 0x1p112F);
    const std::uint32_t not_finite = size >= 0x0F800000U ? 0x7F800000U : 0U;
    return std::bit_cast<float>(scaled | not_finite | (bits & 0x8000U) << 16);
#endif
  }

  std::uint16_t bits;
};

}  // namespace everkernel
