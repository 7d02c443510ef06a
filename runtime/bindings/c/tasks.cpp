// <everkernel/c/tasks.h>
#include <fmt/core.h>

#include <algorithm>
#include <climits>

#include "runtime/bindings/c/boundary.hpp"
#include "runtime/bindings/described_type.hpp"
#include "runtime/graph/private.hpp"

namespace everkernel::detail {

struct NumberedProgram {
  Program program;
  std::vector<TaskId> tasks;
};

}  // namespace everkernel::detail

struct EverkernelType : everkernel::detail::Handle<everkernel::detail::DescribedType> {
  static constexpr const char* kKind = "EverkernelType";
};

struct EverkernelTask : everkernel::detail::Handle<everkernel::Task> {
  static constexpr const char* kKind = "EverkernelTask";
};

struct EverkernelProgram : everkernel::detail::Handle<everkernel::detail::NumberedProgram> {
  static constexpr const char* kKind = "EverkernelProgram";
};

struct EverkernelTicket : everkernel::detail::Handle<everkernel::Ticket> {
  static constexpr const char* kKind = "EverkernelTicket";
};

namespace everkernel::detail {
namespace {

// A CPU version has no parameter for it.
thread_local std::uint32_t running_iteration = 0;

Span<const std::uint32_t> word_at(const std::uint32_t* word) { return {word, word != nullptr ? 1U : 0U}; }

std::string text_of(const char* text) { return text != nullptr ? text : ""; }

std::vector<std::string> texts_of(const char* const* list) {
  std::vector<std::string> texts;
  while (list != nullptr && *list != nullptr) texts.emplace_back(*list++);
  return texts;
}

ArgumentStruct argument_struct(const EverkernelTypeDefinition& from) {
  ArgumentStruct arguments{{}, from.argument_bytes, from.argument_alignment};
  for (const EverkernelField& given : array_of(from.fields, from.field_count, "fields")) {
    ArgumentField field{text_of(given.name), given.offset, choice(given.role, FieldRole::tile_count, "role"),
                        given.element_bytes, given.floating != 0};
    if (given.count == 0) arguments.fields.push_back(field);
    // A longer array cannot fit, as its first elements show.
    for (std::size_t i = 0; i < given.count && i <= kMaxArgumentBytes; ++i, field.offset += bytes_of(field)) {
      field.name = fmt::format("{}[{}]", text_of(given.name), i);
      arguments.fields.push_back(field);
    }
  }
  return arguments;
}

DescribedType type_from(const EverkernelTypeDefinition* given) {
  const EverkernelTypeDefinition from = read_sized(&required(given, "definition"), "definition");
  TypeDefinition<const void*> definition{
      .name = text_of(from.name),
      .file = text_of(from.file),
      .source = text_of(from.source),
      .scope = choice(from.scope, Scope::streaming, "scope"),
      .parameters = texts_of(from.parameters),
      .fast_math = from.fast_math != 0,
      .blocks_per_sm = static_cast<int>(std::clamp<std::int64_t>(from.blocks_per_sm, -1, INT_MAX)),
      .compiler_options = texts_of(from.compiler_options)};
  for (const std::string& define : texts_of(from.defines)) {
    const std::size_t equals = define.find('=');
    definition.defines[define.substr(0, equals)] = equals == std::string::npos ? "1" : define.substr(equals + 1);
  }
  for (const std::string& folder : texts_of(from.include_folders)) definition.include_folders.emplace_back(folder);
  if (from.tiles != nullptr) {
    definition.tiles = [from](const void* arguments, int sms) { return from.tiles(from.user, arguments, sms); };
  }
  if (from.cpu != nullptr) {
    definition.cpu = [from](const void* arguments, Tile tile) {
      running_iteration = tile.iteration;
      from.cpu(from.user, arguments, tile.index, tile.count);
    };
  }
  return describe_type(std::move(definition), argument_struct(from));
}

const TaskId& numbered(const std::vector<TaskId>& tasks, std::size_t index) {
  if (index < tasks.size()) return tasks[index];
  throw InvalidArgument(fmt::format("There is no task {}: the Graph has {}, numbered from 0.", index, tasks.size()));
}

SubmitOptions submit_options(const EverkernelSubmitOptions& from) {
  SubmitOptions options{.until = word_at(from.until)};
  if (from.runs > 0) options.runs = from.runs;
  if (from.use_after != 0) options.after = static_cast<Stream>(from.after);
  if (from.use_after == 0 && from.after != nullptr) {
    throw InvalidArgument("To start after `after`, set `use_after` too.");
  }
  return options;
}

/// Makes the handle first, so that no command is queued by a call that fails.
template <class Submit>
void submit_for(EverkernelTicket** ticket, Submit submit) {
  if (ticket == nullptr) return static_cast<void>(submit());
  std::unique_ptr<EverkernelTicket> handle(make_handle<EverkernelTicket>(Ticket()));
  handle->object = submit();
  *ticket = handle.release();
}

}  // namespace

extern "C" {

uint32_t everkernel_tile_iteration() { return running_iteration; }

EverkernelStatus everkernel_type_create(const EverkernelTypeDefinition* definition, EverkernelType** type,
                                        EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(type, "type");
    result = make_handle<EverkernelType>(type_from(definition));
  });
}

