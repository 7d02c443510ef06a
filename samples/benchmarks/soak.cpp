// Mixes decoding and sorting for a while, then does the same again in a new Runtime. Both must give the same bits, and
// neither may take ever more memory.
#include <everkernel/decoder.hpp>
#include <everkernel/sort.hpp>

#include <fmt/core.h>
#include <unistd.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <random>
#include <string_view>

#include "support/load_flags.hpp"
#include "support/other_stream.hpp"

namespace {

using Clock = std::chrono::steady_clock;

struct Arguments {
  std::string model = "smollm2-135m";
  LoadArguments loading;
  double seconds = 60;
  std::uint32_t keys = 1 << 20;
  double slack_mib = 16;
};

std::size_t resident_bytes() {
  std::size_t all_pages = 0;
  std::size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> resident_pages;
  return resident_pages * static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
}

template <class T>
void fold(std::size_t& digest, std::span<const T> values) {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  digest = digest * 31 + std::hash<std::string_view>()(bytes);
}

/// Rounds of requests that come and go, with a sort between their steps. What a round does follows from its number.
class Workload {
 public:
  explicit Workload(const Arguments& arguments)
      : scratch_(runtime_.allocate<void>(everkernel::sort_scratch_bytes<std::uint32_t, std::uint32_t>(arguments.keys))),
        decoder_(with_sort(arguments), {.cache_tokens = 2048}),
        keys_(arguments.keys) {
    std::ranges::generate(keys_, std::mt19937());
    device_keys_ = runtime_.upload(keys_);
  }

  [[nodiscard]] const everkernel::DeviceInfo& device() const { return runtime_.device(); }

  /// Returns a digest of all tokens, their probabilities and the sorted order.
  std::size_t run_round(std::uint32_t number) {
    std::mt19937 random(number);
    std::vector<everkernel::Request> requests;
    for (auto left = 1 + random() % 12; left > 0; --left) requests.push_back(make_request(random));

    const std::size_t count = 1 + random() % keys_.size();
    const auto sorted = runtime_.allocate<std::uint32_t>(count);
    const auto order = runtime_.allocate<std::uint32_t>(count);
    const everkernel::Task sort = everkernel::argsort(device_keys_.slice(0, count), sorted, order, scratch_);
    for (bool busy = true; busy; busy = decoder_.step()) runtime_.submit(sort);

    std::size_t digest = 0;
    for (everkernel::Request& request : requests) {
      for (const everkernel::Token& token : request) {
        fold<float>(digest, std::array{static_cast<float>(token.id), token.log_probability});
        ++tokens;
      }
      if (request.finish() == everkernel::Finish::failed) throw everkernel::DeviceError(request.error());
    }
    const std::vector<std::uint32_t> positions = runtime_.download(order);
    const auto out_of_order = [&](std::uint32_t a, std::uint32_t b) {
      return std::pair(keys_.at(a), a) >= std::pair(keys_.at(b), b);
    };
    if (std::ranges::adjacent_find(positions, out_of_order) != positions.end()) {
      throw everkernel::DeviceError(fmt::format("The sort of round {} is wrong.", number));
    }
    fold<std::uint32_t>(digest, positions);
    return digest;
  }

  std::uint64_t tokens = 0;

 private:
  /// A type that came after the Decoder's would compile all of those again.
  everkernel::Model with_sort(const Arguments& arguments) {
    everkernel::Model model = everkernel::Model::load(runtime_, arguments.model, load_options(arguments.loading));
    runtime_.prepare(everkernel::argsort<std::uint32_t, std::uint32_t>({}, {}, {}, scratch_));
    return model;
  }

  everkernel::Request make_request(std::mt19937& random) {
    std::vector<std::int32_t> prompt(1 + random() % 80);
    for (std::int32_t& id : prompt) id = static_cast<std::int32_t>(random() % decoder_.model().info().vocabulary);
    return decoder_.generate(prompt, {.max_tokens = static_cast<int>(1 + random() % 32),
                                      .temperature = random() % 3 == 0 ? 0 : 0.8F,
                                      .top_p = random() % 2 == 0 ? 1 : 0.9F,
                                      .seed = random(),
                                      .ignore_eos = true,
                                      .log_probability = true});
  }

  everkernel::Runtime runtime_;
  everkernel::Buffer<void> scratch_;
  everkernel::Decoder decoder_;
  std::vector<std::uint32_t> keys_;
  everkernel::Buffer<std::uint32_t> device_keys_;
};

struct Pass {
  std::vector<std::size_t> digests;
  std::array<std::vector<double>, 2> mib;  // Of the host and the GPU, after each round.
};

/// For `rounds`, or for the time if that is 0.
Pass run_pass(const Arguments& arguments, std::size_t rounds) {
  std::optional<OtherStream> gpu;
  Workload workload(arguments);
  if (workload.device().kind == everkernel::Device::gpu) gpu.emplace();

  Pass pass;
  const auto began = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - began).count(); };
  while (pass.digests.size() < std::max<std::size_t>(rounds, 4) || (rounds == 0 && seconds() < arguments.seconds)) {
    pass.digests.push_back(workload.run_round(static_cast<std::uint32_t>(pass.digests.size())));
    pass.mib[0].push_back(static_cast<double>(resident_bytes()) / (1 << 20));
    pass.mib[1].push_back(gpu ? static_cast<double>(gpu->used_bytes()) / (1 << 20) : 0);
  }
  fmt::print("{}: {} rounds and {} tokens in {:.1f} s\n", workload.device().name, pass.digests.size(), workload.tokens,
             seconds());
  return pass;
}

/// Compares the most in the first quarter, in which caches fill, with the most afterwards.
bool stays_flat(const char* where, std::span<const double> mib, double slack_mib) {
  const double early = std::ranges::max(mib.first(mib.size() / 4));
  const double late = std::ranges::max(mib.subspan(mib.size() / 4));
  fmt::print("  {} memory: at most {:.1f} MiB in the first quarter, {:.1f} MiB afterwards\n", where, early, late);
  return late <= early + slack_mib;
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Decodes and sorts at once, twice over, and compares bits and memory.");
  Arguments arguments;
  app.option_defaults()->always_capture_default();
  app.add_option("--model", arguments.model, "A Hugging Face folder, or a preset");
  add_load_flags(app, arguments.loading);
  app.add_option("--seconds", arguments.seconds, "Of each pass")->check(CLI::Range(0.0, 1e6));
  app.add_option("--keys", arguments.keys, "The most in a sort")->check(CLI::Range(1, 1 << 28));
  app.add_option("--slack-mib", arguments.slack_mib, "Memory may grow so much. The GPU's counts other processes too");
  CLI11_PARSE(app, argc, argv);

  bool flat = true;
  std::array<Pass, 2> passes;
  for (Pass& pass : passes) {
    pass = run_pass(arguments, passes[0].digests.size());
    flat &= stays_flat("host", pass.mib[0], arguments.slack_mib);
    if (pass.mib[1].front() > 0) flat &= stays_flat("GPU", pass.mib[1], arguments.slack_mib);
  }
  const auto differs = std::ranges::mismatch(passes[0].digests, passes[1].digests).in1;
  const bool same = differs == passes[0].digests.end();
  fmt::print("{}; memory {}\n",
             same ? "the same bits" : fmt::format("other bits in round {}", differs - passes[0].digests.begin()),
             flat ? "is flat" : "grows");
  return same && flat ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "soak: {}\n", error.what());
  return 1;
}
