// A file's bytes, mapped for reading.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace everkernel::detail {

/// Copies share the mapping.
class MappedFile {
 public:
  /// Throws std::system_error, also for anything but a regular file.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(mapping_.get()), size_}; }

 private:
  std::shared_ptr<void> mapping_;
  std::size_t size_ = 0;
};

}  // namespace everkernel::detail
