// Buffer: memory that a Runtime allocated.
#pragma once

#include <everkernel/view.hpp>

#include <memory>
#include <utility>

namespace everkernel {

enum class Memory : std::uint8_t {
  device,  ///< The GPU's own memory. The host reaches it through Runtime::upload and Runtime::download.
  host,    ///< Pinned host memory, which both sides reach through `data()`. For flags and small results.
};

/// A Span that owns its memory. Copies share it. After the last copy is gone, the memory is freed as soon as the
/// commands submitted until then have completed.
template <class T>
class Buffer : public Span<T> {
 public:
  Buffer() = default;

 private:
  friend class Runtime;
  Buffer(std::shared_ptr<void> memory, std::size_t size)
      : Span<T>(static_cast<T*>(memory.get()), size), memory_(std::move(memory)) {}

  std::shared_ptr<void> memory_;
};

}  // namespace everkernel
