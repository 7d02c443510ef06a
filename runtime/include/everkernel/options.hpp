// How a Runtime is set up, and what it tells about itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace everkernel {

enum class Device : std::uint8_t {
  automatic,  ///< The GPU if there is one, else the CPU. A GPU that cannot be used is an error.
  gpu,
  cpu,
};

struct RuntimeOptions {
  Device device = Device::automatic;
  int gpu_index = 0;
  /// How many SMs to use; 0 for all. On the CPU, the threads that stand for them; 0 for one per core, up to 16.
  /// A GPU that is given a number runs only one block on each.
  int sms = 0;

  /// The kernel parks after this long without a command. By default 1 ms on the GPU and 100 ms on the CPU.
  std::optional<std::chrono::microseconds> idle_time{};
  /// It also parks, between commands, after this long in all. By default 1 s on the GPU, 50 ms on one with a display
  /// watchdog, and never on the CPU.
  std::optional<std::chrono::microseconds> longest_stay{};
  /// Commands fail when no tile ends anywhere for this long. By default 10 s on the GPU and 10 minutes on the CPU.
  std::optional<std::chrono::microseconds> deadline{};

  /// The only place to take NVRTC from: a toolkit, a conda environment, or the `nvidia` folder of NVIDIA's wheels.
  std::filesystem::path nvrtc_home{};
  /// Without `nvrtc_home` and EVERKERNEL_CUDA_HOME, these `nvidia` folders are tried before the usual places.
  std::vector<std::filesystem::path> cuda_wheels{};
  /// Makes the CPU executor compile the device code too, for this architecture (90 for sm_90a), to check it.
  int check_architecture = 0;
  /// Compiles ahead of time for this architecture (90 for sm_90), with no GPU. Such a Runtime runs nothing: it only
  /// puts the kernels that it is asked for into the cache, where a machine without NVRTC finds them. See docs/jit.md.
  int compile_for = 0;
  /// Records the last so many tasks of each SM, up to 2^20, for Runtime::take_trace. Each takes 112 bytes of device
  /// memory. With 0, the kernel has no code for it.
  int trace_tasks = 0;
  /// Tests every index of a view in your own tasks. One beyond the end fails the command with a DeviceError that names
  /// it, and the Runtime lives on. It slows the kernel; without it, the kernel has no code for it.
  bool check_indices = false;

  /// Told of spills and serialised wgmma in a new kernel. By default they go to standard error.
  std::function<void(const std::string&)> on_warning{};
  /// Told when a kernel is not in the cache, before the wait for the compiler. By default it goes to standard error.
  std::function<void(const std::string&)> on_compile{};
  /// Asked about every 20 ms by a thread that waits for commands or tokens. If it returns true, or throws, the wait
  /// ends with Interrupted, in which its exception is nested.
  std::function<bool()> interrupt{};
};

struct DeviceInfo {
  Device kind;  ///< gpu or cpu.
  std::string name;
  int sms;
  int architecture;  ///< 90 for sm_90; 0 on the CPU.
  std::size_t memory_bytes;
  bool display_watchdog = false;  ///< Whether the system ends kernels that run for seconds, as it does on a desktop.
};

/// What the compiler said about the kernel now in use.
struct KernelReport {
  int registers = 0;
  int stack_bytes = 0;
  int spill_bytes = 0;
  bool serialised_wgmma = false;
  bool from_cache = false;
  std::string log;
  std::string compiler{};  ///< As "NVRTC 12.9".
  double jit_seconds = 0;  ///< All the time that this Runtime has spent to find, compile and fetch its kernels.
  int blocks_per_sm = 1;
};

/// Counts since the Runtime was made.
struct Statistics {
  std::uint64_t launches;  ///< Of the resident kernel, or of the CPU executor's threads.
  std::uint64_t commands;
  std::uint64_t kernel_builds;  ///< Compiled or taken from the cache.
  std::uint64_t driver_calls;
  std::size_t peak_memory_bytes = 0;  ///< The most that Buffers in Memory::device have taken at once.
};

}  // namespace everkernel
