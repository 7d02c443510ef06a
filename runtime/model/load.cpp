// Brings a checkpoint's tensors, or a preset's random ones, into the device's memory.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <future>
#include <numeric>
#include <optional>
#include <span>

#include "kernels/gemm/compress.hpp"
#include "kernels/random/random.hpp"
#include "runtime/checkpoint/chunk.hpp"
#include "runtime/executor/engine.hpp"
#include "runtime/model/batches.hpp"
#include "runtime/model/compression.hpp"
#include "runtime/model/drafters/drafters.hpp"
#include "runtime/model/source.hpp"
#include "runtime/model/state.hpp"
#include "runtime/model/step_reads.hpp"
#include "runtime/step/arena.hpp"

namespace everkernel::detail {
namespace {

constexpr std::size_t kMaxChunkBytes = std::size_t{16} << 20;
// One thread reads the page cache several times slower than PCIe takes the bytes.
constexpr std::size_t kReaders = 4;
/// The widest step of a Decoder with default options.
constexpr int kWidestTrial = 2048;

/// A chunk, and the part of a declared matrix that it belongs to.
struct Upload {
  Chunk chunk;
  std::size_t matrix;
  const MatrixPart* part;
  std::uint32_t part_number;  ///< Among those of all matrices.
};

std::vector<Upload> plan_uploads(const ModelSource& source, const Batches& batches) {
  // The device stages one chunk, which must add less than a tenth to a small model too.
  const std::size_t most_bytes = std::min(kMaxChunkBytes, source.config.info.weight_bytes / 12);
  std::vector<std::uint32_t> first_parts{0};
  for (const auto& parts : source.matrices) first_parts.push_back(first_parts.back() + parts.size());

  std::vector<Upload> uploads;
  const auto add = [&](const Batch& batch) {
    for (const std::size_t matrix : batch.matrices) {
      const std::vector<MatrixPart>& parts = source.config.inventory.matrices[matrix].parts;
      for (std::uint32_t part = 0; part < parts.size(); ++part) {
        for (const Chunk& chunk : Chunk::cut(source.matrices[matrix][part], most_bytes)) {
          uploads.push_back({chunk, matrix, &parts[part], first_parts[matrix] + part});
        }
      }
    }
  };
  std::ranges::for_each(batches.compressed, add);
  add(batches.rest);
  return uploads;
}

std::size_t staging_bytes(std::span<const Upload> uploads) {
  std::size_t bytes = 0;
  for (const Upload& upload : uploads) bytes = std::max(bytes, upload.chunk.bytes());
  return bytes;
}

OutOfMemory shortage(const ModelInfo& info, std::size_t needed, std::string_view reason) {
  return OutOfMemory(fmt::format("{} needs {} of memory to load. {} Choose a smaller model{}.", info.name,
                                 readable_bytes(needed), reason,
                                 format_sizes(info.quantization).code_bits == 4 ? "" : ", or quantise it to int4"));
}

void require_free_memory(Runtime& runtime, std::size_t needed) {
  const DeviceInfo& device = runtime.device();
  Engine& engine = Private::engine(runtime)->here();
  // While commands are queued, only a park frees what has been released.
  if (needed > engine.free_bytes() && needed <= device.memory_bytes) runtime.park();
  const std::size_t free = engine.free_bytes();
  if (needed <= free) return;
  throw OutOfMemory(fmt::format("{} has only {}{}.", device.name, readable_bytes(free),
                                free < device.memory_bytes ? " free of " + readable_bytes(device.memory_bytes) : ""));
}

// A variance of 1 / inputs keeps each product as large as its input. Attention is turned down because it hands all
// positions much the same average, and a model that hears little else repeats one token. Routers would
// hear that average, and the biases, above a small embedding, and send all tokens to the same experts. Experts are
// turned down too, or one near tie in a router would change the choices of all later layers, and the logits with them.
Task random_rows(const Upload& upload, const Inventory& inventory, Span<void> staging) {
  const std::uint32_t columns = inventory.matrices[upload.matrix].columns;
  const DeclaredMatrix& matrix = inventory.matrices[upload.matrix];
  const bool ends_an_expert = matrix.tally.index >= 0 && !matrix.gated;
  const float gain = ends_an_expert ? 0.0625F : upload.part->name.ends_with("o_proj") ? 0.125F : 1;
  const bool is_loud = matrix.role == MatrixRole::embeddings && !inventory.tallies.empty();
  const RandomSequence sequence{upload.part_number, gain * std::sqrt(3.0F / static_cast<float>(is_loud ? 1 : columns))};
  return fill_random(staging.as<Bf16>().slice(0, std::size_t{columns} * upload.chunk.rows()), {sequence, columns},
                     upload.chunk.first_row());
}

/// `number` counts among the parts of all vectors.
void append_vector(std::vector<float>& values, const ModelSource& source, const family::StoredVector& part,
                   std::uint32_t number) {
  const Tensor* tensor = source.mapped ? &source.mapped->tensors.at(part.tensor) : nullptr;
  const RandomSequence noise{~number, 0.125F};
  const float middle = part.tensor.ends_with(".bias") || part.tensor.ends_with("proj_bias") ? 0 : 1;
  const std::size_t size = std::accumulate(part.shape.begin(), part.shape.end(), 1, std::multiplies());
  const DataType type = tensor != nullptr ? *tensor->type() : DataType::fp32;
  for (std::size_t i = 0; i < size; ++i) {
    const std::size_t half = part.interleaved ? part.shape.back() / 2 : size;
    const std::size_t stored = part.interleaved ? i - i % (2 * half) + i % half * 2 + i / half % 2 : i;
    const float value = tensor != nullptr ? tensor->number_at(type, stored) : middle + noise[i];
    values.push_back(value * part.factor + part.offset);
  }
}

void load_vectors(Runtime& runtime, const ModelSource& source, const Weights& weights) {
  std::uint32_t number = 0;
  for (std::size_t index = 0; index < weights.vectors.size(); ++index) {
    const DeclaredVector& vector = source.config.inventory.vectors[index];
    std::vector<float> values = vector.constant;
    for (const family::StoredVector& part : vector.parts) append_vector(values, source, part, number++);
    runtime.upload(weights.vectors[index], values);
  }
  for (std::size_t index = 0; index < weights.matrices.size(); ++index) {
    const std::vector<std::int32_t>& order = source.matrices[index].front().order;
    if (!order.empty()) runtime.upload(weights.matrices[index].order, order);
  }
}

/// Reads the next few chunks into pinned memory, each on a thread, while the earlier ones are uploaded and packed.
class ReadAhead {
 public:
  ReadAhead(Runtime& runtime, std::span<const Upload> uploads, std::size_t chunk_bytes)
      : uploads_(uploads), memory_(runtime.allocate<std::byte>(kReaders * chunk_bytes, Memory::host)) {
    for (std::size_t index = 0; index < kReaders; ++index) start(index);
  }

