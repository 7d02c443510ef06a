// Private. A number that the host's compiler and NVRTC each derive from an argument struct, to see that they agree.
#pragma once

#include <everkernel/hand_off.hpp>
#include <everkernel/view.hpp>

namespace everkernel::detail {

inline constexpr int kFingerprintFields = 128;

template <class T>
inline constexpr std::uint64_t kFieldKind = kElementBytes<T>;
template <>
inline constexpr std::uint64_t kFieldKind<float> = 0x10004;
template <>
inline constexpr std::uint64_t kFieldKind<double> = 0x10008;
template <class T>
inline constexpr std::uint64_t kFieldKind<const T> = kFieldKind<T>;
template <>
inline constexpr std::uint64_t kFieldKind<const void> = 1;
template <class T>
inline constexpr std::uint64_t kFieldKind<T*> = 0x20008;

EVERKERNEL_PORTABLE constexpr std::uint64_t view_kind(std::uint64_t element_kind, Access access) {
  return element_kind << 24 | 0x30000 | static_cast<int>(access);
}
template <class T, Access kAccess>
inline constexpr std::uint64_t kFieldKind<View<T, kAccess>> = view_kind(kFieldKind<T>, kAccess);

/// For a field that only its name leads to: `kKindAt<decltype(&arguments->name)>`.
template <class Pointer>
inline constexpr std::uint64_t kKindAt = 0;
template <class T>
inline constexpr std::uint64_t kKindAt<T*> = kFieldKind<T>;

template <class T, Access kAccess>
EVERKERNEL_PORTABLE void take_view(const View<T, kAccess>* view);
template <class T>
EVERKERNEL_PORTABLE void take_view(const Handed<T>* view);

template <class T>
concept IsView = requires(const T* field) {
  take_view(field);
  T(AlignmentAsSize{});
};

EVERKERNEL_PORTABLE constexpr std::uint64_t empty_fingerprint(std::size_t bytes, std::size_t alignment) {
  return bytes << 8 | alignment;
}

EVERKERNEL_PORTABLE constexpr std::uint64_t with_field(std::uint64_t hash, std::uint64_t kind) {
  return (hash ^ kind) * 0x100000001B3;
}

// Initialises any field that is not an aggregate, so braces elide and nested structs and arrays are walked in order.
struct AnyField {
  std::uint64_t* hash;

  template <class T>
  requires(!__is_aggregate(T)) EVERKERNEL_PORTABLE constexpr operator T() const {
    *hash = with_field(*hash, kFieldKind<T>);
    if constexpr (IsView<T>) {
      return T(AlignmentAsSize{});
    } else {
      return T{};
    }
  }
};

#ifndef __CUDACC_RTC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wmissing-braces"
#endif
// NVRTC 12.0 takes too many fields for an error if this stands in the function itself.
template <class Arguments, class... Fields>
concept TakesFields = requires(Fields... fields) {
  Arguments{fields...};
};

template <class Arguments, class... Fields>
EVERKERNEL_PORTABLE constexpr Arguments visit_fields(AnyField next, Fields... fields) {
  if constexpr (sizeof...(Fields) < kFingerprintFields && TakesFields<Arguments, Fields..., AnyField>) {
    return visit_fields<Arguments>(next, fields..., next);
  } else {
    return Arguments{fields...};
  }
}
#ifndef __CUDACC_RTC__
#pragma GCC diagnostic pop
#endif

/// Covers size, alignment, and the kind and order of the first kFingerprintFields fields.
template <class Arguments>
EVERKERNEL_PORTABLE constexpr std::uint64_t fingerprint() {
  std::uint64_t hash = empty_fingerprint(sizeof(Arguments), alignof(Arguments));
  if constexpr (__is_aggregate(Arguments)) visit_fields<Arguments>(AnyField{&hash});
  return hash;
}

/// Arguments in which each view among those fields has the alignment of its elements for a size.
template <class Arguments>
EVERKERNEL_PORTABLE constexpr Arguments with_alignments() {
  if constexpr (__is_aggregate(Arguments)) {
    std::uint64_t hash = 0;
    return visit_fields<Arguments>(AnyField{&hash});
  } else {
    return {};
  }
}

}  // namespace everkernel::detail
