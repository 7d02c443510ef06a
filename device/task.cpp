#include <everkernel/task.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <string_view>

namespace everkernel::detail {
namespace {

bool is_identifier(std::string_view text) {
  const auto is_part = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !text.empty() && std::isdigit(static_cast<unsigned char>(text[0])) == 0 && std::ranges::all_of(text, is_part);
}

bool is_qualified_name(std::string_view text) {
  for (std::size_t at = text.find("::"); at != std::string_view::npos; at = text.find("::")) {
    if (!is_identifier(text.substr(0, at))) return false;
    text.remove_prefix(at + 2);
  }
  return is_identifier(text);
}

/// Whether `text` stays on its line of generated source, and leaves no literal or comment open.
bool stays_on_its_line(std::string_view text) {
  char quote = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (std::iscntrl(static_cast<unsigned char>(c)) != 0 && c != '\t') return false;
    const bool separates_digits = c == '\'' && i > 0 && std::isdigit(static_cast<unsigned char>(text[i - 1])) != 0;
    if (quote != 0) {
      const bool escapes = c == '\\' && i + 1 < text.size() && text[i + 1] >= ' ';
      i += escapes ? 1 : 0;
      if (c == quote) quote = 0;
    } else if (c == '"' || (c == '\'' && !separates_digits)) {
      quote = c;
    } else if (c == '\\' || text.substr(i, 2) == "/*" || text.substr(i, 2) == "//" || text.substr(i, 2) == "R\"") {
      return false;
    }
  }
  return quote == 0;
}

/// Those whose whole effect is in a type's PTX. The others would change the kernel, or hide a file from the cache.
constexpr std::array<std::string_view, 10> kOptionsOfOneType{
    "--use_fast_math", "--ftz",        "--prec-div",      "--prec-sqrt",       "--fmad", "--extra-device-vectorization",
    "--device-int128", "--diag-error", "--diag-suppress", "--disable-warnings"};

bool is_option_of_one_type(std::string_view option) {
  const auto is_part = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("-_=,").find(c) != std::string_view::npos;
  };
  return std::ranges::all_of(option, is_part) &&
         std::ranges::count(kOptionsOfOneType, option.substr(0, option.find('='))) > 0;
}

}  // namespace

std::vector<ViewField> find_views(std::span<const std::byte> defaults, const void* alignments) {
  std::vector<ViewField> views;
  for (std::size_t offset = 0; offset + sizeof(In<void>) <= defaults.size(); offset += alignof(In<void>)) {
    std::uint64_t words[2];
    std::memcpy(words, &defaults[offset], sizeof(words));
    const std::uint64_t access = (words[1] >> kViewSizeBits) - kViewMark;
    const bool empty = words[0] == 0 && words[1] << (64 - kViewSizeBits) == 0;
    if (empty && access <= static_cast<std::uint64_t>(Access::tile_count)) {
      std::memcpy(words, static_cast<const std::byte*>(alignments) + offset, sizeof(words));
      views.push_back({offset, static_cast<Access>(access), std::max<std::size_t>(words[1] % kPolledBit, 1)});
    }
  }
  return views;
}

std::shared_ptr<const TypeRecord> make_record(TypeRecord record) {
  const auto& definition = record.definition;
  const auto refuse = [&](const std::string& why) {
    throw InvalidArgument(fmt::format("Task type \"{}\": {}", definition.name, why));
  };
  if (!is_qualified_name(definition.name)) refuse("`name` must be the name of the struct in the device source.");
  if (definition.file.empty() == definition.source.empty()) refuse("give either `file` or `source`.");
  if (definition.scope == Scope::grid && definition.tiles)
    refuse("a grid task has one tile per SM; leave `tiles` out.");
  if (definition.blocks_per_sm < 0) refuse("`blocks_per_sm` must not be negative.");
  if (definition.blocks_per_sm > 1 && definition.scope == Scope::streaming)
    refuse("a streaming task needs the whole SM; leave `blocks_per_sm` out.");
  if (const auto counts = std::ranges::count(record.layout.views, Access::tile_count, &ViewField::access); counts > 0) {
    if (definition.scope != Scope::block) refuse("only a block task can have a TileCount.");
    if (counts > 1 || definition.tiles) refuse("give either one TileCount among its arguments, or `tiles`.");
  }
  for (const std::string& parameter : definition.parameters) {
    if (parameter.empty() || parameter.find_first_of(";{}#") != std::string::npos || !stays_on_its_line(parameter)) {
      refuse(fmt::format("the parameter \"{}\" is not one C++ type or constant.", parameter));
    }
  }
  for (const auto& [name, value] : definition.defines) {
    if (!is_identifier(name)) refuse(fmt::format("\"{}\" cannot be the name of a define.", name));
    if (!stays_on_its_line(value)) {
      refuse(fmt::format("the value of the define {} must be one line, without comments or open quotes.", name));
    }
  }
  for (const std::string& option : definition.compiler_options) {
    if (definition.scope == Scope::streaming)
      refuse("a streaming type is compiled with the kernel, so it has no `compiler_options`. It may set `fast_math`.");
    if (!is_option_of_one_type(option)) {
      refuse(fmt::format("\"{}\" cannot be a compiler option of one type. These can: {}.", option,
                         fmt::join(kOptionsOfOneType, ", ")));
    }
  }
  return std::make_shared<const TypeRecord>(std::move(record));
}

}  // namespace everkernel::detail
