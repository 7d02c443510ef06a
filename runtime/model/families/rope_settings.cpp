// transformers 4 has rope_scaling beside rope_theta, and 5 has everything in rope_parameters.
#include <everkernel/family.hpp>

#include <fmt/core.h>

#include <cmath>
#include <optional>

#include "runtime/model/families/families.hpp"
#include "runtime/model/families/rope.hpp"

namespace everkernel {
namespace family {
namespace {

using detail::RopeScaling;
using detail::RopeSettings;

void read_turns(const Setting& slow, const Setting& fast, std::optional<double> slow_default,
                std::optional<double> fast_default, RopeSettings& rope) {
  rope.slow_turns = slow.number(1e-6, 1e9, slow_default);
  rope.fast_turns = fast.number(1e-6, 1e9, fast_default);
  if (rope.fast_turns < rope.slow_turns) fast.refuse(fmt::format("must be at least {:g}.", rope.slow_turns));
}

double read_yarn_gain(const Setting& parameters, double factor) {
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double above = parameters["mscale"].number(0, 100, 0);
  const double below = parameters["mscale_all_dim"].number(0, 100, 0);
  return parameters["attention_factor"].number(0.01, 100, above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
}

Setting type_in(const Setting& parameters) {
  return parameters[!parameters["rope_type"] && parameters["type"] ? "type" : "rope_type"];
}

RopeSettings read_scaling(const Setting& parameters, const Setting& original_context, int context) {
  RopeSettings rope;
  const Setting type = type_in(parameters);
  const std::string kind = type.text("default");
  // Dynamic scaling sets in only beyond the context.
  if (kind == "default" || kind == "dynamic") return rope;

  rope.original_context = original_context.integer(1, kLargestShape.context, context);
  if (kind == "linear") {
    rope.scaling = RopeScaling::linear;
    rope.factor = parameters["factor"].number(1e-3, 1e9);
  } else if (kind == "llama3") {
    rope.scaling = RopeScaling::llama3;
    rope.factor = parameters["factor"].number(1e-3, 1e9);
    read_turns(parameters["low_freq_factor"], parameters["high_freq_factor"], {}, {}, rope);
  } else if (kind == "yarn") {
    rope.scaling = RopeScaling::yarn;
    rope.factor = parameters["factor"].number(1e-3, 1e9, context / rope.original_context);
    read_turns(parameters["beta_slow"], parameters["beta_fast"], 1, 32, rope);
    rope.whole_pairs = parameters["truncate"].flag(true);
    rope.gain = read_yarn_gain(parameters, rope.factor);
  } else {
    type.refuse("only default, dynamic, linear, llama3 and yarn RoPE are supported in this family.");
  }
  return rope;
}

// Settings for all layers alike would be overlooked, and every layer would get the default kind.
void require_layer_types(const Setting& parameters) {
  for (const std::string& key : parameters.keys()) {
    if (key == "full_attention" || key == "sliding_attention") continue;
    parameters.refuse("this family needs them under full_attention and sliding_attention.");
  }
}

int read_turning_elements(const Setting& part, int head_dim, double usual_part) {
  const auto turning = static_cast<int>(head_dim * part.number(0, 1, usual_part));
  if (turning == 0 || turning % 2 != 0) part.refuse("must leave an even number of each head's elements, and not none.");
  return turning;
}

/// Without a `usual_part`, whole heads turn.
Rope read_any_rope(const Setting& config, const Shape& shape, const std::string& layer_type, double theta,
                   std::optional<double> usual_part) {
  const bool by_layer_type = !layer_type.empty();
  const Setting scaling = config["rope_scaling"], all = config["rope_parameters"];
  if (by_layer_type && all) require_layer_types(all);
  const Setting new_style = by_layer_type ? all[layer_type] : all;
  const bool old_style = scaling && !scaling.keys().empty() && layer_type != "sliding_attention";
  const Setting& parameters = old_style ? scaling : new_style;
  if (parameters["full_attention"]) parameters.refuse("RoPE settings for each kind of layer are not supported here.");

  // As in transformers' Llama, only the scaled kinds read it.
  const Setting part = (parameters["partial_rotary_factor"] ? parameters : config)["partial_rotary_factor"];
  if (!usual_part && type_in(parameters).text("default") != "default" && part.number(0, 1, 1) != 1)
    part.refuse("only RoPE over the whole head is supported.");

  const std::string original = "original_max_position_embeddings";
  RopeSettings rope =
      read_scaling(parameters, (config[original] && !by_layer_type ? config : parameters)[original], shape.context);
  // A user who adds rope_scaling to a new file means to keep its theta.
  const Setting& outer = config["rope_theta"] && !by_layer_type ? config : new_style;
  rope.theta = (parameters["rope_theta"] ? parameters : outer)["rope_theta"].number(2, 1e30, theta);
  const int turning = usual_part ? read_turning_elements(part, shape.head_dim, *usual_part) : shape.head_dim;
  return {detail::rope_frequencies(rope, turning), rope.gain};
}

}  // namespace

Rope read_rope(const Setting& config, const Shape& shape, const std::string& layer_type, double theta) {
  return read_any_rope(config, shape, layer_type, theta, std::nullopt);
}

}  // namespace family

family::Rope detail::read_partial_rope(const family::Setting& config, const family::Shape& shape, double usual_part) {
  return family::read_any_rope(config, shape, "", 10000, usual_part);
}

}  // namespace everkernel
