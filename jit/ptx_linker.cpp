#include "jit/ptx_linker.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <utility>
#include <vector>

#include "jit/kernel_source.hpp"

namespace everkernel::detail {
namespace {

/// A word, a string or a single character. Blanks are tokens too, and comments are none.
using PtxTokens = std::vector<std::string_view>;

bool is_in_ptx_word(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '$' || c == '%' || c == '.'; }

bool is_ptx_name(std::string_view token) {
  return std::isalpha(static_cast<unsigned char>(token.front())) != 0 || token.front() == '_' || token.front() == '$';
}

std::size_t ptx_token_size(std::string_view text) {
  const auto through = [&](std::string_view end) {
    return std::min(text.find(end, 2), text.size() - end.size()) + end.size();
  };
  if (text.starts_with("//")) return through("\n") - 1;
  if (text.starts_with("/*")) return through("*/");
  if (text.front() != '"')
    return std::max<std::size_t>(std::ranges::find_if_not(text, is_in_ptx_word) - text.begin(), 1);
  std::size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

/// A variable, a function, a section, or a directive that takes a line.
struct PtxStatement {
  PtxTokens tokens;
  std::string_view name;

  [[nodiscard]] bool has(std::string_view token) const { return std::ranges::count(tokens, token) > 0; }
  [[nodiscard]] bool is_header() const {
    return tokens.front() == ".version" || tokens.front() == ".target" || tokens.front() == ".address_size";
  }
};

std::vector<PtxStatement> statements_of(std::string_view ptx) {
  std::vector<PtxStatement> statements;
  PtxStatement open;
  bool has_value = false;  // Its braces then end no function.
  for (int depth = 0; !ptx.empty() && ptx.front() != '\0';) {
    const std::string_view token = ptx.substr(0, ptx_token_size(ptx));
    ptx.remove_prefix(token.size());
    const auto first = static_cast<unsigned char>(token.front());
    if (token.starts_with("//") || token.starts_with("/*") || (open.tokens.empty() && std::isspace(first) != 0))
      continue;

    open.tokens.push_back(token);
    if (first == '{' || first == '(') ++depth;
    if (first == '}' || first == ')') --depth;
    if (depth > 0) continue;
    if (open.name.empty() && is_ptx_name(token)) open.name = token;
    has_value = has_value || first == '=';
    const bool takes_a_line = open.is_header() || open.tokens.front() == ".file";
    if (takes_a_line ? first == '\n' : first == ';' || (first == '}' && !has_value)) {
      statements.push_back(std::exchange(open, {}));
      has_value = false;
    }
  }
  return statements;
}

constexpr std::string_view kOwnGridSize = "%everkernel_grid";

/// Makes a function of the kernel that a `source_alone` has. The directives before its body are a kernel's.
void turn_into_function(PtxStatement& kernel, std::string_view name) {
  PtxTokens& tokens = kernel.tokens;
  const auto parameters = std::ranges::find(tokens, "(");
  PtxTokens function{".func ", name};
  function.insert(function.end(), parameters, std::ranges::find(tokens, ")"));
  function.emplace_back(")\n");
  function.insert(function.end(), std::ranges::find(tokens, "{"), tokens.end());
  kernel = {std::move(function), name};
}

/// Lets a function read a register of its own in the place of the grid's size, which `setting` declares and fills.
void replace_grid_size(PtxStatement& function, std::string_view setting) {
  constexpr std::string_view kGridSize = "%nctaid.x";
  if (!function.has(kGridSize)) return;
  std::ranges::replace(function.tokens, kGridSize, kOwnGridSize);
  function.tokens.insert(std::ranges::find(function.tokens, "{") + 1, setting);
}

/// In the name of what is static or in an unnamed namespace, the compiler puts a tag of the module.
std::string without_module_tag(std::string name) {
  constexpr std::string_view kInternal = "_INTERNAL_";
  const std::size_t at = name.find(kInternal);
  if (!name.starts_with("_Z") || at == std::string::npos) return name;
  std::size_t size = 0;
  std::from_chars(name.data() + name.find_last_not_of("0123456789", at - 1) + 1, name.data() + at, size);
  if (size <= kInternal.size()) return name;
  const std::string tag = name.substr(at + kInternal.size(), size - kInternal.size());
  for (const std::string_view kind : {kInternal, std::string_view("_GLOBAL__N__")}) {
    const std::string part = fmt::format("{}{}{}", kind.size() + tag.size(), kind, tag);
    for (auto found = name.find(part); found != std::string::npos; found = name.find(part)) {
      name.replace(found, part.size(), kind);
    }
  }
  return name;
}

/// Such as a string or a table of virtual functions, whose name says nothing of what it points to.
bool is_compilers_own(std::string_view name) {
  return name.find('$') != std::string_view::npos || name.starts_with("__") || name.starts_with("_ZT");
}

class PtxLinker {
 public:
  /// Without a `function`, its kernel stays one.
  void add(const PtxPart& part) {
    const auto& [function, ptx, grid_divisor] = part;
    const std::string grid_setting =
        fmt::format("\n.reg .u32 {0};\nmov.u32 {0}, %nctaid.x;\ndiv.u32 {0}, {0}, {1};\n", kOwnGridSize, grid_divisor);
    ++modules_;
    first_file_ = last_file_;
    names_.clear();
    // The marks on a Tile have been read, and ptxas can now drop them.
    if (!function.empty()) names_["%ctaid.z"] = "0";
    for (PtxStatement& statement : statements_of(ptx)) {
      if (statement.is_header()) continue;
      if (statement.name == kAloneName && !function.empty()) turn_into_function(statement, function);
      if (grid_divisor > 1) replace_grid_size(statement, grid_setting);
      if (statement.name.empty() || declare(statement)) text_ += text_of(statement) + '\n';
    }
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  /// Finds the statement a name that is free. Returns false if an earlier module's stands for it.
  bool declare(const PtxStatement& statement) {
    const std::string name(statement.name);
    if (names_.contains(name)) return !statement.has(".extern");  // A function that was announced.
    const std::string key = without_module_tag(name);
    const bool is_shareable = !statement.has(".func") && key.find(kTypeNamespace) == std::string::npos;
    const std::string form = is_shareable ? form_of(statement) : "";
    const auto [earlier, is_new] = declarations_.emplace(key, Declaration{name, form});
    const bool is_shared = !is_new && (statement.has(".extern") || (is_shareable && earlier->second.form == form));
    names_[name] = is_new || is_shared ? earlier->second.name : own(name);
    return !is_shared;
  }

  /// What two declarations of one variable have in common. Each module has its own copy of a function or a string that
  /// the variable points to at first, under its own name.
  std::string form_of(const PtxStatement& variable) {
    if (is_compilers_own(variable.name)) return text_of(variable);
    std::string form;
    for (const std::string_view token : variable.tokens) form += is_ptx_name(token) ? "&" : token;
    return form;
  }

  [[nodiscard]] std::string own(std::string_view name) const { return fmt::format("{}_in_{}", name, modules_); }

  std::string text_of(const PtxStatement& statement) {
    std::string text;
    bool awaits_file = false;
    for (const std::string_view token : statement.tokens) {
      int file = 0;
      if (awaits_file && std::from_chars(token.data(), token.data() + token.size(), file).ec == std::errc()) {
        text += std::to_string(first_file_ + file);
        last_file_ = std::max(last_file_, first_file_ + file);
        awaits_file = false;
      } else if (token.starts_with("$L__info_string")) {
        text += own(token);
      } else {
        const auto renamed = names_.find(token);
        text += renamed != names_.end() ? renamed->second : token;
        awaits_file = awaits_file || token == ".file" || token == ".loc" || token == "inlined_at";
      }
    }
    return text;
  }

  struct Declaration {
    std::string name;
    std::string form;  // Empty unless modules may share it.
  };

  std::string text_;
  std::map<std::string, Declaration> declarations_;        // Of all modules.
  std::map<std::string, std::string, std::less<>> names_;  // What this module's have become.
  int modules_ = 0;
  // Line information numbers the source files. The first is that of the source that carries the PTX.
  int first_file_ = 0;
  int last_file_ = 1;
};

}  // namespace

std::string linked_source(std::span<const PtxPart> parts, std::string_view core) {
  PtxLinker linker;
  for (const PtxPart& part : parts) linker.add(part);
  linker.add({"", core});
  // NVRTC takes PTX only inside a function. So the text ends that function, and begins another for what is left of it.
  return fmt::format(
      "extern \"C\" __global__ void everkernel_carrier() {{\n"
      "  asm volatile(R\"everkernel(ret;\n}}\n{}.func everkernel_carrier_end()\n{{)everkernel\");\n}}\n",
      linker.text());
}

}  // namespace everkernel::detail
