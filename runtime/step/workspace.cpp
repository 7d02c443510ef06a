// A scratch keeps its counters between steps, so it must not move with a step's rows:
//
//   |<-- steps of up to kMaxRows rows -->|<------- wider steps ------->|
//   | scratches          | values        | scratches    | values       |
//
// The first scratches are sized for kMaxRows rows. The others are sized for the largest power of two that the whole
// workspace can serve, which every step works out alike from its size. All sizes are measured on trial steps of 1, 2,
// 4... rows, since a link may begin or end at any of them, and a block may build something else.
#include "runtime/step/workspace.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/step/arena.hpp"
#include "runtime/step/recording.hpp"

namespace everkernel::detail {
namespace {

// No attention needs more scratch for kMaxRows rows. With that much, the GEMM's has one place for all models.
constexpr AttentionShape kRoomiestShape{.heads = 1, .kv_heads = 1, .head_dim = 128};

void cover_scratch(StepSizes& sizes, const std::string& name, std::size_t bytes) {
  auto known = std::ranges::find(sizes.scratches, name, [](const auto& entry) { return entry.first; });
  if (known == sizes.scratches.end()) known = sizes.scratches.emplace(known, name, 0);
  known->second = std::max(known->second, bytes);
}

void cover_scratches(StepSizes& sizes, const StepSizes& other) {
  for (const auto& [name, bytes] : other.scratches) cover_scratch(sizes, name, bytes);
}

void cover_values(StepSizes& sizes, const StepSizes& other) { sizes.values = std::max(sizes.values, other.values); }

/// The values get all that is left.
Workspace divide_part(const StepSizes& sizes, Span<void> memory) {
  Arena arena(memory);
  Workspace parts;
  for (const auto& [name, bytes] : sizes.scratches) parts.scratches[name] = arena.take(bytes);
  parts.values = memory.slice(arena.used());
  return parts;
}

std::size_t part_bytes(const StepSizes& sizes) {
  Arena arena({});
  for (const auto& scratch : sizes.scratches) arena.take(scratch.second);
  return arena.used() + sizes.values;
}

/// With the values of the trials that have fewer than `rows` rows.
StepSizes narrow_part(const TrialSizes& trial, int rows) {
  StepSizes sizes{{{kAttentionScratch, attention_scratch_bytes(kRoomiestShape, kMaxRows)}, {kGemmScratch, 0}}};
  for (int tried = 1; tried <= kMaxRows; tried *= 2) {
    const StepSizes step = trial(tried);
    cover_scratches(sizes, step);
    if (tried < rows) cover_values(sizes, step);
  }
  return sizes;
}

}  // namespace

StepSizes measure_step(const Dataflow& flow) {
  StepSizes sizes{.values = allocate_values(flow).bytes};
  for (const StepNode& node : flow.nodes) {
    if (node.scratch.bytes > 0) cover_scratch(sizes, node.scratch.name, node.scratch.bytes);
  }
  return sizes;
}

void cover(StepSizes& sizes, const StepSizes& other) {
  cover_scratches(sizes, other);
  cover_values(sizes, other);
}

std::size_t workspace_bytes(const TrialSizes& trial, int rows) {
  StepSizes narrow = narrow_part(trial, rows);
  if (rows <= kMaxRows) {
    cover_values(narrow, trial(rows));
    return part_bytes(narrow);
  }
  StepSizes wide;
  for (int tried = 2 * kMaxRows; tried < 2 * rows; tried *= 2) {
    cover_scratches(wide, trial(tried));
    cover_values(wide, trial(std::min(tried, rows)));
  }
  return part_bytes(narrow) + part_bytes(wide);
}

Workspace divide_workspace(const TrialSizes& trial, const Dataflow& flow, int rows, Span<void> memory) {
  StepSizes sizes = narrow_part(trial, kMaxRows + 1);
  Workspace parts = divide_part(sizes, memory.slice(0, part_bytes(sizes)));
  if (rows > kMaxRows) {
    const Span<void> rest = memory.slice(part_bytes(sizes));
    sizes = {};
    for (int tried = 2 * kMaxRows; tried <= ForwardStep::kMostRows; tried *= 2) {
      // The scratches for `tried` rows, beside the values of half as many, are the least that any step between needs.
      const StepSizes wider = trial(tried);
      StepSizes next = sizes;
      cover_scratches(next, wider);
      if (part_bytes(next) > rest.bytes()) break;
      sizes = std::move(next);
      cover_values(sizes, wider);
    }
    parts = divide_part(sizes, rest);
  }

  const auto fits = [&](const StepNode& node) {
    return node.scratch.bytes <= parts.scratches[node.scratch.name].bytes();
  };
  if (!std::ranges::all_of(flow.nodes, fits) || allocate_values(flow).bytes > parts.values.bytes()) {
    throw InvalidArgument(
        fmt::format("The model's blocks need more memory for {} rows than for the next power of two.", rows));
  }
  return parts;
}

}  // namespace everkernel::detail
