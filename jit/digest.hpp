// Hashes for the kernel cache.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace everkernel::detail {

inline constexpr std::size_t kDigestChars = 32;

/// In hexadecimal digits.
std::string digest(std::string_view text);

/// Of every file that `source` can come to include, from `folders` or by its full path, by way of bundled headers too.
/// It reads only those files, and does not depend on where the folders are.
std::string digest_of_includes(std::string_view source, std::span<const std::filesystem::path> folders);

/// Whether `word` stands in `source` or in any of those files and headers.
bool spells(std::string_view word, std::string_view source, std::span<const std::filesystem::path> folders);

}  // namespace everkernel::detail
