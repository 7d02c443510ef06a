// Runtime, Ticket and Trace.
#include "runtime/bindings/described_type.hpp"
#include "runtime/bindings/python/module.hpp"
#include "runtime/executor/backoff.hpp"
#include "runtime/executor/engine.hpp"

namespace everkernel::detail {
namespace {

using OwnedRuntime = Owned<Runtime>;

Queue& queue_of(const Runtime& runtime) { return Private::engine(runtime)->queue(); }

template <class Condition>
void await(const Runtime& runtime, Condition holds) {
  SignalWatch signals;
  Backoff backoff = runtime.device().kind == Device::gpu ? Backoff::eager() : Backoff::polite();
  for (; !holds(); backoff.pause()) signals.look();
}

/// Waits until at most `left` commands are queued. The library would too, but deaf to Ctrl-C and with its lock held.
void drain(const Runtime& runtime, std::uint64_t left = 0) {
  Queue& queue = queue_of(runtime);
  const std::uint64_t tail = queue.tail();
  if (tail > left) await(runtime, [&] { return queue.has_ended(tail - left); });
}

void drain_if_new(const Runtime& runtime, const Task& task) {
  if (Private::engine(runtime)->here().lacks(task)) drain(runtime);
}

void prepare(const OwnedRuntime& self, const nb::list& given) {
  const auto tasks = from_python<std::vector<Task>>("tasks", given);
  const GilReleased released;
  for (const Task& task : tasks) drain_if_new(*self, task);
  self->prepare(tasks);
}

Owned<Program> compile(const OwnedRuntime& self, const Owned<Graph>& graph) {
  return Owned(without_gil([&] {
    if (const auto& state = Private::state(*graph)) {
      for (const auto& node : state->nodes) drain_if_new(*self, node.task);
    }
    return self->compile(*graph);
  }));
}

Owned<Ticket> submit(const OwnedRuntime& self, nb::handle work, const nb::list& changed, const nb::dict& given,
                     nb::handle uses) {
  const auto options = from_python<SubmitOptions>("the options", given, uses);
  std::vector<Change> changes;
  for (const nb::handle change : changed) {
    changes.emplace_back(*nb::cast<Owned<TaskId>&>(change[0]), *nb::cast<Owned<Task>&>(change[1]));
  }
  const Task* task = nb::isinstance<Owned<Task>>(work) ? &*nb::cast<Owned<Task>&>(work) : nullptr;
  const Program* program = task == nullptr ? &*nb::cast<Owned<Program>&>(work) : nullptr;
  return Owned(without_gil([&] {
    drain(*self, kQueueSlots - 1);
    return task != nullptr ? self->submit(*task, options) : self->submit(*program, changes, options);
  }));
}

nb::tuple allocate(const OwnedRuntime& self, nb::handle bytes, nb::handle memory) {
  const auto count = from_python<std::size_t>("the size", bytes);
  const auto where = from_python<Memory>("memory", memory);
  Owned buffer(without_gil([&] { return self->allocate<void>(count, where); }));
  const auto address = reinterpret_cast<std::uintptr_t>(buffer->data());
  return nb::make_tuple(std::move(buffer), address);
}

void copy_bytes(const OwnedRuntime& self, std::uintptr_t to, std::size_t room, std::uintptr_t from, std::size_t bytes) {
  drain(*self);
  self->copy({reinterpret_cast<void*>(to), room}, {reinterpret_cast<const void*>(from), bytes});
}

void bind_trace(nb::module_& module) {
  nb::class_<Trace>(module, "Trace")
      .def("json", [](const Trace& self) { return ask([&] { return self.json(); }); })
      .def("times", [](const Trace& self) { return ask([&] { return self.times(); }); })
      .def("summary", [](const Trace& self, double speed) { return ask([&] { return self.summary(speed); }); });
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_trace(module);
  const nb::class_<Owned<Buffer<void>>> memory(module, "Memory");
  const nb::class_<Owned<Program>> program(module, "Program");
  nb::class_<Owned<Ticket>>(module, "Ticket")
      .def(
          "ready", [](const Owned<Ticket>& self) { return self->ready(); }, WithoutGil())
      .def(
          "wait",
          [](const Owned<Ticket>& self, const OwnedRuntime& runtime) {
            await(*runtime, [&] { return self->ready(); });
          },
          WithoutGil());

  module.def("make_runtime", [](const nb::dict& given) {
    const auto options = from_python<RuntimeOptions>("the options", given);
    return Owned(without_gil([&] { return Runtime(options); }));
  });
  nb::class_<OwnedRuntime>(module, "Runtime")
      .def("device", [](const OwnedRuntime& self) { return to_python(self->device()); })
      .def("statistics", [](const OwnedRuntime& self) { return ask([&] { return self->statistics(); }); })
      .def("kernel_report", [](const OwnedRuntime& self) { return ask([&] { return self->kernel_report(); }); })
      .def("allocate", &allocate)
      .def("copy", &copy_bytes, WithoutGil())
      .def(
          "install",
          [](const OwnedRuntime& self, const Owned<DescribedType>& type, const Owned<DescribedType>& code) {
            drain(*self);
            install_type(*self, *type, *code);
          },
          WithoutGil())
      .def("prepare", &prepare)
      .def("compile", &compile)
      .def("submit", &submit)
      .def("submitted", [](const OwnedRuntime& self) { return queue_of(*self).tail(); })
      .def("completed", [](const OwnedRuntime& self) { return queue_of(*self).completed(); })
      .def(
          "park",
          [](const OwnedRuntime& self) {
            drain(*self);
            self->park();
          },
          WithoutGil())
      .def(
          "close", [](const OwnedRuntime& self) { Private::engine(*self)->here().close(); }, WithoutGil())
      .def("run_before",
           [](const OwnedRuntime& self, nb::handle given) {
             auto* stream = from_python<Stream>("stream", given);
             without_gil([&] { self->run_before(stream); });
           })
      .def(
          "take_trace",
          [](const OwnedRuntime& self) {
            drain(*self);
            return self->take_trace();
          },
          WithoutGil());
}

}  // namespace everkernel::detail
