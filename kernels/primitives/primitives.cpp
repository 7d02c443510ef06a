#include <everkernel/primitives.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <limits>
#include <sstream>

#include "device/protocol/layout.hpp"
#include "kernels/built_in.hpp"
#include "kernels/primitives/checks.hpp"
#include "kernels/primitives/cpu.hpp"
#include "kernels/primitives/numbers.hpp"

namespace everkernel::detail {
namespace {

static_assert(kMaxPrimitiveBlocks >= kMaxSms);
static_assert(std::max(sizeof(SumArguments), sizeof(PickArguments)) <= kStagedArgumentBytes);

constexpr std::string_view kMoveTasks = "kernels/primitives/move_tasks.cuh";
constexpr std::string_view kGridTasks = "kernels/primitives/grid_tasks.cuh";

std::string moved_type(const Element& element) {
  return fmt::format("everkernel::detail::AnyItem<{}, {}>", element.bytes,
                     std::min<std::size_t>(element.alignment, 16));
}

/// The type of the items that the request's functor takes, or of its flags.
std::string device_type(const Element& element, const AnyFunctor& functor) {
  if (!is_number(element)) {
    return fmt::format("everkernel::detail::ItemOf<{}, {}, {}>::Type", functor.code.name, element.bytes,
                       element.alignment);
  }
  if (is_integer(element)) {
    return fmt::format("::std::{}int{}_t", element.kind == ElementKind::signed_integer ? "" : "u", 8 * element.bytes);
  }
  if (element.bytes == 2) return parameter(element.kind == ElementKind::bf16 ? DataType::bf16 : DataType::fp16);
  return element.bytes == 4 ? "float" : "double";
}

std::string functor_type(const AnyFunctor& functor, std::string_view usual) {
  switch (functor.kind) {
    case FunctorKind::usual: return fmt::format("everkernel::{}", usual);
    case FunctorKind::minimum: return "everkernel::Minimum";
    case FunctorKind::maximum: return "everkernel::Maximum";
    case FunctorKind::even_bins: return "everkernel::EvenBins";
    default:
      return fmt::format("everkernel::detail::CheckedFunctor<{}, {}>::Type", functor.code.name, functor.members.size());
  }
}

/// The user's source, under its own name and line numbers.
std::string functor_source(const DeviceCode& code) {
  std::string text = code.source;
  if (!code.file.empty()) {
    std::ostringstream contents;
    std::error_code error;
    if (!std::filesystem::is_regular_file(code.file, error) || !(contents << std::ifstream(code.file).rdbuf())) {
      throw InvalidArgument(
          fmt::format("The functor {}: {} is empty or cannot be read.", code.name, code.file.string()));
    }
    text = contents.str();
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::string name = code.file.empty() ? code.name + ".source" : code.file.string();
  std::ranges::replace_if(
      name, [](unsigned char c) { return c < ' '; }, '?');
  std::ostringstream source;
  source << "#line 1 " << std::quoted(name) << '\n' << text;
  return source.str();
}

template <class Arguments>
TaskType<Arguments> grid_type(const AnyFunctor& functor, TypeDefinition<Arguments> definition) {
  definition.scope = Scope::grid;
  definition.blocks_per_sm = 2;
  if (functor.kind != FunctorKind::users) return built_in(kGridTasks, std::move(definition));

  // The user's text comes last, so that neither its macros nor its mistakes reach the library's.
  definition.name.insert(0, "everkernel::custom::");
  definition.source = fmt::format("#include <{}>\n{}", kGridTasks, functor_source(functor.code));
  if (!functor.code.file.empty())
    definition.include_folders = {std::filesystem::absolute(functor.code.file).parent_path()};
  definition.identity = definition.name;
  for (const std::string& parameter : definition.parameters) definition.identity += ',' + parameter;
  definition.identity += fmt::format("\n{}\n{}", functor.cpu_name, definition.source);
  return TaskType<Arguments>(std::move(definition));
}

AnyValue any_value(const std::vector<std::byte>& bytes) {
  AnyValue value{};
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&value));
  return value;
}

std::vector<std::byte> identity_of(FunctorKind kind, const Element& sum) {
  return with_number(sum, [&]<class T>(T zero) {
    using Limits = std::numeric_limits<T>;
    if constexpr (std::is_arithmetic_v<T>) {
      if (kind == FunctorKind::minimum)
        return object_bytes<T>(Limits::has_infinity ? Limits::infinity() : Limits::max());
      if (kind == FunctorKind::maximum)
        return object_bytes<T>(Limits::has_infinity ? -Limits::infinity() : Limits::min());
    }
    return object_bytes(zero);
  });
}

TaskType<SumArguments> sum_type(const PrimitiveRequest& request) {
  const AnyFunctor& functor = request.functor;
  TypeDefinition<SumArguments> definition{.cpu = sum_on_cpu(request)};
  if (request.primitive == Primitive::fill || request.primitive == Primitive::copy) {
    definition.name = request.primitive == Primitive::fill ? "FillTask" : "CopyTask";
    if (request.primitive == Primitive::fill) definition.parameters = {moved_type(request.output.element)};
    // A short array leaves SMs to the tasks beside it.
    definition.tiles = [](const SumArguments& on, int sms) {
      return std::min<std::size_t>(sort::ceil_div<std::size_t>(on.output.bytes(), 16 * 1024), sms);
    };
    return built_in(kMoveTasks, std::move(definition));
  }
  const std::string item = device_type(request.items.element, functor);
  if (request.primitive == Primitive::histogram) {
    definition.name = "HistogramTask";
    definition.parameters = {item, functor_type(functor, "OwnBin")};
  } else {
    definition.name = request.primitive == Primitive::reduce ? "ReduceTask" : "ScanTask";
    definition.parameters = {item, device_type(request.output.element, functor), functor_type(functor, "Plus")};
  }
  return grid_type(functor, std::move(definition));
}

TaskType<PickArguments> pick_type(const PrimitiveRequest& request) {
  using primitives::Pick;
  const AnyFunctor& functor = request.functor;
  const std::string item = device_type(request.items.element, functor);
  const auto number = [](Pick pick) { return parameter(static_cast<int>(pick)); };
  TypeDefinition<PickArguments> definition{.name = "SelectTask", .cpu = pick_on_cpu(request)};
  if (request.primitive == Primitive::top_k) {
    definition.name = "TopKTask";
    definition.parameters = {item};
  } else if (request.primitive == Primitive::unique || request.primitive == Primitive::run_lengths) {
    const Pick pick = request.primitive == Primitive::unique ? Pick::kHeads : Pick::kRuns;
    definition.parameters = {item, functor_type(functor, "Equal"), number(pick)};
  } else if (request.flags.is_given()) {
    definition.parameters = {moved_type(request.items.element), device_type(request.flags.element, functor),
                             number(Pick::kFlagged)};
  } else {
    definition.parameters = {item, functor_type(functor, "NonZero"), number(Pick::kItems)};
  }
  return grid_type(functor, std::move(definition));
}

Task sum_task(const PrimitiveRequest& request) {
  const bool fills = request.primitive == Primitive::fill;
  const bool has_value = fills || request.functor.kind == FunctorKind::users;
  return sum_type(request)(
      {.items = request.items.memory,
       .count = request.count.memory,
       .output = request.output.memory,
       .total = request.summary.memory,
       .scratch = request.scratch,
       .value = any_value(has_value ? request.value : identity_of(request.functor.kind, request.output.element)),
       .functor = any_value(request.functor.members),
       .size = fills ? request.output.size() : request.items.size(),
       .item_bytes = static_cast<std::uint32_t>(fills ? request.output.element.bytes : request.items.element.bytes),
       .wide_count = request.count.element.bytes == 8,
       .wide_output = request.output.element.bytes == 8,
       .inclusive = request.primitive == Primitive::inclusive_scan});
}

Task pick_task(const PrimitiveRequest& request) {
  return pick_type(request)({.items = request.items.memory,
                             .count = request.count.memory,
                             .flags = request.flags.memory,
                             .picked = request.output.memory,
                             .extra = request.extra.memory,
                             .positions = request.positions.memory,
                             .found = request.summary.memory,
                             .scratch = request.scratch,
                             .functor = any_value(request.functor.members),
                             .size = request.items.size(),
                             .wide_count = request.count.element.bytes == 8,
                             .wide_extra = request.extra.element.bytes == 8,
                             .wide_positions = request.positions.element.bytes == 8,
                             .wide_found = request.summary.element.bytes == 8,
                             .smallest = request.smallest});
}

}  // namespace

Task primitive_task(const PrimitiveRequest& request) {
  check_request(request);
  switch (request.primitive) {
    case Primitive::select:
    case Primitive::partition:
    case Primitive::unique:
    case Primitive::run_lengths:
    case Primitive::top_k: return pick_task(request);
    default: return sum_task(request);
  }
}

}  // namespace everkernel::detail
