/* Models, Decoders and requests. <everkernel/everkernel.h> states the conventions. */
#pragma once

#include <everkernel/c/tasks.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct EverkernelModel EverkernelModel;
typedef struct EverkernelDecoder EverkernelDecoder;
/* One thread at a time may read its tokens. Releasing it cancels the request. */
typedef struct EverkernelRequest EverkernelRequest;
typedef struct EverkernelWatcher EverkernelWatcher;

enum {
  EVERKERNEL_QUANTIZE_NONE = 0,
  EVERKERNEL_QUANTIZE_INT4 = 1,
  EVERKERNEL_QUANTIZE_FP8 = 2,
  EVERKERNEL_QUANTIZE_MXFP4 = 3,
  EVERKERNEL_QUANTIZE_NVFP4 = 4
};
enum { EVERKERNEL_COMPRESS_AUTO = 0, EVERKERNEL_COMPRESS_OFF = 1, EVERKERNEL_COMPRESS_ALWAYS = 2 };
enum { EVERKERNEL_DTYPE_AUTO = 0, EVERKERNEL_DTYPE_BF16 = 1, EVERKERNEL_DTYPE_FP16 = 2 };

typedef struct EverkernelLoadOptions {
  size_t size;
  void (*progress)(void* user, size_t done, size_t total);
  void* user;
  int64_t quantize;           /* EVERKERNEL_QUANTIZE_... */
  int64_t dtype;              /* EVERKERNEL_DTYPE_... */
  const char* adapter;        /* The folder of a LoRA adapter, or null. */
  int64_t compress;           /* EVERKERNEL_COMPRESS_... */
  const char* draft;          /* The drafter, named like a model; "" for none, or null for the checkpoint's own. */
  int32_t has_draft_quantize; /* 0 for the default of the drafter's kind. */
  int32_t draft_quantize;     /* EVERKERNEL_QUANTIZE_... */
} EverkernelLoadOptions;

/* The pointers live as long as the Model's handle. */
typedef struct EverkernelModelInfo {
  size_t size;
  const char* name;
  int32_t hidden;
  int32_t layers;
  int32_t vocabulary;
  int32_t context;
  const int32_t* eos_ids;
  size_t eos_count;
  size_t step_weight_bytes;
  size_t kv_bytes_per_token;
  size_t weight_bytes;
  size_t parameters;
} EverkernelModelInfo;

/* `source` is a Hugging Face folder, the name of a preset, or a Hub id that is in the Hugging Face cache. */
EverkernelStatus everkernel_model_load(EverkernelRuntime* runtime, const char* source,
                                       const EverkernelLoadOptions* options, EverkernelModel** model,
                                       EverkernelError** error);
EverkernelStatus everkernel_model_info(EverkernelModel* model, EverkernelModelInfo* info, EverkernelError** error);

/* The views of StepLogits. On the device, `rows` is an In<everkernel::LogitsRow>, whose elements have 16 bytes. */
typedef struct EverkernelStepLogits {
  size_t size;
  EverkernelView rows;
  EverkernelView logits;
  EverkernelView hidden;
} EverkernelStepLogits;

enum {
  EVERKERNEL_KV_SAME = 0,
  EVERKERNEL_KV_BF16 = 1,
  EVERKERNEL_KV_FP16 = 2,
  EVERKERNEL_KV_FP8 = 3,
  EVERKERNEL_KV_INT8 = 4
};

typedef struct EverkernelDecoderOptions {
  size_t size;
  size_t cache_tokens;
  int32_t private_prefixes; /* Not 0 turns `share_prefixes` off. */
  int32_t final_hidden;
  int32_t page_tokens;
  int32_t kv_type; /* EVERKERNEL_KV_... */
  int32_t chunk_tokens;
  int32_t busy_chunk_tokens;
  /* Adds your tasks to `graph`, which is yours for the call and must not be released. A failure ends the creation. */
  EverkernelStatus (*before_sampling)(void* user, EverkernelGraph* graph, const EverkernelStepLogits* step);
  void* user;
  int32_t max_running;
  int32_t cache_states;
  double cache_share;
  int64_t token_gap_us;
  int32_t has_draft_tokens; /* Needed only for a `draft_tokens` of 0. */
  int32_t draft_tokens;
} EverkernelDecoderOptions;

