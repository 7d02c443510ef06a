// Generates token ids from a checkpoint or a preset, and reports how close that comes to the speed of memory.
#include <everkernel/decoder.hpp>
#include <everkernel/jit.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <chrono>
#include <fstream>

#include "runtime/measure/bandwidth.hpp"
#include "runtime/measure/timed_decode.hpp"
#include "support/decode_arguments.hpp"
#include "support/files.hpp"
#include "support/loading.hpp"

namespace {

using everkernel::detail::DecodeJob;
using everkernel::detail::DecodeResult;
using Json = nlohmann::ordered_json;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void warm_up(everkernel::Decoder& decoder, DecodeJob job) {
  const bool on_gpu = decoder.model().runtime().device().kind == everkernel::Device::gpu;
  job.prompt.resize(std::min<std::size_t>(job.prompt.size(), on_gpu ? 2048 : 40));
  job.options.max_tokens = std::min(*job.options.max_tokens, 4);
  job.batch = std::min(job.batch, decoder.max_running());
  timed_decode(decoder, job);
}

/// A run of its own, which keeps the copies out of the timed one. The same input gives the same bits.
DecodeResult dump_logits(everkernel::Decoder& decoder, DecodeJob job, const std::string& path) {
  LogitsFile file(path);
  job.on_logits = [&](int, std::span<const float> row) { file.write(row); };
  return timed_decode(decoder, job);
}

Json number_or_null(std::optional<double> value) { return value ? Json(*value) : Json(); }

void compile_ahead(const DecodeArguments& arguments) {
  const everkernel::LoadOptions loading = load_options(arguments);
  const DecodeJob job = make_job(arguments, everkernel::Model::inspect(arguments.model, loading));
  for (const int architecture : everkernel::parse_architectures(*arguments.compile_for)) {
    everkernel::RuntimeOptions options{.compile_for = architecture};
    everkernel::detail::measure_read_bandwidth(options);
    if (!arguments.trace.empty()) options.trace_tasks = arguments.trace_tasks;
    const everkernel::Runtime runtime(options);
    const everkernel::Decoder decoder(everkernel::Model::load(runtime, arguments.model, loading),
                                      decoder_options(arguments, job));
    const everkernel::KernelReport kernel = runtime.kernel_report();
    fmt::print("sm_{}: {}, {} bytes of spills, {:.3f} s\n", architecture, kernel.compiler, kernel.spill_bytes,
               kernel.jit_seconds);
  }
}

Json run(const DecodeArguments& arguments) {
  const everkernel::LoadOptions loading = load_options(arguments);
  // All that can be checked quickly comes before the slow parts.
  const DecodeJob job = make_job(arguments, everkernel::Model::inspect(arguments.model, loading));
  const bool dumps = !arguments.dump_logits.empty();
  if (dumps) require_written(std::ofstream(arguments.dump_logits, std::ios::app), arguments.dump_logits, "logits");
  const bool traces = !arguments.trace.empty();
  if (traces) require_written(std::ofstream(arguments.trace, std::ios::app), arguments.trace, "trace");

  everkernel::RuntimeOptions options{.device = kDevices.at(arguments.device)};
  const double bytes_per_second = everkernel::detail::measure_read_bandwidth(options);
  if (traces) options.trace_tasks = arguments.trace_tasks;
  everkernel::Runtime runtime(options);
  const auto start = std::chrono::steady_clock::now();
  const auto model = everkernel::Model::load(runtime, arguments.model, loading);
  const double load_seconds = seconds_since(start);
  everkernel::Decoder decoder(model, decoder_options(arguments, job));
  const double ready_seconds = seconds_since(start);

  std::optional<DecodeResult> dumped;
  if (dumps) {
    dumped = dump_logits(decoder, job, arguments.dump_logits);
  } else {
    warm_up(decoder, job);
  }
  runtime.park();
  if (traces) runtime.take_trace();  // Forgets the warm-up.
  const std::uint64_t launches = runtime.statistics().launches;
  const everkernel::DecoderStatistics before = decoder.statistics();
  const DecodeResult result = timed_decode(decoder, job);
  if (dumped && dumped->tokens != result.tokens) {
    throw everkernel::DeviceError("Two runs gave different tokens, so the logits are not those of the timed run.");
  }

  const std::optional<double> median_us = result.gap_us(0.5);
  const std::optional<double> step_us = model.info().drafter.empty() ? median_us : result.cycle_us();
  const std::size_t kv_bytes = kv_bytes_per_token(arguments, model);
  const double floor_us = 1e6 * step_bytes(decoder, job, result, kv_bytes) / bytes_per_second;
  Json report{{"model", model.info().name},
              {"random_weights", model.info().random_weights},
              {"quantization", name_of(model.info().quantization)},
              {"weight_bytes", model.info().weight_bytes},
              {"bits_per_weight", bits_per_weight(model.info())},
              {"load_seconds", load_seconds},
              {"ready_seconds", ready_seconds},
              {"jit_seconds", runtime.kernel_report().jit_seconds},
              {"compiler", runtime.kernel_report().compiler},
              {"device", runtime.device().kind == everkernel::Device::gpu ? "gpu" : "cpu"},
              {"device_name", runtime.device().name},
              {"prompt_length", job.prompt.size()},
              {"batch", job.batch},
              {"max_running", decoder.max_running()},
              {"kv_dtype", arguments.kv_dtype},
              {"page_size", arguments.page_size},
              {"steps", decoder.statistics().steps - before.steps},
              {"drafted", decoder.statistics().drafted - before.drafted},
              {"accepted", decoder.statistics().accepted - before.accepted},
              {"tokens", result.tokens.front()},
              {"finish", result.finish == everkernel::Finish::stop ? "stop" : "length"},
              {"first_token_us", result.first_token_us},
              {"median_us_per_token", number_or_null(median_us)},
              {"p99_us_per_token", number_or_null(result.gap_us(0.99))},
              {"drafter", model.info().drafter},
              {"cycle_us", number_or_null(result.cycle_us())},
              {"tokens_per_cycle", number_or_null(result.tokens_per_cycle())},
              {"tokens_per_second", 1e6 * static_cast<double>(result.gaps_us.size() + job.batch) / result.total_us},
              {"read_gb_per_second", bytes_per_second / 1e9},
              {"floor_us", floor_us},
              {"efficiency", step_us ? Json(floor_us / *step_us) : Json()},
              {"kernel_launches", runtime.statistics().launches - launches}};
  if (model.info().experts > 0) {
    report["experts"] = model.info().experts;
    report["experts_read"] = model.expert_reads(std::min(job.batch, decoder.max_running())).experts;
  }
  if (job.batch > 1) report["batch_tokens"] = result.tokens;
  if (traces) {
    const everkernel::Trace trace = runtime.take_trace();
    std::ofstream file(arguments.trace);
    require_written(file << trace.json() << std::flush, arguments.trace, "trace");
    report["trace_summary"] = trace.summary(bytes_per_second);
  }
  if (arguments.time_draft > 0) {
    DecodeJob verifying = job;
    verifying.draft = wrong_draft(arguments, model.info());
    const std::optional<double> verify_us = timed_decode(decoder, verifying).gap_us(0.5);
    report["verify_us"] = number_or_null(verify_us);
    report["verify_steps"] = verify_us && median_us ? Json(*verify_us / *median_us) : Json();
  }
  return report;
}

void print(const Json& report) {
  const auto text = [&](const char* key) { return report[key].get<std::string>(); };
  const auto number = [&](const char* key) { return report[key].get<double>(); };
  const auto tokens = report["tokens"].get<std::vector<std::int32_t>>();
  fmt::print("model        {}{}\n", text("model"),
             report["random_weights"].get<bool>() ? " (random weights: the tokens mean nothing)" : "");
  fmt::print(
      "weights      {:.2f} GB, {:.2f} bits each, quantisation {}; loaded in {:.2f} s, ready to decode in {:.2f} s\n",
      number("weight_bytes") / 1e9, number("bits_per_weight"), text("quantization"), number("load_seconds"),
      number("ready_seconds"));
  fmt::print("device       {} ({})\n", text("device"), text("device_name"));
  fmt::print("tokens       {} in, {} out, batch {}: {}\n", number("prompt_length"), tokens.size(), number("batch"),
             fmt::join(tokens, " "));
  fmt::print("first token  {:.0f} us\n", number("first_token_us"));
  if (tokens.size() > 1) {
    fmt::print("per token    {:.1f} us at the median, {:.1f} us at p99\n", number("median_us_per_token"),
               number("p99_us_per_token"));
    fmt::print("floor        {:.1f} us at {:.0f} GB/s, so the efficiency is {:.1f}%\n", number("floor_us"),
               number("read_gb_per_second"), 100 * number("efficiency"));
  }
  if (report.contains("experts")) {
    fmt::print("experts      a step read {:.1f} of each layer's {}\n", number("experts_read"), number("experts"));
  }
  if (number("drafted") > 0 && tokens.size() > 1) {
    fmt::print("drafts       {} of {} tokens were right, so there were {} steps\n", number("accepted"),
               number("drafted"), number("steps"));
    fmt::print("cycle        {:.1f} us at the median, and {:.2f} tokens\n", number("cycle_us"),
               number("tokens_per_cycle"));
  }
  if (report.value("verify_steps", Json()).is_number()) {
    fmt::print("verifying    {:.1f} us at the median, or {:.2f} steps\n", number("verify_us"), number("verify_steps"));
  }
  fmt::print("in all       {:.1f} tokens/s, kernel launches: {}\n", number("tokens_per_second"),
             number("kernel_launches"));
  if (report.contains("trace_summary")) fmt::print("\n{}", text("trace_summary"));
}

}  // namespace

int main(int argc, char** argv) {
  DecodeArguments arguments;
  if (const std::optional<int> status = parse(argc, argv, arguments)) return *status;
  try {
    if (arguments.compile_for) {
      compile_ahead(arguments);
      return 0;
    }
    const Json report = run(arguments);
    if (arguments.json) {
      fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace));
    } else {
      print(report);
    }
  } catch (const std::exception& error) {
    fmt::print(stderr, "decode: {}\n", error.what());
    return 1;
  }
}
