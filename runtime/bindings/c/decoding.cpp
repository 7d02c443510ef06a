// <everkernel/c/decoding.h>
#include <everkernel/decoder.hpp>
#include <everkernel/watcher.hpp>

#include <fmt/core.h>

#include "runtime/bindings/c/boundary.hpp"

namespace everkernel::detail {

struct ReadRequest {
  Request request;
  std::optional<Token> last{};
  std::vector<Token> scores{};
};

}  // namespace everkernel::detail

struct EverkernelModel : everkernel::detail::Handle<everkernel::Model> {
  static constexpr const char* kKind = "EverkernelModel";
};

struct EverkernelDecoder : everkernel::detail::Handle<everkernel::Decoder> {
  static constexpr const char* kKind = "EverkernelDecoder";
};

struct EverkernelRequest : everkernel::detail::Handle<everkernel::detail::ReadRequest> {
  static constexpr const char* kKind = "EverkernelRequest";
};

struct EverkernelWatcher : everkernel::detail::Handle<everkernel::Watcher> {
  static constexpr const char* kKind = "EverkernelWatcher";
};

namespace everkernel::detail {
namespace {

static_assert(sizeof(EverkernelTopToken) == sizeof(TopToken));

LoadOptions load_options(const EverkernelLoadOptions& from) {
  const auto last_format = static_cast<Quantization>(quantization_names().size() - 1);
  LoadOptions options{.quantize = choice(from.quantize, last_format, "quantize"),
                      .compress = choice(from.compress, Compression::always, "compress")};
  if (const int dtype = choice<int>(from.dtype, EVERKERNEL_DTYPE_FP16, "dtype"); dtype != EVERKERNEL_DTYPE_AUTO) {
    options.dtype = dtype == EVERKERNEL_DTYPE_BF16 ? DataType::bf16 : DataType::fp16;
  }
  if (from.adapter != nullptr) options.adapter = from.adapter;
  if (from.draft != nullptr) options.draft = from.draft;
  if (from.has_draft_quantize != 0 || from.draft_quantize != 0) {
    options.draft_quantize = choice(from.draft_quantize, last_format, "draft_quantize");
  }
  if (from.progress != nullptr) {
    options.progress = [from](std::size_t done, std::size_t total) { from.progress(from.user, done, total); };
  }
  return options;
}

void add_before_sampling(const EverkernelDecoderOptions& options, Graph& graph, const StepLogits& step) {
  const auto view = [](Span<const void> span) { return EverkernelView{const_cast<void*>(span.data()), span.bytes()}; };
  const EverkernelStepLogits views{sizeof(views), view(step.rows), view(step.logits), view(step.hidden)};
  const std::unique_ptr<EverkernelGraph> lent(
      make_handle<EverkernelGraph>(NumberedGraph{std::shared_ptr<Graph>(std::shared_ptr<void>(), &graph)}));
  lent->destroy = [](HandleHead* /*head*/) {};
  if (const EverkernelStatus status = options.before_sampling(options.user, lent.get(), &views)) {
    throw InvalidArgument(fmt::format("`before_sampling` failed with the status {}.", status));
  }
}

DecoderOptions decoder_options(const EverkernelDecoderOptions& from) {
  DecoderOptions options{.max_running = from.max_running,
                         .cache_tokens = from.cache_tokens,
                         .cache_states = from.cache_states,
                         .share_prefixes = from.private_prefixes == 0,
                         .final_hidden = from.final_hidden != 0,
                         .cache_format = {.type = choice(from.kv_type, KvType::int8, "kv_type")},
                         .chunk_tokens = from.chunk_tokens,
                         .busy_chunk_tokens = from.busy_chunk_tokens};
  if (from.cache_share != 0) options.cache_share = from.cache_share;
  if (from.page_tokens != 0) options.cache_format.page_tokens = from.page_tokens;
  if (from.token_gap_us != 0) options.token_gap = std::chrono::microseconds(from.token_gap_us);
  if (from.has_draft_tokens != 0 || from.draft_tokens != 0) options.draft_tokens = from.draft_tokens;
  if (from.before_sampling != nullptr) {
    options.before_sampling = [from](Graph& graph, const StepLogits& step) { add_before_sampling(from, graph, step); };
  }
  return options;
}

RequestOptions request_options(const EverkernelRequestOptions* given) {
  const EverkernelRequestOptions from = read_sized(given, "options");
  const auto stop_ids = array_of(from.stop_ids, from.stop_count, "stop_ids");
  const auto allowed = array_of(from.allowed, from.allowed_words, "allowed");
  RequestOptions options{.top_k = from.top_k,
                         .top_p = from.top_p == 0 ? 1 : from.top_p,
                         .min_p = from.min_p,
                         .repetition_penalty = from.repetition_penalty == 0 ? 1 : from.repetition_penalty,
                         .presence_penalty = from.presence_penalty,
                         .frequency_penalty = from.frequency_penalty,
                         .stop_ids = {stop_ids.begin(), stop_ids.end()},
                         .ignore_eos = from.ignore_eos != 0,
                         .allowed = {allowed.begin(), allowed.end()},
                         .log_probability = from.log_probability != 0,
                         .top_count = from.top_count,
                         .keep_logits = from.keep_logits != 0,
                         .keep_hidden = from.keep_hidden != 0,
                         .score_prompt = from.score_prompt != 0,
                         .lock_step = choice(from.lock_step, LockStep::logits, "lock_step"),
                         .tag = from.tag,
                         .speculate = from.speculate,
                         .priority = from.priority};
  if (from.scope != nullptr) options.scope = from.scope;
  if (from.temperature != 0 || from.has_temperature != 0) options.temperature = from.temperature;
  if (from.seed != 0 || from.has_seed != 0) options.seed = from.seed;
  if (from.max_tokens != 0) options.max_tokens = from.max_tokens;
  if (from.input_only != 0) options.max_tokens = 0;
  const auto ids = array_of(from.bias_ids, from.bias_count, "bias_ids");
  const auto biases = array_of(from.biases, from.bias_count, "biases");
  for (std::size_t i = 0; i < ids.size(); ++i) options.logit_bias[ids[i]] += biases[i];
  return options;
}

void read_token(EverkernelRequest* request, std::optional<Token> (Request::*read)(), std::int32_t* token) {
  auto& id = required(token, "token");
  ReadRequest& reader = object_of(request);
  std::optional<Token> found = (reader.request.*read)();
  id = found ? found->id : -1;
  if (found) reader.last = std::move(found);
}

void describe_token(const Token& from, EverkernelToken* token) {
  write_sized(token,
              {.id = from.id,
               .log_probability = from.log_probability,
               .top = reinterpret_cast<const EverkernelTopToken*>(from.top.data()),
               .top_count = from.top.size(),
               .logits = from.logits.data(),
               .logit_count = from.logits.size(),
               .hidden = from.hidden.data(),
               .hidden_count = from.hidden.size()},
              "token");
}

void step_once(EverkernelDecoder* decoder, bool (Decoder::*step)(), std::int32_t* busy) {
  auto& result = required(busy, "busy");
  result = (object_of(decoder).*step)() ? 1 : 0;
}

}  // namespace

extern "C" {

EverkernelStatus everkernel_model_load(EverkernelRuntime* runtime, const char* source,
                                       const EverkernelLoadOptions* options, EverkernelModel** model,
                                       EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(model, "model");
    result = make_handle<EverkernelModel>(
        Model::load(object_of(runtime), &required(source, "source"), load_options(read_sized(options, "options"))));
  });
}

