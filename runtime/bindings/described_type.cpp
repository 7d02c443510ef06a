#include "runtime/bindings/described_type.hpp"

#include <everkernel/hand_off.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstring>

#include "runtime/graph/private.hpp"

namespace everkernel::detail {
namespace {

struct PlainView {
  const void* data;
  std::uint64_t bytes;
};
static_assert(sizeof(PlainView) == sizeof(In<void>));

/// It is the same for every type of element.
constexpr std::uint64_t kHandedKind = kFieldKind<Handed<char>>;

bool is_view(const ArgumentField& field) { return field.role >= FieldRole::in; }

Access access_of(const ArgumentField& field) {
  if (field.role == FieldRole::handed) return Access::in;
  return static_cast<Access>(static_cast<int>(field.role) - static_cast<int>(FieldRole::in));
}

std::uint64_t kind_of(const ArgumentField& field) {
  if (field.role == FieldRole::pointer) return kFieldKind<void*>;
  if (field.role == FieldRole::handed) return kHandedKind;
  std::uint64_t element = field.element_bytes;
  if (field.floating && field.element_bytes == sizeof(float)) element = kFieldKind<float>;
  if (field.floating && field.element_bytes == sizeof(double)) element = kFieldKind<double>;
  return is_view(field) ? view_kind(element, access_of(field)) : element;
}

std::size_t element_alignment_of(const ArgumentField& field) {
  if (field.element_alignment != 0) return field.element_alignment;
  if (field.element_bytes % 2 == 1) return 1;
  return field.floating && std::has_single_bit(field.element_bytes) ? field.element_bytes : 0;
}

/// Whether `name` can follow `->` in generated source, and be no more than a path to a member there.
bool is_member_path(std::string_view name) {
  const auto take = [&](auto belongs) {
    const auto length = std::ranges::find_if_not(name, belongs) - name.begin();
    name.remove_prefix(length);
    return length > 0;
  };
  const auto skip = [&](char mark) {
    const bool found = name.starts_with(mark);
    name.remove_prefix(found ? 1 : 0);
    return found;
  };
  const auto is_digit = [](unsigned char c) { return std::isdigit(c) != 0; };
  do {
    if (take(is_digit) || !take([](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; })) return false;
    while (skip('[')) {
      if (!take(is_digit) || !skip(']')) return false;
    }
  } while (skip('.'));
  return name.empty();
}

ArgumentLayout described_layout(const std::string& type_name, const ArgumentStruct& arguments) {
  const auto refuse = [&](const std::string& why) {
    throw InvalidArgument(fmt::format("Task type \"{}\": {}.", type_name, why));
  };
  if (arguments.bytes == 0 || arguments.bytes > kMaxArgumentBytes) {
    refuse(fmt::format("its arguments take {} bytes, but must take 1 to {}", arguments.bytes, kMaxArgumentBytes));
  }
  ArgumentLayout layout{&typeid(ArgumentStruct), arguments.bytes, 0, {}, {}, arguments.declaration};
  std::size_t alignment = std::max<std::size_t>(arguments.alignment, 1);
  std::size_t end = 0;
  for (const ArgumentField& field : arguments.fields) {
    if (!is_member_path(field.name)) refuse(fmt::format("\"{}\" cannot be the name of an argument", field.name));
    const std::size_t bytes = bytes_of(field);
    if (is_view(field) ? field.element_bytes == 0 : !std::has_single_bit(bytes) || bytes > 8) {
      refuse(fmt::format("`{}` cannot have elements of {} bytes", field.name, field.element_bytes));
    }
    const std::size_t its_alignment = is_view(field) ? alignof(PlainView) : bytes;
    if (field.offset < end || field.offset % its_alignment != 0 || field.offset > arguments.bytes ||
        bytes > arguments.bytes - field.offset) {
      refuse(fmt::format("`{}` must be aligned, follow the field before it, and lie inside the struct", field.name));
    }
    end = field.offset + bytes;
    alignment = std::max(alignment, its_alignment);
    if (is_view(field)) layout.views.push_back({field.offset, access_of(field), element_alignment_of(field)});
    if (is_view(field) || layout.fields.size() < kFingerprintFields) {
      layout.fields.push_back({field.name, field.offset, kind_of(field)});
    }
  }
  if (!std::has_single_bit(alignment) || alignment > 16 || arguments.bytes % alignment != 0) {
    refuse("the alignment of its arguments must be 1, 2, 4, 8 or 16, and divide their size");
  }
  layout.fingerprint = empty_fingerprint(arguments.bytes, alignment);
  for (std::size_t i = 0; i < layout.fields.size() && i < kFingerprintFields; ++i) {
    layout.fingerprint = with_field(layout.fingerprint, layout.fields[i].kind);
  }
  return layout;
}

/// Adds the marks of all views, or removes them.
void toggle_marks(std::byte* arguments, const std::vector<ViewField>& views) {
  for (const auto& [offset, access, alignment] : views) {
    PlainView view{};
    std::memcpy(&view, arguments + offset, sizeof(view));
    view.bytes ^= (kViewMark + static_cast<std::uint64_t>(access)) << kViewSizeBits;
    std::memcpy(arguments + offset, &view, sizeof(view));
  }
}

template <class Function>
auto with_plain_views(Function function, const ArgumentLayout& layout) {
  return
      [function = std::move(function), bytes = layout.bytes, views = layout.views](const void* arguments, auto more) {
        alignas(16) std::array<std::byte, kMaxArgumentBytes> plain;
        std::memcpy(plain.data(), arguments, bytes);
        toggle_marks(plain.data(), views);
        return function(plain.data(), more);
      };
}

}  // namespace

std::size_t bytes_of(const ArgumentField& field) {
  if (is_view(field)) return sizeof(PlainView);
  return field.role == FieldRole::pointer ? sizeof(void*) : field.element_bytes;
}

DescribedType describe_type(TypeDefinition<const void*> definition, const ArgumentStruct& arguments) {
  ArgumentLayout layout = described_layout(definition.name, arguments);
  if (definition.tiles) definition.tiles = with_plain_views(std::move(definition.tiles), layout);
  if (definition.cpu) definition.cpu = with_plain_views(std::move(definition.cpu), layout);
  return make_record(TypeRecord{std::move(definition), std::move(layout)});
}

Task described_task(const DescribedType& type, std::span<const std::byte> arguments) {
  const std::string& name = type->definition.name;
  if (arguments.size() != type->layout.bytes) {
    throw InvalidArgument(fmt::format("Task type \"{}\" takes {} bytes of arguments, not {}.", name, type->layout.bytes,
                                      arguments.size()));
  }
  for (const ViewField& field : type->layout.views) {
    PlainView view{};
    std::memcpy(&view, &arguments[field.offset], sizeof(view));
    if (view.bytes < kPolledBit && (view.data != nullptr || view.bytes == 0)) continue;
    const NamedField& named = *std::ranges::find(type->layout.fields, field.offset, &NamedField::offset);
    if (named.kind == kHandedKind && view.bytes / kPolledBit == 1) continue;
    throw InvalidArgument(
        fmt::format("The view `{}` of a {} task cannot have {} bytes at {}.", named.name, name, view.bytes, view.data));
  }
  std::vector<std::byte> marked(arguments.begin(), arguments.end());
  toggle_marks(marked.data(), type->layout.views);
  return Private::task(type, marked);
}

void install_type(Runtime& runtime, const DescribedType& type, const DescribedType& code) {
  const auto same = [](const NamedField& a, const NamedField& b) { return a.offset == b.offset && a.kind == b.kind; };
  if (type->layout.fingerprint != code->layout.fingerprint ||
      !std::ranges::equal(type->layout.fields, code->layout.fields, same)) {
    throw InvalidArgument(
        fmt::format("Task type \"{}\": new code cannot change its arguments.", type->definition.name));
  }
  Private::install(runtime, type, code);
}

}  // namespace everkernel::detail
