// Cuts one allocation into aligned parts.
#pragma once

#include <everkernel/view.hpp>

namespace everkernel::detail {

/// Given no memory it hands out empty parts, so the code that places things also tells how much they need.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  static std::size_t padded(std::size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  explicit Arena(Span<void> memory) : memory_(memory) {}

  template <class T = void>
  Span<T> take(std::size_t count) {
    const Span<void> part = memory_.slice(used_, count * kElementBytes<T>);
    used_ += padded(count * kElementBytes<T>);
    return part.as<T>();
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  Span<void> memory_;
  std::size_t used_ = 0;
};

}  // namespace everkernel::detail
