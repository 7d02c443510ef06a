// residual + sigmoid(logit) * values, with one logit for each row. It is written with the public headers alone.
#pragma once

#include <everkernel/step_builder.hpp>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace everkernel::family {

struct SigmoidGateArguments {
  Handed<float> residual;
  Handed<float> logits;
  Handed<float> values;
  In<AttentionRow> sequences;
  Out<float> output;
  int width;
  bool hands_off;
};

inline constexpr const char* kSigmoidGateSource = R"(
#include <everkernel/attention_row.hpp>
#include <everkernel/hand_off.cuh>
using namespace everkernel;

struct SigmoidGate {
  struct Arguments {
    Handed<float> residual;
    Handed<float> logits;
    Handed<float> values;
    In<AttentionRow> sequences;
    Out<float> output;
    int width;
    bool hands_off;
  };

  static __device__ float one_of(const Handed<float>& from, int index, StreamingTile& tile) {
    float value[1];
    receive(value, from, {index}, tile);
    return value[0];
  }

  static __device__ void run(const Arguments& on, StreamingTile& tile) {
    const int items = on.sequences.size() * on.width;
#pragma unroll 1
    for (int item = tile.index * kStreamingThreads + tile.thread; item < items; item += tile.count * kStreamingThreads) {
      const int row = item / on.width;
      float result = 0;
      if (on.sequences[row].position >= 0) {
        const float residual = one_of(on.residual, item, tile);
        const float gate = __fdividef(1, 1 + expf(-one_of(on.logits, row, tile)));
        result = residual + gate * one_of(on.values, item, tile);
      }
      send(&on.output[item], result, on.hands_off);
    }
  }
};)";

inline void sigmoid_gate_on_cpu(const SigmoidGateArguments& on, Tile tile) {
  const auto [begin, end] = tile.share(on.sequences.size() * on.width);
  for (std::size_t item = begin; item < end; ++item) {
    const std::size_t row = item / on.width;
    const bool is_used = on.sequences[row].position >= 0;
    on.output[item] = is_used ? on.residual[item] + on.values[item] / (1 + std::exp(-on.logits[row])) : 0;
  }
}

inline Value add_gated(StepBuilder& step, Value residual, Value logits, Value values) {
  const auto tasks = [width = residual.width](const Operands& on) {
    const auto tiles = [](const SigmoidGateArguments& given, int sms) {
      return std::min<std::size_t>(sms, (given.output.size() + kStreamingThreads - 1) / kStreamingThreads);
    };
    const TaskType<SigmoidGateArguments> gate({.name = "SigmoidGate",
                                               .source = kSigmoidGateSource,
                                               .scope = Scope::streaming,
                                               .tiles = tiles,
                                               .cpu = sigmoid_gate_on_cpu,
                                               .identity = "SigmoidGate"});
    return std::vector{gate({on.inputs[0].handed<float>(), on.inputs[1].handed<float>(), on.inputs[2].handed<float>(),
                             on.sequences, on.outputs[0].as<float>(), width, on.outputs[0].polled})};
  };
  return step.add({.inputs = {{residual, true}, {logits, true}, {values, true}},
                   .outputs = {{.width = residual.width, .can_hand_off = true}},
                   .tasks = tasks})[0];
}

}  // namespace everkernel::family
