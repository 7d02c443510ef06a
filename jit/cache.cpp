#include "jit/cache.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <sstream>
#include <tuple>

#include "jit/digest.hpp"

namespace everkernel::detail {
namespace {

namespace fs = std::filesystem;

// An entry is a digest of its name and of what follows, a line with the compiler's version and the Occupancy, the log,
// a zero byte and the cubin.
constexpr std::string_view kEntryExtension = ".everkernel";
constexpr std::string_view kAheadPrefix = "ahead-";

std::string name_prefix(int architecture, bool ahead) {
  return fmt::format("{}sm_{}-", ahead ? kAheadPrefix : "", architecture);
}

std::string name_of(const CacheKey& key) {
  return name_prefix(key.architecture, key.ahead) + digest(key.inputs) + std::string(kEntryExtension);
}

}  // namespace

KernelCache::KernelCache() {
  if (const auto caches = user_cache_folder()) folder_ = *caches / "everkernel";
  if (const auto folder = environment("EVERKERNEL_CACHE_DIR")) folder_ = *folder;
}

std::optional<NvrtcResult> KernelCache::find(const CacheKey& key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string name = name_of(key);
  const std::string file = read_file(folder_ / name).value_or("");
  if (file.size() < kDigestChars) return std::nullopt;
  const std::string rest = file.substr(kDigestChars);
  if (!file.starts_with(digest(name + rest))) return std::nullopt;

  std::error_code error;
  fs::last_write_time(folder_ / name, fs::file_time_type::clock::now(), error);
  const std::size_t log = rest.find('\n') + 1;
  const std::size_t cubin = rest.find('\0') + 1;
  NvrtcResult result{rest.substr(cubin), rest.substr(log, cubin - 1 - log)};
  std::istringstream numbers(rest.substr(0, log));
  numbers >> result.compiler.major >> result.compiler.minor >> result.occupancy.blocks >> result.occupancy.shared_bytes;
  for (int variant = 0; numbers >> variant;) result.occupancy.spreading.push_back(variant);
  return result;
}

std::size_t KernelCache::count_ahead(int architecture) const {
  return std::ranges::count(files_in(folder_, name_prefix(architecture, true)), kEntryExtension, &fs::path::extension);
}

bool KernelCache::store(const CacheKey& key, const NvrtcResult& result) const {
  const std::string name = name_of(key);
  const auto& [blocks, shared_bytes, spreading] = result.occupancy;
  const std::string rest = fmt::format("{} {} {} {} {}\n", result.compiler.major, result.compiler.minor, blocks,
                                       shared_bytes, fmt::join(spreading, " ")) +
                           result.log + '\0' + result.cubin;
  if (folder_.empty() || !publish_file(folder_ / name, digest(name + rest) + rest)) return false;
  trim();
  return true;
}

bool KernelCache::is_writable() const {
  const fs::path probe = folder_ / ("probe" + std::string(kEntryExtension));
  if (folder_.empty() || !publish_file(probe, "probe")) return false;
  std::error_code error;
  fs::remove(probe, error);
  return true;
}

void KernelCache::trim() const {
  std::error_code error;
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(1);
  std::vector<std::tuple<bool, fs::file_time_type, fs::path>> entries;
  for (const fs::path& file : files_in(folder_)) {
    const std::string name = file.filename();
    const auto used = fs::last_write_time(file, error);
    if (error || name.find(kEntryExtension) == std::string::npos) continue;
    if (name.ends_with(kEntryExtension)) entries.emplace_back(name.starts_with(kAheadPrefix), used, file);
    // Its writer was killed.
    if (name.ends_with(kDraftExtension) && used < long_ago) fs::remove(file, error);
  }
  std::ranges::sort(entries, std::greater{});
  std::uintmax_t total = 0;
  for (const auto& [ahead, used, file] : entries) {
    const std::uintmax_t bytes = fs::file_size(file, error);
    total += error ? 0 : bytes;
    if (total > max_bytes_) fs::remove(file, error);
  }
}

}  // namespace everkernel::detail
