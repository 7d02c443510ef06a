// Reads a task type's device source and wraps it so that its names and macros reach no other type.
#pragma once

#include <everkernel/task.hpp>

#include <string>
#include <vector>

namespace everkernel::detail {

inline constexpr int kMaxIncludeDepth = 64;
inline constexpr std::size_t kMaxSourceBytes = std::size_t{16} << 20;

/// The source stands in the namespace EVERKERNEL_TYPE, a macro, together with the files of its own that it includes
/// in quotes. Includes in angle brackets are libraries, which all types share, so they stand outside.
struct TypeSource {
  std::string text;
  /// The names under which the compiler reports the type's own files.
  std::vector<std::string> files;
  std::vector<std::filesystem::path> include_folders;
};

/// Throws InvalidArgument if a file cannot be read or a limit is passed.
TypeSource read_type_source(const TypeDefinition<const void*>& definition);

/// `text` as a C++ string literal.
std::string string_literal(std::string_view text);

}  // namespace everkernel::detail
