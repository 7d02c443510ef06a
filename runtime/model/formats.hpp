// Decides how each of a model's matrices is packed.
#pragma once

#include "runtime/model/source.hpp"

namespace everkernel::detail {

/// Sets the model's type, the format of each declared matrix, and the rest of each MatrixSource from what is stored.
void choose_formats(ModelSource& source, const LoadOptions& options);

/// Leaves the layers of a small model plain, on a GPU on which they would take longer to unpack than to read.
void spare_small_layers(Config& config, const DeviceInfo& device);

}  // namespace everkernel::detail
