#include "tests/kernels/attention/attention_trial.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/attention/attention_tasks.hpp"
#include "kernels/common/tiled.hpp"

namespace everkernel::test {
namespace {

constexpr std::int32_t kNoPage = -(1 << 30);

std::vector<std::int32_t> shuffled_pages(int pages, std::mt19937& engine) {
  std::vector<std::int32_t> order(pages);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, engine);
  return order;
}

std::size_t qkv_width(const AttentionShape& shape) { return (shape.heads + 2 * shape.kv_heads) * shape.head_dim; }

/// The rows from `row` up to its root.
std::vector<int> branch(int row, const std::vector<int>& parents) {
  std::vector<int> rows;
  for (; row >= 0; row = parents[row]) rows.push_back(row);
  return rows;
}

/// The position of the first row of that row's sequence.
int first_position(const Rows& rows, int row) {
  return std::ranges::find(rows, rows[row].first_page, &AttentionRow::first_page)->position;
}

}  // namespace

Rows run_of(AttentionRow first, int count) {
  Rows rows(count, first);
  for (int i = 0; i < count; ++i) rows[i].position += i;
  return rows;
}

Rows joined(const std::vector<Rows>& lists, std::size_t size) {
  Rows rows;
  for (const Rows& list : lists) rows.insert(rows.end(), list.begin(), list.end());
  rows.resize(std::max(size, rows.size()), kUnusedRow);
  return rows;
}

AttentionTrial::AttentionTrial(const Runtime& runtime, const AttentionSetup& setup, int tokens, int table_entries)
    : runtime_(runtime),
      setup_(setup),
      engine_(setup.shape.head_dim + tokens),
      reference_(setup, engine_),
      page_table_(table_entries, kNoPage),
      free_pages_(shuffled_pages(tokens / setup.shape.page_tokens + 10, engine_)),
      frequencies_(runtime, reference_.frequencies),
      gains_(runtime, reference_.gains),
      sinks_(runtime, reference_.sinks),
      qkv_(runtime, kMostRows * qkv_width(setup.shape)),
      cache_(runtime, free_pages_.size() * page_bytes(setup.shape) / sizeof(float)),
      scratch_(runtime, attention_scratch_bytes(setup.shape, kMostRows) / sizeof(float), DataType::fp32, 4),
      page_table_buffer_(runtime_.allocate<std::int32_t>(table_entries)),
      rows_buffer_(runtime_.allocate<AttentionRow>(kMostRows)),
      tree_buffer_(runtime_.allocate<std::uint32_t>(kMaxRows)) {
  runtime_.upload(scratch_.bytes(), std::vector<std::uint8_t>(scratch_.bytes().size()));
  std::vector<Task> tasks;
  for (const int rows : {1, kMaxRows, kMostRows}) {
    for (const Task& task : attention(description(rows))) tasks.push_back(task);
  }
  Attention separate = description(kMostRows);
  separate.separate_rows = true;
  tasks.push_back(attention(separate).front());
  runtime_.prepare(tasks);
}

Attention AttentionTrial::description(int rows) {
  return {.shape = setup_.shape,
          .rows = rows,
          .qkv = qkv_.floats(),
          .sequences = rows_buffer_,
          .page_table = page_table_buffer_,
          .cache = cache_.bytes(),
          .output = output(rows).bytes(),
          .scratch = scratch_.bytes(),
          .rope_frequencies = frequencies_.floats(),
          .scale = setup_.scale,
          .window = setup_.window,
          .soft_cap = setup_.soft_cap,
          .sinks = sinks_.floats(),
          .qk_norm = gains_.floats(),
          .norm_epsilon = AttentionReference::kEpsilon,
          .tree_mask = tree_buffer_.slice(0, setup_.tree && rows <= kMaxRows ? kMaxRows : 0),
          .separate_rows = separate_,
          .both_ways = both_ways_};
}

