// Models with and without compression.
#include <everkernel/owned_matrix.hpp>

#include <algorithm>
#include <iterator>
#include <numeric>
#include <random>
#include <set>

#include "runtime/executor/engine.hpp"
#include "runtime/model/state.hpp"
#include "tests/runtime/model/sequence.hpp"
#include "tests/support/checkpoint.hpp"
#include "tests/support/compressed.hpp"
#include "tests/support/executors.hpp"
#include "tests/support/wrapped_cpu.hpp"

namespace everkernel::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

EVERKERNEL_SUITE(CompressedModel);

const CheckpointShape kCompressedShape{.hidden = 200, .layers = 1, .ffn = 264, .vocabulary = 301};

/// Two of every four weights, as sparse tensor cores want.
void prune(StoredTensor& tensor) {
  for (std::size_t i = 0; i < tensor.values.size(); i += 2) tensor.values[i] = 0;
}

/// Each matrix gets a record and some exceptions, and the last of a layer is pruned.
void roughen(TinyCheckpoint& checkpoint) {
  for (auto& [name, tensor] : checkpoint.tensors) {
    if (tensor.shape.size() != 2) continue;
    const bool shares_its_matrix = name.ends_with("k_proj.weight") || name.ends_with("v_proj.weight");
    if (!shares_its_matrix) std::fill_n(tensor.values.begin(), 9, 0.0F);
    for (std::size_t i = 1000; i < tensor.values.size(); i += 2003) tensor.values[i] *= 0x1p-30F;
    if (name.ends_with("down_proj.weight")) prune(tensor);
  }
  checkpoint.write_tensors();
}

std::vector<PackedMatrix> matrices_in(const Model& model) {
  std::vector<PackedMatrix> all;
  for (const detail::PlacedMatrix& placed : detail::Private::state(model)->weights.matrices) {
    all.insert(all.end(), placed.members.begin(), placed.members.end());
  }
  return all;
}

std::vector<Storage> storages_in(const Model& model) {
  std::vector<Storage> all;
  for (const PackedMatrix& matrix : matrices_in(model)) all.push_back(matrix.storage);
  return all;
}

Values logits_in_steps(const Model& model) {
  Sequence sequence(model);
  std::vector<std::int32_t> tokens(kMaxRows);
  std::iota(tokens.begin(), tokens.end(), 0);
  for (const int rows : {1, kMaxRows, 9, 1}) sequence.feed(std::span(tokens).first(rows));
  return sequence.logits;
}

/// Returns the compressed one.
Model expect_same_logits(const Runtime& runtime, const TinyCheckpoint& checkpoint, LoadOptions options = {}) {
  Model model = Model::load(runtime, checkpoint.folder(), options);
  options.compress = Compression::off;
  const Model plain = Model::load(runtime, checkpoint.folder(), options);
  EXPECT_THAT(storages_in(plain), Each(Storage::plain));
  EXPECT_LT(model.info().weight_bytes, plain.info().weight_bytes);
  EXPECT_TRUE(logits_in_steps(model) == logits_in_steps(plain));
  return model;
}

TEST_P(CompressedModel, GivesTheSameLogitsAndKeepsAPrunedMatrixPlain) {
  using enum Storage;
  const Runtime runtime = make_runtime();
  TinyCheckpoint checkpoint(kCompressedShape);
  roughen(checkpoint);
  const Model model = expect_same_logits(runtime, checkpoint);
  EXPECT_THAT(storages_in(model), ElementsAre(compressed, compressed, compressed, compressed, kept_plain, compressed));
  for (const PackedMatrix& matrix : matrices_in(model)) {
    EXPECT_TRUE(matrix.storage != compressed || records_in(matrix) > 0);
  }

  CheckpointShape shape = kCompressedShape;
  shape.tied = true;
  TinyCheckpoint tied(shape);
  roughen(tied);
  EXPECT_THAT(storages_in(expect_same_logits(runtime, tied)),
              ElementsAre(compressed, compressed, compressed, compressed, kept_plain));
}

TEST(CompressedModels, IncludeTheTableAndHeadOfAQuantisedOneButNoFp16) {
  using enum Storage;
  const Runtime runtime({.device = Device::cpu, .sms = 2});
  const TinyCheckpoint checkpoint(kCompressedShape);
  EXPECT_THAT(storages_in(expect_same_logits(runtime, checkpoint, {.quantize = Quantization::int4})),
              ElementsAre(compressed, plain, plain, plain, plain, compressed));
  EXPECT_THAT(storages_in(Model::load(runtime, checkpoint.folder(), {.dtype = DataType::fp16})), Each(plain));
  EXPECT_THAT([&] { Model::inspect(checkpoint.folder(), {.compress = Compression{3}}); },
              refuses<InvalidArgument>("automatic, off or always"));
}

