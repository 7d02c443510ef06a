// A stand-in for the caller's own CUDA code: a stream, and a kernel that needs 32 KiB of shared memory.
#pragma once

#include <cstddef>
#include <memory>

namespace everkernel::detail {

class OtherStream {
 public:
  /// Loads the kernel, so any Runtime on this GPU should be parked. Throws DeviceError if there is no GPU.
  explicit OtherStream(int gpu_index = 0);
  OtherStream(const OtherStream&) = delete;
  OtherStream& operator=(const OtherStream&) = delete;
  ~OtherStream();

  /// Launches 16 blocks and waits for them. Throws DeviceError if what they computed is wrong.
  void run_kernel();

  /// Of the whole GPU, by all processes.
  [[nodiscard]] std::size_t used_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace everkernel::detail