EverkernelStatus everkernel_model_info(EverkernelModel* model, EverkernelModelInfo* info, EverkernelError** error) {
  return guarded(error, [&] {
    const ModelInfo& from = object_of(model).info();
    write_sized(info,
                {.name = from.name.c_str(),
                 .hidden = from.hidden,
                 .layers = from.layers,
                 .vocabulary = from.vocabulary,
                 .context = from.context,
                 .eos_ids = from.eos_ids.data(),
                 .eos_count = from.eos_ids.size(),
                 .step_weight_bytes = from.step_weight_bytes,
                 .kv_bytes_per_token = from.kv_bytes_per_token,
                 .weight_bytes = from.weight_bytes,
                 .parameters = from.parameters},
                "info");
  });
}

EverkernelStatus everkernel_decoder_create(EverkernelModel* model, const EverkernelDecoderOptions* options,
                                           EverkernelDecoder** decoder, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(decoder, "decoder");
    result = make_handle<EverkernelDecoder>(Decoder(object_of(model), decoder_options(read_sized(options, "options"))));
  });
}

EverkernelStatus everkernel_decoder_step(EverkernelDecoder* decoder, int32_t* busy, EverkernelError** error) {
  return guarded(error, [&] { step_once(decoder, &Decoder::step, busy); });
}