TEST(CompressedModels, LeaveSmallLayersPlainOnlyByDefaultAndOnGpusWithFastMemory) {
  const auto compressed_roles = [](const char* preset, int architecture, Compression compress) {
    const Model model = Model::load(Runtime({.compile_for = architecture}), preset, {.compress = compress});
    std::set<detail::MatrixRole> roles;
    for (const auto& matrix : detail::Private::state(model)->config.inventory.matrices) {
      if (matrix.format.compress) roles.insert(matrix.role);
    }
    return roles;
  };
  using enum detail::MatrixRole;
  EXPECT_THAT(compressed_roles("smollm2-135m", 90, Compression::automatic), ElementsAre(embeddings));
  EXPECT_THAT(compressed_roles("smollm2-135m", 90, Compression::always), ElementsAre(embeddings, projection));
  EXPECT_THAT(compressed_roles("smollm2-135m", 89, Compression::automatic), ElementsAre(embeddings, projection));
  EXPECT_THAT(compressed_roles("llama-3.2-1b", 90, Compression::automatic), ElementsAre(embeddings, projection));
}

std::set<std::string> step_variants(const Model& model) {
  const Sequence sequence(model);
  Graph graph;
  model.embed(graph, sequence.tokens(), sequence.step(kMaxRows).hidden);
  for (const int rows : {1, kMaxRows}) model.forward(graph, sequence.step(rows));
  std::set<std::string> identities;
  for (const auto& node : detail::Private::state(graph)->nodes) {
    identities.insert(detail::Private::type(node.task)->definition.identity);
  }
  return identities;
}

// Kernels that are compiled ahead of time have seen no weights.
TEST(CompressedModels, HaveTheSameKernelsWhateverTheirWeights) {
  const Runtime runtime({.device = Device::cpu, .sms = 2});
  TinyCheckpoint checkpoint(kCompressedShape);
  const Model smooth = Model::load(runtime, checkpoint.folder());
  EXPECT_EQ(runtime.statistics().kernel_builds, 1U);
  for (auto& [name, tensor] : checkpoint.tensors) prune(tensor);
  checkpoint.write_tensors();
  const Model pruned = Model::load(runtime, checkpoint.folder());
  EXPECT_EQ(runtime.statistics().kernel_builds, 1U);
  ASSERT_THAT(storages_in(smooth), Each(Storage::compressed));
  ASSERT_THAT(storages_in(pruned), Each(Storage::kept_plain));
  EXPECT_EQ(step_variants(smooth), step_variants(pruned));
}

TEST(CompressedModels, KeepTheMembersOfAStackAlikeAndEvenlySpaced) {
  TinyCheckpoint checkpoint(kCompressedShape);
  const StoredTensor& down = checkpoint.tensors.at("model.layers.0.mlp.down_proj.weight");
  StoredTensor stack{{3, down.shape[0], down.shape[1]}, {}, DataType::bf16};
  for (int member = 0; member < 3; ++member) std::ranges::copy(down.values, std::back_inserter(stack.values));
  const auto describe = [&](const family::Setting& config, const family::HasTensor&) {
    family::Architecture model = family::describe_llama(config);
    model.blocks.emplace_back([&](family::Declarations& declare) {
      declare.stack("stack", 3, {{down.shape[0]}, down.shape[1]});
      return [](family::StepBuilder&, family::Value hidden) { return hidden; };
    });
    return model;
  };
  // The zeros are at the start of the second member.
  for (const auto& [zeros, storage] : {std::pair(8, Storage::compressed), {250, Storage::kept_plain}}) {
    std::fill_n(&stack.values[down.values.size()], zeros, 0.0F);
    for (std::size_t i = 1; storage == Storage::kept_plain && i < 250; i += 2) stack.values[down.values.size() + i] = 1;
    checkpoint.tensors["stack"] = stack;
    checkpoint.write_tensors();
    const Model model = Model::load(Runtime({.device = Device::cpu, .sms = 2}), checkpoint.folder(),
                                    {.families = {{"llama", {"LlamaForCausalLM"}, describe}}});
    const std::vector<PackedMatrix>& members = detail::Private::state(model)->weights.matrices.at(5).members;
    ASSERT_EQ(members.size(), 3U);
    const auto start = [&](int member) { return static_cast<const std::byte*>(members[member].data.data()); };
    EXPECT_EQ(start(2) - start(1), start(1) - start(0));
    EXPECT_GE(start(2), start(1) + members[1].data.bytes());
    EXPECT_THAT(members, Each(::testing::Field(&PackedMatrix::storage, storage)));
  }
}

