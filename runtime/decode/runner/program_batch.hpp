// ProgramBatch: Graphs that are compiled together, so that the compiler runs once for all their task types.
#pragma once

#include <everkernel/runtime.hpp>

#include <cstddef>
#include <utility>
#include <vector>

namespace everkernel::detail {

class ProgramBatch {
 public:
  /// `program` must stay where it is until `compile` has filled it in.
  void add(Graph graph, Program& program) {
    graphs_.push_back(std::move(graph));
    programs_.push_back(&program);
  }

  void compile(Runtime runtime) const {
    const std::vector<Program> compiled = runtime.compile(graphs_);
    for (std::size_t i = 0; i < compiled.size(); ++i) *programs_[i] = compiled[i];
  }

 private:
  std::vector<Graph> graphs_;
  std::vector<Program*> programs_;
};

}  // namespace everkernel::detail
