// StepRunner: turns a planned Flight into commands, and reads what they bring back.
#pragma once

#include "runtime/decode/courier.hpp"
#include "runtime/decode/flight.hpp"
#include "runtime/decode/step_programs.hpp"

namespace everkernel::detail {

class StepRunner {
 public:
  StepRunner(const Model& model, const DecoderOptions& options, const Sizes& sizes);

  /// Allocates the pinned memory that few requests need, for the first that does. Throws OutOfMemory.
  void prepare(const Settings& settings);

  /// Whether the flight's choices are numbered one after the other, and not by their rows.
  [[nodiscard]] bool gathers(const Flight& flight) const;

  /// Sends what the device lacks for the flight's runs, then its step. Throws DeviceError.
  void submit(Flight& flight);

  /// Fills in the outcomes of a run's sequence, when the flight has completed.
  void read_outcomes(const Flight& flight, const Run& run) const;

  /// After a failure, when nothing on the device can be trusted.
  void reset();

 private:
  /// What is left of a flight's pinned memory for changes to the page tables.
  using ChangeRoom = std::span<TableChange>;

  [[nodiscard]] const StepProgram& program_for(const Flight& flight) const;
  RunOrder send_run(const Run& run, int first_row);
  void send_slot(Sequence& sequence);
  bool send_mask(Sequence& sequence, const Reply& reply);
  void send_pages(Sequence& sequence, ChangeRoom& room);
  void send_input(const Run& run, int first_row, std::int32_t* tokens);
  void copy_page(const PageCopy& copy);
  void fetch_logits(const Flight& flight);

  const Sizes& sizes_;
  Model model_;
  StepMemory memory_;
  StepPrograms programs_;
  Courier courier_;
  bool workspaces_in_doubt_ = false;
  // For even and odd steps.
  std::array<Buffer<float>, 2> host_logits_;
  std::array<Buffer<float>, 2> host_hidden_;
};

}  // namespace everkernel::detail
