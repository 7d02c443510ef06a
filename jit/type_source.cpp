#include "jit/type_source.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <iomanip>
#include <set>
#include <sstream>

#include "jit/bundled_headers.hpp"
#include "jit/directives.hpp"
#include "jit/os/system.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

/// The file that an include names, beside the including file or in the folders; or nothing.
fs::path resolve(const Line& line, const fs::path& including, const std::vector<fs::path>& folders) {
  // A folder may hold an installed everkernel, whose headers the kernel has already, from the library's own copy.
  if (line.file.starts_with("everkernel/") && bundled_header_named(line.file) != nullptr) return {};

  std::vector<fs::path> places = folders;
  if (line.quoted && !including.empty()) places.insert(places.begin(), including.parent_path());
  for (const fs::path& place : places) {
    std::error_code error;
    if (fs::is_regular_file(place / line.file, error)) return fs::canonical(place / line.file, error);
  }
  return {};
}

class Reader {
 public:
  explicit Reader(const TypeDefinition<const void*>& definition) : definition_(definition) {}

  TypeSource read() && {
    for (const fs::path& folder : definition_.include_folders) {
      std::error_code error;
      if (!fs::is_directory(folder, error))
        refuse(fmt::format("the include folder {} does not exist", folder.string()));
      source_.include_folders.push_back(fs::canonical(folder, error));
    }
    for (const auto& [name, value] : definition_.defines) {
      mark_macro(name);
      append(fmt::format("#undef {0}\n#define {0} {1}\n", name, value));
    }
    append("namespace EVERKERNEL_TYPE {\n");
    if (definition_.file.empty()) {
      add_text(definition_.source, definition_.name + ".source", {});
    } else {
      add_file(definition_.file);
    }
    add_entry();

    for (const std::string& macro : macros_) {
      append(fmt::format("#ifdef EVERKERNEL_OWNS_{0}\n#undef EVERKERNEL_OWNS_{0}\n#undef {0}\n#endif\n", macro));
    }
    return std::move(source_);
  }

 private:
  [[noreturn]] void refuse(const std::string& why) const {
    throw InvalidArgument(fmt::format("Task type \"{}\": {}.", definition_.name, why));
  }

  void append(std::string_view text) {
    source_.text += text;
    if (source_.text.size() > kMaxSourceBytes) refuse(fmt::format("its source is over {} MiB", kMaxSourceBytes >> 20));
  }

  /// NVRTC has no `push_macro`, so a type's macros are undefined after it. The mark shares the definition's branch,
  /// which spares a macro like `__device__` that the type defines only where it is missing.
  void mark_macro(const std::string& name) {
    macros_.insert(name);
    append(fmt::format("#define EVERKERNEL_OWNS_{}\n", name));
  }

  void add_entry() {
    std::string entry = definition_.name;
    for (std::size_t i = 0; i < definition_.parameters.size(); ++i)
      entry += (i == 0 ? "< " : ", ") + definition_.parameters[i];
    if (!definition_.parameters.empty()) entry += " >";
    append(fmt::format("#line 1 {}\nusing EverkernelEntry = {};\n}}\n",
                       string_literal("the registration of " + definition_.name), entry));
  }

  void add_file(const fs::path& path) {
    std::error_code error;
    const fs::path canonical = fs::weakly_canonical(path, error);
    // A file that includes itself in a circle has a guard, or cannot compile.
    if (std::ranges::count(open_, canonical) > 0) return;
    if (open_.size() == kMaxIncludeDepth) refuse(fmt::format("its includes nest deeper than {}", kMaxIncludeDepth));
    const bool too_large = fs::file_size(path, error) > kMaxSourceBytes && !error;
    const auto text = too_large ? std::nullopt : read_file(path);
    if (!text) refuse(fmt::format("{} is not a readable file of at most {} MiB", path.string(), kMaxSourceBytes >> 20));
    open_.push_back(canonical);
    add_text(*text, path.string(), canonical);
    open_.pop_back();
  }

  void note_file(const std::string& name) {
    if (std::ranges::count(source_.files, name) == 0) source_.files.push_back(name);
  }

  void add_text(std::string_view text, std::string name, const fs::path& path) {
    if (text.find('\0') != std::string_view::npos) refuse(name + " is not text in UTF-8");
    const std::vector<Line> lines = split_lines(text);
    note_file(name);

    // `#pragma once` means nothing in pasted text, so it becomes a guard.
    const bool once = std::ranges::count(lines, Line::pragma_once, &Line::kind) > 0;
    if (once) {
      const auto guard = guards_.try_emplace(path, fmt::format("EVERKERNEL_ONCE_{}", guards_.size())).first->second;
      mark_macro(guard);
      append(fmt::format("#ifndef {0}\n#define {0}\n", guard));
    }
    std::ptrdiff_t offset = 0;  // The text's own `#line` changes it, and the name.
    const auto location = [&](std::ptrdiff_t number) {
      return fmt::format("#line {} {}\n", number + offset, string_literal(name));
    };
    const auto continue_at = [&](std::ptrdiff_t number) { append(location(number)); };
    continue_at(1);
    bool shifted = false;
    for (std::size_t i = 0; i < lines.size(); ++i) {
      const Line& line = lines[i];
      const bool is_include = line.kind == Line::include;
      if (line.kind == Line::line_number) {
        std::istringstream words{std::string(line.rest)};
        if (int next = 0; words >> next) offset = next - static_cast<std::ptrdiff_t>(i + 2);
        if ((words >> std::ws).peek() == '"' && words >> std::quoted(name)) note_file(name);
      }
      if (line.kind == Line::define && !line.macro.empty()) {
        mark_macro(std::string(line.macro));
        continue_at(i + 1);
        shifted = true;
      }
      if (is_include) {
        add_include(line, path, location(i + 1));
        shifted = true;
      } else {
        append(line.kind == Line::pragma_once ? line.rest : line.text);
        append("\n");
      }
      // A `#line` in a branch that is skipped has no effect, so say it again wherever a branch ends.
      if (is_include || (shifted && line.kind == Line::end_of_branch)) continue_at(i + 2);
      if (is_include && !line.rest.empty()) {
        continue_at(i + 1);
        append(std::string(line.rest) + '\n');
      }
    }
    append(once ? "\n#endif\n" : "\n");
  }

  void add_include(const Line& line, const fs::path& including, const std::string& location) {
    const fs::path found = resolve(line, including, source_.include_folders);
    if (line.quoted && !found.empty()) return add_file(found);

    std::string target = fmt::format("<{}>", line.file);
    if (!found.empty()) {
      // By its full path, since another type's folders may hold a file of the same name.
      if (found.string().find_first_of("\"\n") != std::string::npos) refuse(found.string() + " cannot be included");
      target = fmt::format("\"{}\"", found.string());
    }
    append(fmt::format("}}\n{}#include {}\nnamespace EVERKERNEL_TYPE {{\n", location, target));
  }

  const TypeDefinition<const void*>& definition_;
  TypeSource source_;
  std::set<std::string> macros_;
  std::map<fs::path, std::string> guards_;
  std::vector<fs::path> open_;
};

}  // namespace

TypeSource read_type_source(const TypeDefinition<const void*>& definition) { return Reader(definition).read(); }

std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') literal += '\\';
    literal += std::iscntrl(static_cast<unsigned char>(c)) != 0 ? '?' : c;
  }
  return literal + '"';
}

}  // namespace everkernel::detail
