// Turns Python's dictionaries into the library's structs, and back. fields.hpp lists what they hold, and enums.cpp the
// enumerators.
//
// An enumerator is its name, a time is in seconds, and None leaves a field at its default.
#pragma once

#include <everkernel/decoder.hpp>
#include <everkernel/gemm.hpp>
#include <everkernel/sort.hpp>

#include <nanobind/stl/optional.h>

#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runtime/bindings/python/gil.hpp"

namespace everkernel::detail {

/// What NumPy calls the elements of a Span. Empty for a struct, and for bytes.
template <class T>
inline constexpr const char* kElementName = "";
template <>
inline constexpr const char* kElementName<float> = "float32";
template <>
inline constexpr const char* kElementName<std::int32_t> = "int32";
template <>
inline constexpr const char* kElementName<std::uint32_t> = "uint32";

// What `to_python` returns has the type that the module's stub shows.
template <class T>
using Typed = nb::typed<nb::object, T>;
using Fields = nb::typed<nb::dict, nb::str, nb::any>;

/// A message may quote a path or a damaged file, which need not be UTF-8.
nb::str text_to_python(std::string_view text);

template <class T>
auto to_python(const T& value);
template <class T>
auto to_python(const std::optional<T>& value);
template <class T>
auto to_python(const std::vector<T>& values);
template <class T>
nb::typed<nb::tuple, int, int> to_python(const Span<T>& span) {
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(span.data()), span.bytes());
}
inline nb::str to_python(const std::string& text) { return text_to_python(text); }
inline Typed<Owned<Task>> to_python(const Task& task) { return nb::cast(Owned(task)); }
inline Typed<family::Setting> to_python(const family::Setting& setting) {
  return nb::cast(setting, nb::rv_policy::copy);
}
nb::object to_python(const family::HasTensor& has_tensor);
nb::object to_python(const family::Declarations& declarations);
nb::object to_python(const family::StepBuilder& builder);
/// The name of its kind, and its fields.
nb::object to_python(const family::Block& block);

/// Fills a struct. Its Spans come from `uses`, the Python object that checks the arrays and keeps them alive.
class Reader {
 public:
  explicit Reader(nb::handle given, nb::handle uses) : given_(given), uses_(uses) {}

  template <class T>
  void operator()(const char* name, T& field) {
    if (const nb::handle value = find(name)) read(name, value, field);
  }

  template <class T>
  void read(const char* name, nb::handle value, T& to) const {
    if constexpr (std::is_enum_v<T>) {
      to = nb::cast<T>(enumerator(nb::type<T>(), name, value));
    } else if constexpr (std::is_arithmetic_v<T>) {
      if (!nb::try_cast(value, to)) refuse(name, value, number_description<T>());
    } else {
      if (!nb::isinstance<nb::dict>(value)) refuse(name, value, "a dict");
      Reader inner(value, uses_);
      fields(inner, to);
      inner.refuse_others(name);
    }
  }

  void read(const char* name, nb::handle value, std::string& to) const;
  void read(const char* name, nb::handle value, std::filesystem::path& to) const;
  void read(const char* name, nb::handle value, std::chrono::microseconds& to) const;
  void read(const char* name, nb::handle value, SortSpan& to) const;
  void read(const char* name, nb::handle value, Stream& to) const;
  void read(const char* /*name*/, nb::handle value, Task& to) const { to = *nb::cast<Owned<Task>&>(value); }

  template <class T>
  void read(const char* name, nb::handle value, std::optional<T>& to) const {
    read(name, value, to.emplace());
  }

  /// Numbers may also come as `bytes`, which is much quicker for a mask.
  template <class T>
  void read(const char* name, nb::handle value, std::vector<T>& to) const {
    if constexpr (std::is_arithmetic_v<T>) {
      if (nb::isinstance<nb::bytes>(value)) {
        const auto bytes = nb::borrow<nb::bytes>(value);
        const auto* first = static_cast<const T*>(bytes.data());
        const std::size_t count = bytes.size() / sizeof(T);
        return to.assign(first, first + count);
      }
    }
    for (const nb::handle element : as_list(name, value)) {
      if constexpr (std::is_same_v<T, Task>) {
        to.push_back(*nb::cast<Owned<Task>&>(element));
      } else {
        read(name, element, to.emplace_back());
      }
    }
  }

