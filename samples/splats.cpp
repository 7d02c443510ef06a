// Renders a cloud of Gaussians in one submit: four short task types, a scan and a sort.
#include "splats.cuh"

#include <everkernel/primitives.hpp>
#include <everkernel/runtime.hpp>
#include <everkernel/sort.hpp>

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>

#include "support/median.hpp"
#include "support/names.hpp"
#include "support/splat_scene.hpp"

namespace {

constexpr const char* kSource =
#include "splats_math.cuh.txt"

#include "splats.cuh.txt"
    ;

struct Frame {
  std::vector<Splat> splats;
  std::vector<Colour> picture;
  std::uint64_t pairs;
  double median_us;
  double edit_us;
};

Frame render(everkernel::Runtime& runtime, const std::vector<Gaussian>& scene, const Camera& camera, int trials,
             bool times_edit) {
  const everkernel::TaskType<Project::Arguments> project({.name = "Project", .source = kSource, .cpu = Project::run});
  const everkernel::TaskType<ListPairs::Arguments> list(
      {.name = "ListPairs", .source = kSource, .cpu = ListPairs::run});
  const everkernel::TaskType<FindBounds::Arguments> find_bounds(
      {.name = "FindBounds", .source = kSource, .cpu = FindBounds::run});
  const everkernel::TypeDefinition<Blend::Arguments> blending{
      .name = "Blend", .source = kSource, .tiles = [](auto&, int) { return kPatches; }, .cpu = Blend::run};
  const everkernel::TaskType<Blend::Arguments> blend(blending);

  // The device counts the pairs in each frame. The host does so once, to see how much memory they take.
  std::size_t room = 0;
  for (const Gaussian& gaussian : scene) {
    Splat splat{};
    Footprint footprint{};
    ::project(gaussian, camera, splat, footprint);
    room += footprint.columns * footprint.rows;
  }
  room += room / 8 + kPatches;

  const auto gaussians = runtime.upload(scene);
  const auto splats = runtime.allocate<Splat>(scene.size());
  const auto footprints = runtime.allocate<Footprint>(scene.size());
  const auto areas = runtime.allocate<std::uint32_t>(scene.size());
  const auto first_pairs = runtime.allocate<std::uint64_t>(scene.size());
  const auto pairs = runtime.allocate<std::uint64_t>(1);
  const auto keys = runtime.allocate<std::uint64_t>(room);
  const auto owners = runtime.allocate<std::uint32_t>(room);
  const auto bounds = runtime.allocate<std::uint32_t>(kPatches + 1);
  const auto picture = runtime.allocate<Colour>(std::size_t{kWidth} * kHeight);
  const auto scratch = runtime.allocate<std::byte>(
      std::max(everkernel::kPrimitiveScratchBytes, everkernel::sort_scratch_bytes<std::uint64_t, std::uint32_t>(room)));

  everkernel::Graph graph;
  graph.add(project, {camera, gaussians, splats, footprints, areas});
  graph.add(everkernel::exclusive_scan(areas, first_pairs, scratch, {.total = pairs}));
  graph.add(list, {splats, footprints, first_pairs, keys, owners});
  graph.add(everkernel::sort_pairs(keys, owners, scratch, {.count = pairs, .end_bit = kKeyBits}));
  graph.add(find_bounds, {keys, pairs, bounds});
  graph.add(blend, {splats, owners, bounds, picture});

  const everkernel::Program program = runtime.compile(graph);
  const double time = median_us([&] { runtime.submit(program).wait(); }, trials);
  const auto edit = [&] {
    everkernel::TypeDefinition<Blend::Arguments> edited = blending;
    // No cache can have this source.
    edited.source += fmt::format("constexpr unsigned kEdit = {};\n", std::random_device()());
    runtime.replace_type(blend, edited);
    runtime.submit(program).wait();
  };
  const double edit_us = times_edit ? time_us(edit) : 0;
  return {runtime.download(splats), runtime.download(picture), runtime.download(pairs)[0], time, edit_us};
}

void save(const std::string& path, const std::vector<Colour>& picture) {
  std::ofstream file(path, std::ios::binary);
  file << "P6\n" << kWidth << ' ' << kHeight << "\n255\n";
  for (const Colour& colour : picture) file.write(reinterpret_cast<const char*>(&colour), 3);
  if (!file.flush()) throw std::runtime_error(fmt::format("Cannot write the picture to {}.", path));
}

}  // namespace

int main(int argc, char** argv) {
  int count = 20'000;
  int angle = 0;
  std::string device = "auto";
  std::string picture;
  int check_architecture = 0;
  bool times_edit = false;
  bool json = false;
  CLI::App app("Renders a cloud of Gaussians in one submit.");
  app.add_option("--count", count, "How many Gaussians")->check(CLI::Range(0, 1 << 26))->capture_default_str();
  app.add_option("--angle", angle, "Where the camera stands on its circle, in degrees")->capture_default_str();
  app.add_option("--device", device, "Where to run")->check(CLI::IsMember(kDevices))->capture_default_str();
  app.add_option("--picture", picture, "Save the picture to this PPM file");
  app.add_option("--check-architecture", check_architecture, "On the CPU, also compile the kernel: 90 for sm_90a")
      ->check(CLI::Range(80, 200));
  app.add_flag("--time-edit", times_edit, "Also time an edit of one type, up to the next frame");
  app.add_flag("--json", json, "Print one JSON object");
  CLI11_PARSE(app, argc, argv);

  try {
    using everkernel::Device;
    everkernel::Runtime runtime({.device = kDevices.at(device), .check_architecture = check_architecture});
    const bool on_gpu = runtime.device().kind == Device::gpu;
    const Frame frame = render(runtime, make_scene(count), circling(angle), on_gpu ? kFrameTrials : 1, times_edit);
    if (!picture.empty()) save(picture, frame.picture);
    const bool right = is_picture_of(frame.picture, frame.splats);
    if (json) {
      nlohmann::json report{{"device", on_gpu ? "gpu" : "cpu"},
                            {"device_name", runtime.device().name},
                            {"count", count},
                            {"pairs", frame.pairs},
                            {"right", right},
                            {"median_us", frame.median_us}};
      if (times_edit) report["edit_us"] = frame.edit_us;
      fmt::print("{}\n", report.dump());
    } else {
      fmt::print("{}: {} Gaussians in {} pairs of a splat and a patch, {:.1f} us per frame.\n", runtime.device().name,
                 count, frame.pairs, frame.median_us);
      if (times_edit) fmt::print("{:.2f} s from an edit to the next frame.\n", frame.edit_us / 1e6);
    }
    if (right) return 0;
    fmt::print(stderr, "The picture differs from a direct blend of all splats.\n");
  } catch (const std::bad_alloc&) {
    fmt::print(stderr, "The host has too little memory for {} Gaussians. Try a smaller --count.\n", count);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  return 1;
}
