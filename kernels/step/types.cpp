#include "kernels/step/types.hpp"

#include <array>
#include <cstring>

#include "kernels/built_in.hpp"

namespace everkernel::detail {
namespace {

template <int kRows>
void begin_step_on_cpu(const BeginStepArguments<kRows>& arguments, Tile /*tile*/) {
  std::array<RowInput, kRows> inputs{};
  for (int row = 0; row < kRows; ++row) inputs[row] = read_row(arguments, row);
  for (int row = 0; row < kRows; ++row) write_row(arguments, row, inputs[row]);
}

void transfer_on_cpu(const TransferArguments& arguments, Tile tile) {
  for (const Copy& copy : std::span(arguments.copies, arguments.count)) {
    const auto [begin, end] = tile.share(copy.bytes);
    for (std::size_t run = 0; run < copy.runs; ++run) {
      const std::size_t at = run * copy.stride + begin;
      if (copy.from == nullptr) {
        std::memset(copy.to + at, 0, end - begin);
      } else {
        std::memcpy(copy.to + at, copy.from + at, end - begin);
      }
    }
  }
}

}  // namespace

template <int kRows>
TaskType<BeginStepArguments<kRows>> begin_step_type() {
  return built_in<BeginStepArguments<kRows>>("kernels/step/begin_step.cuh",
                                             {.name = "BeginStep",
                                              .scope = Scope::streaming,
                                              .parameters = {parameter(kRows)},
                                              .tiles = [](const auto&, int) { return std::size_t{1}; },
                                              .cpu = begin_step_on_cpu<kRows>});
}

template TaskType<BeginStepArguments<1>> begin_step_type();
template TaskType<BeginStepArguments<kStepRows>> begin_step_type();

TaskType<TransferArguments> transfer_type() {
  return built_in<TransferArguments>("kernels/step/transfer.cuh",
                                     {.name = "Transfer", .scope = Scope::streaming, .cpu = transfer_on_cpu});
}

}  // namespace everkernel::detail
