// Ranges of device memory, and the views through which a task's arguments say what it reads and writes.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {
namespace detail {

template <class T>
inline constexpr std::size_t kElementBytes = sizeof(T);
template <>
inline constexpr std::size_t kElementBytes<void> = 1;
template <>
inline constexpr std::size_t kElementBytes<const void> = 1;

template <class T>
EVERKERNEL_PORTABLE constexpr std::size_t element_alignment() {
  if constexpr (kElementBytes<T> == 1) {
    return 1;
  } else {
    return alignof(T);
  }
}

/// Makes a view whose size is the alignment of its elements, which is how the host learns that.
struct AlignmentAsSize {};

template <class From, class To>
concept PointerConverts = requires(From* from, void (*take)(To*)) {
  take(from);
};

/// The same pointer. The device's compiler then uses the faster instructions that reach global memory alone.
/// It is untyped because NVRTC 13.0 fails on the hint for a pointer to a struct that starts with a byte.
EVERKERNEL_PORTABLE const void* in_global_memory(const void* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// A view's last two bytes hold this mark plus its Access, which is how the host finds views inside a struct.
inline constexpr std::uint64_t kViewMark = 0xE7A0;
inline constexpr int kViewSizeBits = 48;

// `stray_element` stands in for an element beyond a view's end. A kernel has it only with
// RuntimeOptions::check_indices.
#if defined(EVERKERNEL_CHECKED)
#define EVERKERNEL_TESTS_INDICES

/// Fails the command, unless the task is the library's.
__device__ __noinline__ bool refuses_index(const void* view, std::size_t index, std::size_t size);

/// Lets the task run to its end. It holds an element, or a stage that is copied from there.
template <std::size_t kElementKib>
__device__ __align__(128) unsigned char spare_memory[(kElementKib + 32) * 1024];

template <class T>
__device__ __forceinline__ T& stray_element(const void* view, T* data, std::size_t index, std::size_t size) {
  return refuses_index(view, index, size) ? *reinterpret_cast<T*>(spare_memory<sizeof(T) / 1024>) : data[index];
}
#elif !defined(__CUDA_ARCH__)
#define EVERKERNEL_TESTS_INDICES

/// A CPU executor that checks indices sets it on its threads, to a function that throws.
inline thread_local void (*on_stray_index)(const void* view, std::size_t index, std::size_t size) = nullptr;

template <class T>
T& stray_element(const void* view, T* data, std::size_t index, std::size_t size) {
  if (on_stray_index != nullptr) on_stray_index(view, index, size);
  return data[index];
}
#endif

}  // namespace detail

/// A range of memory that tasks can reach: part of a Buffer, or the caller's own device memory. It owns nothing.
/// `Span<void>` counts in bytes.
template <class T>
class Span {
 public:
  Span() = default;
  EVERKERNEL_PORTABLE constexpr Span(T* data, std::size_t size) : data_(data), size_(size) {}

  template <detail::PointerConverts<T> U>
  EVERKERNEL_PORTABLE constexpr Span(const Span<U>& other)
      : data_(other.data()), size_(other.bytes() / detail::kElementBytes<T>) {}

  EVERKERNEL_PORTABLE constexpr T* data() const { return data_; }
  EVERKERNEL_PORTABLE constexpr std::size_t size() const { return size_; }
  EVERKERNEL_PORTABLE constexpr std::size_t bytes() const { return size_ * detail::kElementBytes<T>; }
  EVERKERNEL_PORTABLE constexpr bool empty() const { return size_ == 0; }

  /// Up to `count` elements from `first` on; the result never reaches past this span's end.
  EVERKERNEL_PORTABLE Span slice(std::size_t first, std::size_t count = ~std::size_t{0}) const {
    first = first < size_ ? first : size_;
    // NOLINTNEXTLINE(google-readability-casting): one cast serves void and const elements alike.
    return {(T*)((const char*)data_ + first * detail::kElementBytes<T>), count < size_ - first ? count : size_ - first};
  }

  /// The same bytes as elements of another type.
  template <class U>
  EVERKERNEL_PORTABLE Span<U> as() const {
    return {reinterpret_cast<U*>(data_), bytes() / detail::kElementBytes<U>};
  }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

enum class Access : std::uint8_t { in, out, in_out, streamed, constant, tile_count };

/// A Span inside a task's arguments, with what the task does to it. Use the aliases below.
template <class T, Access kAccess>
class View {
 public:
  constexpr View() = default;
  EVERKERNEL_PORTABLE constexpr explicit View(detail::AlignmentAsSize /*unused*/)
      : word_(kMark | detail::element_alignment<T>()) {}

  template <detail::PointerConverts<T> U>
  EVERKERNEL_PORTABLE constexpr View(const Span<U>& span) : data_(span.data()), word_(kMark | span.bytes()) {}

  EVERKERNEL_PORTABLE T* data() const { return static_cast<T*>(const_cast<void*>(detail::in_global_memory(data_))); }
  EVERKERNEL_PORTABLE constexpr std::size_t bytes() const { return word_ ^ kMark; }
  EVERKERNEL_PORTABLE constexpr std::size_t size() const { return bytes() / detail::kElementBytes<T>; }
  EVERKERNEL_PORTABLE constexpr bool empty() const { return word_ == kMark; }
  EVERKERNEL_PORTABLE auto& operator[](std::size_t index) const {
#ifdef EVERKERNEL_TESTS_INDICES
    if (index >= size()) return detail::stray_element(this, data(), index, size());
#endif
    return data()[index];
  }

  /// The first element, as another type.
  template <class U>
  EVERKERNEL_PORTABLE U* as() const {
    return reinterpret_cast<U*>(data());
  }

 private:
  static constexpr std::uint64_t kMark = (detail::kViewMark + static_cast<std::uint64_t>(kAccess))
                                         << detail::kViewSizeBits;
  const void* data_ = nullptr;
  std::uint64_t word_ = kMark;
};

/// The task reads it.
template <class T>
using In = View<const T, Access::in>;

/// The task writes it.
template <class T>
using Out = View<T, Access::out>;

/// The task reads and writes it.
template <class T>
using InOut = View<T, Access::in_out>;

/// A streaming task's `load` reads it, and `run` may. The loader first waits for whatever wrote it.
template <class T>
using Streamed = View<const T, Access::streamed>;

/// Like Streamed, but nothing that is queued or running writes it, so the loader may read it at any time.
template <class T>
using Constant = View<const T, Access::constant>;

/// The task reads it, and has as many tiles as its first element says. Only a block task can have one.
using TileCount = View<const std::uint32_t, Access::tile_count>;

}  // namespace everkernel
