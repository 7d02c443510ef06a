#include <everkernel/decoder.hpp>

#include <algorithm>

#include "runtime/decode/decode_loop.hpp"

namespace everkernel {

Decoder::Decoder(const Model& model, const DecoderOptions& options)
    : loop_(std::make_shared<detail::DecodeLoop>(model, options)) {}

Request Decoder::generate(const Input& prompt, const RequestOptions& options) {
  return detail::RequestState::make(loop_, nullptr, prompt, options);
}

// Each holds its own reference, because a callback may destroy this handle.
bool Decoder::step() {
  const auto loop = loop_;
  auto lock = loop->lock();
  return loop->step(lock, detail::Pace::waits);
}

bool Decoder::try_step() {
  const auto loop = loop_;
  auto lock = loop->lock();
  return loop->step(lock, detail::Pace::polls);
}

std::size_t Decoder::max_length() const {
  return std::min<std::size_t>(model().info().context, loop_->capacity().longest);
}

const Model& Decoder::model() const { return loop_->model(); }

DecoderStatistics Decoder::statistics() const {
  const auto lock = loop_->lock();
  return loop_->scheduler().statistics();
}

}  // namespace everkernel
