// Splits C++ source into lines and recognises the few preprocessor directives that wrapping a task type must follow.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace everkernel::detail {

struct Line {
  enum Kind : std::uint8_t { other, quoted_include, angled_include, define, pragma_once, end_of_branch };

  std::string_view text;  // Without its line ending.
  Kind kind = other;
  std::string subject{};    // The file or the macro.
  std::string_view rest{};  // What follows an include or `#pragma once`, such as a comment.

  [[nodiscard]] bool is_include() const { return kind == quoted_include || kind == angled_include; }
};

/// Drops a byte order mark. Lines inside comments are no directives.
std::vector<Line> split_lines(std::string_view source);

}  // namespace everkernel::detail
