// Private. A primitive's task with its types erased, which is what both C++ and Python hand to the library.
#pragma once

#include <everkernel/numbers.hpp>
#include <everkernel/task.hpp>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

namespace everkernel {

/// Where the device's compiler finds a functor of yours.
struct DeviceCode {
  /// The struct that has `operator()`.
  std::string name{};
  /// The source that declares it, as a file or as text. Give one of the two; it is read when a task is made.
  std::filesystem::path file{};
  std::string source{};
};

namespace detail {

enum class ElementKind : std::uint8_t { unsigned_integer, signed_integer, floating, bf16, other };

struct Element {
  ElementKind kind = ElementKind::other;
  std::size_t bytes = 0;  ///< 0 for an array that was left out.
  std::size_t alignment = 1;

  bool operator==(const Element&) const = default;
};

template <class T>
constexpr Element element_of() {
  ElementKind kind = ElementKind::other;
  if (std::is_integral_v<T>) kind = std::is_signed_v<T> ? ElementKind::signed_integer : ElementKind::unsigned_integer;
  if (std::is_floating_point_v<T> || std::is_same_v<T, Fp16>) kind = ElementKind::floating;
  if (std::is_same_v<T, Bf16>) kind = ElementKind::bf16;
  static_assert(std::is_trivially_copyable_v<T>, "Items are copied byte by byte.");
  return {kind, sizeof(T), alignof(T)};
}

template <class Void>
struct AnyArray {
  AnyArray() = default;

  template <PointerConverts<Void> T>
  AnyArray(const Span<T>& span) : memory(span), element(element_of<std::remove_const_t<T>>()) {}

  [[nodiscard]] bool is_given() const { return element.bytes > 0; }
  [[nodiscard]] std::size_t size() const { return is_given() ? memory.bytes() / element.bytes : 0; }

  Span<Void> memory{};
  Element element{};
};

enum class FunctorKind : std::uint8_t { usual, minimum, maximum, even_bins, users };

/// `b` is null for a functor of one item. An operator writes an item, and any other functor a `long long`.
using FunctorOnCpu = std::function<void(const void* members, const void* a, const void* b, void* result)>;

struct AnyFunctor {
  FunctorKind kind = FunctorKind::usual;
  std::vector<std::byte> members{};
  // The rest is for a user's.
  DeviceCode code{};
  FunctorOnCpu cpu{};
  std::string cpu_name{};  ///< Tells this `cpu` from any other.
};

enum class Primitive : std::uint8_t {
  fill,
  copy,
  reduce,
  inclusive_scan,
  exclusive_scan,
  select,
  partition,
  unique,
  run_lengths,
  histogram,
  top_k,
};

struct PrimitiveRequest {
  Primitive primitive{};
  AnyArray<const void> items{};
  AnyArray<void> output{};
  AnyArray<void> extra{};    ///< The rejected items, or the runs' lengths.
  AnyArray<void> summary{};  ///< How many were found, or a scan's total.
  Span<void> scratch{};
  AnyArray<const void> count{};
  AnyArray<const void> flags{};
  AnyArray<void> positions{};
  AnyFunctor functor{};
  std::vector<std::byte> value{};  ///< To fill with, or the identity of a user's operator.
  bool smallest = false;
};

Task primitive_task(const PrimitiveRequest& request);

template <class T>
std::vector<std::byte> object_bytes(const T& value) {
  const auto* first = reinterpret_cast<const std::byte*>(&value);
  return {first, first + sizeof(T)};
}

/// `F` takes `kOperands` items of the type `T`.
template <class Result, class T, int kOperands, class F>
AnyFunctor users_functor(const F& object, const DeviceCode& code) {
  static_assert(std::is_trivially_copyable_v<F>, "A functor is copied to the device byte by byte.");
  const auto cpu = [](const void* members, const void* a, [[maybe_unused]] const void* b, void* result) {
    const F& functor = *static_cast<const F*>(members);
    auto& to = *static_cast<std::conditional_t<std::is_void_v<Result>, T, long long>*>(result);
    if constexpr (std::is_void_v<Result>) {
      to = functor(*static_cast<const T*>(a), *static_cast<const T*>(b));
    } else if constexpr (kOperands == 2) {
      to = static_cast<Result>(functor(*static_cast<const T*>(a), *static_cast<const T*>(b)));
    } else {
      to = static_cast<Result>(functor(*static_cast<const T*>(a)));
    }
  };
  // Types of two files can share a name, but not an address.
  static char tag = 0;
  return {.kind = FunctorKind::users,
          .members = std::is_empty_v<F> ? std::vector<std::byte>(1) : object_bytes(object),
          .code = code,
          .cpu = cpu,
          .cpu_name = std::to_string(reinterpret_cast<std::uintptr_t>(&tag))};
}

}  // namespace detail
}  // namespace everkernel
