// Attention that is linked to its neighbours in a Graph.
#pragma once

#include <everkernel/attention.hpp>

#include "kernels/links.hpp"

namespace everkernel::detail {

/// As `attention`. A row that is not used hands off zeros.
std::vector<Task> attention_tasks(const Attention& description, const Links& links);

}  // namespace everkernel::detail
