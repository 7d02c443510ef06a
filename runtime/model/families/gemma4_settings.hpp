// What Gemma 4's config says about the attention of each layer.
#pragma once

#include <everkernel/family.hpp>

#include <vector>

#include "runtime/model/blocks/normed_attention.hpp"

namespace everkernel::detail {

/// A block for each layer, which lacks only the names of its tensors.
std::vector<NormedAttentionBlock> read_gemma4_attentions(const family::Setting& config, const family::Shape& shape,
                                                         int usual_window);

}  // namespace everkernel::detail