EverkernelStatus everkernel_decoder_try_step(EverkernelDecoder* decoder, int32_t* busy, EverkernelError** error) {
  return guarded(error, [&] { step_once(decoder, &Decoder::try_step, busy); });
}

EverkernelStatus everkernel_decoder_start_thread(EverkernelDecoder* decoder, EverkernelError** error) {
  return guarded(error, [&] { object_of(decoder).start_thread(); });
}

EverkernelStatus everkernel_decoder_stop_thread(EverkernelDecoder* decoder, EverkernelError** error) {
  return guarded(error, [&] { object_of(decoder).stop_thread(); });
}

EverkernelStatus everkernel_decoder_device_error(EverkernelDecoder* decoder, EverkernelError** error) {
  return guarded(error, [&] {
    if (const std::string reason = object_of(decoder).device_error(); !reason.empty()) throw DeviceError(reason);
  });
}

EverkernelStatus everkernel_decoder_max_length(EverkernelDecoder* decoder, size_t* length, EverkernelError** error) {
  return guarded(error, [&] { required(length, "length") = object_of(decoder).max_length(); });
}

EverkernelStatus everkernel_decoder_max_running(EverkernelDecoder* decoder, int32_t* count, EverkernelError** error) {
  return guarded(error, [&] { required(count, "count") = object_of(decoder).max_running(); });
}

EverkernelStatus everkernel_decoder_statistics(EverkernelDecoder* decoder, EverkernelDecoderStatistics* statistics,
                                               EverkernelError** error) {
  return guarded(error, [&] {
    const DecoderStatistics from = object_of(decoder).statistics();
    write_sized(statistics,
                {.steps = from.steps,
                 .rows = from.rows,
                 .pages_taken = from.pages_taken,
                 .requests = from.requests,
                 .pages = from.pages,
                 .free_pages = from.free_pages,
                 .drafted = from.drafted,
                 .accepted = from.accepted,
                 .states = from.states,
                 .free_states = from.free_states,
                 .waiting = from.waiting,
                 .running = from.running,
                 .turns = from.turns,
                 .tokens = from.tokens,
                 .prompt_tokens = from.prompt_tokens,
                 .cached_tokens = from.cached_tokens,
                 .evicted_pages = from.evicted_pages,
                 .preemptions = from.preemptions},
                "statistics");
  });
}

EverkernelStatus everkernel_decoder_generate(EverkernelDecoder* decoder, const int32_t* prompt, size_t count,
                                             const EverkernelRequestOptions* options, EverkernelRequest** request,
                                             EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(request, "request");
    result = make_handle<EverkernelRequest>(
        ReadRequest{object_of(decoder).generate(array_of(prompt, count, "prompt"), request_options(options))});
  });
}

EverkernelStatus everkernel_request_next(EverkernelRequest* request, int32_t* token, EverkernelError** error) {
  return guarded(error, [&] { read_token(request, &Request::next, token); });
}

EverkernelStatus everkernel_request_poll(EverkernelRequest* request, int32_t* token, EverkernelError** error) {
  return guarded(error, [&] { read_token(request, &Request::poll, token); });
}

EverkernelStatus everkernel_request_token(EverkernelRequest* request, EverkernelToken* token, EverkernelError** error) {
  return guarded(error, [&] {
    const std::optional<Token>& last = object_of(request).last;
    if (!last) throw InvalidArgument("No token has been read from this request yet.");
    describe_token(*last, token);
  });
}

EverkernelStatus everkernel_request_prompt_scores(EverkernelRequest* request, size_t* count, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(count, "count");
    ReadRequest& reader = object_of(request);
    reader.scores = reader.request.prompt_scores();
    result = reader.scores.size();
  });
}

EverkernelStatus everkernel_request_prompt_score(EverkernelRequest* request, size_t index, EverkernelToken* token,
                                                 EverkernelError** error) {
  return guarded(error, [&] {
    const std::vector<Token>& scores = object_of(request).scores;
    if (index >= scores.size()) {
      throw InvalidArgument(
          fmt::format("There is no score {}: everkernel_request_prompt_scores has fetched {}.", index, scores.size()));
    }
    describe_token(scores[index], token);
  });
}

