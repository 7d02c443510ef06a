#pragma once

#include <everkernel/view.hpp>

namespace everkernel::detail {

/// One tile per row.
struct NormArguments {
  In<float> input;
  In<float> gains;
  Out<float> output;
  In<std::int32_t> live_rows;
  float epsilon;

  EVERKERNEL_PORTABLE bool is_live(std::uint32_t row) const {
    return live_rows.empty() || static_cast<std::int32_t>(row) < live_rows[0];
  }
};

}  // namespace everkernel::detail