  /// For each index in turn.
  void upload(Runtime& runtime, std::size_t index, Span<void> to) {
    reads_[index % kReaders].get();
    runtime.copy(to, place(index));
    start(index + kReaders);
  }

 private:
  [[nodiscard]] Span<void> place(std::size_t index) const {
    return memory_.slice(index % kReaders * (memory_.size() / kReaders), uploads_[index].chunk.bytes());
  }

  void start(std::size_t index) {
    if (index >= uploads_.size()) return;
    // It is deferred only if no thread can be had.
    reads_[index % kReaders] =
        std::async(std::launch::async | std::launch::deferred, &Chunk::read, &uploads_[index].chunk, place(index));
  }

  std::span<const Upload> uploads_;
  Buffer<std::byte> memory_;
  std::array<std::future<void>, kReaders> reads_;  // They wait for their threads, so they go before the memory.
};

/// Packs the uploads in their order, and tells of its progress.
class MatrixLoader {
 public:
  /// Compiles all that the load needs. `weights` need have no memory yet.
  MatrixLoader(Runtime& runtime, const ModelSource& source, std::span<const Upload> uploads, const Weights& weights,
               const LoadOptions& options)
      : runtime_(runtime),
        inventory_(source.config.inventory),
        uploads_(uploads),
        options_(options),
        staging_(runtime.allocate<std::byte>(staging_bytes(uploads))) {
    std::vector<Task> tasks;
    for (const Upload& upload : uploads) {
      if (upload.chunk.first_row() == 0) tasks.push_back(pack_task(upload, weights));
      total_ += upload.chunk.bytes();
    }
    if (source.mapped) {
      reader_.emplace(runtime, uploads, staging_.bytes());
    } else {
      tasks.push_back(random_rows(uploads.front(), inventory_, staging_));
    }
    // Those to be compressed come first.
    const PackedMatrix& first = weights.matrices[uploads.front().matrix].members.front();
    if (first.storage != Storage::plain) tasks.push_back(count_records(first, {}));
    report();
    runtime.prepare(tasks);
  }

