#include "kernels/primitives/checks.hpp"

#include <everkernel/primitives.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <string>
#include <string_view>

#include "kernels/built_in.hpp"
#include "kernels/primitives/numbers.hpp"

namespace everkernel::detail {
namespace {

/// What users call a primitive, and the arrays whose meaning depends on it.
struct PrimitiveNames {
  std::string_view primitive;
  std::string_view output;
  std::string_view extra = "";
  std::string_view summary = "found";
};

PrimitiveNames names_of(Primitive primitive) {
  switch (primitive) {
    case Primitive::fill: return {"fill", "items"};
    case Primitive::copy: return {"copy", "copies"};
    case Primitive::reduce: return {"reduce", "result"};
    case Primitive::inclusive_scan: return {"inclusive_scan", "sums", "", "total"};
    case Primitive::exclusive_scan: return {"exclusive_scan", "sums", "", "total"};
    case Primitive::select: return {"select", "picked"};
    case Primitive::partition: return {"partition", "picked", "rejected"};
    case Primitive::unique: return {"unique", "picked"};
    case Primitive::run_lengths: return {"run_lengths", "picked", "lengths"};
    case Primitive::histogram: return {"histogram", "counts"};
    default: return {"top_k", "picked"};
  }
}

class RequestChecks {
 public:
  explicit RequestChecks(const PrimitiveRequest& request) : request_(request), names_(names_of(request.primitive)) {}

  void check() const {
    check_functor();
    if (request_.count.is_given()) {
      require_integers("count", request_.count, 0);
      require_size("count", request_.count, 1);
    }
    if (request_.primitive != Primitive::copy) {
      const std::size_t bytes = std::max(request_.items.element.bytes, request_.output.element.bytes);
      if (bytes > kMaxItemBytes) refuse(fmt::format("an item has at most {} bytes, not {}", kMaxItemBytes, bytes));
      if (request_.items.element.alignment > 16) refuse("an item is aligned to at most 16 bytes");
    }
    switch (request_.primitive) {
      case Primitive::fill: break;
      case Primitive::copy:
        require_like_items(names_.output, request_.output);
        require_size(names_.output, request_.output, request_.items.size());
        break;
      case Primitive::reduce:
      case Primitive::inclusive_scan:
      case Primitive::exclusive_scan: check_sums(); break;
      case Primitive::histogram: check_histogram(); break;
      default: check_picks();
    }
    check_memory();
  }

 private:
  [[noreturn]] void refuse(const std::string& why) const {
    throw InvalidArgument(fmt::format("{}: {}.", names_.primitive, why));
  }

  [[nodiscard]] bool has_users_functor() const { return request_.functor.kind == FunctorKind::users; }

  template <class Void>
  void require_size(std::string_view name, const AnyArray<Void>& array, std::size_t size) const {
    if (array.size() != size) refuse(fmt::format("`{}` has {} elements, but must have {}", name, array.size(), size));
  }

  template <class Void>
  void require_integers(std::string_view name, const AnyArray<Void>& array, std::size_t greatest) const {
    const Element& element = array.element;
    if (!is_integer(element) || (element.bytes != 4 && element.bytes != 8)) {
      refuse(fmt::format("`{}` must hold integers of 4 or 8 bytes", name));
    }
    if (element.bytes == 4 && greatest >> (element.kind == ElementKind::signed_integer ? 31 : 32) != 0) {
      refuse(fmt::format("`{}` may have to hold {}, so it needs integers of 8 bytes", name, greatest));
    }
  }

  void require_like_items(std::string_view name, const AnyArray<void>& array) const {
    if (array.is_given() && array.element != request_.items.element) {
      refuse(fmt::format("`{}` must have the type of `items`", name));
    }
  }

  void check_functor() const {
    if (!has_users_functor()) return;
    const AnyFunctor& functor = request_.functor;
    if (functor.code.name.empty()) refuse("give the `name` of the functor's struct in the device source");
    if (functor.code.file.empty() == functor.code.source.empty()) refuse("give the functor's `file` or its `source`");
    if (functor.members.size() > kMaxItemBytes) {
      refuse(fmt::format("a functor's members take at most {} bytes, not {}", kMaxItemBytes, functor.members.size()));
    }
  }

