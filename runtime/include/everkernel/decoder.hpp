// Decoder: generates tokens for many requests on one Model. See docs/decoding.md.
#pragma once

#include <everkernel/logits_row.hpp>
#include <everkernel/model.hpp>
#include <everkernel/request.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace everkernel {

/// The memory of one step, between the model and the sampler.
struct StepLogits {
  Span<const LogitsRow> rows;  ///< One for each row that has logits.
  Span<float> logits;          ///< [rows.size()][vocabulary]
  Span<const float> hidden;    ///< [rows.size()][hidden], after the last norm. Empty without `final_hidden`.
};

struct DecoderOptions {
  /// So many requests advance in one step, up to Decoder::kMaxRunning. Others wait in line. 0 for 128 on the GPU and
  /// 32 on the CPU, or `chunk_tokens` if that is fewer.
  int max_running = 0;
  /// The size of the KV cache that all requests share, rounded up to whole pages. 0 to let `cache_share` decide.
  std::size_t cache_tokens = 0;
  /// How many recurrent states all requests share, if the model has such blocks. 0 to let `cache_share` decide.
  int cache_states = 0;
  /// The caches take this share of the memory that is free now, or less if the running requests cannot use so much.
  double cache_share = 1.0 / 3;
  /// Lets a request use the pages of any earlier one of its scope that began with the same input.
  bool share_prefixes = true;
  /// Makes every step compute the final hidden state.
  bool final_hidden = false;
  /// Adds your tasks, which may change the logits, to a step's Graph. The constructor calls it once per row count.
  /// A position may be computed more than once, or in vain. Keep the tasks' buffers as long as the Decoder.
  std::function<void(Graph& graph, const StepLogits& step)> before_sampling{};
  /// The size of a page, and the type of the keys and values.
  CacheFormat cache_format{};
  /// The most rows in one step, 32 to 8192. Working memory grows with it. 0 for 2048 on the GPU and 128 on the CPU, or
  /// `max_running` if that is more.
  int chunk_tokens = 0;
  /// If not 0, a fixed width in place of `token_gap`: the most rows in a step while any request is generating. Each
  /// running request beyond 32 adds a row to it.
  int busy_chunk_tokens = 0;
  /// While any request is generating, prompts get only so many rows that a step takes about this long. The time is
  /// estimated from the model and the device. By default 3 ms, or 1.5 times a step with 64 such rows if that is more.
  std::optional<std::chrono::microseconds> token_gap{};
  /// How many tokens the model's drafter drafts for a request, up to kMaxDrafterTokens, as far as a step has room.
  /// 0 leaves the drafter unused. By default as many as their acceptance pays for.
  std::optional<int> draft_tokens{};
  /// Like `before_sampling`, for the drafter's logits. There is no `hidden`.
  std::function<void(Graph& graph, const StepLogits& step)> before_drafting{};
};

struct DecoderStatistics {
  std::uint64_t steps = 0;        ///< Forward passes queued so far.
  std::uint64_t rows = 0;         ///< The positions that they compute. A shared prefix counts once.
  std::uint64_t drafted = 0;      ///< Tokens of drafts that steps have verified.
  std::uint64_t accepted = 0;     ///< Those of them that were right.
  std::uint64_t pages_taken = 0;  ///< From unfinished requests, which compute them again later.
  std::size_t requests = 0;       ///< Not finished: running, in line, or waiting for an Answer.
  std::size_t pages = 0;          ///< The size of the pool.
  std::size_t free_pages = 0;     ///< Held by no request, though some may still have a prefix to share.
  std::size_t states = 0;         ///< The same two for recurrent states.
  std::size_t free_states = 0;
  std::size_t waiting = 0;          ///< Requests that are in line for a slot.
  std::size_t running = 0;          ///< Those that have one.
  std::uint64_t turns = 0;          ///< Begun so far.
  std::uint64_t tokens = 0;         ///< Generated so far.
  std::uint64_t prompt_tokens = 0;  ///< The sums of TurnStatistics over all turns.
  std::uint64_t cached_tokens = 0;
  std::uint64_t evicted_pages = 0;  ///< Overwritten while they had a prefix to share.
  std::uint64_t preemptions = 0;    ///< The times that an unfinished request has given its slot to another.
};

/// A handle: copies share the requests and the KV cache. Any thread may call any function. Requests advance only while
/// someone steps, or after `start_thread`. Decoders on one Runtime, of any models, share its queue and its launch.
class Decoder {
 public:
  /// The most that DecoderOptions::max_running may be.
  static constexpr int kMaxRunning = 256;

  /// Allocates and compiles all that requests need. Throws OutOfMemory, CompileError or InvalidArgument.
  explicit Decoder(const Model& model, const DecoderOptions& options = {});

  /// Puts a request in line. Throws InvalidArgument if `prompt` is empty, an id or an option is out of range, or the
  /// request can never fit; then nothing has changed. Keep the Request, unless it has callbacks.
  Request generate(const Input& prompt, const RequestOptions& options = {});

  /// Keeps two steps queued, waits for the older one, and hands out its tokens.
  /// Returns false if there was nothing to do, because every request has finished or waits for an Answer.
  ///
  /// One thread steps at a time: on any other, the call returns true when that thread's step has ended.
  /// A failed command, or a callback's exception, fails its requests and not this call. Interrupted and std::bad_alloc
  /// pass through, and nothing is lost. Throws InvalidArgument inside a callback.
  bool step();

  /// Like `step`, but it returns at once if the older step is still running or another thread is stepping.
  bool try_step();

  /// From now on a thread of the Decoder's own steps it, and sleeps while there is nothing to do. Callbacks run on a
  /// second one, so that they delay no step. Calls that would step only wait. It does nothing the second time.
  void start_thread();
  /// Undoes that, and waits for a running callback unless it comes from one. The requests stay as they are.
  /// The last handle's end stops the threads too. Throws Interrupted, and then they stop all the same.
  void stop_thread();
  [[nodiscard]] bool has_thread() const;

  /// Why no request can succeed now: the device is lost, or is stuck in a task. Else empty. It does not wait for a
  /// step.
  [[nodiscard]] std::string device_error() const;

  /// The longest sequence: the model's context or the KV cache, whichever is smaller. If all layers have a sliding
  /// window and the cache holds it, a sequence may outgrow the cache.
  [[nodiscard]] std::size_t max_length() const;
  [[nodiscard]] int max_running() const;
  [[nodiscard]] const Model& model() const;
  [[nodiscard]] DecoderStatistics statistics() const;

 private:
  std::shared_ptr<detail::DecodeLoop> loop_;
};

}  // namespace everkernel
