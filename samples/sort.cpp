// Culls points in one task of the user's, sorts the survivors by depth, and draws them in another, all in one submit.
// With --keys-only it just sorts random 32-bit keys.
#include <everkernel/runtime.hpp>
#include <everkernel/sort.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numbers>
#include <numeric>
#include <random>

#include "sort_frame.cuh"

namespace {

constexpr const char* kFrameSource =
#include "sort_frame.cuh.txt"
    ;

struct Result {
  std::size_t items_sorted;
  bool sorted;
  double median_us;
};

// After one run to warm up: up to 15 runs, or as many as begin within a second.
double median_us(everkernel::Runtime& runtime, const everkernel::Program& program) {
  runtime.submit(program).wait();
  std::vector<double> times;
  while (times.size() < 15 && std::accumulate(times.begin(), times.end(), 0.0) < 1e6) {
    const auto start = std::chrono::steady_clock::now();
    runtime.submit(program).wait();
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// A tube round a trefoil knot, so near the camera that part of it is out of sight.
std::vector<Point> make_knot(std::size_t count) {
  std::mt19937 random(1);
  std::uniform_real_distribution<float> angle(0, 2 * std::numbers::pi_v<float>);
  std::uniform_real_distribution<float> unit(-1, 1);
  std::vector<Point> points(count);
  for (Point& point : points) {
    const float along = angle(random);
    const float around = angle(random);
    const float up = unit(random);
    const float across = std::sqrt(1 - up * up);
    const float light = 0.6F + 0.4F * up;
    const auto channel = [&](float phase) {
      return static_cast<std::uint8_t>(light * (160 + 95 * std::sin(along + phase)));
    };
    point = {std::sin(along) + 2 * std::sin(2 * along) + 0.45F * across * std::cos(around),
             std::cos(along) - 2 * std::cos(2 * along) + 0.45F * up,
             5 - std::sin(3 * along) + 0.45F * across * std::sin(around),
             {channel(0), channel(2), channel(4)}};
  }
  return points;
}

void save(const std::string& path, const std::vector<Colour>& picture) {
  std::ofstream file(path, std::ios::binary);
  file << "P6\n" << kWidth << ' ' << kHeight << "\n255\n";
  file.write(reinterpret_cast<const char*>(picture.data()), std::ssize(picture) * std::streamsize{sizeof(Colour)});
  if (!file.flush()) throw std::runtime_error(fmt::format("Cannot write the picture to {}.", path));
}

Result draw_frames(everkernel::Runtime& runtime, std::size_t count, const std::string& picture_path) {
  if (count >> 32 != 0) throw std::runtime_error("A frame has fewer than 2^32 points; --keys-only takes more.");
  const auto depths = runtime.allocate<float>(count);
  const auto splats = runtime.allocate<Splat>(count);
  const auto scratch = runtime.allocate<std::byte>(everkernel::sort_scratch_bytes<float, Splat>(count));
  const auto visible = runtime.allocate<std::uint32_t>(1);
  const auto per_tile = runtime.allocate<std::uint32_t>(runtime.device().sms);
  const auto picture = runtime.allocate<Colour>(std::size_t{kWidth} * kHeight);
  const auto points = runtime.upload(make_knot(count));

  const everkernel::TaskType<CullArguments> cull(
      {.name = "Cull", .source = kFrameSource, .scope = everkernel::Scope::grid, .cpu = cull_on_cpu});
  const everkernel::TaskType<DrawArguments> draw(
      {.name = "Draw", .source = kFrameSource, .tiles = [](auto&, int) { return kPatches; }, .cpu = draw_on_cpu});

  everkernel::Graph frame;
  frame.add(cull,
            {.points = points, .depths = depths, .splats = splats, .visible = visible, .visible_per_tile = per_tile});
  frame.add(everkernel::sort_pairs(depths, splats, scratch, {.count = visible, .descending = true}));
  frame.add(draw, {.splats = splats, .visible = visible, .picture = picture});
  const double time = median_us(runtime, runtime.compile(frame));

  if (!picture_path.empty()) save(picture_path, runtime.download(picture));
  const std::vector<float> drawn = runtime.download(depths.slice(0, runtime.download(visible)[0]));
  return {drawn.size(), std::ranges::is_sorted(drawn, std::greater()), time};
}

// The same for any order of the same keys.
std::uint64_t checksum(const std::vector<std::uint32_t>& keys) {
  return std::accumulate(keys.begin(), keys.end(), std::uint64_t{0},
                         [](std::uint64_t sum, std::uint64_t key) { return sum + key * (key + 1); });
}

Result sort_random_keys(everkernel::Runtime& runtime, std::size_t count) {
  const auto keys = runtime.allocate<std::uint32_t>(count);
  const auto sorted = runtime.allocate<std::uint32_t>(count);
  const auto scratch = runtime.allocate<std::byte>(everkernel::sort_scratch_bytes<std::uint32_t>(count));
  std::vector<std::uint32_t> on_host(count);
  std::ranges::generate(on_host, std::mt19937(1));
  runtime.upload(keys, on_host);
  const std::uint64_t checksum_before = checksum(on_host);

  // The keys stay as they are, so every sort starts from random order.
  const int sorts = runtime.device().kind == everkernel::Device::gpu ? 16 : 2;
  everkernel::Graph graph;
  for (int i = 0; i < sorts; ++i) graph.add(everkernel::sort_keys(keys, sorted, scratch));
  const double time = median_us(runtime, runtime.compile(graph)) / sorts;

  runtime.copy({on_host.data(), sorted.bytes()}, sorted);
  return {count, std::ranges::is_sorted(on_host) && checksum(on_host) == checksum_before, time};
}

}  // namespace

int main(int argc, char** argv) {
  std::size_t count = std::size_t{1} << 18;
  std::string device = "auto";
  std::string picture;
  int check_architecture = 0;
  bool keys_only = false;
  bool json = false;
  CLI::App app("Culls points, sorts them by depth and draws them, in one submit.");
  app.add_option("--count", count, "How many points or keys")
      ->check(CLI::Range(std::int64_t{0}, std::int64_t{1} << 40))
      ->capture_default_str();
  app.add_option("--device", device, "Where to run")
      ->check(CLI::IsMember({"auto", "gpu", "cpu"}))
      ->capture_default_str();
  auto* keys_flag = app.add_flag("--keys-only", keys_only, "Just sort random 32-bit keys, several times back to back");
  app.add_option("--picture", picture, "Save the picture to this PPM file")->excludes(keys_flag);
  app.add_option("--check-architecture", check_architecture, "On the CPU, also compile the kernel: 90 for sm_90a")
      ->check(CLI::Range(80, 200));
  app.add_flag("--json", json, "Print one JSON object");
  CLI11_PARSE(app, argc, argv);

  try {
    using everkernel::Device;
    everkernel::Runtime runtime({.device = device == "auto"  ? Device::automatic
                                           : device == "gpu" ? Device::gpu
                                                             : Device::cpu,
                                 .check_architecture = check_architecture});
    const Result result = keys_only ? sort_random_keys(runtime, count) : draw_frames(runtime, count, picture);
    if (json) {
      const nlohmann::json report{{"device", runtime.device().kind == Device::gpu ? "gpu" : "cpu"},
                                  {"device_name", runtime.device().name},
                                  {"count", count},
                                  {"items_sorted", result.items_sorted},
                                  {"sorted", result.sorted},
                                  {"median_us", result.median_us}};
      fmt::print("{}\n", report.dump());
    } else {
      fmt::print("{}: {} of {} {} {}, {:.1f} us per {}\n", runtime.device().name, result.items_sorted, count,
                 keys_only ? "keys" : "points in sight and", result.sorted ? "in order" : "NOT in order",
                 result.median_us, keys_only ? "sort" : "frame");
    }
    return result.sorted ? 0 : 1;
  } catch (const std::bad_alloc&) {
    fmt::print(stderr, "The host has too little memory for {} items. Try a smaller --count.\n", count);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  return 1;
}
