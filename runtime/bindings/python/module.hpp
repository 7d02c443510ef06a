// The parts of everkernel._native. It is private, and as thin as can be: the package's classes are written in Python.
#pragma once

#include "runtime/bindings/python/fields.hpp"

namespace everkernel::detail {

void bind_enums(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_tasks(nb::module_& module);
void bind_built_ins(nb::module_& module);
void bind_primitives(nb::module_& module);
void bind_blocks(nb::module_& module);
void bind_models(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_decoding(nb::module_& module);
void bind_jit(nb::module_& module);

}  // namespace everkernel::detail
