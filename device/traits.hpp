// The few type traits that device code needs. libcu++'s header would add a second to every compile.
#pragma once

namespace everkernel::detail {

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class A>
inline constexpr bool kIsSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Conditional = typename Choice<kFirst, First, Second>::Type;

template <class T>
struct WithoutConst {
  using Type = T;
};
template <class T>
struct WithoutConst<const T> {
  using Type = T;
};
template <class T>
using RemoveConst = typename WithoutConst<T>::Type;

}  // namespace everkernel::detail
