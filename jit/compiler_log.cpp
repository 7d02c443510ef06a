#include "jit/compiler_log.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "jit/directives.hpp"

namespace everkernel::detail {
namespace {

constexpr auto kNowhere = std::string_view::npos;

/// The number with which `text` ends, or 0.
int final_number(std::string_view text) {
  text.remove_prefix(text.find_last_not_of("0123456789") + 1);
  int number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// "file:line", if this line of the log points into `file`, as "file(12): ..." or as "... at line 12 of file".
std::optional<std::string> place_in(std::string_view line, const std::string& file) {
  if (line.starts_with(file + '(')) {
    return fmt::format("{}:{}", file, final_number(line.substr(0, line.find(')', file.size()))));
  }
  const std::string tail = " of " + file;
  if (line.ends_with(tail)) return fmt::format("{}:{}", file, final_number(line.substr(0, line.size() - tail.size())));
  return std::nullopt;
}

std::string explain_static_shared(std::span<const Variant> variants) {
  std::string names;
  for (const Variant& variant : variants) {
    if (variant.source->text.find("__shared__") != kNowhere) names += ' ' + variant.type->definition.name;
  }
  return "The `__shared__` variables of all task types together take too much shared memory. Move them into each "
         "type's Shared. Types that declare some:" +
         names;
}

}  // namespace

int largest_before(std::string_view text, std::string_view words) {
  int largest = 0;
  for (auto at = text.find(words); at != kNowhere; at = text.find(words, at + 1)) {
    largest = std::max(largest, final_number(text.substr(0, at)));
  }
  return largest;
}

Resources resources_in(const std::string& log) {
  return {largest_before(log, " registers"), largest_before(log, " bytes smem"),
          largest_before(log, " bytes stack frame"), largest_before(log, " bytes spill stores"),
          log.find("(C751") != kNowhere};
}

std::string explain_failure(const std::string& log, std::span<const Variant> variants) {
  const std::vector<Line> lines = split_lines(log);
  // The lines that quote source are indented.
  const auto is_error = [](const Line& line) {
    return !line.text.starts_with(' ') && line.text.find("error: ") != kNowhere;
  };
  const auto first = std::ranges::find_if(lines, is_error);
  if (first == lines.end()) {
    if (log.find("too much shared data") == kNowhere) return "The kernel did not compile:\n" + log;
    return explain_static_shared(variants) + "\n\n" + log;
  }

  std::string_view complaint = first->text.substr(first->text.find("error: "));
  if (const auto refusal = complaint.find(kRefusal); refusal != kNowhere) {
    complaint.remove_prefix(refusal);
    return std::string(complaint.substr(0, complaint.rfind('"')));
  }
  const auto next = std::find_if(first + 1, lines.end(), is_error);
  for (const Line& line : std::span(first, next)) {
    for (const Variant& variant : variants) {
      for (const std::string& file : variant.source->files) {
        if (const auto place = place_in(line.text, file)) return fmt::format("{}: {}\n\n{}", *place, complaint, log);
      }
    }
  }
  return fmt::format("{}\n\n{}", first->text, log);
}

}  // namespace everkernel::detail
