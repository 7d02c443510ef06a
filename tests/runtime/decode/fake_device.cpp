#include "tests/runtime/decode/fake_device.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <string_view>
#include <utility>

namespace everkernel::test {
namespace {

std::uint64_t hash_on(std::uint64_t hash, std::int32_t id) { return (hash + id + 1) * 0x9E3779B97F4A7C15U >> 1; }

std::uint64_t hash_of(std::span<const std::int32_t> ids) {
  return std::accumulate(ids.begin(), ids.end(), std::uint64_t{0}, hash_on);
}

std::uint64_t salt_of(const detail::RowRange& range) {
  return std::hash<std::string_view>()(detail::text_of(range.sequence->holdings.scope));
}

std::int32_t token_of(std::uint64_t hash) { return static_cast<std::int32_t>((hash >> 40) % FakeDevice::kTokens); }

void expect_no_state_is_written_twice_or_read_too(std::span<const StateRow> rows) {
  std::set<std::int32_t> written;
  for (const StateRow& row : rows) EXPECT_TRUE(row.to < 0 || written.insert(row.to).second);
  for (const StateRow& row : rows) EXPECT_FALSE(written.contains(row.from));
}

}  // namespace

detail::StepCost cost_on_h100(const char* preset) {
  ModelInfo model = Model::inspect(preset, {.compress = Compression::off});
  model.step_weight_bytes = model.step_weight_bytes * 1213 / 1600;
  return {model, {.kind = Device::gpu, .sms = 132, .architecture = 90}};
}

FakeDevice::FakeDevice(const detail::Sizes& sizes) : sizes_(sizes), states_(sizes.states) {
  for (const detail::PoolShape& pool : sizes.pools) {
    caches_.emplace_back(pool.pages * sizes.page_tokens);
    tables_.emplace_back(sizes.max_running * sizes.pages_per_slot);
  }
}

std::int32_t FakeDevice::token_after(std::span<const std::int32_t> ids) { return token_of(hash_of(ids)); }

float FakeDevice::score_after(std::span<const std::int32_t> ids) { return static_cast<float>(hash_of(ids) >> 44); }

std::uint64_t& FakeDevice::cached(int pool, int slot, int position) {
  const std::int32_t page = tables_[pool].at(slot * sizes_.pages_per_slot + position / sizes_.page_tokens);
  return caches_[pool].at(page * sizes_.page_tokens + position % sizes_.page_tokens);
}

void FakeDevice::run(const detail::StepPlan& plan) {
  const int page = sizes_.page_tokens;
  for (const auto& [pool, to, from] : plan.page_copies) {
    std::copy_n(&caches_[pool][from * page], page, &caches_[pool][to * page]);
  }
  for (const auto& [pool, slot, first, pages] : plan.table_updates) {
    std::ranges::copy(pages, &tables_[pool][slot * sizes_.pages_per_slot + first]);
  }
  EXPECT_LE(plan.rows, sizes_.chunk_rows);
  EXPECT_LE(plan.logit_rows, sizes_.logit_rows);
  EXPECT_EQ(std::ssize(plan.state_rows), sizes_.states > 0 ? plan.rows : 0);
  expect_no_state_is_written_twice_or_read_too(plan.state_rows);

  EXPECT_LE(plan.scored_rows, sizes_.scored_rows());
  EXPECT_TRUE(plan.forward || has_logits_);
  if (plan.forward) {
    has_logits_ = plan.scored_rows == 0;
    const std::vector<std::int32_t> sampled_before = std::exchange(sampled_, {});
    for (int row = 0; const detail::RowRange& range : plan.ranges) {
      run_range(plan, range, std::exchange(row, row + range.rows), sampled_before);
    }
  }

  std::vector<SamplingResult>& samples = samples_[plan.index];
  samples.resize(sampled_.size());
  results_[plan.index].clear();
  std::vector<SamplingResult>& scores = scores_[plan.index];
  scores.clear();
  scores.reserve(plan.scored_rows);
  for (const detail::RowRange& range : plan.ranges) {
    const int first = range.first_logit_row;
    if (range.steering.forced_token >= 0) sampled_[first] = range.steering.forced_token;
    for (int row = first; row < first + range.samples; ++row) samples[row] = {.token = sampled_[row]};
    const std::span ids = range.sequence->items.ids();
    for (int at = range.first_scored; at < range.first_scored + range.scored_rows; ++at) {
      EXPECT_TRUE(at >= range.position && at < range.position + range.rows);
      scores.push_back({.token = ids[at + 1], .log_probability = score_after(ids.first(at + 1))});
    }
    results_[plan.index].push_back({.samples = std::span(samples).subspan(first, range.samples),
                                    .scores = std::span(scores).last(range.scored_rows)});
  }
}

void FakeDevice::check_past(const detail::RowRange& range) {
  const std::uint64_t salt = salt_of(range);
  for (int pool = 0; pool < std::ssize(caches_); ++pool) {
    const int window = sizes_.pools[pool].window;
    std::uint64_t hash = 0;
    for (int position = 0; position < range.position; ++position) {
      hash = hash_on(hash, range.sequence->items.ids()[position]);
      if (window > 0 && position <= range.position - window) continue;
      ASSERT_EQ(cached(pool, range.slot, position), hash ^ salt) << "in pool " << pool << " at " << position;
    }
  }
}

void FakeDevice::run_range(const detail::StepPlan& plan, const detail::RowRange& range, int first_row,
                           const std::vector<std::int32_t>& sampled_before) {
  const std::span known = range.sequence->items.ids();
  std::vector<std::int32_t> ids(known.begin() + range.position, known.end());
  if (range.follows >= 0) ids = {sampled_before.at(range.follows)};
  if (range.logit_rows > 1) std::ranges::copy(range.sequence->verifier.drafted(), std::back_inserter(ids));

  std::uint64_t hash = hash_of(known.first(range.position));
  const std::uint64_t salt = salt_of(range);
  check_past(range);
  if (sizes_.states > 0) {
    const std::int32_t from = plan.state_rows[first_row].from;
    EXPECT_EQ(from == StateRow::kNone ? 0 : states_.at(from) ^ salt, hash) << "The state before " << range.position;
  }
  for (int row = 0; row < range.rows; ++row) {
    hash = hash_on(hash, ids.at(row));
    for (int pool = 0; pool < std::ssize(caches_); ++pool) cached(pool, range.slot, range.position + row) = hash ^ salt;
    if (row >= range.rows - range.logit_rows) sampled_.push_back(token_of(hash));
    if (sizes_.states == 0) continue;
    const StateRow& state = plan.state_rows[first_row + row];
    EXPECT_EQ(state.from == StateRow::kRowBefore, row > 0);
    if (state.to >= 0) states_.at(state.to) = hash ^ salt;
  }
}

}  // namespace everkernel::test
