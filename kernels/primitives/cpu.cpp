// Items are moved as bytes, and only the functors know their types.
#include "kernels/primitives/cpu.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/primitives/numbers.hpp"

namespace everkernel::detail {
namespace {

const std::byte* item_at(const In<void>& items, std::size_t bytes, std::uint64_t index) {
  return items.as<const std::byte>() + index * bytes;
}

/// Does nothing beyond the end.
void store_item(const Out<void>& to, std::size_t bytes, std::uint64_t index, const void* item) {
  if (index * bytes < to.bytes()) std::memcpy(to.as<std::byte>() + index * bytes, item, bytes);
}

template <class F>
FunctorOnCpu built_in_functor(const Element& element) {
  return with_number(element, []<class T>(T) -> FunctorOnCpu {
    return [](const void* members, const void* a, [[maybe_unused]] const void* b, void* result) {
      const F& functor = *static_cast<const F*>(members);
      if constexpr (std::is_invocable_v<F, T>) {
        *static_cast<long long*>(result) = functor(*static_cast<const T*>(a));
      } else if constexpr (std::is_same_v<F, Equal>) {
        *static_cast<long long*>(result) = functor(*static_cast<const T*>(a), *static_cast<const T*>(b));
      } else if constexpr (std::is_arithmetic_v<T>) {
        *static_cast<T*>(result) = functor(*static_cast<const T*>(a), *static_cast<const T*>(b));
      }
    };
  });
}

template <class Usual>
FunctorOnCpu functor_on_cpu(const AnyFunctor& functor, const Element& element) {
  switch (functor.kind) {
    case FunctorKind::usual: return built_in_functor<Usual>(element);
    case FunctorKind::minimum: return built_in_functor<Minimum>(element);
    case FunctorKind::maximum: return built_in_functor<Maximum>(element);
    case FunctorKind::even_bins: return built_in_functor<EvenBins>(element);
    default: return functor.cpu;
  }
}

long long answer_of(const FunctorOnCpu& functor, const AnyValue& members, const void* a, const void* b = nullptr) {
  long long answer = 0;
  functor(&members, a, b, &answer);
  return answer;
}

using Conversion = void (*)(const void* from, void* to);

/// Null between equal types.
Conversion conversion_between(const Element& from, const Element& to) {
  if (from == to) return nullptr;
  return with_number(from, [&]<class From>(From) {
    return with_number(to, []<class To>(To) -> Conversion {
      return [](const void* item, void* sum) {
        *static_cast<To*>(sum) = primitives::convert<To>(*static_cast<const From*>(item));
      };
    });
  });
}

void fill_items_on_cpu(const SumArguments& on, Tile tile) {
  const auto [begin, end] = tile.share(count_of(on));
  for (std::size_t i = begin; i < end; ++i) store_item(on.output, on.item_bytes, i, &on.value);
}

void copy_on_cpu(const SumArguments& on, Tile tile) {
  const auto [begin, end] = tile.share(count_of(on) * on.item_bytes);
  std::copy(item_at(on.items, 1, begin), item_at(on.items, 1, end), on.output.as<std::byte>() + begin);
}

struct SumsOnCpu {
  FunctorOnCpu op;
  Conversion convert;
  std::size_t sum_bytes;
  bool scans;

  void operator()(const SumArguments& on, Tile /*tile*/) const {
    const auto combine = [&](const AnyValue& a, const AnyValue& b) {
      AnyValue sum{};
      op(&on.functor, &a, &b, &sum);
      return sum;
    };
    // In pieces, or a float would stop growing once it is 2^24 times an item.
    constexpr std::uint64_t kPiece = 4096;
    const std::uint64_t count = count_of(on);
    AnyValue total = on.value;
    for (std::uint64_t first = 0; first < count; first += kPiece) {
      AnyValue piece = on.value;
      for (std::uint64_t i = first; i < std::min(count, first + kPiece); ++i) {
        AnyValue item{};
        if (convert != nullptr) {
          convert(item_at(on.items, on.item_bytes, i), &item);
        } else {
          std::memcpy(&item, item_at(on.items, on.item_bytes, i), sum_bytes);
        }
        const AnyValue before = std::exchange(piece, combine(piece, item));
        if (!scans) continue;
        const AnyValue sum = combine(total, on.inclusive ? piece : before);
        store_item(on.output, sum_bytes, i, &sum);
      }
      total = combine(total, piece);
    }
    store_item(scans ? on.total : on.output, sum_bytes, 0, &total);
  }
};

struct HistogramOnCpu {
  FunctorOnCpu bin_of;

