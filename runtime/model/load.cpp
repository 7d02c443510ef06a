// Brings a checkpoint's tensors, or a preset's random ones, into the device's memory.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "kernels/random/random.hpp"
#include "runtime/model/checkpoint.hpp"
#include "runtime/model/state.hpp"

namespace everkernel {
namespace detail {
namespace {

constexpr std::size_t kMaxStagingBytes = std::size_t{64} << 20;

// Whole rows of one tensor, few enough for the staging buffer.
struct Chunk {
  std::size_t slot;
  int first_row;
  DataType type;
  std::size_t offset;
  std::size_t bytes;
};

std::vector<Chunk> cut_into_chunks(const Checkpoint& checkpoint, const Layout& layout) {
  std::vector<Chunk> chunks;
  for (std::size_t index = 0; index < layout.matrices.size(); ++index) {
    const MatrixSlot& slot = layout.matrices[index];
    const DataType type =
        checkpoint.config.info.random_weights ? DataType::bf16 : checkpoint.tensors.at(slot.tensor).type;
    const std::size_t row_bytes = size_of(type) * slot.matrix.columns;
    const auto most_rows = static_cast<int>(kMaxStagingBytes / row_bytes);
    for (int row = 0; row < slot.rows; row += most_rows) {
      chunks.push_back(
          {index, slot.first_row + row, type, row * row_bytes, std::min(most_rows, slot.rows - row) * row_bytes});
    }
  }
  return chunks;
}

std::string readable(std::size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes) : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

// The memory of the weights, and the staging buffer.
std::pair<Buffer<std::byte>, Buffer<std::byte>> allocate(Runtime& runtime, const ModelInfo& info,
                                                         std::size_t weight_bytes, std::size_t staging_bytes) {
  const DeviceInfo& device = runtime.device();
  const auto shortage = [&](std::string_view reason) {
    return OutOfMemory(fmt::format("{} needs {} of memory to load, but {} {}", info.name,
                                   readable(weight_bytes + staging_bytes), device.name, reason));
  };
  // The host would promise the memory, and end the process once it is used.
  if (weight_bytes + staging_bytes > device.memory_bytes) {
    throw shortage(fmt::format("has only {}. Choose a smaller model.", readable(device.memory_bytes)));
  }
  try {
    return {runtime.allocate<std::byte>(weight_bytes), runtime.allocate<std::byte>(staging_bytes)};
  } catch (const OutOfMemory&) {
    throw shortage(fmt::format("has less than that free of its {}. Free some, or choose a smaller model.",
                               readable(device.memory_bytes)));
  }
}

// A variance of 1 / inputs keeps each product as large as its input. Attention is turned down because it hands all
// positions much the same average, and a model that hears little else repeats one token.
RandomSequence random_matrix(const MatrixSlot& slot, std::size_t index) {
  const float gain = slot.tensor.ends_with("o_proj.weight") ? 0.125F : 1;
  return {static_cast<std::uint32_t>(index), gain * std::sqrt(3.0F / static_cast<float>(slot.matrix.columns))};
}

std::vector<float> random_vector(const VectorSlot& slot, std::size_t index) {
  const RandomSequence noise{static_cast<std::uint32_t>(~index), 0.125F};
  std::vector<float> values(slot.size, slot.tensor.ends_with(".bias") ? 0.0F : 1.0F);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] += noise[i];
  return values;
}

void load_vectors(Runtime& runtime, const Checkpoint& checkpoint, const Layout& layout) {
  const Config& config = checkpoint.config;
  for (const ConstantSlot& slot : layout.constants) runtime.upload(slot.place, slot.values);
  for (std::size_t index = 0; index < layout.vectors.size(); ++index) {
    const VectorSlot& slot = layout.vectors[index];
    std::vector<float> values =
        config.info.random_weights ? random_vector(slot, index) : to_floats(checkpoint.tensors.at(slot.tensor));
    for (float& value : values) value += slot.offset;
    runtime.upload(slot.values, values);
  }
}

void load_matrices(Runtime& runtime, const Checkpoint& checkpoint, const Layout& layout, std::span<const Chunk> chunks,
                   Span<void> staging, const LoadOptions& options) {
  const bool random = checkpoint.config.info.random_weights;
  std::size_t total = 0;
  std::vector<Task> tasks;
  for (const Chunk& chunk : chunks) {
    tasks.push_back(
        pack(layout.matrices[chunk.slot].matrix, {staging.slice(0, chunk.bytes), chunk.type}, chunk.first_row));
    total += chunk.bytes;
  }
  if (random) tasks.push_back(fill_random(staging.as<Bf16>(), {}));

  std::size_t done = 0;
  if (options.progress) options.progress(done, total);
  runtime.prepare(tasks);
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const Chunk& chunk = chunks[i];
    const MatrixSlot& slot = layout.matrices[chunk.slot];
    if (random) {
      const Span<Bf16> values = staging.slice(0, chunk.bytes).as<Bf16>();
      runtime.submit(fill_random(values, random_matrix(slot, chunk.slot), chunk.offset / sizeof(Bf16)));
    } else {
      runtime.upload(staging, checkpoint.tensors.at(slot.tensor).bytes.substr(chunk.offset, chunk.bytes));
    }
    runtime.submit(tasks[i]).wait();
    done += chunk.bytes;
    if (options.progress) options.progress(done, total);
  }
}

}  // namespace
}  // namespace detail

Model Model::load(const Runtime& runtime, const std::string& source, const LoadOptions& options) {
  const detail::Checkpoint checkpoint = detail::open_checkpoint(source, options);
  const detail::Layout sizes = detail::lay_out(checkpoint.config);
  const std::vector<detail::Chunk> chunks = detail::cut_into_chunks(checkpoint, sizes);
  const std::size_t staging_bytes = std::ranges::max(chunks, {}, &detail::Chunk::bytes).bytes;

  Runtime owner = runtime;
  const auto [memory, staging] = detail::allocate(owner, checkpoint.config.info, sizes.bytes, staging_bytes);
  detail::Layout layout = detail::lay_out(checkpoint.config, memory);
  detail::load_vectors(owner, checkpoint, layout);
  detail::load_matrices(owner, checkpoint, layout, chunks, staging, options);
  return Model(std::make_shared<const detail::ModelState>(
      detail::ModelState{owner, checkpoint.config, memory, std::move(layout.weights)}));
}

ModelInfo Model::inspect(const std::string& source) { return inspect(source, {}); }

ModelInfo Model::inspect(const std::string& source, const LoadOptions& options) {
  return detail::open_checkpoint(source, options).config.info;
}

const ModelInfo& Model::info() const { return state_->config.info; }

Runtime Model::runtime() const { return state_->runtime; }

}  // namespace everkernel
