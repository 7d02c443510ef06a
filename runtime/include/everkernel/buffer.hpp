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

/// A Span that owns its memory. Copies share it. When the last copy goes, the memory is freed at once if no command is
/// queued, and else at a later allocation, release or park that finds none.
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
