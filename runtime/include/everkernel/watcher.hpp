// Watcher: tells an event loop which turns have something for it. See docs/decoding.md.
#pragma once

#include <everkernel/request.hpp>

#include <cstdint>
#include <memory>
#include <optional>

namespace everkernel {
namespace detail {
class KeyQueue;
}

/// A handle: copies share one file descriptor. It serves turns of any Decoders, and any thread may call any function.
/// It steps nothing: see Decoder::start_thread.
class Watcher {
 public:
  /// Throws Error if the process has no file descriptor left.
  Watcher();

  /// Readable while `take` has a key. Give it to `poll` or to your event loop, but neither read nor close it.
  [[nodiscard]] int descriptor() const;

  /// Makes `take` give `key` once: at once if the turn is ready, else when it next changes. Ask Turn::ready then, since
  /// a callback or another reader may have come first. It does not keep the request alive.
  void add(const Turn& turn, std::uint64_t key);

  /// The oldest key that is due, if any. It does not wait.
  std::optional<std::uint64_t> take();

 private:
  std::shared_ptr<detail::KeyQueue> keys_;
};

}  // namespace everkernel
