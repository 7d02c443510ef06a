// How steps of all widths share one workspace.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/step/dataflow.hpp"

namespace everkernel::detail {

/// The memory that a step needs, or the most that any of several does.
struct StepSizes {
  std::vector<std::pair<std::string, std::size_t>> scratches{};  ///< In the order of their first use.
  std::size_t values = 0;
};

/// For a linked flow.
StepSizes measure_step(const Dataflow& flow);

/// Makes `sizes` enough for `other` too.
void cover(StepSizes& sizes, const StepSizes& other);

/// Of the step that needs most memory among those of this many rows.
using TrialSizes = std::function<StepSizes(int rows)>;

struct Workspace {
  Scratches scratches;
  Span<void> values;
};

/// Enough for steps of up to `rows` rows.
std::size_t workspace_bytes(const TrialSizes& trial, int rows);

/// The parts for a step of `rows` rows. `memory` has at least workspace_bytes. Throws InvalidArgument if `flow` needs
/// more than the trials did.
Workspace divide_workspace(const TrialSizes& trial, const Dataflow& flow, int rows, Span<void> memory);

}  // namespace everkernel::detail
