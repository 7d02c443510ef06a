// Task types whose argument struct no C++ compiler has seen: C and Python describe it, field by field.
//
// To those languages a view is an address and a size in bytes. The functions here add and remove the mark by which the
// rest of the library knows a view, so arguments are unmarked in `described_task` and in a definition's functions.
#pragma once

#include <everkernel/runtime.hpp>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace everkernel::detail {

/// From `in` to `tile_count`, in the order of Access. The size of a `handed` view may have kPolledBit set.
enum class FieldRole : std::uint8_t { value, pointer, in, out, in_out, streamed, constant, tile_count, handed };

struct ArgumentField {
  std::string name;  ///< As the device source would reach it: `inner.taps[2]`.
  std::size_t offset;
  FieldRole role;
  std::size_t element_bytes;          ///< Of the value, or of what a view holds.
  bool floating;                      ///< Whether that is a float or a double.
  std::size_t element_alignment = 0;  ///< Of what a view holds; 0 leaves it to the device's compiler.
};

struct ArgumentStruct {
  std::vector<ArgumentField> fields;  ///< All of them, in order.
  std::size_t bytes;
  std::size_t alignment;      ///< 0 for that of the widest field.
  std::string declaration{};  ///< As in ArgumentLayout.
};

using DescribedType = std::shared_ptr<const TypeRecord>;

/// What the field takes in the struct.
std::size_t bytes_of(const ArgumentField& field);

/// Throws InvalidArgument if the definition or the struct is malformed.
DescribedType describe_type(TypeDefinition<const void*> definition, const ArgumentStruct& arguments);

/// Throws InvalidArgument if `arguments` has the wrong size or a view is impossible.
Task described_task(const DescribedType& type, std::span<const std::byte> arguments);

/// Runtime::add_type if `code` is `type`, and else Runtime::replace_type.
void install_type(Runtime& runtime, const DescribedType& type, const DescribedType& code);

}  // namespace everkernel::detail
