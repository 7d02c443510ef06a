// Explains an aborted launch from what its SMs last said.
#pragma once

#include <exception>
#include <functional>
#include <string>

#include "device/protocol/layout.hpp"

namespace everkernel::detail {

/// Gives the name of a task of a command.
using TaskNamer = std::function<std::string(std::uint32_t command, std::uint32_t task)>;

/// A Timeout, or a DeviceError if a task broke its contract or threw `exception`.
std::exception_ptr diagnose(const Health& health, const Launch& launch, const TaskNamer& name,
                            const std::string& exception);

}  // namespace everkernel::detail
