// NVRTC, loaded at run time.
#pragma once

#include <string>
#include <vector>

#include "jit/os/system.hpp"
#include "jit/toolkit.hpp"

namespace everkernel::detail {

struct NvrtcResult {
  std::string cubin;  // Empty if the source was rejected.
  std::string log;
};

class Nvrtc {
 public:
  /// The first NVRTC that compiles for `architecture` and whose output a driver of that major version loads
  /// (0 for any). Throws CompileError, which says what was tried.
  static Nvrtc find(const std::filesystem::path& preferred_home, int architecture, int driver_major);

  /// Differs between any two compilers or sets of their headers.
  [[nodiscard]] std::string identity() const;

  /// The bundled headers are on the include path, after `folders`.
  [[nodiscard]] NvrtcResult compile(const std::string& source, const std::vector<std::filesystem::path>& folders) const;

 private:
  Nvrtc(Toolkit toolkit, SharedLibrary library, int architecture);
  [[nodiscard]] std::string why_unfit(int driver_major) const;
  [[nodiscard]] std::vector<std::string> options() const;

  Toolkit toolkit_;
  SharedLibrary library_;
  int architecture_;
  int major_ = 0;
  int minor_ = 0;
};

}  // namespace everkernel::detail
