// A gated DeltaNet layer, which stands in the place of attention and keeps a state of fixed size.
#pragma once

#include <everkernel/family.hpp>

#include <string>

#include "kernels/delta/arguments.hpp"

namespace everkernel::detail {

/// hidden += output(delta_rule(input(norm(hidden)), rates(norm(hidden))))
struct GatedDeltaBlock {
  family::Norm norm{};
  std::string module{};  ///< With its dot. Its tensors have Qwen3.5's names.
  DeltaShape shape{};

  family::Build operator()(family::Declarations& declare) const;
};

}  // namespace everkernel::detail
