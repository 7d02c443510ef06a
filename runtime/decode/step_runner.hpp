// StepRunner: turns a planned Flight into commands, and reads what they bring back.
#pragma once

#include "runtime/decode/courier.hpp"
#include "runtime/decode/flight.hpp"
#include "runtime/decode/step_programs.hpp"

namespace everkernel::detail {

class StepRunner {
 public:
  StepRunner(const Model& model, const DecoderOptions& options);

  [[nodiscard]] std::size_t pages() const { return memory_.pages; }

  /// Allocates the pinned memory that few requests need, for the first that does. Throws OutOfMemory.
  void prepare(const Settings& settings);

  /// Sends what the device lacks for the flight's rows, then its step. Throws DeviceError.
  void submit(Flight& flight);

  /// For a flight that has completed.
  [[nodiscard]] const SamplingResult& result(const Flight& flight, int row) const;
  void read_draft(const Flight& flight, int row) const;

  /// After a failure, when nothing on the device can be trusted.
  void reset();

 private:
  template <int kRows>
  void submit_step(const Flight& flight, const StepProgram& step);
  RowOrder send_row(const Flight& flight, int index);
  void send_slot(const Sequence& sequence);
  void send_pages(const Sequence& sequence, int count);
  bool send_mask(Sequence& sequence, const Reply& reply);
  void copy_page(const PageCopy& copy);
  void fetch_drafts(const Flight& flight);

  Model model_;
  StepMemory memory_;
  StepPrograms programs_;
  Courier courier_;
  std::vector<std::int32_t> page_table_;  // As the device will have it, so that only changes are sent.
  std::size_t latest_rows_ = 0;
  bool workspaces_in_doubt_ = false;
  // For even and odd steps.
  std::array<Buffer<float>, 2> host_logits_;
  std::array<Buffer<float>, 2> host_hidden_;
};

}  // namespace everkernel::detail
