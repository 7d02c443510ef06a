#include "runtime/executor/diagnosis.hpp"

#include <everkernel/error.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <vector>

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
                            const std::string& exception) {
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
  return std::make_exception_ptr(Timeout(message + " If a tile needs longer, raise RuntimeOptions::deadline."));
}

}  // namespace everkernel::detail
