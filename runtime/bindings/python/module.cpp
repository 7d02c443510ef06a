#include "runtime/bindings/python/module.hpp"

namespace everkernel::detail {
namespace {

void raise_as(const char* name, void* errors, const char* text) {
  const nb::object type = nb::handle(static_cast<PyObject*>(errors)).attr(name);
  PyErr_SetObject(type.ptr(), text_to_python(text).ptr());
}

void translate_error(const std::exception_ptr& thrown, void* errors) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    raise_as("InvalidArgument", errors, error.what());
  } catch (const CheckpointError& error) {
    raise_as("CheckpointError", errors, error.what());
  } catch (const CompileError& error) {
    raise_as("CompileError", errors, error.what());
  } catch (const OutOfMemory& error) {
    raise_as("OutOfMemory", errors, error.what());
  } catch (const Timeout& error) {
    raise_as("Timeout", errors, error.what());
  } catch (const DeviceError& error) {
    raise_as("DeviceError", errors, error.what());
  } catch (const Error& error) {
    raise_as("Error", errors, error.what());
  }
}

}  // namespace

NB_MODULE(_native, module) {  // NOLINT(readability-identifier-naming,performance-unnecessary-value-param)
  // What a daemon thread or a task that never ends still uses at exit is left to the operating system.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error, nb::module_::import_("everkernel._errors").release().ptr());
  bind_arrays(module);
  bind_runtime(module);
  bind_tasks(module);
  bind_built_ins(module);
  bind_models(module);
  bind_decoding(module);
  bind_jit(module);
}

}  // namespace everkernel::detail
