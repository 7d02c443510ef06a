// One step of any family's model, as operations.
#include <cmath>

#include "kernels/embedding/embedding.hpp"
#include "runtime/model/operations.hpp"

namespace everkernel::detail {
namespace {

// The rows that an operation computes.
struct Rows {
  int count;
  Span<const std::int32_t> live;
  Span<const std::int32_t> picked{};  ///< Where they are in its input, if not at the start.
};

// The layers that share one cache, which hands each its part in turn.
struct CacheParts {
  Span<void> rest;
  Span<const std::int32_t> page_table;
  std::size_t layers = 0;

  Span<void> next() {
    const Span<void> part = rest.slice(0, rest.bytes() / layers--);
    rest = rest.slice(part.bytes());
    return part;
  }
};

class Recorder {
 public:
  Recorder(const ModelState& model, const ForwardStep& step, const Workspace& work)
      : info_(model.config.info),
        model_(model.config.architecture),
        weights_(model.weights),
        step_(step),
        work_(work),
        rows_{step.rows, step.live_rows},
        hidden_(step.hidden.slice(0, std::size_t{1} * step.rows * info_.hidden)),
        sequences_(step.sequences.slice(0, step.rows)),
        cache_{step.cache, step.page_table},
        window_cache_{step.window_cache, step.window_page_table} {
    for (const int window : info_.windows) ++cache_for(window).layers;
  }

  std::vector<Operation> record() && {
    if (weights_.positions.rows > 0) operations_.emplace_back(add_positions(weights_.positions, sequences_, hidden_));
    for (int i = 0; i < info_.layers; ++i) add_layer(model_.layers[i], weights_.layers[i], info_.windows[i]);
    add_head();
    return std::move(operations_);
  }

 private:
  void add_layer(const family::Layer& described, const Layer& layer, int window) {
    operations_.emplace_back(product(layer.qkv, rows_, hidden_, work_.qkv));
    attend(described.attention, layer, window);
    add_to_hidden(layer.output, work_.attended);
    add_own(described.after_attention, layer.after_attention);

    Gemm up = product(layer.up, rows_, hidden_, {work_.activated, info_.type});
    up.activation = described.feed_forward.activation;
    operations_.emplace_back(up);
    add_to_hidden(layer.down, work_.activated);
    add_own(described.after_feed_forward, layer.after_feed_forward);
  }

  void attend(const family::AttentionBlock& block, const Layer& layer, int window) {
    CacheParts& cache = cache_for(window);
    const double scale = block.scale > 0 ? block.scale : 1 / std::sqrt(info_.head_dim);
    operations_.emplace_back(Attention{.shape = attention_shape(info_, step_.cache_format),
                                       .rows = step_.rows,
                                       .qkv = work_.qkv,
                                       .sequences = sequences_,
                                       .page_table = cache.page_table,
                                       .cache = cache.next(),
                                       .output = work_.attended,
                                       .scratch = work_.attention_scratch,
                                       .rope_frequencies = layer.rope_frequencies,
                                       .scale = static_cast<float>(block.rope.gain * block.rope.gain * scale),
                                       .window = window,
                                       .qk_norm = layer.qk_norm,
                                       .norm_epsilon = model_.norm_epsilon});
  }

  void add_to_hidden(const Linear& linear, Span<void> input) {
    const bool direct = linear.output_norm.gains.empty();
    Gemm gemm = product(linear, rows_, {input, info_.type}, direct ? hidden_ : work_.projected);
    if (direct) gemm.residual = hidden_;
    operations_.emplace_back(gemm);
    if (direct) return;
    Norm after = normalised(linear.output_norm, rows_, work_.projected, hidden_);
    after.add = true;
    operations_.emplace_back(after);
  }

  void add_own(const family::OwnTasks& own, const std::vector<Span<const float>>& vectors) {
    if (!own.make) return;
    const Span<void> scratch = work_.own_scratch.slice(0, std::size_t{1} * step_.rows * own.scratch_bytes_per_row);
    for (Task& task : own.make({step_.rows, hidden_, sequences_, step_.live_rows, scratch, vectors})) {
      operations_.emplace_back(std::move(task));
    }
  }

  void add_head() {
    const Span<const std::int32_t> wanted = step_.logit_rows;
    const Rows rows = wanted.empty() ? rows_ : Rows{static_cast<int>(wanted.size()), step_.live_logit_rows, wanted};
    if (!step_.logits.empty()) operations_.emplace_back(product(weights_.head, rows, hidden_, step_.logits));
    if (!step_.final_hidden.empty()) {
      operations_.emplace_back(normalised(weights_.head.norm, rows, hidden_, step_.final_hidden));
    }
  }

  // Records whatever the GEMM cannot do to its input by itself, and returns the GEMM.
  Gemm product(const Linear& linear, const Rows& rows, const Numbers<const void>& input, const Numbers<void>& output) {
    Gemm gemm{.weights = linear.matrix,
              .rows = rows.count,
              .input = input,
              .output = output,
              .norm = linear.norm.gains,
              .norm_epsilon = model_.norm_epsilon,
              .bias = linear.bias,
              .live_rows = rows.live,
              .constant_weights = true,
              .scratch = work_.gemm_scratch};
    if (linear.needs_prepared_input()) {
      Norm before = normalised(linear.norm, rows, input, {work_.prepared, info_.type});
      before.columns = linear.matrix.columns;
      before.order = linear.order;
      operations_.emplace_back(before);
      gemm.input = {work_.prepared, info_.type};
      gemm.norm = {};
    } else if (!rows.picked.empty()) {
      operations_.emplace_back(normalised({}, rows, input, work_.picked));
      gemm.input = work_.picked;
    }
    return gemm;
  }

  [[nodiscard]] Norm normalised(const NormWeights& weights, const Rows& rows, const Numbers<const void>& input,
                                const Numbers<void>& output) const {
    return {.rows = rows.count,
            .columns = info_.hidden,
            .input = input,
            .output = output,
            .gains = weights.gains,
            .bias = weights.bias,
            .epsilon = model_.norm_epsilon,
            .picked_rows = rows.picked,
            .live_rows = rows.live};
  }

  CacheParts& cache_for(int window) { return window > 0 && !step_.window_cache.empty() ? window_cache_ : cache_; }

  const ModelInfo& info_;
  const family::Architecture& model_;
  const Weights& weights_;
  const ForwardStep& step_;
  const Workspace& work_;
  Rows rows_;
  Span<float> hidden_;
  Span<const AttentionRow> sequences_;
  CacheParts cache_, window_cache_;
  std::vector<Operation> operations_;
};

}  // namespace

std::vector<Operation> record_step(const ModelState& model, const ForwardStep& step, const Workspace& work) {
  return Recorder(model, step, work).record();
}

}  // namespace everkernel::detail
