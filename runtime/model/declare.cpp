// Turns an Architecture into the inventory of its tensors and states.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "kernels/built_in.hpp"
#include "runtime/model/config.hpp"

namespace everkernel::detail {
namespace {

void check_architecture(const family::Architecture& model) {
  using family::Shape;
  const Shape& shape = model.shape;
  for (const auto& [name, size] : {std::pair("hidden", &Shape::hidden),
                                   {"layers", &Shape::layers},
                                   {"heads", &Shape::heads},
                                   {"kv_heads", &Shape::kv_heads},
                                   {"head_dim", &Shape::head_dim},
                                   {"ffn", &Shape::ffn},
                                   {"vocabulary", &Shape::vocabulary},
                                   {"context", &Shape::context}}) {
    require_range(fmt::format("Shape::{}", name), shape.*size, 1, family::kLargestShape.*size);
  }
  require_rule(shape.hidden % 8 == 0 && shape.ffn % 8 == 0, "Shape::hidden and Shape::ffn must be multiples of 8.");
  require_rule(shape.heads % shape.kv_heads == 0, "Shape::kv_heads must divide Shape::heads.");
  require_rule(shape.head_dim % 2 == 0 && shape.heads * shape.head_dim % 8 == 0,
               "Shape::head_dim must be even, and all heads together a multiple of 8.");
  require_rule(!model.blocks.empty(), "Architecture::blocks is empty.");
  require_rule(std::isfinite(model.norm_epsilon) && model.norm_epsilon >= 0,
               "Architecture::norm_epsilon must be finite and 0 or more.");
  require_rule(std::isfinite(model.embedding_scale), "Architecture::embedding_scale must be finite.");
  require_rule(std::isfinite(model.logit_scale), "Architecture::logit_scale must be finite.");
  require_rule(std::isfinite(model.logit_cap) && model.logit_cap >= 0,
               "Architecture::logit_cap must be finite and 0 or more.");
}

family::Matrix declare_table(Config& config, const std::string& module, int rows, MatrixRole role) {
  const family::Shape& shape = config.architecture.shape;
  const family::Matrix table = family::Declarations(shape, config.inventory).matrix({{module}}, {{rows}, shape.hidden});
  config.inventory.matrices[table.index].role = role;
  return table;
}

void declare_parts(Config& config) {
  const family::Architecture& model = config.architecture;
  const auto is_own = [&](const std::string& module) { return !config.drafting || !module.empty(); };
  if (is_own(model.embeddings)) {
    config.embeddings = declare_table(config, model.embeddings, model.shape.vocabulary, MatrixRole::embeddings);
  }
  if (!model.positions.empty()) {
    config.positions = declare_table(config, model.positions, model.shape.context, MatrixRole::table);
  }
  family::Declarations declarations(model.shape, config.inventory);
  for (const family::Block& block : model.blocks) {
    require_rule(static_cast<bool>(block), "One of Architecture::blocks is empty.");
    config.builds.push_back(block(declarations));
    require_rule(static_cast<bool>(config.builds.back()), "A block returns no function that builds it.");
  }
  config.final_norm = declarations.norm(model.final_norm, model.shape.hidden);
  config.head = config.embeddings;
  require_rule(!model.tied || is_own(model.embeddings), "A drafter cannot tie its head to the target's embeddings.");
  if (!model.tied && is_own(model.head)) untie_head(config);
}

std::string root_of(const std::string& module) { return module.substr(0, module.find('.')) + '.'; }

}  // namespace

void declare_model(Config& config) {
  try {
    check_architecture(config.architecture);
    declare_parts(config);
  } catch (const InvalidArgument& error) {
    blame_family(config, error);
  }
  const family::Shape& shape = config.architecture.shape;
  config.info = {.hidden = shape.hidden,
                 .layers = shape.layers,
                 .heads = shape.heads,
                 .kv_heads = shape.kv_heads,
                 .head_dim = shape.head_dim,
                 .ffn = shape.ffn,
                 .vocabulary = shape.vocabulary,
                 .context = shape.context};
  for (const family::PagedKv& kv : config.inventory.pages) config.info.windows.push_back(kv.window);
  for (const std::size_t bytes : config.inventory.states) config.info.state_bytes += padded_state_bytes(bytes);
}

void untie_head(Config& config) {
  family::Architecture& model = config.architecture;
  model.tied = false;
  config.head = declare_table(config, model.head, model.shape.vocabulary, MatrixRole::head);
}

void blame_family(const Config& config, const InvalidArgument& error) {
  throw InvalidArgument(
      fmt::format("The family {} describes a model that cannot run. {}", config.model_type, error.what()));
}

bool belongs_to_model(const Config& config, std::string_view tensor) {
  const family::Architecture& model = config.architecture;
  const auto has_part = [&](const std::string& part) { return tensor.find(part) != std::string_view::npos; };
  const auto lies_beside = [&](const std::string& module) { return tensor.starts_with(root_of(module)); };
  const auto lies_beside_matrix = [&](const DeclaredMatrix& matrix) { return lies_beside(matrix.parts.front().name); };
  return std::ranges::none_of(model.ignored_tensors, has_part) &&
         (lies_beside(model.final_norm.module) || lies_beside(model.head) ||
          std::ranges::any_of(config.inventory.matrices, lies_beside_matrix));
}

}  // namespace everkernel::detail
