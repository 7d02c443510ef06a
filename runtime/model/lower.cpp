#include "runtime/model/operations.hpp"

namespace everkernel::detail {
namespace {

std::vector<Task> tasks_of(const Gemm& description) { return gemm_tasks(description); }
std::vector<Task> tasks_of(const Attention& description) { return attention(description); }
std::vector<Task> tasks_of(const Norm& description) { return {norm(description)}; }
std::vector<Task> tasks_of(const Task& task) { return {task}; }

}  // namespace

std::vector<Task> lower(const std::vector<Operation>& operations) {
  std::vector<Task> tasks;
  for (const Operation& operation : operations) {
    const std::vector<Task> parts = std::visit([](const auto& given) { return tasks_of(given); }, operation);
    tasks.insert(tasks.end(), parts.begin(), parts.end());
  }
  return tasks;
}

}  // namespace everkernel::detail
