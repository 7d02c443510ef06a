// Decoder, and the measurements of `everkernel bench`.
#include <functional>
#include <utility>

#include "runtime/bindings/python/module.hpp"
#include "runtime/bindings/python/requests.hpp"
#include "runtime/decode/checked_options.hpp"
#include "runtime/executor/engine.hpp"
#include "runtime/measure/bandwidth.hpp"
#include "runtime/measure/timed_decode.hpp"

namespace everkernel::detail {
namespace {

using OwnedDecoder = Owned<Decoder>;

std::function<void(Graph&, const StepLogits&)> logits_hook(nb::handle given) {
  if (given.is_none()) return {};
  return [function = shared_reference(given)](Graph& graph, const StepLogits& step) {
    const GilHeld gil;
    // Python may keep the object, which is then left with an empty Graph.
    const nb::object lent = nb::cast(Owned(std::move(graph)));
    nb::handle(function.get())(lent, to_python(step));
    graph = std::move(*nb::cast<Owned<Graph>&>(lent));
  };
}

OwnedDecoder make_decoder(const Owned<Model>& model, nb::handle given, nb::handle before_sampling,
                          nb::handle before_drafting) {
  auto options = from_python<DecoderOptions>("the options", given);
  options.before_sampling = logits_hook(before_sampling);
  options.before_drafting = logits_hook(before_drafting);
  return Owned(without_gil([&] { return Decoder(*model, options); }));
}

void validate_request_options(nb::handle given) {
  validate(sampling_parameters(from_python<RequestOptions>("the options", given)));
}

Fields time_decoding(const OwnedDecoder& decoder, const nb::list& prompt, nb::handle options, nb::handle cache_format) {
  const auto format = from_python<CacheFormat>("cache_format", cache_format);
  const Model& model = decoder->model();
  const Runtime runtime = model.runtime();
  Waiter waiter = Private::engine(runtime)->waiter();
  const DecodeJob job{.prompt = from_python<std::vector<std::int32_t>>("prompt", prompt),
                      .options = from_python<RequestOptions>("the options", options),
                      .before_step = [&] { waiter.look(); }};
  const DecodeResult result = without_gil([&] { return timed_decode(*decoder, job); });
  Writer times;
  times("first_token_us", result.first_token_us);
  times("median_us", result.gap_us(0.5));
  times("p99_us", result.gap_us(0.99));
  times("cycle_us", result.cycle_us());
  times("tokens_per_cycle", result.tokens_per_cycle());
  times("step_bytes", step_bytes(*decoder, job, result, model.cache_bytes(1, format) / format.page_tokens));
  return times.written;
}

}  // namespace

void bind_decoding(nb::module_& module) {
  module.def("make_decoder", &make_decoder, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  nb::class_<OwnedDecoder>(module, "Decoder")
      .def("generate",
           [](const OwnedDecoder& self, const nb::list& parts, nb::handle options, const nb::tuple& listener) {
             const TurnArguments turn(parts, options, listener);
             return OwnedRequest(without_gil([&] { return self->generate(turn.input, turn.options); }));
           })
      .def(
          "step", [](const OwnedDecoder& self) { return self->step(); }, WithoutGil())
      .def(
          "try_step", [](const OwnedDecoder& self) { return self->try_step(); }, WithoutGil())
      .def("start_thread", [](const OwnedDecoder& self) { seldom_waiting([&] { self->start_thread(); }); })
      .def("stop_thread", [](const OwnedDecoder& self) { seldom_waiting([&] { self->stop_thread(); }); })
      .def("has_thread", [](const OwnedDecoder& self) { return seldom_waiting([&] { return self->has_thread(); }); })
      .def("device_error", [](const OwnedDecoder& self) { return to_python(self->device_error()); })
      .def("max_running", [](const OwnedDecoder& self) { return self->max_running(); })
      .def("max_length", [](const OwnedDecoder& self) { return self->max_length(); })
      .def("statistics", [](const OwnedDecoder& self) { return ask_quickly([&] { return self->statistics(); }); });

  module.def("validate_request_options", &validate_request_options);
  module.def("time_decoding", &time_decoding);
  module.def("read_bandwidth", [](nb::handle given) {
    const auto options = from_python<RuntimeOptions>("the options", given);
    return ask([&] { return measure_read_bandwidth(options); });
  });
}

}  // namespace everkernel::detail
