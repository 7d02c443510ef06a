// KeyQueue: the keys that are due for a Watcher, and a file descriptor that is readable while there are any.
#pragma once

#include <cstdint>
#include <list>
#include <mutex>
#include <optional>

namespace everkernel::detail {

/// Any thread may call any function.
class KeyQueue {
 public:
  /// Throws Error.
  KeyQueue();
  KeyQueue(const KeyQueue&) = delete;
  KeyQueue& operator=(const KeyQueue&) = delete;
  ~KeyQueue();

  [[nodiscard]] int descriptor() const { return descriptor_; }

  /// Takes the list's nodes, and so allocates nothing.
  void push(std::list<std::uint64_t>& keys);
  std::optional<std::uint64_t> pop();

 private:
  int descriptor_;
  std::mutex mutex_;
  std::list<std::uint64_t> keys_;
};

}  // namespace everkernel::detail
