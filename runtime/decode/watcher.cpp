#include <everkernel/watcher.hpp>

#include "runtime/decode/decode_loop.hpp"
#include "runtime/decode/key_queue.hpp"

namespace everkernel {

Watcher::Watcher() : keys_(std::make_shared<detail::KeyQueue>()) {}

int Watcher::descriptor() const { return keys_->descriptor(); }

void Watcher::add(const Turn& turn, std::uint64_t key) {
  const auto lock = turn.request_.loop_->lock();
  turn.state_->add_watch({keys_, {key}});
  if (turn.is_ready()) turn.state_->tell_watchers();
}

std::optional<std::uint64_t> Watcher::take() { return keys_->pop(); }

}  // namespace everkernel
