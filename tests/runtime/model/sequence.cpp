#include "tests/runtime/model/sequence.hpp"

#include <array>

namespace everkernel::test {
namespace {

void take_rows(Guarded& from, std::ptrdiff_t count, Values& to) {
  const Values all = from.read();
  to.insert(to.end(), all.begin(), all.begin() + count);
  EXPECT_TRUE(matches({all.begin() + count, all.end()}, std::vector<Expected>(all.size() - count)));
}

}  // namespace

Sequence::Sequence(const Model& model)
    : model_(model),
      runtime_(model.runtime()),
      tokens_(runtime_.allocate<std::int32_t>(kMaxRows)),
      live_rows_(runtime_.allocate<std::int32_t>(1)),
      page_table_(runtime_.upload(std::array<std::int32_t, kPages>{3, 0, 4, 1, 2})),
      rows_(runtime_.allocate<AttentionRow>(kMaxRows)),
      hidden_(runtime_, kMaxRows * model.info().hidden),
      cache_(runtime_, model.cache_bytes(kPages) / 2, model.info().type, 16),
      workspace_(runtime_, model.workspace_bytes(kMaxRows) / sizeof(float), DataType::fp32, 16),
      logits_(runtime_, kMaxRows * model.info().vocabulary),
      final_hidden_(runtime_, kMaxRows * model.info().hidden) {
  workspace_.write(Values(workspace_.floats().size()));
}

void Sequence::compile() {
  std::array<Graph, 2> graphs;
  for (const int rows : {1, kMaxRows}) {
    Graph& graph = graphs[rows == 1 ? 0 : 1];
    model_.embed(graph, tokens_.slice(0, rows), hidden_.floats());
    model_.forward(graph, step(rows));
  }
  programs_ = runtime_.compile(graphs);
}

ForwardStep Sequence::step(int rows) const {
  return {.rows = rows,
          .hidden = hidden_.floats(),
          .sequences = rows_,
          .page_table = page_table_,
          .cache = cache_.bytes(),
          .workspace = workspace_.bytes(),
          .live_rows = live_rows_.slice(0, rows == 1 ? 0 : 1),
          .logits = logits_.floats(),
          .final_hidden = final_hidden_.floats()};
}

void Sequence::stage(std::span<const std::int32_t> tokens) {
  std::vector<AttentionRow> rows(kMaxRows, {-1, 0});
  for (std::size_t i = 0; i < tokens.size(); ++i) rows[i].position = length_++;
  runtime_.upload(rows_, rows);
  runtime_.upload(tokens_, tokens);
  runtime_.upload(live_rows_, std::array{static_cast<std::int32_t>(tokens.size())});
  logits_.poison();
  final_hidden_.poison();
}

void Sequence::feed(std::span<const std::int32_t> tokens) {
  if (programs_.empty()) compile();
  stage(tokens);
  runtime_.submit(programs_[tokens.size() == 1 ? 0 : 1]).wait();
  take_rows(logits_, std::ssize(tokens) * model_.info().vocabulary, logits);
  take_rows(final_hidden_, std::ssize(tokens) * model_.info().hidden, final_hidden);
  for (Guarded* buffer : {&hidden_, &cache_, &workspace_}) buffer->read();
}

}  // namespace everkernel::test
