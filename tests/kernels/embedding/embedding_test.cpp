#include "kernels/embedding/embedding.hpp"

#include <array>
#include <climits>
#include <cmath>
#include <numeric>

#include "tests/support/compressed.hpp"
#include "tests/support/executors.hpp"
#include "tests/support/numeric.hpp"

namespace everkernel::test {
namespace {

EVERKERNEL_SUITE(EmbeddingTask);

constexpr int kVocabulary = 37;
// The table's last strip has room for ids up to 47.
constexpr std::array<std::int32_t, 11> kTokens{0, 36, 7, 8, -1, 16, 37, 7, INT_MAX, 31, INT_MIN};

struct Lookup {
  Lookup(const Runtime& runtime, int columns, DataType type, std::mt19937& engine)
      : values(random_values(engine, kVocabulary * columns, 4, type)),
        source(runtime, values, type),
        packed(runtime, packed_bytes({.rows = kVocabulary, .columns = columns}) / 2, type, 16),
        output(runtime, kTokens.size() * columns),
        table{packed.bytes(), kVocabulary, columns, type} {}

  [[nodiscard]] std::vector<Expected> expected() const {
    std::vector<Expected> rows;
    for (const std::int32_t token : kTokens) {
      for (int i = 0; i < table.columns; ++i) {
        rows.push_back(token >= 0 && token < kVocabulary ? Expected{values[token * table.columns + i], 0} : Expected{});
      }
    }
    return rows;
  }

  Values values;
  Guarded source, packed, output;
  PackedMatrix table;
};

TEST_P(EmbeddingTask, CopiesRowsExactlyAndLeavesThoseOfUnknownIdsAlone) {
  Runtime runtime = make_runtime();
  std::mt19937 engine(1);
  const auto tokens = runtime.upload(kTokens);
  std::vector<Lookup> lookups;
  std::vector<Task> tasks;
  for (const DataType type : {DataType::bf16, DataType::fp16}) {
    for (const int columns : {8, 40, 576, 4104}) {
      const Lookup& lookup = lookups.emplace_back(runtime, columns, type, engine);
      tasks.push_back(pack(lookup.table, lookup.source.input()));
      tasks.push_back(detail::embedding(lookup.table, tokens, lookup.output.floats()));
    }
  }
  runtime.prepare(tasks);
  for (const Task& task : tasks) runtime.submit(task).wait();
  for (Lookup& lookup : lookups) EXPECT_TRUE(matches(lookup.output.read(), lookup.expected())) << lookup.table.columns;
}

TEST_P(EmbeddingTask, ScalesTokensAndAddsTheirPositions) {
  Runtime runtime = make_runtime();
  std::mt19937 engine(2);
  constexpr int kColumns = 2056;
  Lookup lookup(runtime, kColumns, DataType::bf16, engine);
  const auto tokens = runtime.upload(std::array{3, 9, 36, 5});
  constexpr std::array<AttentionRow, 4> kRows{{{36, 1}, {-1, 2}, {0, 3}, {37, 4}}};
  const auto rows = runtime.upload(kRows);
  const std::vector tasks{pack(lookup.table, lookup.source.input()),
                          detail::embedding(lookup.table, tokens, lookup.output.floats(), 3),
                          detail::add_positions(lookup.table, rows, lookup.output.floats())};
  runtime.prepare(tasks);
  for (const Task& task : tasks) runtime.submit(task).wait();

  std::vector<Expected> expected;
  const auto at = [&](int id, int column) { return id < 0 ? 0 : lookup.values[id * kColumns + column]; };
  for (const auto& [token, position] : {std::pair(3, 36), {9, -1}, {36, 0}, {5, -1}}) {
    for (int i = 0; i < kColumns; ++i) expected.push_back({3 * at(token, i) + at(position, i), 1e-6});
  }
  expected.resize(kTokens.size() * kColumns);
  EXPECT_TRUE(matches(lookup.output.read(), expected));
}

TEST_P(EmbeddingTask, ReadsEveryFiniteWeightOfACompressedTableAndOfOneKeptPlain) {
  Runtime runtime = make_runtime();
  std::mt19937 engine(3);
  std::vector<std::int32_t> ids(kVocabulary + 1);
  std::iota(ids.begin(), ids.end(), 0);
  const auto tokens = runtime.upload(ids);
  for (const int columns : {8, 40, 576, 4104}) {
    std::vector<Bf16> weights = arbitrary_weights(engine, kVocabulary, columns);
    std::vector<Expected> expected;
    for (Bf16& weight : weights) {
      if (!std::isfinite(static_cast<float>(weight))) weight.bits = 0x7F7F;
      expected.push_back({static_cast<float>(weight), 0});
    }
    expected.resize(ids.size() * columns);
    OwnedMatrix plain =
        pack(runtime, {.rows = kVocabulary, .columns = columns}, runtime.upload(weights), Compression::off);
    plain.matrix.storage = Storage::kept_plain;
    for (const OwnedMatrix& table : {plain, force_compression(runtime, plain.matrix)}) {
      Guarded output(runtime, expected.size());
      const Task task = detail::embedding(table.matrix, tokens, output.floats());
      runtime.prepare(task);
      runtime.submit(task);
      EXPECT_TRUE(matches(output.read(), expected)) << columns;
    }
  }
}

TEST(EmbeddingRefusal, NamesAnOutputThatIsTooShort) {
  Runtime runtime({.device = Device::cpu, .sms = 1});
  std::mt19937 engine(1);
  const Lookup lookup(runtime, 8, DataType::bf16, engine);
  const auto tokens = runtime.upload(kTokens);
  EXPECT_THAT([&] { detail::embedding(lookup.table, tokens, lookup.output.floats().slice(1)); },
              refuses<InvalidArgument>("output of the embedding"));
}

}  // namespace
}  // namespace everkernel::test
