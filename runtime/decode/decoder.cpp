#include <everkernel/decoder.hpp>

#include <algorithm>

#include "runtime/decode/decode_loop.hpp"

namespace everkernel {

Decoder::Decoder(const Model& model, const DecoderOptions& options) : loop_(detail::DecodeLoop::make(model, options)) {}

Request Decoder::generate(const Input& prompt, const RequestOptions& options) {
  Request request(loop_, std::make_shared<detail::RequestState>(loop_));
  loop_->start(request.state_, nullptr, prompt, options);
  return request;
}

// Each holds its own reference, because a callback may destroy this handle.
bool Decoder::step() {
  const auto loop = loop_;
  auto lock = loop->lock();
  detail::Waiter waiter = loop->waiter();
  return loop->step(lock, &waiter);
}

bool Decoder::try_step() {
  const auto loop = loop_;
  auto lock = loop->lock();
  return loop->step(lock, nullptr);
}

void Decoder::start_thread() { loop_->start_threads(); }

void Decoder::stop_thread() {
  const auto loop = loop_;
  loop->stop_threads();
}

bool Decoder::has_thread() const {
  const auto lock = loop_->lock();
  return loop_->has_threads();
}

std::string Decoder::device_error() const { return loop_->device_error(); }

std::size_t Decoder::max_length() const {
  return std::min<std::size_t>(model().info().context, loop_->sizes().longest);
}

int Decoder::max_running() const { return loop_->sizes().max_running; }

const Model& Decoder::model() const { return loop_->model(); }

DecoderStatistics Decoder::statistics() const {
  const auto lock = loop_->lock();
  return loop_->scheduler().statistics();
}

}  // namespace everkernel
