// The small things that everkernel asks of the operating system.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace everkernel::detail {

/// Nothing if the variable is unset or empty.
std::optional<std::string> environment(const char* name);

/// Nothing if it is not a regular file that can be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

inline constexpr std::string_view kDraftExtension = ".draft";

/// Makes the file appear whole, by one rename, creating its folder. Returns whether that worked.
bool publish_file(const std::filesystem::path& path, std::string_view contents);

/// The folder's entries whose names start with `prefix`, by name; none if it cannot be read.
std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder, std::string_view prefix = "");

/// The folder of the program or shared library that holds this code; empty if that is unknown.
std::filesystem::path own_folder();

/// Where this user's caches go, if anywhere.
std::optional<std::filesystem::path> user_cache_folder();

int usable_cores();
std::size_t physical_memory_bytes();

/// Zeroed pages, committed when first touched, or null.
void* map_zeroed(std::size_t bytes);
/// The same, but granted whatever the machine has, for memory that will hardly be touched.
void* map_unbacked(std::size_t bytes);
void unmap(void* address, std::size_t bytes);

/// A library loaded at run time. It stays loaded: CUDA's libraries cannot be unloaded safely.
class SharedLibrary {
 public:
  /// Nothing, and the reason in `error`, if it cannot be loaded.
  static std::optional<SharedLibrary> open(const std::filesystem::path& path, std::string& error);

  /// Null if it has no such function.
  template <class Function>
  Function find(const char* name) const {
    return reinterpret_cast<Function>(symbol(name));
  }

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}
  void* symbol(const char* name) const;

  void* handle_;
};

}  // namespace everkernel::detail
