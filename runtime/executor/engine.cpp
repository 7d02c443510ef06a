#include "runtime/executor/engine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/executor/argument_checks.hpp"
#include "runtime/executor/compiling.hpp"
#include "runtime/graph/regions.hpp"

namespace everkernel::detail {
namespace {

std::unique_ptr<Executor> make_executor(const RuntimeOptions& options) {
  if (options.sms < 0 || options.sms > kMaxSms) {
    throw InvalidArgument(fmt::format("RuntimeOptions::sms is {}, but must be from 0 to {}.", options.sms, kMaxSms));
  }
  if (options.check_architecture != 0 && options.check_architecture < kOldestArchitecture) {
    throw InvalidArgument("RuntimeOptions::check_architecture must be 80 or more, or 0 for no check.");
  }
  if (options.compile_for != 0) return make_absent_gpu(options);
  if (options.device != Device::cpu) {
    if (auto gpu = make_gpu_executor(options)) return gpu;
  }
  if (options.device == Device::gpu) {
    throw DeviceError("There is no NVIDIA GPU with a driver for this process. Ask for the CPU to run without one.");
  }
  return make_cpu_executor(options);
}

static_assert(kMaxChanges * (sizeof(ChangeEntry) + 16) + kMaxChangeBytes <= kBodyBytes);

/// The kernel stays after a command, so the host would crash on reading the command's results.
[[noreturn]] void refuse_managed_memory(const std::string& user, const Executor& executor) {
  throw InvalidArgument(fmt::format(
      "{} uses managed memory, which {} cannot share with the host while a kernel runs (it has no concurrent managed "
      "access, as under WSL2). Use device or pinned memory.",
      user, executor.info().name));
}

void check_memory(Executor& executor, const TypeRecord& type, const void* arguments) {
  for (const ViewField& field : type.layout.views) {
    const Region region = region_of(field, arguments);
    if (!region.empty() && executor.is_exclusive(reinterpret_cast<const void*>(region.begin))) {
      refuse_managed_memory("A task of type " + type.definition.name, executor);
    }
  }
}

/// For a word that the kernel itself reads.
void check_word(Executor& executor, const std::uint32_t* word, const char* user) {
  if (reinterpret_cast<std::uintptr_t>(word) % sizeof(*word) != 0) {
    throw InvalidArgument(fmt::format("{} has a word that is not aligned to {} bytes.", user, sizeof(*word)));
  }
  if (executor.is_exclusive(word)) refuse_managed_memory(user, executor);
}

Command command_for(Executor& executor, const SubmitOptions& options) {
  const bool repeats = !options.until.empty();
  const std::uint32_t runs = run_limit("SubmitOptions::runs", options.runs, repeats);
  if (repeats) check_word(executor, options.until.data(), "SubmitOptions::until");
  return {.until = repeats ? options.until.data() : nullptr, .runs = runs};
}

/// The arguments that `change` gives, once it is known to fit the Program.
ChangedTask resolve(const ProgramState& program, const Change& change, const VariantTable& variants) {
  const TaskId& id = Private::changed_task(change);
  const std::uint32_t index = Private::index(id);
  if (Private::graph(id) != program.graph.get() || index >= program.shapes.size()) {
    throw InvalidArgument("A Change names a task that is not in this Program.");
  }
  const Task* replacement = Private::replacement(change);
  const bool fits =
      replacement != nullptr
          ? variants.find(*Private::type(*replacement)) == program.shapes[index].variant
          : *Private::changed_type(change) == *Private::type(program.dependencies.task(index))->layout.type;
  if (!fits) throw InvalidArgument(fmt::format("The Change for {} is of another type.", (*program.names)[index]));
  return {index, replacement != nullptr ? Private::arguments(*replacement).data() : Private::changed_arguments(change)};
}

}  // namespace

Engine::Engine(const RuntimeOptions& options, std::uint32_t origin, std::unique_ptr<Executor> executor)
    : executor_(executor ? std::move(executor) : make_executor(options)),
      origin_(origin),
      on_warning_(options.on_warning),
      interrupt_(options.interrupt),
      trace_(*executor_, options.trace_tasks),
      queue_(*executor_, mutex_, options, origin, trace_.memory(),
             [this](std::uint16_t variant, std::size_t offset) {
               return describe_view(kernel_.code_of(variant), offset);
             }),
      allocator_(*executor_, queue_, mutex_, fork_mark_),
      kernel_(*executor_, make_compiler(*executor_, options), allocator_, queue_, trace_, mutex_, on_warning_,
              [this] { fit_programs(); }) {
  if (!on_warning_) on_warning_ = [](const std::string& warning) { fmt::print(stderr, "everkernel: {}\n", warning); };
}

std::shared_ptr<Engine> Engine::make(const RuntimeOptions& options, std::uint32_t origin,
                                     std::unique_ptr<Executor> executor) {
  return {new Engine(options, origin, std::move(executor)), destroy};
}

void Engine::destroy(Engine* engine) noexcept {
  if (engine->fork_mark_.is_in_child()) return;  // All of it is the parent's.
  try {
    engine->close();
  } catch (const Timeout&) {
    return;  // A task still runs. Freeing what it uses would wait for it, or pull memory from under it.
  } catch (const Error&) {
    // The device is lost, so nothing runs.
  }
  delete engine;
}

Statistics Engine::statistics() {
  const std::lock_guard lock(mutex_);
  return {queue_.launches(), queue_.tail() - origin_, kernel_.builds(), executor_->driver_calls(),
          allocator_.peak_bytes()};
}

KernelReport Engine::kernel_report() {
  const std::lock_guard lock(mutex_);
  return kernel_.report();
}

void Engine::await_commands(std::uint64_t left) {
  const std::uint64_t tail = queue_.tail();
  if (Waiter waiting = waiter(); waiting.listens() && tail > left) {
    waiting.until([&] { return queue_.has_ended(tail - left); });
  }
}

void Engine::park() {
  await_commands();
  allocator_.park();
}

void Engine::close() {
  const std::lock_guard lock(mutex_);
  queue_.close();
  allocator_.park();
}

void Engine::copy(void* to, const void* from, std::size_t bytes) {
  const std::uint64_t last = queue_.tail();
  waiter().until([&] { return queue_.has_ended(last); });
  // A caller that keeps no Tickets would otherwise take a failed command's leftovers for its result.
  queue_.throw_unseen_failure();
  const std::lock_guard lock(mutex_);
  if (queue_.tail() == last) queue_.drain();
  if (bytes > 0) executor_->copy(to, from, bytes);
}

void Engine::run_before(Stream stream) {
  const std::lock_guard lock(mutex_);
  queue_.run_before(stream);
}

Timeline Engine::take_trace() {
  if (trace_.memory().capacity == 0) {
    throw InvalidArgument("This Runtime records no trace. Make it with RuntimeOptions::trace_tasks above 0.");
  }
  await_commands();
  std::unique_lock lock(mutex_);
  allocator_.park();
  const std::vector<SmRecords> records = trace_.take();
  std::vector<std::string> names = kernel_.variants().full_names();
  lock.unlock();
  return make_timeline(device().name, std::move(names), records);
}

void Engine::install(const std::shared_ptr<const TypeRecord>& type, std::shared_ptr<const TypeRecord> code) {
  await_commands();
  kernel_.install(type, std::move(code));
}

void Engine::prepare(std::span<const Task> tasks, bool branches) {
  if (interrupt_ && kernel_.lacks(tasks, branches)) await_commands();
  kernel_.prepare(tasks, branches);
}

std::shared_ptr<ProgramState> Engine::compile(const std::shared_ptr<GraphState>& graph) {
  Dependencies dependencies(graph ? graph->nodes : std::vector<GraphState::Node>(), device().kind == Device::gpu);
  std::vector<TaskShape> shapes;
  TaskNames names;
  for (std::size_t index = 0; index < dependencies.size(); ++index) {
    const Task& task = dependencies.task(index);
    const std::lock_guard lock(mutex_);
    check_memory(*executor_, *Private::type(task), Private::arguments(task).data());
    const std::uint16_t variant = kernel_.variants().find(*Private::type(task)).value();
    shapes.push_back({variant, kernel_.count_tiles(variant, Private::arguments(task).data())});
    names.add(*Private::type(task));
  }
  std::vector<Branch> branches;
  for (const Branch& branch : graph ? graph->segments.branches() : std::span<const Branch>()) {
    const std::lock_guard lock(mutex_);
    if (branch.word != nullptr) check_word(*executor_, branch.word, "A loop or a condition");
    branches.push_back(branch);
  }
  auto program = std::make_shared<ProgramState>(ProgramState{this, graph, std::move(dependencies), std::move(shapes),
                                                             std::move(branches),
                                                             std::make_shared<const TaskNames>(std::move(names))});
  place_on(*program, device().sms * kernel_report().blocks_per_sm);
  const std::lock_guard lock(mutex_);
  fit_to_kernel(*program, true);
  refresh(*program);
  if (programs_.size() == programs_.capacity())
    std::erase_if(programs_, [](const auto& each) { return each.expired(); });
  programs_.push_back(program);
  return program;
}

void Engine::place_on(ProgramState& program, int blocks) {
  program.blocks = 0;  // In case there is no memory.
  program.generation.reset();
  program.placement = place(program.dependencies, program.shapes, blocks, program.branches);
  program.memory = allocate(program.image_bytes(), Memory::device);
  program.blocks = blocks;
}

void Engine::fit_programs() {
  for (const std::weak_ptr<ProgramState>& each : programs_) {
    try {
      if (const std::shared_ptr<ProgramState> program = each.lock()) fit_to_kernel(*program, true);
    } catch (const std::exception&) {
      // The kernel may serve other Programs. This one's next submit tries again, and throws.
    }
  }
}

void Engine::fit_to_kernel(ProgramState& program, bool may_wait) {
  if (program.kernel_builds == kernel_.builds()) return;

  // New code for a type may choose its tiles differently.
  const int blocks = queue_.blocks();
  for (std::size_t index = 0; index < program.shapes.size(); ++index) {
    TaskShape& shape = program.shapes[index];
    const void* arguments = Private::arguments(program.dependencies.task(index)).data();
    kernel_.require_aligned(shape.variant, arguments);
    const std::uint32_t tiles = kernel_.count_tiles(shape.variant, arguments);
    const TypeRecord& type = kernel_.code_of(shape.variant);
    if (stride_of(type, tiles, blocks) != stride_of(type, shape.tiles, blocks)) program.blocks = 0;
    if (std::exchange(shape.tiles, tiles) != tiles) program.generation.reset();
  }
  if (program.blocks != blocks) {
    // An allocation may wait for the queued commands, and one of them for the caller.
    if (!may_wait && !queue_.is_empty()) {
      throw OutOfMemory(
          "There was no memory to fit this Program to the new kernel. Submit it when no other command is queued.");
    }
    place_on(program, blocks);
  }
  program.kernel_builds = kernel_.builds();
}

void Engine::refresh(ProgramState& program) {
  if (program.generation == queue_.generation()) return;
  const std::vector<std::byte> image = program.image(origin_);
  executor_->copy(program.memory.get(), image.data(), image.size());
  program.generation = queue_.generation();
}

Ticket Engine::submit(ProgramState& program, std::span<const Change> changes, const SubmitOptions& options) {
  if (program.engine != this) throw InvalidArgument("This Program was compiled by another Runtime.");
  if (changes.size() > kMaxChanges) {
    throw InvalidArgument(fmt::format("A submit takes at most {} Changes, not {}.", kMaxChanges, changes.size()));
  }
  await_commands(kQueueSlots - 1);
  const std::lock_guard lock(mutex_);
  if (!kernel_.runs_all()) {
    for (const TaskShape& shape : program.shapes) kernel_.require_runnable(shape.variant);
  }
  fit_to_kernel(program, false);
  Command command = command_for(*executor_, options);
  command.program = static_cast<InstructionList*>(program.memory.get());
  command.changes = static_cast<std::uint16_t>(changes.size());
  command.branches = static_cast<std::uint16_t>(program.branches.size());

  Byte* body = queue_.reserve();
  std::array<ChangedTask, kMaxChanges> changed;
  std::size_t argument_bytes = 0;
  std::size_t end = changes.size() * sizeof(ChangeEntry);
  for (std::size_t i = 0; i < changes.size(); ++i) {
    const auto [task, arguments] = changed[i] = resolve(program, changes[i], kernel_.variants());
    if (std::ranges::count(std::span(changed).first(i), task, &ChangedTask::task) > 0) {
      throw InvalidArgument(fmt::format("There are two Changes for {}.", (*program.names)[task]));
    }
    const TypeRecord& code = kernel_.code_of(program.shapes[task].variant);
    check_memory(*executor_, code, arguments);
    kernel_.require_aligned(program.shapes[task].variant, arguments);
    argument_bytes += code.layout.bytes;
    if (argument_bytes > kMaxChangeBytes) {
      throw InvalidArgument(fmt::format("The Changes of one submit hold at most {} bytes.", kMaxChangeBytes));
    }
    const ChangeEntry entry{task, static_cast<std::uint32_t>(end),
                            kernel_.count_tiles(program.shapes[task].variant, arguments)};
    std::memcpy(body + i * sizeof(entry), &entry, sizeof(entry));
    std::memcpy(body + end, arguments, code.layout.bytes);
    end += round_up(code.layout.bytes, 16);
  }
  program.dependencies.check(std::span(changed).first(changes.size()));
  command.body_bytes = static_cast<std::uint32_t>(end);

  refresh(program);
  return {shared_from_this(), queue_.submit(command, program.names, options.after)};
}

Ticket Engine::submit(const Task& task, const SubmitOptions& options) {
  const TypeRecord& type = *Private::type(task);
  const std::span<const std::byte> arguments = Private::arguments(task);
  await_commands(kQueueSlots - 1);
  const std::lock_guard lock(mutex_);
  const auto variant = kernel_.variants().find(type);
  if (!variant) {
    throw InvalidArgument(
        fmt::format("Task type \"{}\" is not in this Runtime's kernel, and a submit never compiles. Call "
                    "Runtime::prepare with such a task first.",
                    type.definition.name));
  }
  kernel_.require_runnable(*variant);
  check_memory(*executor_, type, arguments.data());
  kernel_.require_aligned(*variant, arguments.data());
  Command command = command_for(*executor_, options);
  command.tiles = kernel_.count_tiles(*variant, arguments.data());
  command.variant = *variant;
  const bool solo = command.tiles <= 1 && command.runs == 1 && type.definition.scope != Scope::grid;
  command.flags = flags_of(type) | (solo ? Instruction::kSolo : Instruction::kEndsRound);
  if (type.definition.scope != Scope::grid) command.flags |= Instruction::kAfterRound;
  command.argument_bytes = static_cast<std::uint16_t>(arguments.size());
  if (arguments.size() > sizeof(command.arguments)) command.body_bytes = command.argument_bytes;

  Byte* body = queue_.reserve();
  std::memcpy(command.body_bytes > 0 ? body : command.arguments, arguments.data(), arguments.size());
  return {shared_from_this(), queue_.submit(command, kernel_.variants().lone_name(*variant), options.after)};
}

}  // namespace everkernel::detail
