// Runtime, Ticket and Trace.
#include <everkernel/owned_matrix.hpp>

#include "runtime/bindings/described_type.hpp"
#include "runtime/bindings/python/module.hpp"
#include "runtime/executor/engine.hpp"

namespace everkernel::detail {
namespace {

using OwnedRuntime = Owned<Runtime>;

Engine& engine_of(const OwnedRuntime& runtime) { return Private::engine(*runtime)->here(); }

OwnedRuntime make_runtime(nb::handle given) {
  auto options = from_python<RuntimeOptions>("the options", given);
  options.interrupt = [] {
    const GilHeld gil;
    raise_signals();
    return false;
  };
  return Owned(without_gil([&] { return Runtime(options); }));
}

void prepare(const OwnedRuntime& self, const nb::list& given) {
  const auto tasks = from_python<std::vector<Task>>("tasks", given);
  without_gil([&] { self->prepare(tasks); });
}

nb::typed<nb::list, Owned<Program>> compile(const OwnedRuntime& self, const nb::list& given) {
  std::vector<Graph> graphs(given.size());
  for (std::size_t i = 0; i < graphs.size(); ++i) {
    Private::state(graphs[i]) = Private::state(*nb::cast<Owned<Graph>&>(given[i]));
  }
  nb::list programs;
  for (Program& program : without_gil([&] { return self->compile(graphs); }))
    programs.append(Owned(std::move(program)));
  return programs;
}

Owned<Ticket> submit(const OwnedRuntime& self, nb::handle work, const nb::list& changed, nb::handle given,
                     nb::handle uses) {
  const auto options = given.is_none() ? SubmitOptions() : from_python<SubmitOptions>("the options", given, uses);
  std::vector<Change> changes;
  for (const nb::handle change : changed) {
    changes.emplace_back(*nb::cast<Owned<TaskId>&>(change[0]), *nb::cast<Owned<Task>&>(change[1]));
  }
  const Task* task = nb::isinstance<Owned<Task>>(work) ? &*nb::cast<Owned<Task>&>(work) : nullptr;
  const Program* program = task == nullptr ? &*nb::cast<Owned<Program>&>(work) : nullptr;
  return Owned(without_gil(
      [&] { return task != nullptr ? self->submit(*task, options) : self->submit(*program, changes, options); }));
}

nb::typed<nb::tuple, nb::object, int> allocate(const OwnedRuntime& self, nb::handle bytes, nb::handle memory) {
  const auto count = from_python<std::size_t>("the size", bytes);
  const auto where = from_python<Memory>("memory", memory);
  Owned buffer(without_gil([&] { return self->allocate<void>(count, where); }));
  const auto address = reinterpret_cast<std::uintptr_t>(buffer->data());
  return nb::make_tuple(std::move(buffer), address);
}

nb::typed<nb::tuple, nb::object, Fields> pack_owned(const OwnedRuntime& self, nb::handle given, nb::handle values,
                                                    nb::handle compress, nb::handle uses) {
  const auto shape = from_python<PackedMatrix>("matrix", given);
  const auto source = from_python<Numbers<const void>>("source", values, uses);
  const auto compression = from_python<Compression>("compress", compress);
  OwnedMatrix packed = without_gil([&] { return pack(*self, shape, source, compression); });
  return nb::make_tuple(Owned(std::move(packed.memory)), to_python(packed.matrix));
}

void copy_bytes(const OwnedRuntime& self, std::uintptr_t to, std::size_t room, std::uintptr_t from, std::size_t bytes) {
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
  const nb::class_<Owned<Buffer<std::byte>>> matrix_memory(module, "MatrixMemory");
  const nb::class_<Owned<Program>> program(module, "Program");
  nb::class_<Owned<Ticket>>(module, "Ticket")
      .def(
          "ready", [](const Owned<Ticket>& self) { return self->ready(); }, WithoutGil())
      .def(
          "wait", [](const Owned<Ticket>& self) { self->wait(); }, WithoutGil());

  module.def("make_runtime", &make_runtime);
  nb::class_<OwnedRuntime>(module, "Runtime")
      .def("device", [](const OwnedRuntime& self) { return to_python(self->device()); })
      .def("statistics", [](const OwnedRuntime& self) { return ask([&] { return self->statistics(); }); })
      .def("kernel_report", [](const OwnedRuntime& self) { return ask([&] { return self->kernel_report(); }); })
      .def("allocate", &allocate)
      .def("pack", &pack_owned)
      .def("copy", &copy_bytes, WithoutGil())
      .def(
          "install",
          [](const OwnedRuntime& self, const Owned<DescribedType>& type, const Owned<DescribedType>& code) {
            install_type(*self, *type, *code);
          },
          WithoutGil())
      .def("prepare", &prepare)
      .def("compile", &compile)
      .def("submit", &submit, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("submitted", [](const OwnedRuntime& self) { return engine_of(self).queue().tail(); })
      .def("completed", [](const OwnedRuntime& self) { return engine_of(self).queue().completed(); })
      .def(
          "drain", [](const OwnedRuntime& self) { engine_of(self).await_commands(); }, WithoutGil())
      .def(
          "park", [](const OwnedRuntime& self) { self->park(); }, WithoutGil())
      .def(
          "close", [](const OwnedRuntime& self) { engine_of(self).close(); }, WithoutGil())
      .def("run_before",
           [](const OwnedRuntime& self, nb::handle given) {
             auto* stream = from_python<Stream>("stream", given);
             without_gil([&] { self->run_before(stream); });
           })
      .def(
          "take_trace", [](const OwnedRuntime& self) { return self->take_trace(); }, WithoutGil());
}

}  // namespace everkernel::detail
