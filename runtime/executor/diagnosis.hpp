// Explains a launch that went wrong from what its SMs last said.
#pragma once

#include <exception>
#include <functional>
#include <span>
#include <string>

#include "device/protocol/layout.hpp"
#include "runtime/executor/task_names.hpp"

namespace everkernel::detail {

/// Gives the name of a task of a command.
using TaskNamer = std::function<std::string(std::uint32_t command, std::uint32_t task)>;
/// Gives the name of the view at an offset in a variant's arguments.
using ViewNamer = std::function<std::string(std::uint16_t variant, std::size_t offset)>;

/// For an aborted launch: a Timeout, or a DeviceError if a task broke its contract or threw `exception`.
/// `ended` is whether the kernel has exited since.
std::exception_ptr diagnose(const Health& health, const Launch& launch, const TaskNamer& name,
                            const ViewNamer& name_view, const std::string& exception, bool ended);

/// For a fault that took the context, and the device's memory with it, while `command` was the oldest unfinished one.
/// `inside` is the HostQueue's.
std::exception_ptr diagnose_loss(const std::string& drivers_words, std::uint32_t command, const TaskNames& names,
                                 std::span<const std::uint64_t> inside);

/// What an exception says, of whatever type it is.
std::string error_text(const std::exception_ptr& error);

}  // namespace everkernel::detail