  template <class Key, class Value>
  void read(const char* name, nb::handle value, std::map<Key, Value>& to) const {
    if (!nb::hasattr(value, "items")) refuse(name, value, "a dict");
    for (const nb::handle item : value.attr("items")()) {
      Key key{};
      read(name, nb::object(item[0]), key);
      read(name, nb::object(item[1]), to[key]);
    }
  }

  template <class T>
  void read(const char* name, nb::handle value, Span<T>& to) const {
    using Element = std::remove_const_t<T>;
    to = take(name, value, !std::is_const_v<T>, kElementName<Element>, kElementBytes<T>).template as<T>();
  }

  template <class Void>
  void read(const char* name, nb::handle value, Numbers<Void>& to) const {
    read(name, value, to.data);
    read(name, uses_.attr("number_type")(name), to.type);
  }

  template <class Result, class... Arguments>
  void read(const char* name, nb::handle value, std::function<Result(Arguments...)>& to) const {
    if (PyCallable_Check(value.ptr()) == 0) refuse(name, value, "a function");
    to = [=, function = shared_reference(value)](Arguments... arguments) {
      const GilHeld gil;
      const nb::object returned = nb::handle(function.get())(to_python(arguments)...);
      if constexpr (!std::is_void_v<Result>) {
        Result result{};
        Reader({}, {}).read(name, returned, result);
        return result;
      }
    };
  }

 private:
  template <class T>
  static std::string number_description() {
    using Limits = std::numeric_limits<T>;
    if constexpr (std::is_same_v<T, bool>) return "True or False";
    if constexpr (std::is_floating_point_v<T>) return "a number";
    return "an integer from " + std::to_string(Limits::min()) + " to " + std::to_string(Limits::max());
  }

  [[noreturn]] static void refuse(const char* name, nb::handle value, const std::string& expected);
  static nb::object enumerator(nb::handle type, const char* name, nb::handle value);
  static nb::list as_list(const char* name, nb::handle value);
  [[nodiscard]] Span<void> take(const char* name, nb::handle value, bool writes, const char* element,
                                std::size_t element_bytes) const;
  /// Nothing if the field is missing or None.
  nb::handle find(const char* name);
  void refuse_others(const char* what) const;

  nb::handle given_;
  nb::handle uses_;
  std::vector<std::string_view> known_;
  std::size_t found_ = 0;
};

template <class T>
T from_python(const char* name, nb::handle value, nb::handle uses = {}) {
  T result{};
  Reader({}, uses).read(name, value, result);
  return result;
}

struct Writer {
  template <class T>
  void operator()(const char* name, const T& field) {
    written[name] = to_python(field);
  }

  Fields written;
};

template <class T>
auto to_python(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return nb::str(nb::cast(value).attr("_name_"));
  } else if constexpr (std::is_arithmetic_v<T>) {
    return Typed<T>(nb::cast(value));
  } else {
    Writer writer;
    fields(writer, const_cast<T&>(value));
    return writer.written;
  }
}

template <class T>
auto to_python(const std::optional<T>& value) {
  using Result = Typed<std::optional<decltype(to_python(*value))>>;
  return Result(value ? nb::object(to_python(*value)) : nb::none());
}

template <class T>
auto to_python(const std::vector<T>& values) {
  nb::typed<nb::list, decltype(to_python(values.front()))> list;
  for (const T& value : values) list.append(to_python(value));
  return list;
}

/// Calls the library without the GIL, and converts what it returns.
template <class Function>
auto ask(Function function) {
  return to_python(without_gil(function));
}

}  // namespace everkernel::detail
