// Model, and what a family is written with.
#include "runtime/bindings/python/module.hpp"
#include "runtime/executor/engine.hpp"

namespace everkernel::detail {
namespace {

using family::Setting;

template <class T>
std::optional<T> fallback_from(nb::handle given) {
  return given.is_none() ? std::nullopt : std::optional(from_python<T>("fallback", given));
}

family::Shape sizes_from(nb::handle given) { return from_python<family::Shape>("shape", given); }

void bind_families(nb::module_& module) {
  nb::class_<Setting>(module, "Setting",
                      "A value in config.json. It names its file and key in the CheckpointError that it raises.")
      .def("__bool__", [](const Setting& self) { return static_cast<bool>(self); })
      .def("__getitem__",
           [](const Setting& self, nb::handle key) { return self[from_python<std::string>("key", key)]; })
      .def("is_present", &Setting::is_present)
      .def("keys", [](const Setting& self) { return to_python(self.keys()); })
      .def("elements", [](const Setting& self) { return to_python(self.elements()); })
      .def(
          "integer",
          [](const Setting& self, int low, int high, nb::handle fallback) {
            return self.integer(low, high, fallback_from<int>(fallback));
          },
          nb::arg("low"), nb::arg("high"), nb::arg("fallback") = nb::none())
      .def(
          "number",
          [](const Setting& self, double low, double high, nb::handle fallback) {
            return self.number(low, high, fallback_from<double>(fallback));
          },
          nb::arg("low"), nb::arg("high"), nb::arg("fallback") = nb::none())
      .def(
          "text",
          [](const Setting& self, nb::handle fallback) {
            return to_python(self.text(fallback_from<std::string>(fallback)));
          },
          nb::arg("fallback") = nb::none())
      .def("flag", &Setting::flag, nb::arg("fallback"))
      .def(
          "refuse", [](const Setting& self, const char* objection) { self.refuse(objection); }, nb::arg("objection"),
          nb::sig("def refuse(self, objection: str) -> typing.NoReturn"));

  module.def("read_shape", [](const Setting& config, nb::handle defaults) {
    return to_python(family::read_shape(config, sizes_from(defaults)));
  });
  module.def("read_rope", [](const Setting& config, nb::handle shape, const char* layer_type, double theta) {
    return to_python(family::read_rope(config, sizes_from(shape), layer_type, theta));
  });
  module.def("read_activation", [](const Setting& name, nb::handle fallback) {
    return to_python(family::read_activation(name, from_python<Activation>("fallback", fallback)));
  });
  module.def("read_sliding_layers", [](const Setting& config, nb::handle shape, nb::handle fallback) {
    return to_python(family::read_sliding_layers(config, sizes_from(shape),
                                                 from_python<std::function<bool(int)>>("fallback", fallback)));
  });
  module.def("describe_llama", [](const Setting& config, nb::handle defaults) {
    return to_python(family::describe_llama(config, sizes_from(defaults)));
  });
}

}  // namespace

void bind_models(nb::module_& module) {
  bind_families(module);
  using OwnedModel = Owned<Model>;
  module.def("presets", [] { return to_python(Model::presets()); });
  module.def("drafter_presets", [] { return to_python(Model::drafter_presets()); });
  module.def("load_model", [](const Owned<Runtime>& runtime, nb::handle from, nb::handle given) {
    const auto source = from_python<std::filesystem::path>("source", from);
    auto options = from_python<LoadOptions>("the options", given);
    Waiter waiter = Private::engine(*runtime)->waiter();
    options.progress = [&waiter, tell = options.progress](std::size_t done, std::size_t total) {
      waiter.look();
      if (tell) tell(done, total);
    };
    return Owned(without_gil([&] { return Model::load(*runtime, source, options); }));
  });
  module.def("inspect_model", [](nb::handle from, nb::handle given) {
    const auto source = from_python<std::filesystem::path>("source", from);
    const auto options = from_python<LoadOptions>("the options", given);
    return ask([&] { return Model::inspect(source, options); });
  });
  module.def("settings_files", [] { return to_python(Model::settings_files()); });
  module.def(
      "check_files",
      [](nb::handle from, nb::handle names, nb::handle given) {
        const auto folder = from_python<std::filesystem::path>("folder", from);
        std::optional<std::vector<std::string>> listing;
        if (!names.is_none()) listing = from_python<std::vector<std::string>>("listing", names);
        const auto options = from_python<LoadOptions>("the options", given);
        const CheckpointFiles files = without_gil([&] { return Model::check_files(folder, listing, options); });
        return nb::make_tuple(nb::bytes(files.folder.data(), files.folder.size()), to_python(files.missing),
                              to_python(files.base));
      },
      nb::arg("folder"), nb::arg("listing").none(), nb::arg("options"));

  nb::class_<OwnedModel>(module, "Model")
      .def("info", [](const OwnedModel& self) { return to_python(self->info()); })
      .def("expert_reads",
           [](const OwnedModel& self, nb::handle given) {
             const int rows = from_python<int>("rows", given);
             return to_python(without_gil([&] { return self->expert_reads(rows); }));
           })
      .def("cache_bytes",
           [](const OwnedModel& self, nb::handle pages, nb::handle format, nb::handle layers) {
             return self->cache_bytes(from_python<std::size_t>("pages", pages),
                                      from_python<CacheFormat>("cache_format", format),
                                      from_python<CacheLayers>("layers", layers));
           })
      .def("workspace_bytes",
           [](const OwnedModel& self, nb::handle rows, nb::handle format) {
             return self->workspace_bytes(from_python<int>("rows", rows),
                                          from_python<CacheFormat>("cache_format", format));
           })
      .def(
          "embed",
          [](const OwnedModel& self, const Owned<Graph>& graph, nb::handle tokens, nb::handle hidden, nb::handle uses) {
            self->embed(*graph, from_python<Span<const std::int32_t>>("tokens", tokens, uses),
                        from_python<Span<float>>("hidden", hidden, uses));
          })
      .def("forward", [](const OwnedModel& self, const Owned<Graph>& graph, nb::handle step, nb::handle uses) {
        self->forward(*graph, from_python<ForwardStep>("the step", step, uses));
      });
}

}  // namespace everkernel::detail
