// Task types, tasks and Graphs.
#include <everkernel/hand_off.hpp>

#include "runtime/bindings/described_type.hpp"
#include "runtime/bindings/python/module.hpp"
#include "runtime/graph/private.hpp"

namespace everkernel::detail {

EVERKERNEL_FIELDS(ArgumentField, name, offset, role, element_bytes, floating, element_alignment)
EVERKERNEL_FIELDS(ArgumentStruct, fields, bytes, alignment, declaration)

namespace {

/// The two functions take the arguments as `bytes`.
Owned<DescribedType> make_type(nb::handle given, nb::handle layout, nb::handle tiles, nb::handle cpu) {
  auto definition = from_python<TypeDefinition<const void*>>("the definition", given);
  const auto arguments = from_python<ArgumentStruct>("the arguments", layout);
  const std::size_t bytes = arguments.bytes;
  if (!tiles.is_none()) {
    definition.tiles = [function = shared_reference(tiles), bytes](const void* at, int sms) {
      const GilHeld gil;
      return from_python<std::size_t>("the result of tiles", nb::handle(function.get())(nb::bytes(at, bytes), sms));
    };
  }
  if (!cpu.is_none()) {
    definition.cpu = [function = shared_reference(cpu), bytes](const void* at, Tile tile) {
      const GilHeld gil;
      try {
        nb::handle(function.get())(nb::bytes(at, bytes), tile.index, tile.count, tile.iteration);
      } catch (const nb::python_error& error) {
        // The Runtime keeps a failure for life, and a traceback would keep the Runtime.
        throw DeviceError(error.what());
      }
    };
  }
  return Owned(describe_type(std::move(definition), arguments));
}

}  // namespace

void bind_tasks(nb::module_& module) {
  const nb::class_<Owned<Task>> task(module, "Task");
  module.attr("POLLED_BIT") = kPolledBit;
  module.def("make_type", &make_type, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  nb::class_<Owned<DescribedType>>(module, "TaskType")
      .def("task", [](const Owned<DescribedType>& self, const nb::bytes& arguments) {
        return Owned(described_task(*self, {static_cast<const std::byte*>(arguments.data()), arguments.size()}));
      });

  nb::class_<Owned<TaskId>>(module, "TaskId").def("after", [](const Owned<TaskId>& self, const Owned<TaskId>& earlier) {
    self->after(*earlier);
  });
  module.def("make_graph", [] { return Owned(Graph()); });
  nb::class_<Owned<Graph>>(module, "Graph")
      .def("add", [](const Owned<Graph>& self, const Owned<Task>& added) { return Owned(self->add(*added)); })
      .def("begin_repeat",
           [](const Owned<Graph>& self, nb::handle options, nb::handle uses) {
             state_of(*self).segments.begin_loop(from_python<LoopOptions>("the options", options, uses));
           })
      .def("begin_when",
           [](const Owned<Graph>& self, nb::handle word, nb::handle uses) {
             state_of(*self).segments.begin_condition(from_python<Span<const std::uint32_t>>("word", word, uses));
           })
      .def("end", [](const Owned<Graph>& self) { state_of(*self).segments.end(); });
}

}  // namespace everkernel::detail
