#include "jit/digest.hpp"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "jit/bundled_headers.hpp"
#include "jit/directives.hpp"
#include "jit/os/system.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

struct Mention {
  std::string name;
  fs::path beside;  // Where to look first; empty for a name in angle brackets.
};

/// Conditions and comments are not followed, since a name too many does no harm.
void add_mentions(std::string_view text, const fs::path& folder, std::vector<Mention>& mentions) {
  for (const Line& line : split_lines(text)) {
    if (!line.file.empty()) mentions.push_back({std::string(line.file), line.quoted ? folder : fs::path()});
  }
}

/// Empty if there is none.
fs::path file_named(const Mention& mention, std::span<const fs::path> folders) {
  std::error_code error;
  if (fs::path(mention.name).is_absolute()) return fs::is_regular_file(mention.name, error) ? mention.name : "";
  const auto has_it = [&](const fs::path& folder) { return fs::is_regular_file(folder / mention.name, error); };
  if (!mention.beside.empty() && has_it(mention.beside)) return mention.beside / mention.name;
  const auto folder = std::ranges::find_if(folders, has_it);
  return folder == folders.end() ? fs::path() : *folder / mention.name;
}

/// Calls `visit(name, text, is_bundled)` for each file and bundled header that `source` can come to include.
template <class Visit>
void follow_includes(std::string_view source, std::span<const fs::path> folders, Visit visit) {
  std::unordered_set<std::string> followed;
  std::unordered_set<std::string> read;
  std::vector<Mention> mentions;
  add_mentions(source, {}, mentions);
  while (!mentions.empty()) {
    const Mention mention = std::move(mentions.back());
    mentions.pop_back();
    if (!followed.insert(mention.beside.string() + '\0' + mention.name).second) continue;

    if (const BundledHeader* header = bundled_header_named(mention.name)) {
      visit(mention.name, header->text, true);
      add_mentions(header->text, {}, mentions);
    }
    const fs::path file = file_named(mention, folders);
    if (file.empty() || !read.insert(file.lexically_normal().string()).second) continue;
    const std::string text = read_file(file).value_or("");
    visit(mention.name, text, false);
    add_mentions(text, file.parent_path(), mentions);
  }
}

}  // namespace

std::string digest(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string digest_of_includes(std::string_view source, std::span<const fs::path> folders) {
  std::string digests;
  follow_includes(source, folders, [&](const std::string& name, std::string_view text, bool is_bundled) {
    if (!is_bundled) digests += name + '\0' + digest(text);
  });
  return digest(digests);
}

bool spells(std::string_view word, std::string_view source, std::span<const fs::path> folders) {
  bool found = source.find(word) != std::string_view::npos;
  follow_includes(source, folders, [&](const std::string& /*name*/, std::string_view text, bool /*is_bundled*/) {
    found = found || text.find(word) != std::string_view::npos;
  });
  return found;
}

}  // namespace everkernel::detail