EverkernelStatus everkernel_request_state(EverkernelRequest* request, EverkernelRequestState* state,
                                          EverkernelError** error) {
  return guarded(error, [&] {
    const Request& from = object_of(request).request;
    // Another thread may step in between. So what tells that something has come is read before what it tells of.
    const bool ready = from.turn().ready();
    const std::optional<Finish> finish = from.finish();
    const bool waiting = from.waiting();
    const std::span<const float> logits = waiting ? from.logits() : std::span<const float>();
    const TurnStatistics turn = from.statistics();
    write_sized(state,
                {.length = from.length(),
                 .finish = finish ? EVERKERNEL_FINISH_STOP + static_cast<std::int32_t>(*finish) : EVERKERNEL_RUNNING,
                 .waiting = waiting ? 1 : 0,
                 .logits = logits.data(),
                 .logit_count = logits.size(),
                 .seed = from.seed(),
                 .ready = ready ? 1 : 0,
                 .prompt_tokens = turn.prompt_tokens,
                 .cached_tokens = turn.cached_tokens,
                 .queue_seconds = turn.queue_seconds.value_or(-1),
                 .first_token_seconds = turn.first_token_seconds.value_or(-1)},
                "state");
  });
}

EverkernelStatus everkernel_request_tokens(EverkernelRequest* request, int32_t* ids, size_t capacity, size_t* length,
                                           EverkernelError** error) {
  return guarded(error, [&] {
    const std::span<std::int32_t> room = array_of(ids, capacity, "ids");
    const std::vector<std::int32_t> all = object_of(request).request.tokens();
    required(length, "length") = all.size();
    std::copy_n(all.begin(), std::min(all.size(), room.size()), room.begin());
  });
}

EverkernelStatus everkernel_request_wait(EverkernelRequest* request, int32_t* waiting, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(waiting, "waiting");
    result = object_of(request).request.wait() ? 1 : 0;
  });
}

EverkernelStatus everkernel_request_resume(EverkernelRequest* request, int32_t token, const uint32_t* allowed,
                                           size_t allowed_words, EverkernelError** error) {
  return guarded(error, [&] {
    object_of(request).request.resume({.token = token == -1 ? std::nullopt : std::optional(token),
                                       .allowed = array_of(allowed, allowed_words, "allowed")});
  });
}

EverkernelStatus everkernel_request_propose(EverkernelRequest* request, const int32_t* draft, size_t count,
                                            EverkernelError** error) {
  return guarded(error, [&] { object_of(request).request.propose(array_of(draft, count, "draft")); });
}

EverkernelStatus everkernel_request_cancel(EverkernelRequest* request, EverkernelError** error) {
  return guarded(error, [&] { object_of(request).request.cancel(); });
}

EverkernelStatus everkernel_request_rewind(EverkernelRequest* request, size_t length, EverkernelError** error) {
  return guarded(error, [&] { object_of(request).request.rewind(length); });
}

EverkernelStatus everkernel_request_extend(EverkernelRequest* request, const int32_t* input, size_t count,
                                           const EverkernelRequestOptions* options, EverkernelError** error) {
  return guarded(error,
                 [&] { object_of(request).request.extend(array_of(input, count, "input"), request_options(options)); });
}

EverkernelStatus everkernel_request_fork(EverkernelRequest* request, const int32_t* input, size_t count,
                                         const EverkernelRequestOptions* options, EverkernelRequest** fork,
                                         EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(fork, "fork");
    result = make_handle<EverkernelRequest>(
        ReadRequest{object_of(request).request.fork(array_of(input, count, "input"), request_options(options))});
  });
}

EverkernelStatus everkernel_watcher_create(EverkernelWatcher** watcher, EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(watcher, "watcher");
    result = make_handle<EverkernelWatcher>(Watcher());
  });
}

EverkernelStatus everkernel_watcher_descriptor(EverkernelWatcher* watcher, int* descriptor, EverkernelError** error) {
  return guarded(error, [&] { required(descriptor, "descriptor") = object_of(watcher).descriptor(); });
}

EverkernelStatus everkernel_watcher_add(EverkernelWatcher* watcher, EverkernelRequest* request, uint64_t key,
                                        EverkernelError** error) {
  return guarded(error, [&] { object_of(watcher).add(object_of(request).request.turn(), key); });
}

EverkernelStatus everkernel_watcher_take(EverkernelWatcher* watcher, uint64_t* key, int32_t* found,
                                         EverkernelError** error) {
  return guarded(error, [&] {
    auto& result = required(key, "key");
    auto& has_result = required(found, "found");
    const std::optional<std::uint64_t> taken = object_of(watcher).take();
    has_result = taken ? 1 : 0;
    if (taken) result = *taken;
  });
}

}  // extern "C"
}  // namespace everkernel::detail
