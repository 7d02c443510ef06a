// The primitives that need the whole grid, as tasks.
#pragma once

#include <cuda/std/type_traits>
#include <everkernel/block.cuh>
#include <everkernel/numbers.hpp>
#include <everkernel/primitives.cuh>
#include <kernels/primitives/move_tasks.cuh>

namespace everkernel::detail {

template <class F, int kHostBytes>
struct CheckedFunctor {
  static_assert(sizeof(F) == kHostBytes, "Host and device disagree on the size of the functor's members.");
  using Type = F;
};

template <class Result, class F, class First, class... Rest>
__device__ cuda::std::decay_t<First> first_parameter(Result (F::*)(First, Rest...) const);

/// The device learns the type of a struct from the functor that takes it.
template <class F, int kHostBytes, int kHostAlignment>
struct ItemOf {
  using Type = decltype(first_parameter(&F::operator()));
  static_assert(sizeof(Type) == kHostBytes && alignof(Type) <= kHostAlignment,
                "The functor's parameter has not the size and alignment of the items.");
};

/// The runtime orders what precedes and follows a task, so it needs no barriers of its own for that.
template <int kBytes = kGridSharedBytes>
using TaskPrimitives = GridPrimitives<kBlockThreads, kBytes, false, primitives::TaskScratch<kMaxSms> >;

template <class T>
__device__ __forceinline__ ItemOutput<T> items_of(const Out<void>& view) {
  return {view.as<T>(), view.bytes() / sizeof(T)};
}

template <class T>
__device__ __forceinline__ Picked<T> picked_of(const PickArguments& on) {
  return {items_of<T>(on.picked), integers_of(on.found, on.wide_found), integers_of(on.positions, on.wide_positions)};
}

template <class T, class Sum, class Op>
struct ReduceTask {
  using Arguments = SumArguments;
  using Primitives = TaskPrimitives<2048>;
  using Shared = Primitives::Shared;

  static __device__ __forceinline__ void run(const Arguments& on, Tile, Shared& shared) {
    const Sum identity = on.value.as<Sum>();
    Primitives(shared, on.scratch.data())
        .reduce(on.items.as<const T>(), count_of(on), on.output.as<Sum>(), identity, on.functor.as<Op>());
  }
};

template <class T, class Sum, class Op>
struct ScanTask {
  using Arguments = SumArguments;
  using Shared = TaskPrimitives<>::Shared;

  static __device__ __forceinline__ void run(const Arguments& on, Tile, Shared& shared) {
    Sum* total = on.total.empty() ? nullptr : on.total.as<Sum>();
    TaskPrimitives<>(shared, on.scratch.data())
        .scan(on.items.as<const T>(), count_of(on), on.output.as<Sum>(), on.inclusive, total, on.value.as<Sum>(),
              on.functor.as<Op>());
  }
};

/// `Test` is the functor, or the type of the flags.
template <class T, class Test, int kPick>
struct SelectTask {
  using Arguments = PickArguments;
  using Shared = TaskPrimitives<>::Shared;

  static __device__ __forceinline__ void run(const Arguments& on, Tile, Shared& shared) {
    using primitives::Pick;
    const TaskPrimitives<> grid(shared, on.scratch.data());
    const T* items = on.items.as<const T>();
    if constexpr (Pick{kPick} == Pick::kItems) {
      grid.select(items, count_of(on), on.functor.as<Test>(), picked_of<T>(on), items_of<T>(on.extra));
    } else if constexpr (Pick{kPick} == Pick::kFlagged) {
      grid.select_flagged(items, count_of(on), on.flags.as<const Test>(), picked_of<T>(on), items_of<T>(on.extra));
    } else if constexpr (Pick{kPick} == Pick::kHeads) {
      grid.unique(items, count_of(on), picked_of<T>(on), on.functor.as<Test>());
    } else {
      grid.run_lengths(items, count_of(on), picked_of<T>(on), integers_of(on.extra, on.wide_extra),
                       on.functor.as<Test>());
    }
  }
};

template <class T, class BinOf>
struct HistogramTask {
  using Arguments = SumArguments;
  using Shared = TaskPrimitives<>::Shared;

  static __device__ __forceinline__ void run(const Arguments& on, Tile, Shared& shared) {
    TaskPrimitives<>(shared, nullptr)
        .histogram(on.items.as<const T>(), count_of(on), integers_of(on.output, on.wide_output),
                   on.functor.as<BinOf>());
  }
};

template <class Key>
struct TopKTask {
  using Arguments = PickArguments;
  using Shared = TaskPrimitives<>::Shared;

  static __device__ __forceinline__ void run(const Arguments& on, Tile, Shared& shared) {
    const Picked<Key> picked = picked_of<Key>(on);
    TaskPrimitives<>(shared, on.scratch.data())
        .top_k(on.items.as<const Key>(), count_of(on), picked.items.size, picked, on.smallest);
  }
};

}  // namespace everkernel::detail

namespace everkernel {

/// With a user's functor a task goes by this name, so that the runtime watches it as it does a user's own.
namespace custom = detail;

}  // namespace everkernel
