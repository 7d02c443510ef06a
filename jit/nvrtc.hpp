// NVRTC, loaded at run time.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jit/digest.hpp"
#include "jit/os/system.hpp"
#include "jit/toolkit.hpp"

namespace everkernel::detail {

struct NvrtcJob {
  std::string source;
  Target target;
  /// Searched after the bundled headers and before the toolkit's.
  std::vector<std::filesystem::path> folders{};
  bool line_information = false;
  /// Leaves out ptxas, and so the cubin.
  bool only_ptx = false;
  std::vector<std::string> more_options{};
};

/// How a kernel fills an SM.
struct Occupancy {
  int blocks = 1;
  /// The dynamic shared memory of each block, if they are several.
  int shared_bytes = 0;
  /// The variants whose tasks have by default a tile for each block, and not for each SM.
  std::vector<int> spreading{};
};

struct NvrtcResult {
  std::string cubin;  // Empty if the source was rejected.
  std::string log;
  Version compiler{};
  std::string ptx{};  // The cache does not keep it.
  Occupancy occupancy{};
};

/// A digest of all that the result depends on, but for the toolkit.
std::string digest_of(const NvrtcJob& job);

/// A digest of the toolkit's part in the result: NVRTC, and the headers that the job reaches. It loads nothing.
std::string digest_of(const NvrtcJob& job, const Toolkit& toolkit, IncludeScanner& scanner);

class Nvrtc {
 public:
  /// Nothing, and a sentence in `why`, if the library cannot be used.
  static std::optional<Nvrtc> load(const Toolkit& toolkit, std::string& why);

  [[nodiscard]] Version version() const { return toolkit_.version; }
  [[nodiscard]] bool knows(int architecture) const;
  [[nodiscard]] NvrtcResult compile(const NvrtcJob& job) const;

 private:
  Nvrtc(Toolkit toolkit, SharedLibrary library) : toolkit_(std::move(toolkit)), library_(library) {}

  Toolkit toolkit_;
  SharedLibrary library_;
};

}  // namespace everkernel::detail
