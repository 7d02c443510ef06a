#include "jit/os/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace everkernel::detail {
namespace {

[[noreturn]] void fail(int code) { throw std::system_error(code, std::generic_category()); }

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe waits for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) fail(errno);
  const auto close_file = [](const int* open_file) { close(*open_file); };
  const std::unique_ptr<const int, decltype(close_file)> closer(&file, close_file);

  struct stat status {};
  if (fstat(file, &status) != 0) fail(errno);
  if (!S_ISREG(status.st_mode)) fail(S_ISDIR(status.st_mode) ? EISDIR : ENOTSUP);
  size_ = static_cast<std::size_t>(status.st_size);
  if (size_ == 0) return;

  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
  if (address == MAP_FAILED) fail(errno);
  mapping_.reset(address, [size = size_](void* mapping) { munmap(mapping, size); });
}

}  // namespace everkernel::detail
