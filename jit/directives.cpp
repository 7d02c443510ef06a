#include "jit/directives.hpp"

#include <algorithm>
#include <cctype>

namespace everkernel::detail {
namespace {

void skip_blanks(std::string_view& text) { text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size())); }

std::string_view take_word(std::string_view& text) {
  skip_blanks(text);
  const auto* end = std::ranges::find_if(text, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; });
  const std::string_view word(text.begin(), end);
  text.remove_prefix(word.size());
  skip_blanks(text);
  return word;
}

Line classify(std::string_view line) {
  std::string_view text = line;
  skip_blanks(text);
  if (!text.starts_with('#')) return {line};
  text.remove_prefix(1);

  const std::string_view directive = take_word(text);
  if (directive == "define") return {line, Line::define, std::string(take_word(text))};
  if (directive == "pragma" && take_word(text) == "once") return {line, Line::pragma_once, "", text};
  if ((directive == "endif" || directive == "else" || directive == "elif") && !line.ends_with('\\')) {
    return {line, Line::end_of_branch};
  }
  if (directive != "include" || !(text.starts_with('"') || text.starts_with('<'))) return {line};

  const bool quoted = text.starts_with('"');
  const std::size_t end = text.find(quoted ? '"' : '>', 1);
  if (end == std::string_view::npos) return {line};
  return {line, quoted ? Line::quoted_include : Line::angled_include, std::string(text.substr(1, end - 1)),
          text.substr(end + 1)};
}

/// Whether a block comment is open after `line`.
bool ends_in_comment(std::string_view line, bool in_comment) {
  bool in_string = false;
  for (std::size_t i = 0; i < line.size(); ++i) {
    const std::string_view here = line.substr(i);
    if (in_string) {
      in_string = line[i] != '"';
      i += line[i] == '\\' ? 1 : 0;
    } else if (here.starts_with(in_comment ? "*/" : "/*")) {
      in_comment = !in_comment;
      ++i;
    } else if (!in_comment) {
      if (here.starts_with("//")) break;
      in_string = line[i] == '"';
      i += here.starts_with("'\"'") ? 2 : 0;
    }
  }
  return in_comment;
}

}  // namespace

std::vector<Line> split_lines(std::string_view source) {
  if (source.starts_with("\xEF\xBB\xBF")) source.remove_prefix(3);
  std::vector<Line> lines;
  bool in_comment = false;
  while (!source.empty()) {
    std::string_view line = source.substr(0, source.find('\n'));
    source.remove_prefix(std::min(line.size() + 1, source.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    lines.push_back(in_comment ? Line{line} : classify(line));
    in_comment = ends_in_comment(line, in_comment);
  }
  return lines;
}

}  // namespace everkernel::detail
