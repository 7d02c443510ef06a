// How a router weighs experts, for host and device code alike.
#pragma once

#include <everkernel/portable.hpp>

namespace everkernel {

inline constexpr int kMostExperts = 512;
/// For one row.
inline constexpr int kMostChoices = 16;

enum class RouterScore : std::uint8_t { softmax, sigmoid };

/// A chosen expert's gate is `scale` times its score, which is the softmax or the sigmoid of the row's logits.
struct Router {
  RouterScore score = RouterScore::softmax;
  bool normalizes = true;  ///< Divides by the sum of the chosen scores, plus `epsilon`.
  float epsilon = 0;
  float scale = 1;
};

}  // namespace everkernel
