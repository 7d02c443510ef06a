// The primitives' own operators and predicates. Plain C++17, for the host too.
#pragma once

#include <everkernel/sort/key_order.hpp>

#ifdef __CUDACC__
#define EVERKERNEL_INLINE __host__ __device__ __forceinline__
#else
#define EVERKERNEL_INLINE inline
#endif

namespace everkernel {
namespace detail::primitives {

using sort::ceil_div;
using sort::least;
using sort::U32;
using sort::U64;

// clang-format off
// The type in which a number is compared and converted.
template <class T> struct Widened                { using Type = T; };
template <>        struct Widened<Bf16>          { using Type = float; };
template <>        struct Widened<Fp16>          { using Type = float; };
template <>        struct Widened<__half>        { using Type = float; };
template <>        struct Widened<__nv_bfloat16> { using Type = float; };

// The type in which a sum wraps round.
template <class T> struct Wrapping            { using Type = T; };
template <>        struct Wrapping<int>       { using Type = U32; };
template <>        struct Wrapping<long>      { using Type = U64; };
template <>        struct Wrapping<long long> { using Type = U64; };

template <class T> struct Given { using Type = T; };
// clang-format on

/// For a parameter from which `T` is not to be deduced.
template <class T>
using Like = typename Given<T>::Type;

template <class T>
EVERKERNEL_INLINE typename Widened<T>::Type widen(const T& item) {
  return static_cast<typename Widened<T>::Type>(item);
}

template <class To, class From>
EVERKERNEL_INLINE To convert(const From& item) {
  return static_cast<To>(widen(item));  // NOLINT(bugprone-signed-char-misuse)
}

}  // namespace detail::primitives

/// Integers wrap round, signed ones too.
struct Plus {
  template <class T>
  EVERKERNEL_INLINE T operator()(const T& a, const T& b) const {
    using Wrapping = typename detail::primitives::Wrapping<T>::Type;
    return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  }
};

/// The primitives start from the identity, so this and Maximum pass over NaNs.
struct Minimum {
  template <class T>
  EVERKERNEL_INLINE T operator()(const T& a, const T& b) const {
    return b < a ? b : a;
  }
};

struct Maximum {
  template <class T>
  EVERKERNEL_INLINE T operator()(const T& a, const T& b) const {
    return a < b ? b : a;
  }
};

struct NonZero {
  template <class T>
  EVERKERNEL_INLINE bool operator()(const T& item) const {
    return detail::primitives::widen(item) != 0;
  }
};

struct Equal {
  template <class T>
  EVERKERNEL_INLINE bool operator()(const T& a, const T& b) const {
    return detail::primitives::widen(a) == detail::primitives::widen(b);
  }
};

/// An integer is the number of its own bin.
struct OwnBin {
  template <class T>
  EVERKERNEL_INLINE long long operator()(const T& item) const {
    return detail::primitives::convert<long long>(item);
  }
};

/// `bins` bins of equal width, from `low` up to and without `high`. It computes in double precision.
struct EvenBins {
  double low;
  double high;
  long long bins;

  template <class T>
  EVERKERNEL_INLINE long long operator()(const T& item) const {
    const auto x = detail::primitives::convert<double>(item);
    if (x >= low && x < high) {
      // With the reciprocal of the width, an integer on a boundary could fall short of its bin.
      const auto bin = static_cast<long long>((x - low) * static_cast<double>(bins) / (high - low));
      return bin < bins ? bin : bins - 1;
    }
    return -1;
  }
};

}  // namespace everkernel
