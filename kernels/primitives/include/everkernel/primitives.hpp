// Fill, copy, reduce, scan, select, partition, unique, run lengths, histogram and top-k as tasks.
// See docs/primitives.md.
#pragma once

#include <everkernel/primitives/arguments.hpp>
#include <everkernel/primitives/request.hpp>

#include <cstddef>
#include <type_traits>
#include <vector>

namespace everkernel {

/// The most blocks that a kernel of the runtime's has.
inline constexpr unsigned kMaxPrimitiveBlocks = 1024;

/// The scratch memory of any of these tasks, for any number of items. It need not be zeroed, and tasks may share it.
inline constexpr std::size_t kPrimitiveScratchBytes = primitive_scratch_bytes(kMaxPrimitiveBlocks);

/// Any Span or Buffer of numbers, or nothing. Counts, positions and lengths are integers of 4 or 8 bytes.
using NumbersIn = detail::AnyArray<const void>;
using NumbersOut = detail::AnyArray<void>;

/// Combines two values of the type `T` into one.
template <class T>
struct Operator {
  Operator(Plus /*plus*/ = {}) {}
  Operator(Minimum /*minimum*/) : functor{.kind = detail::FunctorKind::minimum} {}
  Operator(Maximum /*maximum*/) : functor{.kind = detail::FunctorKind::maximum} {}

  /// `object` runs on the CPU executor, and its bytes go to the struct that `code` names. `neutral` changes no sum.
  template <class F>
  Operator(const F& object, const T& neutral, const DeviceCode& code)
      : functor(detail::users_functor<void, T, 2>(object, code)), identity(detail::object_bytes(neutral)) {}

  detail::AnyFunctor functor{};
  std::vector<std::byte> identity{};
};

/// Says something of one item, or of two. By default, whether it is not zero, or whether they are equal.
template <class T, int kItems = 1>
struct Predicate {
  Predicate() = default;

  template <class F>
  Predicate(const F& object, const DeviceCode& code) : functor(detail::users_functor<bool, T, kItems>(object, code)) {}

  detail::AnyFunctor functor{};
};

/// Gives an item's bin. By default an integer is the number of its own.
template <class T>
struct BinOf {
  BinOf() = default;
  BinOf(const EvenBins& bins)
      : functor{.kind = detail::FunctorKind::even_bins, .members = detail::object_bytes(bins)} {}

  template <class F>
  BinOf(const F& object, const DeviceCode& code) : functor(detail::users_functor<long long, T, 1>(object, code)) {}

