// TypeDefinition::fast_math. NVRTC's own option would hold for the whole kernel, so such a type's namespace goes inside
// this one instead, where these functions hide the exact ones. It lies outside `everkernel`, whose names it would show.
#pragma once

namespace everkernel_fast_math {

#define EVERKERNEL_APPROXIMATE(name, instruction)  \
  __device__ __forceinline__ float name(float x) { \
    asm(instruction ".f32 %0, %0;" : "+f"(x));     \
    return x;                                      \
  }
EVERKERNEL_APPROXIMATE(exp2f, "ex2.approx.ftz")
EVERKERNEL_APPROXIMATE(log2f, "lg2.approx.ftz")
EVERKERNEL_APPROXIMATE(sinf, "sin.approx.ftz")
EVERKERNEL_APPROXIMATE(cosf, "cos.approx.ftz")
EVERKERNEL_APPROXIMATE(tanhf, "tanh.approx")
EVERKERNEL_APPROXIMATE(sqrtf, "sqrt.approx.ftz")
EVERKERNEL_APPROXIMATE(rsqrtf, "rsqrt.approx.ftz")
#undef EVERKERNEL_APPROXIMATE

__device__ __forceinline__ float fdividef(float x, float y) {
  asm("div.approx.ftz.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float expf(float x) { return exp2f(x * 1.44269504F); }
__device__ __forceinline__ float exp10f(float x) { return exp2f(x * 3.32192809F); }
__device__ __forceinline__ float logf(float x) { return log2f(x) * 0.693147181F; }
__device__ __forceinline__ float log10f(float x) { return log2f(x) * 0.301029996F; }
__device__ __forceinline__ float powf(float x, float y) { return exp2f(y * log2f(x)); }
__device__ __forceinline__ float tanf(float x) { return fdividef(sinf(x), cosf(x)); }

__device__ __forceinline__ void sincosf(float x, float* sine, float* cosine) {
  *sine = sinf(x);
  *cosine = cosf(x);
}

// A name without the `f` hides all its overloads, so those that are not for floats are passed on.
#define EVERKERNEL_OVERLOAD(name, parameters, arguments)                                \
  __device__ __forceinline__ auto name parameters { return name##f arguments; }         \
  template <class... Others>                                                            \
  __device__ __forceinline__ auto name(Others... others)->decltype(::name(others...)) { \
    return ::name(others...);                                                           \
  }
EVERKERNEL_OVERLOAD(exp, (float x), (x))
EVERKERNEL_OVERLOAD(exp2, (float x), (x))
EVERKERNEL_OVERLOAD(exp10, (float x), (x))
EVERKERNEL_OVERLOAD(log, (float x), (x))
EVERKERNEL_OVERLOAD(log2, (float x), (x))
EVERKERNEL_OVERLOAD(log10, (float x), (x))
EVERKERNEL_OVERLOAD(sin, (float x), (x))
EVERKERNEL_OVERLOAD(cos, (float x), (x))
EVERKERNEL_OVERLOAD(tan, (float x), (x))
EVERKERNEL_OVERLOAD(tanh, (float x), (x))
EVERKERNEL_OVERLOAD(sqrt, (float x), (x))
EVERKERNEL_OVERLOAD(rsqrt, (float x), (x))
EVERKERNEL_OVERLOAD(pow, (float x, float y), (x, y))
EVERKERNEL_OVERLOAD(sincos, (float x, float* sine, float* cosine), (x, sine, cosine))
#undef EVERKERNEL_OVERLOAD

}  // namespace everkernel_fast_math
