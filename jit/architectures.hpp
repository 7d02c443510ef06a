// The GPU architectures that everkernel supports, and what a kernel for each may count on.
#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <vector>

namespace everkernel::detail {

inline constexpr int kOldestArchitecture = 80;

/// Of NVRTC, a toolkit or CCCL. 0.0 stands for unknown.
struct Version {
  int major = 0;
  int minor = 0;

  auto operator<=>(const Version&) const = default;  // NOLINT(modernize-use-nullptr)
  [[nodiscard]] std::string text() const { return std::to_string(major) + '.' + std::to_string(minor); }
};

inline constexpr Version kOldestNvrtc{12, 0};

struct Architecture {
  int number;      // 90 for sm_90.
  int shared_kib;  // The most that a block may have.
  int stages_in_flight;
  Version first_nvrtc;
};

/// One that everkernel does not know gets the least resources of any, and an unknown `first_nvrtc`.
Architecture architecture_numbered(int number);

/// See everkernel::parse_architectures.
std::vector<int> read_architectures(std::string_view list);

/// With more, a thread would have too few registers for the kernel's own jobs.
inline constexpr int kMostBlocksPerSm = 3;

/// What a kernel is compiled for.
struct Target {
  int architecture;
  int shared_bytes;  // All that a block may have.
  int bytes_in_flight;
  bool trace = false;
  /// Of the driver that will load the kernel: 13 for CUDA 13, or 0 for any.
  int driver_major = 0;
  /// An older architecture, whose paths the device code takes instead of its own; or 0.
  int acts_as = 0;
  /// Whether a Graph has a loop or a condition.
  bool branches = false;
  bool check_indices = false;
  /// What has been taken from `shared_bytes` for `__shared__` variables.
  int static_shared_bytes = 0;
  int most_blocks_per_sm = kMostBlocksPerSm;
};

/// The dynamic shared memory that each of so many blocks on an SM may have.
int block_shared_bytes(const Target& target, int blocks);

/// For the usual cards of this architecture, where there is none to ask.
Target usual_target(int architecture);

}  // namespace everkernel::detail
