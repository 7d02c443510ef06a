// How errors name the tasks of a command.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/graph/dependencies.hpp"

namespace everkernel::detail {

class TaskNames {
 public:
  /// Adds the command's next task.
  void add(const TypeRecord& type);

  /// As "task 3 (Cull)".
  [[nodiscard]] std::string operator[](std::size_t task) const;

  /// The first task of each of the user's types, or, if there is none, of each of the library's.
  [[nodiscard]] std::vector<std::uint32_t> suspects() const;

 private:
  struct Entry {
    std::string text;
    std::string type;
    bool built_in;
  };
  std::vector<Entry> tasks_;
};

using SharedTaskNames = std::shared_ptr<const TaskNames>;

}  // namespace everkernel::detail
