// Hashes for the kernel cache.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace everkernel::detail {

inline constexpr std::size_t kDigestChars = 32;

/// In hexadecimal digits.
std::string digest(std::string_view text);

/// Follows includes. It reads each file once and so misses later edits: one serves the keys of one kernel, whose types
/// mostly reach the same thousand headers.
class IncludeScanner {
 public:
  using Folders = std::span<const std::filesystem::path>;

  /// Of every file that `source` can come to include, from `folders` or by its full path, by way of bundled headers
  /// too. It reads only those files, and does not depend on where the folders are.
  std::string digest_of_includes(std::string_view source, Folders folders);

  /// Whether `word` stands in `source` or in any of those files and headers.
  bool spells(std::string_view word, std::string_view source, Folders folders);

 private:
  struct Mention {
    std::string name;
    std::string beside;  // Where to look first; empty for a name in angle brackets.
  };

  struct File {
    std::string text;
    std::string digest;
    std::vector<Mention> mentions{};

    File(std::string contents, const std::string& folder);
  };

  /// Null if there is none.
  const File* file_named(const Mention& mention, Folders folders);
  /// Calls `visit(name, file, is_bundled)` for each file and bundled header that `source` can come to include.
  template <class Visit>
  void follow_includes(std::string_view source, Folders folders, Visit visit);

  std::unordered_map<std::string, File> files_;          // By path.
  std::unordered_map<std::string, File> bundled_;        // By name.
  std::unordered_map<std::string, const File*> places_;  // All that have been looked at.
};

}  // namespace everkernel::detail
