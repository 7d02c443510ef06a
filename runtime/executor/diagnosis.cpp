#include "runtime/executor/diagnosis.hpp"

#include <everkernel/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <vector>

#include "device/protocol/atomics.hpp"

namespace everkernel::detail {
namespace {

struct Witness {
  std::uint32_t sm;
  Status status;
};

bool is_fault(Stall stall) { return stall >= Stall::bad_copy; }

std::string testimony(const Witness& witness, const TaskNamer& name, const std::string& exception) {
  const Status& status = witness.status;
  const std::string what = [&]() -> std::string {
    switch (status.stall) {
      case Stall::task: return "waited for " + name(status.command, status.other_task);
      case Stall::round: return "waited for the other SMs to end the command or run before";
      case Stall::gate: return "waited for the other SMs to enter with it";
      case Stall::loader: return "waited for the loader";
      case Stall::stage: return "waited for a stage that `load` did not commit";
      case Stall::free_stage: return "waited to load a stage that `run` did not make room for";
      case Stall::peers: return "waited in `wait_until`";
      case Stall::bad_copy: return "asked for a copy that is not aligned to 16 bytes or overfills its stage";
      case Stall::unread_stages: return "acquired fewer stages than `load` committed, or more";
      case Stall::exception: return "threw: " + exception;
      default: return "is still running";
    }
  }();
  return fmt::format("On SM {}, {} {}.", witness.sm, name(status.command, status.task), what);
}

}  // namespace

std::exception_ptr diagnose(const Health& health, const Launch& launch, const TaskNamer& name,
                            const ViewNamer& name_view, const std::string& exception, bool ended) {
  if (const StrayIndex& stray = health.stray; stray.status != 0) {
    const Status status = Status::from(stray.status);
    // An index that was computed below zero is easier to recognise so.
    return std::make_exception_ptr(DeviceError(
        fmt::format("Index {} is out of range in {}: {} has {} elements. The unfinished commands have failed.",
                    static_cast<std::int64_t>(stray.index), name(status.command, status.task),
                    name_view(static_cast<std::uint16_t>(stray.variant), stray.offset), stray.size)));
  }
  std::vector<Witness> witnesses;
  for (std::uint32_t sm = 0; sm < launch.sms; ++sm) {
    for (const std::uint64_t word : {health.compute[sm], health.loader[sm]}) {
      if (Status::from(word).stall != Stall::none) witnesses.push_back({sm, Status::from(word)});
    }
  }
  // The cause is upstream of its effects.
  std::ranges::stable_sort(witnesses, [](const Witness& a, const Witness& b) {
    if (a.status.command != b.status.command) return reached(b.status.command, a.status.command);
    return a.status.task < b.status.task;
  });

  const auto fault = std::ranges::find_if(witnesses, [](const Witness& each) { return is_fault(each.status.stall); });
  if (fault != witnesses.end()) return std::make_exception_ptr(DeviceError(testimony(*fault, name, exception)));
  if (!exception.empty()) return std::make_exception_ptr(DeviceError(exception));

  std::string message = fmt::format("No tile ended for {:g} s.", static_cast<double>(launch.deadline_ns) / 1e9);
  std::vector<Stall> told;
  for (const Witness& witness : witnesses) {
    if (told.size() == 3 || std::ranges::count(told, witness.status.stall) > 0) continue;
    told.push_back(witness.status.stall);
    message += ' ' + testimony(witness, name, exception);
  }
  message += " If a tile needs longer, raise RuntimeOptions::deadline. The unfinished commands have failed. ";
  message +=
      ended ? "The Runtime takes new ones."
            : "The Runtime takes new ones when the task has returned; nothing but the end of the process can stop it.";
  return std::make_exception_ptr(Timeout(message));
}

std::exception_ptr diagnose_loss(const std::string& drivers_words, std::uint32_t command, const TaskNames& names,
                                 std::span<const std::uint64_t> inside) {
  constexpr std::size_t kMostNamed = 8;
  std::map<std::uint32_t, std::size_t> first_sm_inside;
  for (std::size_t sm = 0; sm < inside.size(); ++sm) {
    const Status status = Status::from(load_relaxed<kSystem>(inside[sm]));
    if (status.stall == Stall::running && status.command == command) first_sm_inside.try_emplace(status.task, sm);
  }
  std::vector<std::string> suspects;
  suspects.reserve(first_sm_inside.size());
  for (const auto& [task, sm] : first_sm_inside) suspects.push_back(fmt::format("{} on SM {}", names[task], sm));
  const char* when = suspects.empty() ? "in a command with" : "during";
  if (suspects.empty()) {
    for (const std::uint32_t task : names.suspects()) suspects.push_back(names[task]);
  }
  if (suspects.size() > kMostNamed) {
    suspects.resize(kMostNamed);
    suspects.emplace_back("others");
  }
  if (suspects.empty()) suspects.emplace_back("no task");
  return std::make_exception_ptr(DeviceError(fmt::format(
      "The GPU faulted {} {}. {} A task that reaches outside its buffers causes this, and so can other CUDA code in "
      "this process. All that was in device memory is lost, and only a new process can use the GPU again.",
      when, fmt::join(suspects, ", "), drivers_words)));
}

std::string error_text(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  } catch (...) {
    return "A callback threw something that is no std::exception.";
  }
  return {};
}

}  // namespace everkernel::detail