  /// For each batch in turn.
  void load(const Batch& batch, const Weights& weights) {
    for (const std::size_t matrix : batch.matrices) {
      for (; next_ < uploads_.size() && uploads_[next_].matrix == matrix; ++next_) {
        const Upload& upload = uploads_[next_];
        if (reader_) {
          reader_->upload(runtime_, next_, staging_);
        } else {
          runtime_.submit(random_rows(upload, inventory_, staging_));
        }
        runtime_.submit(pack_task(upload, weights)).wait();
        done_ += upload.chunk.bytes();
        report();
      }
    }
  }

 private:
  [[nodiscard]] Task pack_task(const Upload& upload, const Weights& weights) const {
    const PlacedMatrix& matrix = weights.matrices[upload.matrix];
    return upload.chunk.pack(staging_, matrix.members[upload.part->member], upload.part->first_row, matrix.order);
  }

  void report() const {
    if (options_.progress) options_.progress(done_, total_);
  }

  Runtime& runtime_;
  const Inventory& inventory_;
  std::span<const Upload> uploads_;
  const LoadOptions& options_;
  Buffer<std::byte> staging_;
  std::optional<ReadAhead> reader_;
  std::size_t next_ = 0;
  std::size_t done_ = 0;
  std::size_t total_ = 0;
};

/// Returns the batch's memory. With its plain copy, it never takes more than `room`, if that copy alone does not.
Buffer<std::byte> load_compressed(ModelState& model, MatrixLoader& loader, const Batch& batch, std::size_t room) {
  const auto plain = model.runtime.allocate<std::byte>(batch.plain_bytes);
  Arena arena(plain);
  std::vector<MatrixStack> stacks;
  for (const std::size_t matrix : batch.matrices) {
    for (PackedMatrix& member : stacks.emplace_back(model.weights.matrices[matrix].members)) {
      member.data = arena.take(packed_bytes(member));
    }
  }
  loader.load(batch, model.weights);
  return compress_stacks(model.runtime, stacks, plain, room - std::min(room, plain.bytes()));
}

/// `room` is what the weights may take at any time.
void load_weights(ModelState& model, const ModelSource& source, MatrixLoader& loader, std::size_t room) {
  ModelInfo& info = model.config.info;
  const Batches batches = plan_batches(model.config.inventory, info.type, room);
  std::size_t held = 0;
  for (const Batch& batch : batches.compressed) {
    held += model.memory.emplace_back(load_compressed(model, loader, batch, room - std::min(room, held))).bytes();
    // It frees the plain copy even if other threads keep the queue busy.
    model.runtime.park();
  }

  const Span<void> rest = model.memory.emplace_back(model.runtime.allocate<std::byte>(batches.rest.plain_bytes));
  Weights weights = place_weights(model.config.inventory, info.type, rest, Placing::rest);
  for (const Batch& batch : batches.compressed) {
    for (const std::size_t matrix : batch.matrices) weights.matrices[matrix] = model.weights.matrices[matrix];
  }
  weights.bytes += held;
  if (const std::size_t words = kTallyWords * model.config.inventory.tallies.size(); words > 0) {
    const auto& memory = model.memory.emplace_back(model.runtime.allocate<std::byte>(sizeof(std::uint64_t) * words));
    weights.tallies = memory.as<std::uint64_t>();
  }
  model.weights = std::move(weights);
  load_vectors(model.runtime, source, model.weights);
  loader.load(batches.rest, model.weights);
  info.weight_bytes = model.weights.bytes;
  info.step_weight_bytes = count_step_bytes(model.config, model.weights);
}

/// Only to be cut up, and never read. It is not null, since nothing may be added to that.
Span<void> stand_in_memory(std::size_t bytes) { return {reinterpret_cast<void*>(Arena::kAlignment), bytes}; }

/// Finds a faulty block before the long part of the load. A block may build something else for each number of rows.
void try_building(const ModelState& model) {
  try {
    for (int rows = 1; rows <= kWidestTrial; rows *= 2) trial_sizes(model, {})(rows);
  } catch (const InvalidArgument& error) {
    blame_family(model.config, error);
  }
}

std::shared_ptr<ModelState> load_alone(Runtime& runtime, const ModelSource& source, const LoadOptions& options) {
  const Config& config = source.config;
  const Batches batches = plan_batches(config.inventory, config.info.type);
  const std::vector<Upload> uploads = plan_uploads(source, batches);
  const std::size_t staging = staging_bytes(uploads);
  std::size_t needed = batches.least_bytes + staging;
  try {
    require_free_memory(runtime, needed);
    // If memory runs out from here on, the weights may not have compressed.
    needed = batches.most_bytes + staging;
    const Span<void> unplaced = stand_in_memory(batches.most_bytes);
    auto state = std::make_shared<ModelState>(
        ModelState{runtime, config, {}, place_weights(config.inventory, config.info.type, unplaced)});
    try_building(*state);
    MatrixLoader loader(runtime, source, uploads, state->weights, options);
    // The loader's buffers and its kernel have taken their share by now.
    const std::size_t free = Private::engine(runtime)->here().free_bytes();
    load_weights(*state, source, loader, std::min(batches.most_bytes, free));
    return state;
  } catch (const OutOfMemory& error) {
    throw shortage(config.info, needed, error.what());
  }
}

std::size_t upload_bytes(const ModelSource& source) {
  std::size_t bytes = 0;
  for (const Upload& upload : plan_uploads(source, plan_batches(source.config.inventory, source.config.info.type))) {
    bytes += upload.chunk.bytes();
  }
  return bytes;
}

/// For a part of the load that has so many bytes before and after it.
LoadOptions progress_between(std::size_t before, std::size_t after, const LoadOptions& options) {
  if (!options.progress) return {};
  return {.progress = [=, &options](std::size_t done, std::size_t total) {
    options.progress(before + done, before + total + after);
  }};
}

}  // namespace

std::shared_ptr<const ModelState> load_model(Runtime runtime, const ModelSource& source, const LoadOptions& options) {
  if (!source.drafter) return load_alone(runtime, source, options);
  auto state = load_alone(runtime, source, progress_between(0, upload_bytes(*source.drafter), options));
  try {
    state->drafter = load_alone(runtime, *source.drafter, progress_between(upload_bytes(source), 0, options));
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(fmt::format("{} {}", error.what(), kAdviceWithoutDrafter));
  }
  state->config.info.drafter_bytes = state->drafter->config.info.weight_bytes;
  return state;
}

}  // namespace everkernel::detail
