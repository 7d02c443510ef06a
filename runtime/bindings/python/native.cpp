// everkernel._native: as much of the library as the Python package uses. It is private; _native.pyi has its types.
#include <everkernel/decoder.hpp>
#include <everkernel/sampling.hpp>

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

namespace everkernel::detail {
namespace {

namespace nb = nanobind;
using Ids = std::vector<std::int32_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void raise_pending_signal() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Request::next would hold Ctrl-C back for the whole of a long prompt.
std::optional<std::int32_t> next_token(Decoder& decoder, Request& request) {
  while (!request.finish()) {
    if (const auto token = request.poll()) return token->id;
    decoder.step();
    raise_pending_signal();
  }
  return request.next();
}

void translate_error(const std::exception_ptr& thrown, void* python_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a path or a damaged file, which need not be UTF-8.
    const auto text = nb::steal(PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "replace"));
    PyErr_SetObject(static_cast<PyObject*>(python_type), text.ptr());
  }
}

void bind_error(nb::module_& module) {
  const auto type = nb::steal(PyErr_NewException("everkernel._native.Error", nullptr, nullptr));
  module.attr("Error") = type;
  nb::register_exception_translator(translate_error, type.ptr());
}

void bind_runtime(nb::module_& module) {
  nb::enum_<Device>(module, "Device")
      .value("auto", Device::automatic)
      .value("gpu", Device::gpu)
      .value("cpu", Device::cpu);

  nb::class_<Runtime>(module, "Runtime")
      .def(
          "__init__",
          [](Runtime* self, Device device, const std::optional<std::filesystem::path>& cuda_home) {
            new (self) Runtime({.device = device, .cuda_home = cuda_home.value_or("")});
          },
          nb::arg("device"), nb::arg("cuda_home").none(), WithoutGil())
      .def_prop_ro("device_name", [](const Runtime& self) { return self.device().name; });
}

void bind_requests(nb::module_& module) {
  nb::class_<RequestOptions>(module, "RequestOptions")
      .def(nb::init<>())
      .def_rw("max_tokens", &RequestOptions::max_tokens)
      .def_rw("temperature", &RequestOptions::temperature)
      .def_rw("top_k", &RequestOptions::top_k)
      .def_rw("top_p", &RequestOptions::top_p)
      .def_rw("min_p", &RequestOptions::min_p)
      .def_rw("repetition_penalty", &RequestOptions::repetition_penalty)
      .def_rw("presence_penalty", &RequestOptions::presence_penalty)
      .def_rw("frequency_penalty", &RequestOptions::frequency_penalty)
      .def_rw("seed", &RequestOptions::seed)
      .def_rw("stop_ids", &RequestOptions::stop_ids)
      .def("validate", [](const RequestOptions& self) {
        validate(SamplingParameters{.temperature = self.temperature,
                                    .top_k = self.top_k,
                                    .top_p = self.top_p,
                                    .min_p = self.min_p,
                                    .repetition_penalty = self.repetition_penalty,
                                    .presence_penalty = self.presence_penalty,
                                    .frequency_penalty = self.frequency_penalty});
      });

  nb::class_<Request>(module, "Request")
      .def("tokens", &Request::tokens, WithoutGil())
      .def("cancel", &Request::cancel, WithoutGil())
      .def("rewind", &Request::rewind, WithoutGil())
      .def(
          "extend", [](Request& self, const Ids& ids, const RequestOptions& options) { self.extend(ids, options); },
          WithoutGil());
}

void bind_decoder(nb::module_& module) {
  nb::class_<Decoder>(module, "Decoder")
      .def(
          "__init__",
          [](Decoder* self, const Runtime& runtime, const std::filesystem::path& folder, std::size_t cache_tokens,
             const decltype(LoadOptions::progress)& progress) {
            new (self) Decoder(Model::load(runtime, folder, {.progress = progress}), {.cache_tokens = cache_tokens});
          },
          WithoutGil())
      .def(
          "generate",
          [](Decoder& self, const Ids& ids, const RequestOptions& options) { return self.generate(ids, options); },
          WithoutGil())
      .def("next_token", &next_token, WithoutGil())
      .def_prop_ro("max_length", &Decoder::max_length)
      .def_prop_ro("vocabulary", [](const Decoder& self) { return self.model().info().vocabulary; })
      .def_prop_ro("eos_ids", [](const Decoder& self) { return self.model().info().eos_ids; })
      .def_prop_ro("computed_positions", [](const Decoder& self) { return self.statistics().rows; });
}

}  // namespace

NB_MODULE(_native, module) {  // NOLINT(readability-identifier-naming,performance-unnecessary-value-param)
  bind_error(module);
  bind_runtime(module);
  bind_requests(module);
  bind_decoder(module);
  module.def("presets", &Model::presets);
}

}  // namespace everkernel::detail
