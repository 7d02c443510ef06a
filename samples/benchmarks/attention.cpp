// Checks and then times one layer's attention, append included: a whole prompt, then decoding steps behind it.
#include <everkernel/attention.hpp>
#include <everkernel/runtime.hpp>

#include <fmt/core.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/median.hpp"
#include "support/names.hpp"

namespace {

using everkernel::AttentionRow, everkernel::AttentionShape, everkernel::KvType, everkernel::Bf16;
using everkernel::Buffer, everkernel::Device, everkernel::Graph, everkernel::Program, everkernel::Runtime,
    everkernel::Span, everkernel::Task;

/// Steps go through this many copies of the sequence, so that it comes from memory and not from L2.
constexpr int kCopies = 16;
constexpr int kMostDrafts = 8;

class Layer {
 public:
  Layer(const Runtime& runtime, const AttentionShape& shape, int chunk, int context)
      : runtime_(runtime),
        shape_(shape),
        chunk_(chunk),
        context_(context),
        pages_((context + kMostDrafts) / shape.page_tokens + 1),
        width_((shape.heads + 2 * shape.kv_heads) * shape.head_dim),
        cache_(runtime_.allocate<std::byte>(page_bytes(shape) * pages_ * kCopies)),
        scratch_(runtime_.allocate<std::byte>(attention_scratch_bytes(shape, chunk))),
        output_(runtime_.allocate<Bf16>(std::size_t{1} * chunk * shape.heads * shape.head_dim)) {
    std::minstd_rand random;
    qkv_.resize(width_ * chunk);
    for (float& value : qkv_) value = static_cast<float>(random() % 4096) / 1024 - 2;
    for (int i = 0; i < shape.head_dim / 2; ++i) frequencies_.push_back(std::pow(5e5F, -2.0F * i / shape.head_dim));
    std::vector<std::int32_t> table(pages_ * kCopies);
    std::iota(table.begin(), table.end(), 0);
    device_qkv_ = runtime_.upload(qkv_), device_frequencies_ = runtime_.upload(frequencies_);
    page_table_ = runtime_.upload(table);
  }

  /// A task of each kind that is timed, for the compiler.
  std::vector<Task> variants() {
    const auto rows = runtime_.allocate<AttentionRow>(chunk_);
    std::vector<Task> all;
    for (const int count : {1, 2, chunk_}) {
      for (const Task& task : tasks(rows.slice(0, count), cache_)) all.push_back(task);
    }
    return all;
  }

  /// In microseconds. Token t is row t % chunk of qkv.
  double time_prompt() {
    std::vector<AttentionRow> rows(context_);
    for (int token = 0; token < context_; ++token) rows[token] = {token, 0};
    const auto device_rows = runtime_.upload(rows);
    Graph graph;
    for (int first = 0; first < context_; first += chunk_) {
      for (const Task& task : tasks(device_rows.slice(first, chunk_), cache_)) graph.add(task);
    }
    const double time = check_and_time(graph, (context_ - 1) % chunk_, context_ - 1);
    for (int copy = 1; copy < kCopies; ++copy) runtime_.copy(copies(copy, 1), copies(0, 1));
    return time;
  }

  /// In microseconds: a step of `each` new tokens for each of `requests`, in a chain of dependent ones.
  double time_step(int requests, int each) {
    std::vector<AttentionRow> rows(requests * each);
    for (int row = 0; row < requests * each; ++row) rows[row] = {context_ + row % each, row / each * pages_};
    const auto device_rows = runtime_.upload(rows);
    Graph graph;
    for (int step = 0; step < kCopies; ++step) {
      for (const Task& task : tasks(device_rows, copies(step * requests % kCopies, requests))) graph.add(task);
    }
    return check_and_time(graph, requests * each - 1, context_ + each - 1) / kCopies;
  }

 private:
  [[nodiscard]] Span<void> copies(int first, int count) const {
    return cache_.slice(cache_.size() / kCopies * first, cache_.size() / kCopies * count);
  }

  [[nodiscard]] std::vector<Task> tasks(Span<const AttentionRow> rows, Span<void> cache) const {
    return everkernel::attention({shape_, static_cast<int>(rows.size()), device_qkv_, rows, page_table_, cache, output_,
                                  scratch_, device_frequencies_});
  }

  [[nodiscard]] std::vector<double> head(int row, int index, int position) const {
    const float* given = &qkv_[row * width_ + index * shape_.head_dim];
    std::vector<double> turned(shape_.head_dim);
    for (std::size_t i = 0, half = frequencies_.size(); i < half; ++i) {
      const double angle = 1.0 * position * frequencies_[i], cosine = std::cos(angle), sine = std::sin(angle);
      turned[i] = given[i] * cosine - given[i + half] * sine;
      turned[i + half] = given[i + half] * cosine + given[i] * sine;
    }
    return turned;
  }

