// Turns a step's operations into tasks, and lets neighbours pass their values in the quickest way that both know.
#include <algorithm>

#include "kernels/attention/attention_tasks.hpp"
#include "kernels/clear/clear.hpp"
#include "kernels/gemm/links.hpp"
#include "runtime/model/arena.hpp"
#include "runtime/model/operations.hpp"

namespace everkernel::detail {
namespace {

struct Step {
  Operation operation;
  Links links{};

  Gemm* gemm() { return std::get_if<Gemm>(&operation); }
  Attention* attention() { return std::get_if<Attention>(&operation); }
};

bool is_same(Span<const void> a, Span<const void> b) { return !a.empty() && !b.empty() && a.data() == b.data(); }

/// Null for an operation that can neither poll nor hand off. Attention knows its rows by their positions, so a GEMM
/// that leaves rows out hands off what is awaited only if these agree, as ForwardStep demands.
Span<void>* output_of(Step& step) {
  if (Gemm* gemm = step.gemm()) return &gemm->output.data;
  return step.attention() != nullptr ? &step.attention()->output : nullptr;
}

std::size_t output_bytes(Step& step) {
  if (const Gemm* gemm = step.gemm()) return size_of(gemm->output.type) * gemm->rows * outputs_of(gemm->weights);
  const AttentionShape& shape = step.attention()->shape;
  return size_of(shape.type) * step.attention()->rows * shape.heads * shape.head_dim;
}

/// For a step that cannot poll.
bool may_read(const Step& step, Span<const void> value, Span<const void> hidden) {
  const Norm* norm = std::get_if<Norm>(&step.operation);
  return norm != nullptr ? is_same(norm->input.data, value) || is_same(norm->output.data, value)
                         : is_same(value, hidden);
}

/// Calls `visit(span, polls)` for each use of `value` by a step that can poll.
template <class Visit>
void for_each_use(Step& step, Span<const void> value, Visit visit) {
  if (Gemm* gemm = step.gemm()) {
    if (is_same(gemm->input.data, value)) visit(gemm->input.data, step.links.polls_input);
    if (is_same(gemm->residual, value)) visit(gemm->residual, step.links.polls_residual);
  } else if (is_same(step.attention()->qkv, value)) {
    visit(step.attention()->qkv, step.links.polls_input);
  }
}

/// The steps that use the output of `later`'s predecessor, if they all can poll. The caller gets the last hidden state.
std::vector<Step*> polling_users(std::span<Step> later, Span<const void> value, Span<const void> hidden) {
  std::vector<Step*> users;
  for (Step& step : later) {
    const Span<void>* output = output_of(step);
    if (output == nullptr) {
      if (may_read(step, value, hidden)) return {};
      continue;
    }
    for_each_use(step, value, [&](auto& /*span*/, bool& /*polls*/) { users.push_back(&step); });
    if (is_same(*output, value)) return users;
  }
  return is_same(value, hidden) ? std::vector<Step*>() : users;
}

/// Gives each value that can be handed off a place of its own. Returns the memory that this took.
Span<void> hand_off(std::span<Step> steps, Span<const void> hidden, Span<void> memory) {
  Arena arena(memory);
  for (std::size_t index = 0; index < steps.size(); ++index) {
    Span<void>* output = output_of(steps[index]);
    if (output == nullptr) continue;
    const std::vector<Step*> users = polling_users(steps.subspan(index + 1), *output, hidden);
    if (users.empty()) continue;

    const Span<void> place = arena.take(output_bytes(steps[index]));
    for (Step* user : users) {
      for_each_use(*user, *output, [&]<class T>(Span<T>& span, bool& polls) { span = place.as<T>(), polls = true; });
    }
    *output = place;
    steps[index].links.hands_off = true;
  }
  return memory.slice(0, arena.used());
}

/// The attentions share a scratch, which would cost each layer a counter. But one writes there only when it has its
/// queries, and those follow from all outputs of the one before, which is by then through with it. The first and the
/// last still declare it, for the Graph's other tasks.
void hide_attention_scratch(std::span<Step> steps) {
  std::vector<Step*> attentions;
  for (Step& step : steps) {
    if (step.attention() != nullptr) attentions.push_back(&step);
  }
  for (std::size_t index = 1; index + 1 < attentions.size(); ++index) attentions[index]->links.hides_scratch = true;
}

/// A wide GEMM needs no task to tile its input if that comes tiled. Only the residual stream has a second user.
void tile_inputs(std::span<Step> steps) {
  for (std::size_t index = 1; index < steps.size(); ++index) {
    Step& before = steps[index - 1];
    const Gemm* user = steps[index].gemm();
    if (user == nullptr || !can_take_tiled(*user)) continue;
    const bool can_give = before.gemm() != nullptr
                              ? is_same(before.gemm()->output.data, user->input.data) && can_give_tiled(*before.gemm())
                              : before.attention() != nullptr && is_same(before.attention()->output, user->input.data);
    before.links.tiled_output = steps[index].links.tiled_input = can_give;
  }
}

std::vector<Task> tasks_of(const Gemm& description, const Links& links) { return linked_gemm(description, links); }
std::vector<Task> tasks_of(const Attention& description, const Links& links) {
  return attention_tasks(description, links);
}
std::vector<Task> tasks_of(const Norm& description, const Links& /*links*/) { return {norm(description)}; }
std::vector<Task> tasks_of(const Task& task, const Links& /*links*/) { return {task}; }

}  // namespace

std::vector<Task> lower(const std::vector<Operation>& operations, Span<const void> hidden, Span<void> hand_offs) {
  std::vector<Step> steps;
  steps.reserve(operations.size());
  for (const Operation& operation : operations) steps.push_back({operation});
  tile_inputs(steps);

  std::vector<Task> tasks;
  if (!hand_offs.empty()) {
    const Span<void> used = hand_off(steps, hidden, hand_offs);
    if (!used.empty()) tasks.push_back(clear(used));
    hide_attention_scratch(steps);
  }
  for (const Step& step : steps) {
    const auto parts = std::visit([&](const auto& given) { return tasks_of(given, step.links); }, step.operation);
    tasks.insert(tasks.end(), parts.begin(), parts.end());
  }
  return tasks;
}

}  // namespace everkernel::detail
