// The public face of the Engine.
#include <everkernel/runtime.hpp>

#include <fmt/core.h>

#include "runtime/executor/engine.hpp"

namespace everkernel {

using detail::Private;

Runtime::Runtime(const RuntimeOptions& options) : engine_(detail::Engine::make(options)) {}

const DeviceInfo& Runtime::device() const { return engine_->device(); }

Statistics Runtime::statistics() const { return engine_->here().statistics(); }

KernelReport Runtime::kernel_report() const { return engine_->here().kernel_report(); }

std::shared_ptr<void> Runtime::allocate_bytes(std::size_t count, std::size_t element_bytes, Memory where) {
  if (count >= (std::size_t{1} << detail::kViewSizeBits) / element_bytes) {
    throw OutOfMemory(fmt::format("No device has the memory for {} elements of {} bytes.", count, element_bytes));
  }
  return engine_->here().allocate(count * element_bytes, where);
}

void Runtime::copy(Span<void> to, Span<const void> from) {
  if (to.bytes() < from.bytes()) {
    throw InvalidArgument(fmt::format("Cannot copy {} bytes into {}.", from.bytes(), to.bytes()));
  }
  engine_->here().copy(to.data(), from.data(), from.bytes());
}

void Runtime::install(const std::shared_ptr<const detail::TypeRecord>& type,
                      std::shared_ptr<const detail::TypeRecord> code) {
  engine_->here().install(type, std::move(code));
}

void Runtime::prepare(std::span<const Task> tasks) { engine_->here().prepare(tasks); }

Program Runtime::compile(const Graph& graph) { return compile({&graph, 1}).front(); }

std::vector<Program> Runtime::compile(std::span<const Graph> graphs) {
  std::vector<Task> tasks;
  bool branches = false;
  for (const Graph& graph : graphs) {
    if (!Private::state(graph)) continue;
    for (const auto& node : Private::state(graph)->nodes) tasks.push_back(node.task);
    branches |= !Private::state(graph)->segments.branches().empty();
  }
  engine_->here().prepare(tasks, branches);

  std::vector<Program> programs(graphs.size());
  for (std::size_t i = 0; i < graphs.size(); ++i)
    Private::state(programs[i]) = engine_->here().compile(Private::state(graphs[i]));
  return programs;
}

Ticket Runtime::submit(const Program& program, std::span<const Change> changes, const SubmitOptions& options) {
  if (!Private::state(program)) throw InvalidArgument("This Program is empty: it did not come from Runtime::compile.");
  return engine_->here().submit(*Private::state(program), changes, options);
}

Ticket Runtime::submit(const Task& task, const SubmitOptions& options) { return engine_->here().submit(task, options); }

void Runtime::park() { engine_->here().park(); }

void Runtime::run_before(Stream stream) { engine_->here().run_before(stream); }

Trace Runtime::take_trace() {
  Trace trace;
  Private::state(trace) = std::make_shared<const detail::Timeline>(engine_->here().take_trace());
  return trace;
}

void Ticket::wait() const {
  if (!engine_) return;
  detail::Queue& queue = engine_->queue();
  engine_->waiter().until([&] { return queue.has_ended(number_); });
  queue.throw_if_failed(number_);
}

bool Ticket::ready() const {
  if (!engine_) return true;
  detail::Queue& queue = engine_->queue();
  if (!queue.has_ended(number_)) return false;
  queue.throw_if_failed(number_);
  return true;
}

}  // namespace everkernel