EverkernelStatus everkernel_decoder_create(EverkernelModel* model, const EverkernelDecoderOptions* options,
                                           EverkernelDecoder** decoder, EverkernelError** error);
/* `busy` becomes 0 if there was nothing to do. */
EverkernelStatus everkernel_decoder_step(EverkernelDecoder* decoder, int32_t* busy, EverkernelError** error);
EverkernelStatus everkernel_decoder_try_step(EverkernelDecoder* decoder, int32_t* busy, EverkernelError** error);
EverkernelStatus everkernel_decoder_start_thread(EverkernelDecoder* decoder, EverkernelError** error);
EverkernelStatus everkernel_decoder_stop_thread(EverkernelDecoder* decoder, EverkernelError** error);
/* Fails with EVERKERNEL_DEVICE_ERROR, and the reason, if the device is lost or stuck. */
EverkernelStatus everkernel_decoder_device_error(EverkernelDecoder* decoder, EverkernelError** error);
EverkernelStatus everkernel_decoder_max_length(EverkernelDecoder* decoder, size_t* length, EverkernelError** error);
EverkernelStatus everkernel_decoder_max_running(EverkernelDecoder* decoder, int32_t* count, EverkernelError** error);

typedef struct EverkernelDecoderStatistics {
  size_t size;
  uint64_t steps;
  uint64_t rows;
  uint64_t pages_taken;
  size_t requests;
  size_t pages;
  size_t free_pages;
  uint64_t drafted;
  uint64_t accepted;
  size_t states;
  size_t free_states;
  size_t waiting;
  size_t running;
  uint64_t turns;
  uint64_t tokens;
  uint64_t prompt_tokens;
  uint64_t cached_tokens;
  uint64_t evicted_pages;
  uint64_t preemptions;
} EverkernelDecoderStatistics;

EverkernelStatus everkernel_decoder_statistics(EverkernelDecoder* decoder, EverkernelDecoderStatistics* statistics,
                                               EverkernelError** error);

enum { EVERKERNEL_LOCK_STEP_OFF = 0, EVERKERNEL_LOCK_STEP_TOKENS = 1, EVERKERNEL_LOCK_STEP_LOGITS = 2 };

/* The arrays are copied. */
typedef struct EverkernelRequestOptions {
  size_t size;
  int32_t max_tokens; /* 0 for as many as fit. */
  int32_t input_only; /* Not 0 computes the input and generates nothing. */
  float temperature;  /* 0 is greedy, unless top_k, top_p or min_p is on: then it stands for 1. */
  int32_t top_k;
  float top_p; /* 0 keeps all tokens. */
  float min_p;
  float repetition_penalty; /* 0 for none. */
  float presence_penalty;
  float frequency_penalty;
  int32_t ignore_eos;
  uint64_t seed; /* 0 for a new one, which EverkernelRequestState tells. */
  const int32_t* stop_ids;
  size_t stop_count;
  const int32_t* bias_ids; /* biases[i] is added to the logit of bias_ids[i]. */
  const float* biases;
  size_t bias_count;
  const uint32_t* allowed; /* Bit t % 32 of word t / 32 allows token t. */
  size_t allowed_words;
  int32_t log_probability;
  int32_t top_count;
  int32_t keep_logits;
  int32_t keep_hidden;
  int32_t lock_step; /* EVERKERNEL_LOCK_STEP_... */
  int32_t speculate;
  uint64_t tag;
  int32_t has_temperature; /* Not 0 takes `temperature` as it is, even if it is 0. */
  int32_t has_seed;        /* The same for `seed`. */
  int32_t score_prompt;
  int32_t priority;
  const char* scope;
} EverkernelRequestOptions;

EverkernelStatus everkernel_decoder_generate(EverkernelDecoder* decoder, const int32_t* prompt, size_t count,
                                             const EverkernelRequestOptions* options, EverkernelRequest** request,
                                             EverkernelError** error);

/* The oldest unread token, after as many steps as it takes; -1 once the request has finished. */
EverkernelStatus everkernel_request_next(EverkernelRequest* request, int32_t* token, EverkernelError** error);
/* The same without a step; -1 if there is none yet. */
EverkernelStatus everkernel_request_poll(EverkernelRequest* request, int32_t* token, EverkernelError** error);

