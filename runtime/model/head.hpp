// A model's head without its blocks.
#pragma once

#include <everkernel/model.hpp>

namespace everkernel::detail {

/// Adds what Model::forward does after the blocks, for the `hidden` that such a step has left. It reads only the fields
/// about rows, outputs and the workspace, and does not check them.
void add_head(const Model& model, Graph& graph, const ForwardStep& step);

}  // namespace everkernel::detail