::testing::AssertionResult AttentionTrial::step(const Rows& rows, const std::vector<int>& parents) {
  const auto count = static_cast<int>(rows.size());
  output(count).poison();
  append(rows, parents, setup_.window);

  const int dim = setup_.shape.head_dim;
  const bool hands_zeros = setup_.handed && runtime_.device().kind == Device::gpu;
  expected_.assign(output(count).bytes().size() / 2, hands_zeros ? Expected{0, 0} : Expected{});
  for (int row = 0; row < count; ++row) {
    if (rows[row].position < 0) continue;
    const std::vector<const Token*> seen = seen_by(row, parents);
    for (int head = 0; head < setup_.shape.heads; ++head) {
      const std::vector<Expected> result = reference_.attend(inputs_[row], head, seen);
      for (int i = 0; i < dim; ++i) expected_[output_index(count, row, head * dim + i)] = result[i];
    }
  }
  return matches(output(count).read(), expected_) << " (" << setup_ << ", " << count << " rows from position "
                                                  << rows[0].position << ", " << runtime_.device().sms << " SMs)";
}

::testing::AssertionResult AttentionTrial::step_separately(const Rows& rows) {
  separate_ = true;
  ::testing::AssertionResult result = step(rows);
  separate_ = false;
  return result;
}

::testing::AssertionResult AttentionTrial::agrees_row_by_row() {
  const auto count = static_cast<int>(rows_.size());
  const int width = setup_.shape.heads * setup_.shape.head_dim;
  std::vector<Expected> expected(count * width);
  Guarded alone(runtime_, expected.size(), setup_.shape.type);
  for (int row = 0; row < count; ++row) {
    Attention single = description(1);
    single.qkv = single.qkv.slice(row * qkv_width(setup_.shape));
    single.sequences = single.sequences.slice(row);
    single.output = alone.bytes().slice(2 * row * width);
    for (const Task& task : attention(single)) runtime_.submit(task);
    for (int column = 0; column < width; ++column) {
      expected[row * width + column] = expected_[output_index(count, row, column)];
    }
  }
  return matches(alone.read(), expected) << " (" << setup_ << ")";
}

::testing::AssertionResult AttentionTrial::step_both_ways(const Rows& rows) {
  both_ways_ = true;
  ::testing::AssertionResult result = step(rows);
  both_ways_ = false;
  return result;
}

::testing::AssertionResult AttentionTrial::matches_single_rows(const Rows& rows) {
  const auto count = static_cast<int>(rows.size());
  matching_scratch_ = runtime_.allocate<std::byte>(detail::matching_scratch_bytes(setup_.shape, count));
  ::testing::AssertionResult result = step(rows);
  matching_scratch_ = {};
  const std::size_t width = std::size_t{1} * setup_.shape.heads * setup_.shape.head_dim;
  for (int row = 0; row < count && result; ++row) {
    if (rows[row].position < 0) continue;
    Attention single = description(1);
    single.qkv = single.qkv.slice(row * qkv_width(setup_.shape));
    single.sequences = single.sequences.slice(row);
    submit(single);
    const Span<std::uint16_t> among_others = output(count).bytes().as<std::uint16_t>().slice(row * width, width);
    if (runtime_.download(single.output.as<std::uint16_t>()) != runtime_.download(among_others)) {
      return ::testing::AssertionFailure() << "Position " << rows[row].position << " has other bits (" << setup_ << ")";
    }
  }
  return result;
}

bool AttentionTrial::repeats() {
  const Span<std::uint16_t> bits = submitted_.output.as<std::uint16_t>();
  const std::vector<std::uint16_t> before = runtime_.download(bits);
  output(submitted_.rows).poison();
  submit(submitted_);
  return runtime_.download(bits) == before;
}

void AttentionTrial::fill(AttentionRow first, int count) {
  for (int done = 0; done < count; done += kMostRows) {
    const Rows rows = run_of({first.position + done, first.first_page}, std::min(kMostRows, count - done));
    append(joined({rows}, rows.size() > kMaxRows ? kMostRows : kMaxRows), {}, 1);
  }
}

void AttentionTrial::free_before_window(AttentionRow next) {
  if (setup_.window == 0) return;
  const int end = next.first_page + (next.position + 1 - setup_.window) / setup_.shape.page_tokens;
  for (int entry = next.first_page; entry < end; ++entry) {
    if (page_table_[entry] == kNoPage) continue;
    runtime_.upload(page(entry), std::vector<std::uint8_t>(page_bytes(setup_.shape), 0xFF));
    free_pages_.push_back(std::exchange(page_table_[entry], kNoPage));
  }
}

void AttentionTrial::copy_page(int from, int to) {
  give_page(to);
  runtime_.copy(page(to), page(from));
  for (int token = 0; token < setup_.shape.page_tokens; ++token)
    tokens_[slot({token, to})] = tokens_[slot({token, from})];
}

