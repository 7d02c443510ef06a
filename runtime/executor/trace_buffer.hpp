// The device memory in which the SMs record a trace.
#pragma once

#include <vector>

#include "runtime/executor/executor.hpp"
#include "runtime/trace/timeline.hpp"

namespace everkernel::detail {

class TraceBuffer {
 public:
  /// Room for the last `tasks` of each SM, which may be 0. Throws InvalidArgument or OutOfMemory.
  TraceBuffer(Executor& executor, int tasks);
  TraceBuffer(const TraceBuffer&) = delete;
  TraceBuffer& operator=(const TraceBuffer&) = delete;
  ~TraceBuffer();

  [[nodiscard]] const TraceMemory& memory() const { return memory_; }

  /// Makes room for the records of so many blocks, and keeps what it has. Only while the kernel is parked.
  void grow(int blocks);

  /// Empties it. Only while the kernel is parked.
  std::vector<SmRecords> take();

 private:
  Executor& executor_;
  std::uint32_t tracks_ = 0;
  Allocation allocation_{};
  TraceMemory memory_{};
};

}  // namespace everkernel::detail
