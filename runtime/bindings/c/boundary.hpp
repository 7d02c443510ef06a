// What every function of the C API does at its edge: it checks what comes in, and lets no exception out.
#pragma once

#include <everkernel/everkernel.h>
#include <everkernel/runtime.hpp>

#include <algorithm>
#include <cstring>
#include <span>
#include <string>
#include <vector>

namespace everkernel::detail {

/// The start of every handle, by which one kind is told from another, and from other memory.
struct HandleHead {
  static constexpr std::uint64_t kMark = 0x6C656E72656B7665;
  std::uint64_t mark;
  const char* kind;
  void (*destroy)(HandleHead* head);
};

/// A handle type derives from this, and has a `kKind`.
template <class Object>
struct Handle : HandleHead {
  Object object;
};

/// A Graph that is the handle's own, or that a Decoder lends to `before_sampling`.
struct NumberedGraph {
  std::shared_ptr<Graph> graph;
  std::vector<TaskId> tasks{};
};

[[noreturn]] void refuse_null(const char* name);
[[noreturn]] void refuse_choice(const char* name, std::int64_t value, int last);
void require_kind(const void* handle, const char* kind);

/// Checks the `size` that starts a struct, and returns how many of its bytes both sides know.
/// What a newer caller has beyond `known` must be zero in an input.
std::size_t shared_size(const void* given, std::size_t known, const char* name, bool is_input);

/// Call it while an exception is handled.
EverkernelStatus report_exception(EverkernelError** error) noexcept;

template <class Function>
EverkernelStatus guarded(EverkernelError** error, Function function) noexcept {
  try {
    function();
    return EVERKERNEL_OK;
  } catch (...) {
    return report_exception(error);
  }
}

template <class Opaque, class Object>
Opaque* make_handle(Object object) {
  const auto destroy = [](HandleHead* head) { delete static_cast<Opaque*>(head); };
  return new Opaque{{{HandleHead::kMark, Opaque::kKind, destroy}, std::move(object)}};
}

template <class Opaque>
auto& object_of(Opaque* handle) {
  require_kind(handle, Opaque::kKind);
  return handle->object;
}

/// Take an output before the work begins, so that a null one changes nothing.
template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse_null(name);
  return *pointer;
}

template <class T>
std::span<T> array_of(T* data, std::size_t count, const char* name) {
  if (data == nullptr && count > 0) refuse_null(name);
  return {data, count};
}

/// The enumerator with this number, from 0 to `last`.
template <class Enum>
Enum choice(std::int64_t value, Enum last, const char* name) {
  if (value < 0 || value > static_cast<int>(last)) refuse_choice(name, value, static_cast<int>(last));
  return static_cast<Enum>(value);
}

/// The caller's struct, with zero for the fields that it lacks, and for all if it is null.
template <class Struct>
Struct read_sized(const Struct* given, const char* name) {
  Struct whole{};
  if (given != nullptr) std::memcpy(&whole, given, shared_size(given, sizeof(Struct), name, true));
  return whole;
}

/// Writes the fields that the caller's struct has, and its `size` says how many bytes that was.
template <class Struct>
void write_sized(Struct* to, Struct whole, const char* name) {
  whole.size = shared_size(to, sizeof(Struct), name, false);
  std::memcpy(to, &whole, whole.size);
}

}  // namespace everkernel::detail

struct EverkernelRuntime : everkernel::detail::Handle<everkernel::Runtime> {
  static constexpr const char* kKind = "EverkernelRuntime";
};

struct EverkernelGraph : everkernel::detail::Handle<everkernel::detail::NumberedGraph> {
  static constexpr const char* kKind = "EverkernelGraph";
};