void AttentionTrial::expect_guards_intact() {
  cache_.read();
  scratch_.read();
}

void AttentionTrial::append(const Rows& rows, const std::vector<int>& parents, int window) {
  rows_ = rows;
  inputs_.assign(rows.size(), {});
  std::vector<float> qkv(rows.size() * qkv_width(setup_.shape), setup_.handed ? 0 : std::nanf(""));
  std::vector<std::uint32_t> tree(kMaxRows, parents.empty() ? ~0U : 0U);
  for (int row = 0; row < std::ssize(rows); ++row) {
    int position = rows[row].position;
    if (position < 0) continue;
    if (!parents.empty()) {
      position = first_position(rows, row) - 1;
      for (const int ancestor : branch(row, parents)) tree[row] |= 1U << ancestor, ++position;
    }
    inputs_[row] = reference_.random_row(position, engine_);
    std::ranges::copy(inputs_[row].qkv, &qkv[row * qkv_width(setup_.shape)]);
    give_page(rows[row].first_page + rows[row].position / setup_.shape.page_tokens);
    tokens_[slot(rows[row])] = inputs_[row].token;
  }
  runtime_.upload(rows_buffer_, rows);
  runtime_.upload(page_table_buffer_, page_table_);
  runtime_.upload(qkv_.bytes(), qkv);
  if (setup_.tree) runtime_.upload(tree_buffer_, tree);
  Attention task = description(static_cast<int>(rows.size()));
  task.window = window;
  submit(task);
}

void AttentionTrial::submit(const Attention& description) {
  submitted_ = description;
  const bool handed = setup_.handed && description.rows <= kMaxRows;
  const detail::Links links{.polls_input = handed,
                            .hands_off = handed,
                            .tiled_output = setup_.tiled,
                            .matches_one_row = !matching_scratch_.empty()};
  if (links.matches_one_row) submitted_.scratch = matching_scratch_;
  const std::vector<Task> tasks = detail::attention_tasks(submitted_, links);
  if (links.matches_one_row || both_ways_) runtime_.prepare(tasks);
  for (const Task& task : tasks) runtime_.submit(task);
}

void AttentionTrial::give_page(int entry) {
  if (page_table_.at(entry) != kNoPage) return;
  page_table_[entry] = free_pages_.at(free_pages_.size() - 1);
  free_pages_.pop_back();
}

Guarded& AttentionTrial::output(int rows) {
  const int width = setup_.shape.heads * setup_.shape.head_dim;
  const int count = setup_.tiled ? detail::tiled_index(0, width + -width % 32U, rows) : rows * width;
  const bool needs_words = rows > kMaxRows || separate_ || setup_.handed || !detail::can_poll(setup_.shape);
  return outputs_.try_emplace(rows, runtime_, count, setup_.shape.type, needs_words ? 4 : 2).first->second;
}

Span<void> AttentionTrial::page(int entry) const {
  return cache_.bytes().slice(page_table_[entry] * page_bytes(setup_.shape), page_bytes(setup_.shape));
}

int AttentionTrial::slot(AttentionRow token) const {
  const int size = setup_.shape.page_tokens;
  return page_table_.at(token.first_page + token.position / size) * size + token.position % size;
}

std::size_t AttentionTrial::output_index(int rows, int row, int column) const {
  return setup_.tiled ? detail::tiled_index(row, column, rows)
                      : row * setup_.shape.heads * setup_.shape.head_dim + column;
}

std::vector<const AttentionReference::Token*> AttentionTrial::seen_by(int row, const std::vector<int>& parents) const {
  const std::size_t most = setup_.window == 0 ? ~std::size_t{0} : setup_.window;
  std::vector<const Token*> seen;
  int position = rows_[row].position;
  if (!parents.empty()) {
    for (const int ancestor : branch(row, parents)) seen.push_back(&inputs_[ancestor].token);
    position = first_position(rows_, row) - 1;
  }
  for (; position >= 0 && seen.size() < most; --position)
    seen.push_back(&tokens_.at(slot({position, rows_[row].first_page})));
  seen.resize(std::min(seen.size(), most));
  for (std::size_t other = 0; both_ways_ && other < rows_.size(); ++other) {
    const bool is_later =
        rows_[other].first_page == rows_[row].first_page && rows_[other].position > rows_[row].position;
    if (is_later) seen.push_back(&inputs_[other].token);
  }
  return seen;
}

}  // namespace everkernel::test
