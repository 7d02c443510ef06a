#include "runtime/executor/task_names.hpp"

#include <algorithm>
#include <set>

#include "device/own_types.hpp"

namespace everkernel::detail {

void TaskNames::add(const TypeRecord& type) {
  tasks_.push_back({describe_task(tasks_.size(), type), type.definition.name, is_built_in(type)});
}

std::string TaskNames::operator[](std::size_t task) const {
  return task < tasks_.size() ? tasks_[task].text : "a task";
}

std::vector<std::uint32_t> TaskNames::suspects() const {
  const bool built_in = std::ranges::all_of(tasks_, &Entry::built_in);
  std::vector<std::uint32_t> suspects;
  std::set<std::string> types;
  for (std::uint32_t task = 0; task < tasks_.size(); ++task) {
    const Entry& entry = tasks_[task];
    if (entry.built_in == built_in && types.insert(entry.type).second) suspects.push_back(task);
  }
  return suspects;
}

}  // namespace everkernel::detail
