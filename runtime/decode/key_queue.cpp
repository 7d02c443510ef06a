#include "runtime/decode/key_queue.hpp"

#include <everkernel/error.hpp>

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace everkernel::detail {

KeyQueue::KeyQueue() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ >= 0) return;
  throw Error("A Watcher needs a file descriptor, and cannot have one: " + std::generic_category().message(errno));
}

KeyQueue::~KeyQueue() { close(descriptor_); }

// The descriptor's count is 0 or 1, so neither the write nor the read can fail.
void KeyQueue::push(std::list<std::uint64_t>& keys) {
  const std::lock_guard lock(mutex_);
  if (keys_.empty()) eventfd_write(descriptor_, 1);
  keys_.splice(keys_.end(), keys);
}

std::optional<std::uint64_t> KeyQueue::pop() {
  const std::lock_guard lock(mutex_);
  if (keys_.empty()) return std::nullopt;
  const std::uint64_t key = keys_.front();
  keys_.pop_front();
  if (eventfd_t count = 0; keys_.empty()) eventfd_read(descriptor_, &count);
  return key;
}

}  // namespace everkernel::detail
