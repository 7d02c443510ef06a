// From a number's description to its type.
#pragma once

#include <everkernel/primitives/request.hpp>

#include <cstdint>
#include <type_traits>

namespace everkernel::detail {

inline bool is_integer(const Element& element) {
  return element.kind == ElementKind::unsigned_integer || element.kind == ElementKind::signed_integer;
}

inline bool is_number(const Element& element) { return element.kind != ElementKind::other && element.bytes <= 8; }

template <class Unsigned, class Function>
auto with_sign(const Element& element, Function function) {
  return element.kind == ElementKind::signed_integer ? function(std::make_signed_t<Unsigned>{}) : function(Unsigned{});
}

/// Calls `function` with a value of the type that `element` stands for, which is a number.
template <class Function>
auto with_number(const Element& element, Function function) {
  if (element.kind == ElementKind::bf16) return function(Bf16{});
  if (element.kind == ElementKind::floating) {
    if (element.bytes == 2) return function(Fp16{});
    return element.bytes == 4 ? function(float{}) : function(double{});
  }
  switch (element.bytes) {
    case 1: return with_sign<std::uint8_t>(element, function);
    case 2: return with_sign<std::uint16_t>(element, function);
    case 4: return with_sign<std::uint32_t>(element, function);
    default: return with_sign<std::uint64_t>(element, function);
  }
}

}  // namespace everkernel::detail
