// Hand-offs: a task that starts before its input is written, and polls the values themselves. docs/tasks.md has the
// rules.
#pragma once

#include <everkernel/view.hpp>

namespace everkernel {
namespace detail {
inline constexpr std::uint64_t kPolledBit = std::uint64_t{1} << (kViewSizeBits - 1);
}

/// Like In. But if it is `polled`, the task does not wait on the GPU for the task that writes it, only for the one
/// before that, which must have set it to zero. The writer stores no element whose bits are all zero.
template <class T>
class Handed {
 public:
  constexpr Handed() = default;
  EVERKERNEL_PORTABLE constexpr explicit Handed(detail::AlignmentAsSize /*unused*/)
      : view_(Span<const void>(nullptr, detail::element_alignment<T>())) {}

  template <detail::PointerConverts<const T> U>
  EVERKERNEL_PORTABLE constexpr Handed(const Span<U>& span, bool polled = false)
      : view_(Span<const void>(span.data(), span.bytes() | (polled ? detail::kPolledBit : 0))) {}

  EVERKERNEL_PORTABLE const T* data() const { return view_.template as<const T>(); }
  EVERKERNEL_PORTABLE constexpr std::size_t bytes() const { return view_.bytes() & ~detail::kPolledBit; }
  EVERKERNEL_PORTABLE constexpr bool empty() const { return bytes() == 0; }
  EVERKERNEL_PORTABLE constexpr bool polled() const { return (view_.bytes() & detail::kPolledBit) != 0; }
  EVERKERNEL_PORTABLE auto& operator[](std::size_t index) const {
#ifdef EVERKERNEL_TESTS_INDICES
    if (index >= bytes() / sizeof(T)) return detail::stray_element(this, data(), index, bytes() / sizeof(T));
#endif
    return data()[index];
  }

  /// The first element, as another type.
  template <class U>
  EVERKERNEL_PORTABLE U* as() const {
    return view_.template as<U>();
  }

 private:
  In<void> view_;
};

}  // namespace everkernel
