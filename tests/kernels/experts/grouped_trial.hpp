// A seeded stack of experts, a product with it, and what that should give.
#pragma once

#include <everkernel/experts.hpp>

#include <cstdint>
#include <random>
#include <vector>

#include "tests/support/numeric.hpp"

namespace everkernel::test {

struct StackCase {
  int experts;
  int inputs;
  int outputs;
  bool gated = false;
  DataType type = DataType::bf16;
  Quantization quantization = Quantization::none;
  int group = 128;
  bool compressed = false;  ///< With outliers, so that some units have exceptions and records.
  float swiglu_limit = 0;
};

class TrialStack {
 public:
  TrialStack(Runtime runtime, const StackCase& given);

  /// One output, for an input each of whose numbers may be off by `error` of its size. `bias` is this expert's, or
  /// null.
  [[nodiscard]] Expected product(int expert, int output, const double* input, double error, const double* bias) const;

  [[nodiscard]] float swiglu_limit() const { return case_.gated ? case_.swiglu_limit : 0; }

  std::vector<PackedMatrix> matrices;

 private:
  StackCase case_;
  std::vector<Values> weights_;  // As they were packed.
  Buffer<std::uint8_t> memory_;
};

struct GroupedCase {
  int rows;
  int choices;
  bool input_per_choice = false;
  bool norm = false;
  bool bias = false;
  bool mixes = false;
  bool rounds_output = false;
  int live_rows = rows;
};

class GroupedTrial {
 public:
  /// Some of the choices are of none, the last expert is never chosen, and the first more often than the others.
  GroupedTrial(Runtime runtime, const TrialStack& stack, const GroupedCase& given);

  [[nodiscard]] GroupedGemm description() const;
  [[nodiscard]] std::vector<Task> tasks() const;
  Values output();
  [[nodiscard]] std::vector<Expected> expected() const;

 private:
  [[nodiscard]] Expected product(int pair, int output) const;

  const TrialStack& stack_;
  PackedMatrix matrix_;
  GroupedCase case_;
  int experts_;
  int outputs_;
  std::mt19937 engine_;
  std::vector<std::int32_t> chosen_;
  Values input_, gains_, bias_, gates_, residual_;
  Guarded input_buffer_, gains_buffer_, bias_buffer_, gates_buffer_, residual_buffer_, output_buffer_, groups_,
      temporary_;
  Buffer<std::int32_t> chosen_buffer_, live_buffer_;
};

}  // namespace everkernel::test
