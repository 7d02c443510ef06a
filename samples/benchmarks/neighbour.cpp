// Decodes on all SMs but a few, while another stream runs a kernel that needs 32 KiB of shared memory on those.
#include <everkernel/decoder.hpp>

#include <fmt/core.h>
#include <CLI/CLI.hpp>

#include <chrono>
#include <future>

#include "runtime/measure/timed_decode.hpp"
#include "support/load_flags.hpp"
#include "support/median.hpp"
#include "support/other_stream.hpp"

namespace {

using Clock = std::chrono::steady_clock;
using Times = std::vector<double>;

/// From launch to the end of the wait, one after the other.
Times time_other_kernels(OtherStream& other, Clock::time_point until) {
  Times times;
  do {
    times.push_back(time_us([&] { other.run_kernel(); }));
  } while (Clock::now() < until);
  return times;
}

/// Each answer must be `tokens`, or becomes them if they are empty.
Times time_tokens(everkernel::Decoder& decoder, Clock::time_point until, std::vector<std::int32_t>& tokens) {
  const everkernel::detail::DecodeJob job{.prompt = std::vector<std::int32_t>(32, 1),
                                          .options = {.max_tokens = 128, .ignore_eos = true}};
  Times times;
  do {
    const everkernel::detail::DecodeResult result = timed_decode(decoder, job);
    if (tokens.empty()) tokens = result.tokens.front();
    if (tokens != result.tokens.front()) throw everkernel::DeviceError("The same prompt gave other tokens.");
    times.insert(times.end(), result.gaps_us.begin(), result.gaps_us.end());
  } while (Clock::now() < until);
  return times;
}

void print(const char* name, const Times& times) {
  fmt::print("{:<36}{:>10}{:>10.1f}{:>10.1f}{:>10.1f}\n", name, times.size(), percentile(times, 50),
             percentile(times, 99), percentile(times, 100));
}

void run(const std::string& source, const LoadArguments& loading, int free_sms, double seconds) {
  OtherStream other;
  const int sms = everkernel::Runtime({.device = everkernel::Device::gpu}).device().sms;
  if (free_sms >= sms) throw everkernel::InvalidArgument(fmt::format("--free-sms must be below the GPU's {}.", sms));
  everkernel::Runtime runtime({.device = everkernel::Device::gpu, .sms = sms - free_sms});
  everkernel::Decoder decoder(everkernel::Model::load(runtime, source, load_options(loading)),
                              {.share_prefixes = false});
  const auto soon = [&] { return Clock::now() + std::chrono::microseconds(static_cast<std::int64_t>(1e6 * seconds)); };

  fmt::print("{}, {} of {} SMs decode {}\n", runtime.device().name, sms - free_sms, sms, source);
  fmt::print("{:<36}{:>10}{:>10}{:>10}{:>10}\n", "microseconds", "count", "median", "p99", "most");
  std::vector<std::int32_t> tokens;
  time_tokens(decoder, Clock::now(), tokens);
  print("token, alone", time_tokens(decoder, soon(), tokens));
  runtime.park();
  print("other kernel, alone", time_other_kernels(other, soon()));

  const std::uint64_t launches = runtime.statistics().launches;
  const Clock::time_point until = soon();
  auto beside = std::async(std::launch::async, time_other_kernels, std::ref(other), until);
  print("token, beside the other kernel", time_tokens(decoder, until, tokens));
  print("other kernel, beside the decoder", beside.get());
  fmt::print("launches of the resident kernel meanwhile: {}\n", runtime.statistics().launches - launches);
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Times a decoder and another stream's kernel that share a GPU.");
  std::string model = "llama-3.2-1b";
  LoadArguments loading;
  int free_sms = 16;
  double seconds = 2;
  app.option_defaults()->always_capture_default();
  app.add_option("--model", model, "A Hugging Face folder, or a preset");
  add_load_flags(app, loading);
  app.add_option("--free-sms", free_sms, "So many SMs are left to the other stream")->check(CLI::NonNegativeNumber);
  app.add_option("--seconds", seconds, "Of each of the three measurements")->check(CLI::Range(0.0, 3600.0));
  CLI11_PARSE(app, argc, argv);
  run(model, loading, free_sms, seconds);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "neighbour: {}\n", error.what());
  return 1;
}
