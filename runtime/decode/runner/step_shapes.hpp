// The sizes of step for which a Decoder has a Program.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/draft/cycle.hpp"
#include "runtime/decode/sizes.hpp"

namespace everkernel::detail {

/// The rows of the Programs, up to Sizes::chunk_rows.
inline constexpr std::array kStepWidths{1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192};
/// A Program that is at least as wide as the last of these comes with each number of logit rows, for steps in which
/// prompts take most rows. Every Program also comes with as many as it can have.
inline constexpr std::array kFewLogitRows{0, 8, 32};

struct StepShape {
  int rows;        ///< 0 if it only samples, from the logits of the step before.
  int logit_rows;  ///< If they are fewer than the rows, they are gathered. Else row i is logit row i.
  /// The only row has the token of logit row 0 of the step before, so its embedding need not wait for BeginStep.
  bool continues = false;
  /// Each row is of another sequence, and nothing is lost by not splitting a context among SMs.
  bool separate = false;
  /// Each row gets the bits that it has in a step of its own. A drafter's command has begun the step already.
  bool matched = false;
};

inline std::vector<int> step_widths(const Sizes& sizes) {
  std::vector<int> widths;
  for (const int width : kStepWidths) {
    if (widths.emplace_back(std::min(width, sizes.chunk_rows)) == sizes.chunk_rows) break;
  }
  return widths;
}

/// The quickest first.
inline std::vector<StepShape> step_shapes(const Sizes& sizes) {
  std::vector<StepShape> shapes{{0, sizes.logit_rows}, {1, 1, true}};
  if (sizes.drafter) shapes.push_back({.rows = kMatchedRows, .logit_rows = kMatchedRows, .matched = true});
  for (const int rows : step_widths(sizes)) {
    const int most = std::min(rows, sizes.logit_rows);
    if (rows > kFewLogitRows[1] && most == rows) shapes.push_back({.rows = rows, .logit_rows = rows, .separate = true});
    for (const int few : kFewLogitRows) {
      if (rows >= kFewLogitRows.back() && few < most) shapes.push_back({rows, few});
    }
    shapes.push_back({rows, most});
  }
  return shapes;
}

}  // namespace everkernel::detail