EverkernelStatus everkernel_runtime_replace_type(EverkernelRuntime* runtime, EverkernelType* type,
                                                 const EverkernelTypeDefinition* definition, EverkernelError** error) {
  return guarded(error, [&] { install_type(object_of(runtime), object_of(type), type_from(definition)); });
}

EverkernelStatus everkernel_task_create(EverkernelType* type, const void* arguments, size_t bytes,
                                        EverkernelTask** task, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(task, "task");
    const auto given = array_of(static_cast<const std::byte*>(arguments), bytes, "arguments");
    result = make_handle<EverkernelTask>(described_task(object_of(type), given));
  });
}

EverkernelStatus everkernel_runtime_prepare(EverkernelRuntime* runtime, EverkernelTask* const* tasks, size_t count,
                                            EverkernelError** error) {
  return guarded(error, [&] {
    std::vector<Task> all;
    for (EverkernelTask* task : array_of(tasks, count, "tasks")) all.push_back(object_of(task));
    object_of(runtime).prepare(all);
  });
}

EverkernelStatus everkernel_graph_create(EverkernelGraph** graph, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(graph, "graph");
    result = make_handle<EverkernelGraph>(NumberedGraph{std::make_shared<Graph>()});
  });
}

EverkernelStatus everkernel_graph_add(EverkernelGraph* graph, EverkernelTask* task, size_t* index,
                                      EverkernelError** error) {
  return guarded(error, [&] {
    NumberedGraph& to = object_of(graph);
    to.tasks.push_back(to.graph->add(object_of(task)));
    if (index != nullptr) *index = to.tasks.size() - 1;
  });
}

EverkernelStatus everkernel_graph_order(EverkernelGraph* graph, size_t earlier, size_t later, EverkernelError** error) {
  return guarded(error, [&] {
    const std::vector<TaskId>& tasks = object_of(graph).tasks;
    numbered(tasks, later).after(numbered(tasks, earlier));
  });
}

EverkernelStatus everkernel_graph_begin_repeat(EverkernelGraph* graph, const uint32_t* until, uint32_t runs,
                                               EverkernelError** error) {
  return guarded(error, [&] {
    const LoopOptions options{word_at(until), runs > 0 ? std::optional(runs) : std::nullopt};
    state_of(*object_of(graph).graph).segments.begin_loop(options);
  });
}

EverkernelStatus everkernel_graph_begin_when(EverkernelGraph* graph, const uint32_t* word, EverkernelError** error) {
  return guarded(error, [&] { state_of(*object_of(graph).graph).segments.begin_condition(word_at(word)); });
}

EverkernelStatus everkernel_graph_end(EverkernelGraph* graph, EverkernelError** error) {
  return guarded(error, [&] { state_of(*object_of(graph).graph).segments.end(); });
}

EverkernelStatus everkernel_runtime_compile(EverkernelRuntime* runtime, EverkernelGraph* graph,
                                            EverkernelProgram** program, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(program, "program");
    const NumberedGraph& from = object_of(graph);
    result = make_handle<EverkernelProgram>(NumberedProgram{object_of(runtime).compile(*from.graph), from.tasks});
  });
}

EverkernelStatus everkernel_runtime_submit(EverkernelRuntime* runtime, EverkernelProgram* program,
                                           const EverkernelSubmitOptions* options, EverkernelTicket** ticket,
                                           EverkernelError** error) {
  return guarded(error, [&] {
    const EverkernelSubmitOptions given = read_sized(options, "options");
    const NumberedProgram& compiled = object_of(program);
    std::vector<Change> changes;
    for (const EverkernelChange& change : array_of(given.changes, given.change_count, "changes")) {
      changes.emplace_back(numbered(compiled.tasks, change.index), object_of(change.replacement));
    }
    submit_for(ticket, [&] { return object_of(runtime).submit(compiled.program, changes, submit_options(given)); });
  });
}

EverkernelStatus everkernel_runtime_submit_task(EverkernelRuntime* runtime, EverkernelTask* task,
                                                const EverkernelSubmitOptions* options, EverkernelTicket** ticket,
                                                EverkernelError** error) {
  return guarded(error, [&] {
    const EverkernelSubmitOptions given = read_sized(options, "options");
    if (given.change_count > 0) throw InvalidArgument("Changes are for a Program. Submit another task instead.");
    submit_for(ticket, [&] { return object_of(runtime).submit(object_of(task), submit_options(given)); });
  });
}

EverkernelStatus everkernel_ticket_wait(EverkernelTicket* ticket, EverkernelError** error) {
  return guarded(error, [&] { object_of(ticket).wait(); });
}

EverkernelStatus everkernel_ticket_ready(EverkernelTicket* ticket, int32_t* ready, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(ready, "ready");
    result = object_of(ticket).ready() ? 1 : 0;
  });
}

}  // extern "C"
}  // namespace everkernel::detail
