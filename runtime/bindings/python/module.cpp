#include "runtime/bindings/python/module.hpp"

namespace everkernel::detail {
namespace {

// The package is imported only now, since the build loads this module alone to write its stub.
void raise_as(const char* name, const Error& error) {
  const nb::object type = nb::module_::import_("everkernel._errors").attr(name);
  PyErr_SetObject(type.ptr(), text_to_python(error.what()).ptr());
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted& error) {
    try {
      std::rethrow_if_nested(error);
      raise_as("Error", error);
    } catch (nb::python_error& raised) {
      raised.restore();
    }
  } catch (const InvalidArgument& error) {
    raise_as("InvalidArgument", error);
  } catch (const CheckpointError& error) {
    raise_as("CheckpointError", error);
  } catch (const CompileError& error) {
    raise_as("CompileError", error);
  } catch (const OutOfMemory& error) {
    raise_as("OutOfMemory", error);
  } catch (const Timeout& error) {
    raise_as("Timeout", error);
  } catch (const DeviceError& error) {
    raise_as("DeviceError", error);
  } catch (const Error& error) {
    raise_as("Error", error);
  }
}

}  // namespace

NB_MODULE(_native, module) {  // NOLINT(readability-identifier-naming,performance-unnecessary-value-param)
  // What a daemon thread or a task that never ends still uses at exit is left to the operating system.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  bind_enums(module);
  bind_arrays(module);
  bind_runtime(module);
  bind_tasks(module);
  bind_built_ins(module);
  bind_primitives(module);
  bind_blocks(module);
  bind_models(module);
  bind_requests(module);
  bind_decoding(module);
  bind_jit(module);
}

}  // namespace everkernel::detail
