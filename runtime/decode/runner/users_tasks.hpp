// UsersTasks: the tasks that a caller puts between some logits and their sampler.
#pragma once

#include <everkernel/decoder.hpp>

#include <cstddef>
#include <map>

namespace everkernel::detail {

class UsersTasks {
 public:
  using Hook = decltype(DecoderOptions::before_sampling);

  /// `name` is the option that `hook` is.
  UsersTasks(const char* name, const Hook& hook) : name_(name), hook_(hook) {}

  /// The hook is asked once for each number of rows, however many Graphs have it. Throws InvalidArgument.
  void add_to(Graph& graph, const StepLogits& step);

 private:
  const char* name_;
  const Hook& hook_;
  std::map<std::size_t, Graph> graphs_;
};

}  // namespace everkernel::detail