  void operator()(const SumArguments& on, Tile /*tile*/) const {
    const IntegerOutput output = integers_of(on.output, on.wide_output);
    std::vector<std::uint64_t> counts(output.size);
    for (std::uint64_t i = 0, count = count_of(on); i < count; ++i) {
      const std::uint64_t bin = answer_of(bin_of, on.functor, item_at(on.items, on.item_bytes, i));
      if (bin < counts.size()) ++counts[bin];
    }
    for (std::size_t bin = 0; bin < counts.size(); ++bin) output.set(bin, counts[bin]);
  }
};

/// Asks `is_picked(i, picked so far)` of each item in turn, and writes those that are. Returns how many they were.
template <class IsPicked>
std::uint64_t pick_items(const PickArguments& on, std::size_t item_bytes, IsPicked is_picked) {
  std::uint64_t found = 0;
  for (std::uint64_t i = 0, count = count_of(on); i < count; ++i) {
    if (!is_picked(i, found)) continue;
    store_item(on.picked, item_bytes, found, item_at(on.items, item_bytes, i));
    integers_of(on.positions, on.wide_positions).set(found++, i);
  }
  integers_of(on.found, on.wide_found).set(0, found);
  return found;
}

struct SelectOnCpu {
  FunctorOnCpu keep;
  std::size_t item_bytes;
  std::size_t flag_bytes;

  void operator()(const PickArguments& on, Tile /*tile*/) const {
    pick_items(on, item_bytes, [&](std::uint64_t i, std::uint64_t found) {
      const std::byte* item = item_at(on.items, item_bytes, i);
      const bool kept = answer_of(keep, on.functor, flag_bytes > 0 ? item_at(on.flags, flag_bytes, i) : item) != 0;
      if (!kept) store_item(on.extra, item_bytes, i - found, item);
      return kept;
    });
  }
};

struct RunsOnCpu {
  FunctorOnCpu equal;
  std::size_t item_bytes;

  void operator()(const PickArguments& on, Tile /*tile*/) const {
    const IntegerOutput lengths = integers_of(on.extra, on.wide_extra);
    std::uint64_t start = 0;
    const std::uint64_t runs = pick_items(on, item_bytes, [&](std::uint64_t i, std::uint64_t found) {
      if (i == 0) return true;
      const std::byte* item = item_at(on.items, item_bytes, i);
      if (answer_of(equal, on.functor, item - item_bytes, item) != 0) return false;
      lengths.set(found - 1, i - std::exchange(start, i));
      return true;
    });
    if (runs > 0) lengths.set(runs - 1, count_of(on) - start);
  }
};

template <class Key>
std::uint64_t code_of_key(const void* key, bool smallest) {
  const sort::KeyOrder<sizeof(Key), sort::KindOf<Key>::kKind> order(0, 8 * sizeof(Key), !smallest);
  return order.code(std::bit_cast<typename sort::Unsigned<sizeof(Key)>::Stored>(*static_cast<const Key*>(key)));
}

struct TopKOnCpu {
  std::uint64_t (*code)(const void* key, bool smallest);
  std::size_t key_bytes;

  void operator()(const PickArguments& on, Tile /*tile*/) const {
    const auto rank_of = [&](std::uint64_t i) {
      return std::pair(code(item_at(on.items, key_bytes, i), on.smallest), i);
    };
    std::vector<std::pair<std::uint64_t, std::uint64_t>> ranks(count_of(on));
    for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i] = rank_of(i);
    const auto first_left_out = ranks.begin() + std::min(ranks.size(), on.picked.bytes() / key_bytes);
    std::nth_element(ranks.begin(), first_left_out, ranks.end());
    pick_items(on, key_bytes, [&](std::uint64_t i, std::uint64_t /*found*/) {
      return first_left_out == ranks.end() || rank_of(i) < *first_left_out;
    });
  }
};

bool lacks_cpu_version(const AnyFunctor& functor) { return functor.kind == FunctorKind::users && !functor.cpu; }

}  // namespace

std::function<void(const SumArguments&, Tile)> sum_on_cpu(const PrimitiveRequest& request) {
  const Element& item = request.items.element;
  const Element& sum = request.output.element;
  if (lacks_cpu_version(request.functor)) return {};
  switch (request.primitive) {
    case Primitive::fill: return fill_items_on_cpu;
    case Primitive::copy: return copy_on_cpu;
    case Primitive::histogram: return HistogramOnCpu{functor_on_cpu<OwnBin>(request.functor, item)};
    default:
      return SumsOnCpu{functor_on_cpu<Plus>(request.functor, sum), conversion_between(item, sum), sum.bytes,
                       request.primitive != Primitive::reduce};
  }
}

std::function<void(const PickArguments&, Tile)> pick_on_cpu(const PrimitiveRequest& request) {
  const Element& item = request.items.element;
  const Element& tested = request.flags.is_given() ? request.flags.element : item;
  if (lacks_cpu_version(request.functor)) return {};
  switch (request.primitive) {
    case Primitive::top_k:
      return TopKOnCpu{with_number(item, []<class Key>(Key) { return &code_of_key<Key>; }), item.bytes};
    case Primitive::unique:
    case Primitive::run_lengths: return RunsOnCpu{functor_on_cpu<Equal>(request.functor, item), item.bytes};
    default:
      return SelectOnCpu{functor_on_cpu<NonZero>(request.functor, tested), item.bytes, request.flags.element.bytes};
  }
}

}  // namespace everkernel::detail