  void check_sums() const {
    const Element& item = request_.items.element;
    const Element& sum = request_.output.element;
    require_size(names_.output, request_.output, request_.primitive == Primitive::reduce ? 1 : request_.items.size());
    const bool is_arithmetic = is_number(sum) && (is_integer(sum) || sum.bytes >= 4);
    if (!is_arithmetic && !has_users_functor()) {
      refuse(fmt::format("`{}` must hold integers, floats or doubles, unless `op` is your own", names_.output));
    }
    if (!is_arithmetic || !is_number(item)) require_like_items(names_.output, request_.output);
    if (is_integer(sum) && !is_integer(item)) refuse("floating-point items need floating-point sums");
    if (!request_.summary.is_given()) return;
    if (request_.summary.element != sum) refuse("`total` must have the type of `sums`");
    require_size(names_.summary, request_.summary, 1);
  }

  void check_histogram() const {
    require_integers(names_.output, request_.output, request_.items.size());
    if (request_.functor.kind == FunctorKind::usual && !is_integer(request_.items.element)) {
      refuse("only an integer is the number of a bin; give other items even bins, or a `bin_of` of your own");
    }
    if (request_.functor.kind != FunctorKind::even_bins) return;
    if (!is_number(request_.items.element)) refuse("even bins are for numbers; give a `bin_of` of your own");
    EvenBins even{};
    std::memcpy(&even, request_.functor.members.data(), sizeof(even));
    if (even.low >= even.high || !std::isfinite((even.high - even.low) * static_cast<double>(even.bins))) {
      refuse(fmt::format("even bins need a finite range that ascends, not {} to {}", even.low, even.high));
    }
    require_size(names_.output, request_.output, even.bins);
  }

  void check_picks() const {
    const std::size_t size = request_.items.size();
    require_like_items(names_.output, request_.output);
    if (request_.primitive == Primitive::partition) require_like_items(names_.extra, request_.extra);
    if (request_.primitive == Primitive::run_lengths) require_integers(names_.extra, request_.extra, size);
    if (request_.positions.is_given()) require_integers("positions", request_.positions, size - (size > 0 ? 1 : 0));
    if (request_.primitive == Primitive::top_k) {
      if (!is_number(request_.items.element)) refuse("`items` must hold numbers");
      if (request_.positions.is_given()) require_size("positions", request_.positions, request_.output.size());
    }
    // Without it, nobody could tell an output that was too short.
    if (request_.summary.is_given() || request_.primitive != Primitive::top_k) {
      require_integers("found", request_.summary,
                       request_.primitive == Primitive::top_k ? request_.output.size() : size);
      require_size("found", request_.summary, 1);
    }
    if (request_.flags.is_given()) {
      if (has_users_functor()) refuse("give `flags` or `keep`, not both");
      if (!is_number(request_.flags.element)) refuse("`flags` must hold numbers");
      require_size("flags", request_.flags, size);
    } else if (!has_users_functor() && !is_number(request_.items.element)) {
      refuse("items that are not numbers need a predicate of your own");
    }
  }

  void check_memory() const {
    struct Part {
      std::string_view name;
      Span<const void> memory;
      std::size_t alignment;
    };
    const auto part = [](std::string_view name, const auto& array) {
      return Part{name, array.memory, array.element.alignment};
    };
    const bool scans =
        request_.primitive == Primitive::inclusive_scan || request_.primitive == Primitive::exclusive_scan;
    const bool in_place = scans && request_.items.memory.data() == request_.output.memory.data() &&
                          request_.items.element.bytes == request_.output.element.bytes;
    constexpr std::size_t kWritten = 5;
    const std::array parts{
        part(names_.output, request_.output),   part(names_.extra, request_.extra),
        part(names_.summary, request_.summary), part("positions", request_.positions),
        Part{"scratch", request_.scratch, 1},   part("items", in_place ? AnyArray<const void>() : request_.items),
        part("count", request_.count),          part("flags", request_.flags)};
    const auto title = [&](const Part& of) { return fmt::format("{}: `{}`", names_.primitive, of.name); };
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (parts[i].memory.empty()) continue;
      require_bytes(title(parts[i]), parts[i].memory, 0, parts[i].alignment);
      for (std::size_t j = 0; j < std::min(i, kWritten); ++j) {
        if (parts[j].memory.empty()) continue;
        require_apart(title(parts[j]), parts[j].memory, fmt::format("`{}`", parts[i].name), parts[i].memory);
      }
    }
    const bool has_scratch = request_.primitive != Primitive::fill && request_.primitive != Primitive::copy &&
                             request_.primitive != Primitive::histogram;
    if (has_scratch) require_bytes(title({"scratch", {}, 1}), request_.scratch, kPrimitiveScratchBytes, 1);
  }

  const PrimitiveRequest& request_;
  PrimitiveNames names_;
};

}  // namespace

void check_request(const PrimitiveRequest& request) { RequestChecks(request).check(); }

}  // namespace everkernel::detail
