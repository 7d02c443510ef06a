// Reduce, scan, select and the other primitives. The package checks the arrays, and passes their addresses.
#include <everkernel/primitives.hpp>

#include <cstring>
#include <string>

#include "runtime/bindings/python/module.hpp"

namespace everkernel::detail {

EVERKERNEL_FIELDS(Element, kind, bytes, alignment)
EVERKERNEL_FIELDS(DeviceCode, name, file, source)

namespace {

/// From None, or (address, bytes, element).
template <class Void>
AnyArray<Void> array_from(nb::handle given) {
  AnyArray<Void> array;
  if (given.is_none()) return array;
  array.memory = {reinterpret_cast<void*>(nb::cast<std::uintptr_t>(given[0])), nb::cast<std::size_t>(given[1])};
  array.element = from_python<Element>("the element", nb::object(given[2]));
  return array;
}

std::vector<std::byte> bytes_from(nb::handle given) {
  const auto bytes = nb::cast<nb::bytes>(given);
  const auto* first = static_cast<const std::byte*>(bytes.data());
  return {first, first + bytes.size()};
}

/// `function` takes the members and the operands as bytes, and returns those of its result.
FunctorOnCpu functor_from(nb::handle function, std::size_t member_bytes, std::size_t operand_bytes) {
  return [=, kept = shared_reference(function)](const void* members, const void* a, const void* b, void* result) {
    const GilHeld gil;
    try {
      const auto returned = nb::cast<nb::bytes>(nb::handle(kept.get())(
          nb::bytes(members, member_bytes), nb::bytes(a, operand_bytes), nb::bytes(b ? b : a, b ? operand_bytes : 0)));
      std::memcpy(result, returned.data(), returned.size());
    } catch (const nb::python_error& error) {
      // The Runtime keeps a failure for life, and a traceback would keep the Runtime.
      throw DeviceError(error.what());
    }
  };
}

Typed<Owned<Task>> make_primitive(const nb::dict& given) {
  const auto field = [&](const char* name) { return given.attr("get")(name); };
  PrimitiveRequest request{.primitive = from_python<Primitive>("primitive", field("primitive")),
                           .items = array_from<const void>(field("items")),
                           .output = array_from<void>(field("output")),
                           .extra = array_from<void>(field("extra")),
                           .summary = array_from<void>(field("summary")),
                           .scratch = array_from<void>(field("scratch")).memory,
                           .count = array_from<const void>(field("count")),
                           .flags = array_from<const void>(field("flags")),
                           .positions = array_from<void>(field("positions"))};
  if (given.contains("value")) request.value = bytes_from(field("value"));
  if (given.contains("smallest")) request.smallest = from_python<bool>("smallest", field("smallest"));
  AnyFunctor& functor = request.functor;
  if (given.contains("functor")) functor.kind = from_python<FunctorKind>("op", field("functor"));
  if (given.contains("members")) functor.members = bytes_from(field("members"));
  if (given.contains("code")) functor.code = from_python<DeviceCode>("the functor", field("code"));
  if (given.contains("cpu")) {
    functor.cpu = functor_from(field("cpu"), functor.members.size(), nb::cast<std::size_t>(field("operand_bytes")));
    functor.cpu_name = from_python<std::string>("cpu_name", field("cpu_name"));
  }
  return to_python(primitive_task(request));
}

}  // namespace

void bind_primitives(nb::module_& module) {
  module.def("primitive", [](const Fields& given) { return make_primitive(given); });
  module.attr("PRIMITIVE_SCRATCH_BYTES") = kPrimitiveScratchBytes;
}

}  // namespace everkernel::detail
