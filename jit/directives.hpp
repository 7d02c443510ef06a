// Splits C++ source into lines, and recognises the few preprocessor directives that the JIT must follow.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace everkernel::detail {

struct Line {
  enum Kind : std::uint8_t { other, include, define, pragma_once, end_of_branch, line_number };

  std::string_view text;  // Without its line ending.
  Kind kind = other;
  std::string_view macro{};  // That it defines.
  /// The first name in quotes or angle brackets after a `#`: of an include, of `__has_include`, or in a macro. Unlike
  /// `kind`, it is set inside a comment too.
  std::string_view file{};
  bool quoted = false;
  std::string_view rest{};  // What follows that name, `#pragma once` or `#line`.
};

/// Drops a byte order mark. Lines inside comments are no directives.
std::vector<Line> split_lines(std::string_view source);

}  // namespace everkernel::detail
