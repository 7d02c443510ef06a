// The disk cache of compiled kernels. It is disposable: whatever goes wrong with it only costs a compile.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "jit/nvrtc.hpp"

namespace everkernel::detail {

class KernelCache {
 public:
  static constexpr std::uintmax_t kMaxBytes = std::uintmax_t{1} << 30;

  /// EVERKERNEL_CACHE if that is set, else `everkernel` among the user's caches.
  KernelCache();
  explicit KernelCache(std::filesystem::path folder, std::uintmax_t max_bytes = kMaxBytes)
      : folder_(std::move(folder)), max_bytes_(max_bytes) {}

  /// `inputs` is everything that the result depends on.
  [[nodiscard]] std::optional<NvrtcResult> find(std::string_view inputs) const;

  /// Also drops the entries that were used longest ago, until the rest fit.
  void store(std::string_view inputs, const NvrtcResult& result) const;

 private:
  [[nodiscard]] std::filesystem::path entry(std::string_view inputs) const;
  void trim() const;

  std::filesystem::path folder_;  // Empty for no cache.
  std::uintmax_t max_bytes_ = kMaxBytes;
};

}  // namespace everkernel::detail
