// ExitGate: keeps the threads that step Decoders away from the device once the process has begun to exit. The driver
// then unmaps the memory that they poll, and a Decoder that is never destroyed would not have stopped them.
#pragma once

namespace everkernel::detail {

/// A thread has one for as long as it uses the device, and must give it up soon after the gate has closed.
class ExitGate {
 public:
  /// Makes `exit` close the gate and wait for those inside, before it runs any handler that is registered already.
  static void install();
  [[nodiscard]] static bool is_closed();

  /// Ask `is_closed` next.
  ExitGate();
  ExitGate(const ExitGate&) = delete;
  ExitGate& operator=(const ExitGate&) = delete;
  ~ExitGate();
};

}  // namespace everkernel::detail
