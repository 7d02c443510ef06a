// A Program as the host keeps it.
#pragma once

#include "runtime/executor/queue.hpp"
#include "runtime/graph/placement.hpp"

namespace everkernel::detail {

struct ProgramState {
  const Engine* engine;
  std::shared_ptr<const GraphState> graph;  // Only to recognise its TaskIds.
  Dependencies dependencies;
  std::vector<TaskShape> shapes;
  std::vector<Branch> branches;
  SharedTaskNames names;
  Placement placement{};
  /// How many blocks `placement` and `memory` are for, or 0 if they are of no use.
  int blocks = 0;
  std::shared_ptr<void> memory{};
  /// The queue's generation for which `memory` was last written.
  std::optional<std::uint64_t> generation{};
  /// The kernel for which `shapes` was last checked.
  std::uint64_t kernel_builds = 0;

  [[nodiscard]] std::size_t image_bytes() const;
  /// What `memory` should hold after `runs` runs.
  [[nodiscard]] std::vector<std::byte> image(std::uint32_t runs) const;
};

}  // namespace everkernel::detail
