#include "jit/cache.hpp"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

// An entry is the digest of what follows, the log, a zero byte and the cubin.
constexpr std::size_t kDigestChars = 32;
constexpr const char* kExtension = ".everkernel";

std::string digest(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace

KernelCache::KernelCache() {
  if (const auto folder = environment("EVERKERNEL_CACHE")) {
    folder_ = *folder;
  } else if (const auto caches = user_cache_folder()) {
    folder_ = *caches / "everkernel";
  }
}

fs::path KernelCache::entry(std::string_view inputs) const { return folder_ / (digest(inputs) + kExtension); }

std::optional<NvrtcResult> KernelCache::find(std::string_view inputs) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = entry(inputs);
  const std::string file = read_file(path).value_or("");
  if (file.size() < kDigestChars) return std::nullopt;
  const std::string_view rest = std::string_view(file).substr(kDigestChars);
  if (!file.starts_with(digest(rest))) return std::nullopt;

  std::error_code error;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  const std::size_t end_of_log = rest.find('\0');
  return NvrtcResult{std::string(rest.substr(end_of_log + 1)), std::string(rest.substr(0, end_of_log))};
}

void KernelCache::store(std::string_view inputs, const NvrtcResult& result) const {
  const std::string rest = result.log + '\0' + result.cubin;
  if (!folder_.empty() && publish_file(entry(inputs), digest(rest) + rest)) trim();
}

void KernelCache::trim() const {
  std::error_code error;
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  for (const auto& file : fs::directory_iterator(folder_, error)) {
    if (file.path().extension() == kExtension) entries.emplace_back(file.last_write_time(error), file.path());
  }
  std::ranges::sort(entries, std::greater{});
  std::uintmax_t total = 0;
  for (const auto& [used, path] : entries) {
    const std::uintmax_t bytes = fs::file_size(path, error);
    total += error ? 0 : bytes;
    if (total > max_bytes_) fs::remove(path, error);
  }
}

}  // namespace everkernel::detail