/* This struct will not grow. */
typedef struct EverkernelTopToken {
  int32_t token;
  float log_probability;
} EverkernelTopToken;

/* What the options asked for about a token. The pointers live until the next token is read. */
typedef struct EverkernelToken {
  size_t size;
  int32_t id;
  float log_probability;
  const EverkernelTopToken* top;
  size_t top_count;
  const float* logits;
  size_t logit_count;
  const float* hidden;
  size_t hidden_count;
} EverkernelToken;

/* Describes the token that was read last. */
EverkernelStatus everkernel_request_token(EverkernelRequest* request, EverkernelToken* token, EverkernelError** error);
/* Fetches the latest turn's `prompt_scores`, and tells how many there are. */
EverkernelStatus everkernel_request_prompt_scores(EverkernelRequest* request, size_t* count, EverkernelError** error);
/* Describes one of those. The pointers live until they are fetched again. */
EverkernelStatus everkernel_request_prompt_score(EverkernelRequest* request, size_t index, EverkernelToken* token,
                                                 EverkernelError** error);

enum {
  EVERKERNEL_RUNNING = 0,
  EVERKERNEL_FINISH_STOP = 1,
  EVERKERNEL_FINISH_LENGTH = 2,
  EVERKERNEL_FINISH_CANCELLED = 3,
  EVERKERNEL_FINISH_FAILED = 4 /* everkernel_request_wait gives the error. */
};

typedef struct EverkernelRequestState {
  size_t size;
  size_t length;
  int32_t finish; /* EVERKERNEL_RUNNING or EVERKERNEL_FINISH_... */
  int32_t waiting;
  const float* logits; /* Those that EVERKERNEL_LOCK_STEP_LOGITS waits with, until the request is answered. */
  size_t logit_count;
  uint64_t seed;
  int64_t ready; /* This and the rest are of the latest turn. */
  size_t prompt_tokens;
  size_t cached_tokens;
  double queue_seconds; /* Each is negative until then. */
  double first_token_seconds;
} EverkernelRequestState;

EverkernelStatus everkernel_request_state(EverkernelRequest* request, EverkernelRequestState* state,
                                          EverkernelError** error);
/* Copies up to `capacity` ids from the start of the sequence, and tells its whole length. */
EverkernelStatus everkernel_request_tokens(EverkernelRequest* request, int32_t* ids, size_t capacity, size_t* length,
                                           EverkernelError** error);

/* Steps until the request waits for an answer, or has finished, when `waiting` becomes 0. */
EverkernelStatus everkernel_request_wait(EverkernelRequest* request, int32_t* waiting, EverkernelError** error);
/* Answers with `token`, or with -1 leaves the choice to the options and the mask `allowed`, which may be empty. */
EverkernelStatus everkernel_request_resume(EverkernelRequest* request, int32_t token, const uint32_t* allowed,
                                           size_t allowed_words, EverkernelError** error);

EverkernelStatus everkernel_request_propose(EverkernelRequest* request, const int32_t* draft, size_t count,
                                            EverkernelError** error);
EverkernelStatus everkernel_request_cancel(EverkernelRequest* request, EverkernelError** error);
EverkernelStatus everkernel_request_rewind(EverkernelRequest* request, size_t length, EverkernelError** error);
EverkernelStatus everkernel_request_extend(EverkernelRequest* request, const int32_t* input, size_t count,
                                           const EverkernelRequestOptions* options, EverkernelError** error);
EverkernelStatus everkernel_request_fork(EverkernelRequest* request, const int32_t* input, size_t count,
                                         const EverkernelRequestOptions* options, EverkernelRequest** fork,
                                         EverkernelError** error);

EverkernelStatus everkernel_watcher_create(EverkernelWatcher** watcher, EverkernelError** error);
EverkernelStatus everkernel_watcher_descriptor(EverkernelWatcher* watcher, int* descriptor, EverkernelError** error);
/* For the request's latest turn. */
EverkernelStatus everkernel_watcher_add(EverkernelWatcher* watcher, EverkernelRequest* request, uint64_t key,
                                        EverkernelError** error);
/* `found` becomes 0 if no key is due. */
EverkernelStatus everkernel_watcher_take(EverkernelWatcher* watcher, uint64_t* key, int32_t* found,
                                         EverkernelError** error);

#ifdef __cplusplus
}
#endif
