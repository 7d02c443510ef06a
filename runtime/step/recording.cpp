#include "runtime/step/recording.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

template <class T>
const T& at_handle(const char* kind, const std::vector<T>& declared, int index) {
  if (index < 0 || index >= std::ssize(declared)) {
    throw InvalidArgument(fmt::format("A block uses a {} that this model's Declarations did not return.", kind));
  }
  return declared[index];
}

const char* type_name(DataType type) {
  if (type == DataType::fp32) return "fp32";
  return type == DataType::bf16 ? "bf16" : "fp16";
}

}  // namespace

AttentionShape attention_shape(const family::PagedKv& kv, int heads, DataType type, const CacheFormat& format) {
  return {heads, kv.kv_heads, kv.head_dim, type, format.page_tokens, format.type};
}

Recording::Recording(const Inventory& inventory, const Weights& weights, const ForwardStep& step, const ModelInfo& info,
                     float norm_epsilon, const DraftingRole& role)
    : inventory_(inventory),
      weights_(weights),
      step_(step),
      role_(role),
      type_(info.type),
      state_bytes_(info.state_bytes),
      norm_epsilon_(norm_epsilon) {
  new_value(step.rows, info.hidden, DataType::fp32, step.hidden);
}

family::Value Recording::input() const { return {0, flow_.values.front().width}; }

const DeclaredMatrix& Recording::declared(family::Matrix matrix) const {
  const DeclaredMatrix& found = at_handle("Matrix", inventory_.matrices, matrix.index);
  require_range("Matrix::member", matrix.member, 0, found.members - 1);
  return found;
}

const family::PagedKv& Recording::declared(family::Pages pages) const {
  return at_handle("Pages", inventory_.pages, pages.index);
}

std::size_t Recording::declared(family::State state) const {
  return at_handle("State", inventory_.states, state.index);
}

const PlacedMatrix& Recording::placed(family::Matrix matrix) const {
  static_cast<void>(declared(matrix));  // It checks the handle.
  return weights_.matrices[matrix.index];
}

Span<const float> Recording::placed(family::Vector vector) const {
  return vector ? at_handle("Vector", weights_.vectors, vector.index) : Span<float>();
}

// A cache is [layer][page].
LayerCache Recording::placed(family::Pages pages) const {
  const auto is_apart = [&](const family::PagedKv& kv) { return kv.window > 0 && !step_.window_cache.empty(); };
  const auto bytes_of = [&](const family::PagedKv& kv) {
    return page_bytes(attention_shape(kv, kv.kv_heads, type_, step_.cache_format));
  };
  const bool apart = is_apart(declared(pages));
  std::size_t before = 0;
  std::size_t all = 0;
  for (int index = 0; index < std::ssize(inventory_.pages); ++index) {
    if (index == pages.index) before = all;
    if (is_apart(inventory_.pages[index]) == apart) all += bytes_of(inventory_.pages[index]);
  }
  const Span<void> cache = apart ? step_.window_cache : step_.cache;
  const std::size_t count = cache.bytes() / all;
  return {cache.slice(count * before, count * bytes_of(declared(pages))),
          apart ? step_.window_page_table : step_.page_table};
}

// The states are [block][state].
Span<void> Recording::placed(family::State state) const {
  const std::size_t bytes = declared(state);
  std::size_t before = 0;
  for (int index = 0; index < state.index; ++index) before += padded_state_bytes(inventory_.states[index]);
  const std::size_t count = step_.states.bytes() / state_bytes_;
  return step_.states.slice(count * before, count * bytes);
}

Span<std::uint64_t> Recording::placed(family::Tally tally) const {
  at_handle("Tally", inventory_.tallies, tally.index);
  return weights_.tallies.slice(kTallyWords * tally.index, kTallyWords);
}

bool Recording::has_own_format(family::Matrix matrix) const {
  const MatrixFormat own = declared(matrix).format;
  return std::ranges::none_of(inventory_.matrices, [own](const DeclaredMatrix& other) {
    return other.role == MatrixRole::projection && other.format.quantization == own.quantization &&
           other.format.compress == own.compress;
  });
}

void Recording::check(std::string_view what, family::Value value, std::optional<int> width,
                      std::optional<DataType> type) const {
  const bool exists = value.index >= 0 && value.index < std::ssize(flow_.values);
  const FlowValue* known = exists ? &flow_.values[value.index] : nullptr;
  if (known == nullptr || known->width != value.width || known->type != value.type ||
      (value.index > 0 && known->writer < 0)) {
    throw InvalidArgument(fmt::format("{} is no Value of this step.", what));
  }
  if (value.width != width.value_or(value.width) || value.type != type.value_or(value.type)) {
    throw InvalidArgument(fmt::format("{} has {} columns of {}, but needs {} of {}.", what, value.width,
                                      type_name(value.type), width.value_or(value.width),
                                      type_name(type.value_or(value.type))));
  }
}

family::Value Recording::new_value(int rows, int width, DataType type, std::optional<Span<void>> given) {
  require_range("The width of a Value", width, 1, 1 << 24);
  require_range("The type of a Value", static_cast<int>(type), 0, static_cast<int>(DataType::fp32));
  flow_.values.push_back({rows, width, type, given});
  return {static_cast<int>(flow_.values.size()) - 1, width, type};
}

void Recording::add(StepNode node) {
  const auto index = static_cast<int>(flow_.nodes.size());
  if (flow_.nodes.size() == Graph::kMaxTasks) {
    throw InvalidArgument(fmt::format("A step has at most {} operations.", Graph::kMaxTasks));
  }
  for (int input = 0; input < std::ssize(node.inputs); ++input) {
    flow_.values[node.inputs[input].value].uses.push_back({index, input});
  }
  for (const NodeOutput& output : node.outputs) flow_.values[output.value].writer = index;
  flow_.nodes.push_back(std::move(node));
}

void Recording::keep(const std::string& name, family::Value value) {
  check("The value to keep", value);
  kept_[name] = value;
}

family::Value Recording::kept(const std::string& name) const {
  const auto found = kept_.find(name);
  if (found == kept_.end()) throw InvalidArgument(fmt::format("No earlier block has kept a value as \"{}\".", name));
  return found->second;
}

Dataflow Recording::finish(family::Value result) && {
  flow_.result = result.index;
  link_values(flow_);
  return std::move(flow_);
}

}  // namespace everkernel::detail