  detail::AnyFunctor functor{};
};

// Every `count` is one integer, which the task reads when it runs. It takes that many items, or all if there are fewer.

struct CountOptions {
  NumbersIn count{};
};

template <class Sum>
struct ReduceOptions {
  NumbersIn count{};
  Operator<Sum> op{};
};

template <class Sum>
struct ScanOptions {
  NumbersIn count{};
  Operator<Sum> op{};
  /// One element, for the sum of all.
  NumbersOut total{};
};

template <class T>
struct SelectOptions {
  NumbersIn count{};
  Predicate<T> keep{};
  /// In place of `keep`: a number for each item, which is picked if that is not zero.
  NumbersIn flags{};
  /// Where in the input each picked item was.
  NumbersOut positions{};
};

template <class T>
struct RunOptions {
  NumbersIn count{};
  Predicate<T, 2> equal{};
  /// Where each run starts.
  NumbersOut positions{};
};

template <class T>
struct HistogramOptions {
  NumbersIn count{};
  BinOf<T> bin_of{};
};

struct TopKOptions {
  NumbersIn count{};
  bool smallest = false;
  NumbersOut positions{};
  /// One integer: k, or the count if that is less.
  NumbersOut found{};
};

namespace detail {

/// Keeps a parameter out of the deduction.
template <class T>
using Plain = std::remove_const_t<T>;

template <class T, class Sum>
Task scan_task(Primitive primitive, Span<T> items, Span<Sum> sums, Span<void> scratch,
               const ScanOptions<Sum>& options) {
  return primitive_task({.primitive = primitive,
                         .items = items,
                         .output = sums,
                         .summary = options.total,
                         .scratch = scratch,
                         .count = options.count,
                         .functor = options.op.functor,
                         .value = options.op.identity});
}

template <class T>
Task select_task(Primitive primitive, Span<const T> items, Span<T> picked, const NumbersOut& rejected,
                 const NumbersOut& found, Span<void> scratch, const SelectOptions<T>& options) {
  return primitive_task({.primitive = primitive,
                         .items = items,
                         .output = picked,
                         .extra = rejected,
                         .summary = found,
                         .scratch = scratch,
                         .count = options.count,
                         .flags = options.flags,
                         .positions = options.positions,
                         .functor = options.keep.functor});
}

template <class T>
Task runs_task(Primitive primitive, Span<const T> items, Span<T> picked, const NumbersOut& lengths,
               const NumbersOut& found, Span<void> scratch, const RunOptions<T>& options) {
  return primitive_task({.primitive = primitive,
                         .items = items,
                         .output = picked,
                         .extra = lengths,
                         .summary = found,
                         .scratch = scratch,
                         .count = options.count,
                         .positions = options.positions,
                         .functor = options.equal.functor});
}

}  // namespace detail

// Each function throws InvalidArgument if sizes or types do not fit, buffers overlap or the scratch is too small.

template <class T>
Task fill(Span<T> items, const detail::Plain<T>& value, const CountOptions& options = {}) {
  return detail::primitive_task({.primitive = detail::Primitive::fill,
                                 .output = items,
                                 .count = options.count,
                                 .value = detail::object_bytes(value)});
}

template <class T>
Task copy(Span<T> items, Span<detail::Plain<T>> copies, const CountOptions& options = {}) {
  return detail::primitive_task(
      {.primitive = detail::Primitive::copy, .items = items, .output = copies, .count = options.count});
}

/// Converts the items to `Sum`, and combines them in some fixed order into `result[0]`.
template <class T, class Sum>
Task reduce(Span<T> items, Span<Sum> result, Span<void> scratch,
            const ReduceOptions<detail::Plain<Sum>>& options = {}) {
  return detail::scan_task<T, Sum>(detail::Primitive::reduce, items, result, scratch,
                                   {.count = options.count, .op = options.op});
}

/// `sums[i]` combines the items up to i, in their order. `sums` may be `items`.
template <class T, class Sum>
Task inclusive_scan(Span<T> items, Span<Sum> sums, Span<void> scratch,
                    const ScanOptions<detail::Plain<Sum>>& options = {}) {
  return detail::scan_task(detail::Primitive::inclusive_scan, items, sums, scratch, options);
}

/// The same for the items before i.
template <class T, class Sum>
Task exclusive_scan(Span<T> items, Span<Sum> sums, Span<void> scratch,
                    const ScanOptions<detail::Plain<Sum>>& options = {}) {
  return detail::scan_task(detail::Primitive::exclusive_scan, items, sums, scratch, options);
}

// The next four keep the items' order. Each output takes as many as it has room for, and `found[0]` counts them all.

template <class T>
Task select(Span<T> items, Span<detail::Plain<T>> picked, const NumbersOut& found, Span<void> scratch,
            const SelectOptions<detail::Plain<T>>& options = {}) {
  return detail::select_task<detail::Plain<T>>(detail::Primitive::select, items, picked, {}, found, scratch, options);
}

template <class T>
Task partition(Span<T> items, Span<detail::Plain<T>> picked, Span<detail::Plain<T>> rejected, const NumbersOut& found,
               Span<void> scratch, const SelectOptions<detail::Plain<T>>& options = {}) {
  return detail::select_task<detail::Plain<T>>(detail::Primitive::partition, items, picked, rejected, found, scratch,
                                               options);
}

/// Picks the first item of each run of equal neighbours.
template <class T>
Task unique(Span<T> items, Span<detail::Plain<T>> picked, const NumbersOut& found, Span<void> scratch,
            const RunOptions<detail::Plain<T>>& options = {}) {
  return detail::runs_task<detail::Plain<T>>(detail::Primitive::unique, items, picked, {}, found, scratch, options);
}

template <class T>
Task run_lengths(Span<T> items, Span<detail::Plain<T>> picked, const NumbersOut& lengths, const NumbersOut& found,
                 Span<void> scratch, const RunOptions<detail::Plain<T>>& options = {}) {
  return detail::runs_task<detail::Plain<T>>(detail::Primitive::run_lengths, items, picked, lengths, found, scratch,
                                             options);
}

/// Sets `counts[i]` to the number of items in bin i. Items of other bins count nowhere.
template <class T>
Task histogram(Span<T> items, const NumbersOut& counts, const HistogramOptions<detail::Plain<T>>& options = {}) {
  return detail::primitive_task({.primitive = detail::Primitive::histogram,
                                 .items = items,
                                 .output = counts,
                                 .count = options.count,
                                 .functor = options.bin_of.functor});
}

/// Picks the `picked.size()` greatest items, and of equal ones the first. They keep their order.
template <class T>
Task top_k(Span<T> items, Span<detail::Plain<T>> picked, Span<void> scratch, const TopKOptions& options = {}) {
  return detail::primitive_task({.primitive = detail::Primitive::top_k,
                                 .items = items,
                                 .output = picked,
                                 .summary = options.found,
                                 .scratch = scratch,
                                 .count = options.count,
                                 .positions = options.positions,
                                 .smallest = options.smallest});
}

}  // namespace everkernel
