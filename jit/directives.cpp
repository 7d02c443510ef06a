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

/// Sets `file`, `quoted` and `rest`.
void find_file(Line& line) {
  constexpr auto kNone = std::string_view::npos;
  const std::size_t hash = line.text.find('#');
  if (hash == kNone || line.text.substr(hash).starts_with("#line")) return;
  const std::size_t open = line.text.find_first_of("<\"", hash);
  if (open == kNone) return;
  line.quoted = line.text[open] == '"';
  const std::size_t close = line.text.find(line.quoted ? '"' : '>', open + 1);
  if (close == kNone) return;
  line.file = line.text.substr(open + 1, close - open - 1);
  line.rest = line.text.substr(close + 1);
}

void classify(Line& line) {
  std::string_view text = line.text;
  skip_blanks(text);
  if (!text.starts_with('#')) return;
  text.remove_prefix(1);

  const std::string_view directive = take_word(text);
  if (directive == "define") {
    line.kind = Line::define;
    line.macro = take_word(text);
  } else if (directive == "pragma" && take_word(text) == "once") {
    line.kind = Line::pragma_once;
    line.rest = text;
  } else if (directive == "line") {
    line.kind = Line::line_number;
    line.rest = text;
  } else if ((directive == "endif" || directive == "else" || directive == "elif") && !line.text.ends_with('\\')) {
    line.kind = Line::end_of_branch;
  } else if (directive == "include" && !line.file.empty() && (text.starts_with('"') || text.starts_with('<'))) {
    line.kind = Line::include;
  }
}

/// Whether a block comment is open after `line`.
bool ends_in_comment(std::string_view line, bool in_comment) {
  if (line.find(in_comment ? "*/" : "/*") == std::string_view::npos) return in_comment;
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
    find_file(lines.emplace_back(Line{line}));
    if (!in_comment) classify(lines.back());
    in_comment = ends_in_comment(line, in_comment);
  }
  return lines;
}

}  // namespace everkernel::detail