TEST(CompressedModels, NeverExceedWhatInspectTellsAndGiveThePlainMemoryBack) {
  std::mt19937 engine(1);
  // In the second, the table is most of the model.
  for (const int vocabulary : {101, 4000}) {
    for (const unsigned pruned_of_8 : {0, 2, 4, 6, 7, 8}) {
      SCOPED_TRACE(std::to_string(vocabulary) + " tokens, " + std::to_string(pruned_of_8) + " of 8 pruned");
      TinyCheckpoint checkpoint(
          {.hidden = 64, .layers = 4, .heads = 4, .head_dim = 16, .ffn = 128, .vocabulary = vocabulary, .tied = true});
      for (auto& [name, tensor] : checkpoint.tensors) {
        if (engine() % 8 < pruned_of_8) prune(tensor);
      }
      checkpoint.write_tensors();
      const ModelInfo bound = Model::inspect(checkpoint.folder());
      const ModelInfo plain = Model::inspect(checkpoint.folder(), {.compress = Compression::off});
      EXPECT_EQ(bound.weight_bytes == plain.weight_bytes, vocabulary == 101);

      const Runtime runtime({.device = Device::cpu, .sms = 2});
      const std::size_t free = detail::Private::engine(runtime)->free_bytes();
      const Model model = Model::load(runtime, checkpoint.folder());
      const ModelInfo& info = model.info();
      EXPECT_EQ(free - detail::Private::engine(runtime)->free_bytes(), info.weight_bytes);
      EXPECT_LE(info.weight_bytes, plain.weight_bytes);
      // The rest is the piece that is being uploaded.
      EXPECT_LE(runtime.statistics().peak_memory_bytes, bound.weight_bytes + bound.weight_bytes / 12);

      std::size_t saved = 0;
      for (const PackedMatrix& matrix : matrices_in(model)) saved += packed_bytes(matrix) - matrix.data.bytes();
      EXPECT_EQ(info.step_weight_bytes, bound.step_weight_bytes - saved);
      if (pruned_of_8 == 0) {
        EXPECT_THAT(storages_in(model), Each(Storage::compressed));
        EXPECT_LT(info.weight_bytes, plain.weight_bytes * 0.78);
      }
    }
  }
}

class SmallDevice final : public WrappedCpu {
 public:
  explicit SmallDevice(std::size_t bytes) : free_(bytes) {}

  std::optional<std::size_t> free_bytes() override { return free_; }

  detail::Allocation allocate(std::size_t bytes, Memory where) override {
    if (where == Memory::device && bytes > free_) throw OutOfMemory("The device is full.");
    if (where == Memory::device) free_ -= bytes;
    return WrappedCpu::allocate(bytes, where);
  }

  void free(const detail::Allocation& allocation) noexcept override {
    if (allocation.where == Memory::device) free_ += allocation.bytes;
    WrappedCpu::free(allocation);
  }

 private:
  std::size_t free_;
};

/// Its device has `bytes` free.
Runtime small_runtime(std::size_t bytes) {
  Runtime runtime({.device = Device::cpu, .sms = 2});
  auto& engine = detail::Private::engine(runtime);
  constexpr std::size_t kAmple = std::size_t{1} << 30;
  engine = detail::Engine::make({}, 0, std::make_unique<SmallDevice>(kAmple));
  const std::size_t own = kAmple - engine->free_bytes();
  engine = detail::Engine::make({}, 0, std::make_unique<SmallDevice>(own + bytes));
  return runtime;
}

TEST(CompressedModels, LoadIntoLittleMoreThanTheirCompressedSize) {
  const TinyCheckpoint checkpoint({.hidden = 128, .layers = 8, .heads = 2, .head_dim = 64, .ffn = 128});
  const auto load = [&](std::size_t bytes, const LoadOptions& options = {}) {
    return Model::load(small_runtime(bytes), checkpoint.folder(), options);
  };
  const std::size_t bytes = load(std::size_t{1} << 30).info().weight_bytes;
  constexpr std::size_t kPiece = sizeof(Bf16) * 128 * 128;
  const std::size_t tight = bytes + bytes / 25 + kPiece;
  const Model model = load(tight);
  EXPECT_THAT(storages_in(model), Each(Storage::compressed));
  EXPECT_EQ(model.info().weight_bytes, bytes);

  const auto never = [](std::size_t, std::size_t) { ADD_FAILURE() << "It began to load."; };
  const auto is_refused = refuses<OutOfMemory>("of memory to load");
  EXPECT_THAT([&] { load(tight, {.compress = Compression::off, .progress = never}); }, is_refused);
  EXPECT_THAT([&] { load(bytes, {.progress = never}); }, is_refused);
}

TEST(CompressedModels, KeepPlainATableThatFitsOnlyOnce) {
  const TinyCheckpoint checkpoint({.hidden = 64, .layers = 1, .vocabulary = 4000, .tied = true});
  const std::size_t bytes = Model::inspect(checkpoint.folder(), {.compress = Compression::off}).weight_bytes;
  const Model model = Model::load(small_runtime(bytes + bytes / 4), checkpoint.folder());
  using enum Storage;
  EXPECT_THAT(storages_in(model), ElementsAre(kept_plain, compressed, compressed, compressed, compressed));
}

TEST(OwnedMatrices, StayPlainIfThereIsNoRoomToCompressThem) {
  const PackedMatrix shape{.rows = 128, .columns = 128};
  const std::vector values(128 * 128, 1.0F);
  const auto storage_within = [&](std::size_t bytes) {
    Runtime runtime = small_runtime(sizeof(float) * values.size() + bytes);
    return pack(runtime, shape, runtime.upload(values)).matrix.storage;
  };
  EXPECT_EQ(storage_within(packed_bytes(shape) * 2), Storage::compressed);
  EXPECT_EQ(storage_within(packed_bytes(shape) * 3 / 2), Storage::kept_plain);
}

}  // namespace
}  // namespace everkernel::test
