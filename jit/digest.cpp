#include "jit/digest.hpp"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <unordered_set>
#include <utility>

#include "jit/bundled_headers.hpp"
#include "jit/directives.hpp"
#include "jit/os/system.hpp"

namespace everkernel::detail {

std::string digest(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

/// Conditions and comments are not followed, since a name too many does no harm.
IncludeScanner::File::File(std::string contents, const std::string& folder)
    : text(std::move(contents)), digest(detail::digest(text)) {
  for (const Line& line : split_lines(text)) {
    if (!line.file.empty()) mentions.push_back({std::string(line.file), line.quoted ? folder : ""});
  }
}

const IncludeScanner::File* IncludeScanner::file_named(const Mention& mention, Folders folders) {
  const auto look_in = [&](const std::string& folder) {
    const auto [place, is_new] = places_.try_emplace(folder + '\0' + mention.name);
    if (!is_new) return place->second;
    const std::filesystem::path path = std::filesystem::path(folder) / mention.name;
    const std::string key = path.lexically_normal().string();
    std::error_code error;
    if (!std::filesystem::is_regular_file(path, error)) return place->second;
    auto file = files_.find(key);
    if (file == files_.end())
      file = files_.try_emplace(key, read_file(path).value_or(""), path.parent_path().string()).first;
    return place->second = &file->second;
  };
  if (mention.name.starts_with('/')) return look_in("");
  if (const File* file = mention.beside.empty() ? nullptr : look_in(mention.beside)) return file;
  for (const std::filesystem::path& folder : folders) {
    if (const File* file = look_in(folder.string())) return file;
  }
  return nullptr;
}

template <class Visit>
void IncludeScanner::follow_includes(std::string_view source, Folders folders, Visit visit) {
  std::unordered_set<const File*> seen;
  std::vector<const Mention*> mentions;
  const auto add_mentions = [&](const File& file) {
    for (const Mention& mention : file.mentions) mentions.push_back(&mention);
  };
  const File first(std::string(source), "");
  add_mentions(first);
  std::unordered_set<std::string> followed;
  while (!mentions.empty()) {
    const Mention& mention = *mentions.back();
    mentions.pop_back();
    if (!followed.insert(mention.beside + '\0' + mention.name).second) continue;

    if (const BundledHeader* header = bundled_header_named(mention.name)) {
      const File& file = bundled_.try_emplace(mention.name, header->text, "").first->second;
      visit(mention.name, file, true);
      add_mentions(file);
    }
    const File* file = file_named(mention, folders);
    if (file == nullptr || !seen.insert(file).second) continue;
    visit(mention.name, *file, false);
    add_mentions(*file);
  }
}

std::string IncludeScanner::digest_of_includes(std::string_view source, Folders folders) {
  std::string digests;
  follow_includes(source, folders, [&](const std::string& name, const File& file, bool is_bundled) {
    if (!is_bundled) digests += name + '\0' + file.digest;
  });
  return digest(digests);
}

bool IncludeScanner::spells(std::string_view word, std::string_view source, Folders folders) {
  bool found = source.find(word) != std::string_view::npos;
  follow_includes(source, folders, [&](const std::string& /*name*/, const File& file, bool /*is_bundled*/) {
    found = found || file.text.find(word) != std::string::npos;
  });
  return found;
}

}  // namespace everkernel::detail
