#include "jit/os/system.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

namespace everkernel::detail {
namespace {

constexpr char kInThisModule = 0;

void* map_anonymous(std::size_t bytes, int flags) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}

}  // namespace

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<std::string> read_file(const std::filesystem::path& path) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return std::nullopt;
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::move(contents).str();
}

bool publish_file(const std::filesystem::path& path, std::string_view contents) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  std::filesystem::path draft = path;
  draft += "." + std::to_string(std::random_device{}()) + std::string(kDraftExtension);
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  if (file) std::filesystem::rename(draft, path, error);
  if (file && !error) return true;
  std::filesystem::remove(draft, error);
  return false;
}

std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder, std::string_view prefix) {
  std::vector<std::filesystem::path> files;
  std::error_code error;
  for (std::filesystem::directory_iterator at(folder, error); at != end(at); at.increment(error)) {
    if (at->path().filename().native().starts_with(prefix)) files.push_back(at->path());
  }
  std::ranges::sort(files);
  return files;
}

std::filesystem::path own_folder() {
  Dl_info info{};
  link_map* module = nullptr;
  if (dladdr1(&kInThisModule, &info, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP) == 0) return {};
  // The loader has no name for the program itself.
  std::error_code error;
  return std::filesystem::canonical(*module->l_name == '\0' ? "/proc/self/exe" : module->l_name, error).parent_path();
}

std::optional<std::filesystem::path> user_cache_folder() {
  if (const auto folder = environment("XDG_CACHE_HOME")) return *folder;
  if (const auto home = environment("HOME")) return std::filesystem::path(*home) / ".cache";
  return std::nullopt;
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

std::size_t physical_memory_bytes() {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
}

void* map_zeroed(std::size_t bytes) { return map_anonymous(bytes, 0); }

void* map_unbacked(std::size_t bytes) { return map_anonymous(bytes, MAP_NORESERVE); }

void unmap(void* address, std::size_t bytes) { munmap(address, bytes); }

std::optional<SharedLibrary> SharedLibrary::open(const std::filesystem::path& path, std::string& error) {
  if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
  error = dlerror();  // NOLINT(concurrency-mt-unsafe)
  return std::nullopt;
}

void* SharedLibrary::symbol(const char* name) const { return dlsym(handle_, name); }

}  // namespace everkernel::detail
