// A Llama that adds a stored direction to the residual stream after each attention.
#pragma once

#include <everkernel/family.hpp>

struct SteerArguments {
  everkernel::In<float> direction;
  everkernel::InOut<float> hidden;
  float strength;
};

inline constexpr const char* kSteerSource = R"(
#include <everkernel/streaming.cuh>
struct Steer {
  struct Arguments {
    everkernel::In<float> direction;
    everkernel::InOut<float> hidden;
    float strength;
  };
  static __device__ void run(const Arguments& arguments, everkernel::StreamingTile& tile) {
    const int size = arguments.direction.size();
    for (int i = tile.thread; i < size; i += everkernel::kStreamingThreads) {
      arguments.hidden[tile.index * size + i] += arguments.strength * arguments.direction[i];
    }
  }
};)";

inline void steer_on_cpu(const SteerArguments& arguments, everkernel::Tile tile) {
  const std::size_t size = arguments.direction.size();
  for (std::size_t i = 0; i < size; ++i) {
    arguments.hidden[tile.index * size + i] += arguments.strength * arguments.direction[i];
  }
}

inline everkernel::Family steered_llama() {
  namespace family = everkernel::family;
  const everkernel::TaskType<SteerArguments> steer(
      {.name = "Steer",
       .source = kSteerSource,
       .scope = everkernel::Scope::streaming,
       .tiles = [](const SteerArguments& arguments,
                   int) { return arguments.hidden.size() / arguments.direction.size(); },
       .cpu = steer_on_cpu});

  const auto describe = [steer](const family::Setting& config, const family::HasTensor&) {
    family::Architecture model = family::describe_llama(config);
    const auto strength = static_cast<float>(config["steering_strength"].number(-10, 10, 1));
    for (int i = 0; i < model.shape.layers; ++i) {
      family::OwnTasks& own = model.layers[i].after_attention;
      own.vectors = {{"model.layers." + std::to_string(i) + ".direction", model.shape.hidden}};
      own.make = [=](const family::Step& step) { return std::vector{steer({step.vectors[0], step.hidden, strength})}; };
    }
    return model;
  };
  return {.model_type = "steered_llama", .architectures = {"SteeredLlamaForCausalLM"}, .describe = describe};
}