  /// Compares the last head of `row` with double precision.
  void check(int row, int position) {
    const int dim = shape_.head_dim, key = shape_.heads + shape_.kv_heads - 1;
    const std::vector<double> query = head(row, shape_.heads - 1, position);
    std::vector<double> sums(dim);
    double total = 0, error = 0, size = 0;
    for (int token = 0; token <= position; ++token) {
      const int source = token < context_ ? token % chunk_ : row - (position - token);
      const double score = std::inner_product(query.begin(), query.end(), head(source, key, token).begin(), 0.0);
      const double weight = std::exp(score / std::sqrt(dim));
      total += weight;
      for (int i = 0; i < dim; ++i) sums[i] += weight * qkv_[source * width_ + (key + shape_.kv_heads) * dim + i];
    }
    const auto result = runtime_.download(output_.slice(((row + 1) * shape_.heads - 1) * dim, dim));
    for (int i = 0; i < dim; ++i) {
      error += std::pow(static_cast<float>(result[i]) - sums[i] / total, 2), size += std::pow(sums[i] / total, 2);
    }
    const bool is_right = std::sqrt(error / size) < (shape_.kv_type == KvType::fp8 ? 0.1 : 0.02);
    if (!is_right) throw std::runtime_error(fmt::format("The result at position {} is wrong.", position));
  }

  double check_and_time(const Graph& graph, int row, int position) {
    const Program program = runtime_.compile(graph);
    const auto time = [&](std::uint32_t runs) {
      return time_us([&] { runtime_.submit(program, {.runs = runs}).wait(); }) / runs;
    };
    const double first = time(1);
    check(row, position);
    return time(static_cast<std::uint32_t>(std::clamp(2e4 / first, 1.0, 200.0)));
  }

  Runtime runtime_;
  AttentionShape shape_;
  int chunk_, context_, pages_;
  std::size_t width_;
  std::vector<float> qkv_, frequencies_;
  Buffer<std::byte> cache_, scratch_;
  Buffer<Bf16> output_;
  Buffer<float> device_qkv_, device_frequencies_;
  Buffer<std::int32_t> page_table_;
};

}  // namespace

int main(int argc, char** argv) try {
  AttentionShape shape{32, 8, 64};
  int chunk = 2048;
  std::vector<int> contexts;
  std::string kv_type = "bf16";
  CLI::App app("Times one layer's attention. The default shape is Llama 3.2 1B's.");
  app.add_option("--heads", shape.heads);
  app.add_option("--kv-heads", shape.kv_heads);
  app.add_option("--head-dim", shape.head_dim);
  app.add_option("--page-size", shape.page_tokens);
  app.add_option("--kv-dtype", kv_type)->check(CLI::IsMember(kKvTypes));
  app.add_option("--chunk", chunk, "The rows of a prompt that are taken at once")->check(CLI::Range(64, 16384));
  app.add_option("--contexts", contexts, "The lengths of the prompts")->delimiter(',')->check(CLI::Range(1, 1 << 20));
  CLI11_PARSE(app, argc, argv);
  shape.kv_type = kKvTypes.at(kv_type);
  const double token_bytes = static_cast<double>(page_bytes(shape)) / shape.page_tokens;

  Runtime runtime;
  if (contexts.empty())
    contexts = runtime.device().kind == Device::gpu ? std::vector{32, 128, 2048, 4096, 32768} : std::vector{32, 128};
  runtime.prepare(Layer(runtime, shape, 64, 1).variants());
  fmt::print("{}, {} SMs, times in us\n{:>8}{:>12}{:>8}{:>10}{:>8}{:>10}{:>12}\n", runtime.device().name,
             runtime.device().sms, "context", "prompt", "TFLOPS", "1 row", "GB/s", "5 rows", "8 requests");
  for (const int context : contexts) {
    Layer layer(runtime, shape, std::clamp(context, kMostDrafts, chunk), context);
    const double prompt = layer.time_prompt(), one = layer.time_step(1, 1), five = layer.time_step(1, 5);
    const double operations = 2.0 * context * (context + 1) * shape.heads * shape.head_dim;
    fmt::print("{:>8}{:>12.1f}{:>8.1f}{:>10.2f}{:>8.0f}{:>10.2f}{:>12.2f}\n", context, prompt,
               operations / prompt / 1e6, one, token_bytes * context / one / 1e3, five, layer.time_step(8, 1));
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "attention: {}\n", error.what());
  return 1;
}
