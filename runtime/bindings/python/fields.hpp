// The structs that Python sees. To offer a new field, name it here and in the TypedDict or dataclass.
#pragma once

#include <everkernel/attention.hpp>
#include <everkernel/experts_block.hpp>
#include <everkernel/sampling.hpp>

#include <nlohmann/json.hpp>

#include "runtime/bindings/python/convert.hpp"

/// Defines `fields(visit, object)`, which calls `visit(name, member)` for each of up to 63 members.
#define EVERKERNEL_FIELDS(Struct, ...)                                       \
  template <class Visit>                                                     \
  void fields(Visit& visit, Struct& object) {                                \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(EVERKERNEL_VISIT, __VA_ARGS__)) \
  }
#define EVERKERNEL_VISIT(name) visit(#name, object.name);

namespace everkernel::detail {

EVERKERNEL_FIELDS(RuntimeOptions, device, gpu_index, sms, idle_time, longest_stay, deadline, nvrtc_home, cuda_wheels,
                  check_architecture, compile_for, on_warning, on_compile, trace_tasks, check_indices)
EVERKERNEL_FIELDS(DeviceInfo, kind, name, sms, architecture, memory_bytes, display_watchdog)
EVERKERNEL_FIELDS(KernelReport, registers, stack_bytes, spill_bytes, serialised_wgmma, from_cache, log, compiler,
                  jit_seconds, blocks_per_sm)
EVERKERNEL_FIELDS(Statistics, launches, commands, kernel_builds, driver_calls, peak_memory_bytes)
EVERKERNEL_FIELDS(TaskTimes, type, tasks, bytes, path_us, waiting_us)
EVERKERNEL_FIELDS(LoopOptions, until, runs)
EVERKERNEL_FIELDS(SubmitOptions, until, runs, after)
EVERKERNEL_FIELDS(TypeDefinition<const void*>, name, file, source, scope, parameters, defines, include_folders,
                  fast_math, blocks_per_sm, compiler_options)
EVERKERNEL_FIELDS(SortRequest, kind, key_bytes, value_bytes, keys_in, keys_out, values_in, values_out, greatest_index)
EVERKERNEL_FIELDS(SortOptions, count, descending, begin_bit, end_bit, segment_offsets, bad_offsets)
EVERKERNEL_FIELDS(PackedMatrix, data, rows, columns, type, gated, quantization, group, storage)
EVERKERNEL_FIELDS(Gemm, weights, rows, input, output, norm, norm_epsilon, bias, residual, live_rows, constant_weights,
                  activation, scratch)
EVERKERNEL_FIELDS(AttentionShape, heads, kv_heads, head_dim, type, page_tokens, kv_type)
EVERKERNEL_FIELDS(Attention, shape, rows, qkv, sequences, page_table, cache, output, scratch, rope_frequencies, scale,
                  window, soft_cap, sinks, qk_norm, norm_epsilon, tree_mask, separate_rows, both_ways)
EVERKERNEL_FIELDS(Sampling, rows, vocabulary, logits, requests, results, scratch, counts, bias, masks, results_copy)
EVERKERNEL_FIELDS(ModelInfo, name, random_weights, type, hidden, layers, heads, kv_heads, head_dim, ffn, vocabulary,
                  context, eos_ids, step_weight_bytes, kv_bytes_per_token, windows, quantization, weight_bytes,
                  state_bytes, parameters, experts, expert_choices, expert_parameters, drafter, drafter_bytes)
EVERKERNEL_FIELDS(ExpertReads, steps, experts, step_weight_bytes)
EVERKERNEL_FIELDS(Router, score, normalizes, epsilon, scale)
EVERKERNEL_FIELDS(family::Shape, hidden, layers, heads, kv_heads, head_dim, ffn, vocabulary, context)
EVERKERNEL_FIELDS(family::Norm, module, kind)
EVERKERNEL_FIELDS(family::Projection, modules, bias, transposed)
EVERKERNEL_FIELDS(family::MatrixShape, outputs, inputs, gated, sensitive)
EVERKERNEL_FIELDS(family::StoredVector, tensor, shape, offset, interleaved, factor)
EVERKERNEL_FIELDS(family::PagedKv, kv_heads, head_dim, window, name)
EVERKERNEL_FIELDS(family::Vector, index)
EVERKERNEL_FIELDS(family::Matrix, index, member)
EVERKERNEL_FIELDS(family::NormWeights, gains, bias)
EVERKERNEL_FIELDS(family::Pages, index)
EVERKERNEL_FIELDS(family::State, index)
EVERKERNEL_FIELDS(family::Value, index, width, type)
EVERKERNEL_FIELDS(family::Input, value, can_poll)
EVERKERNEL_FIELDS(family::Output, width, type, can_hand_off, updates)
EVERKERNEL_FIELDS(family::Scratch, name, bytes)
EVERKERNEL_FIELDS(family::Operand, data, polled)
EVERKERNEL_FIELDS(family::Operands, rows, sequences, live_rows, state_rows, inputs, outputs, vectors, matrices, states,
                  scratch)
EVERKERNEL_FIELDS(family::Operation, inputs, outputs, vectors, matrices, states, scratch, tasks)
EVERKERNEL_FIELDS(family::LinearOptions, norm, activation, residual, type)
EVERKERNEL_FIELDS(family::AttentionOptions, rope_frequencies, scale, soft_cap, sinks, qk_norm, both_ways)
EVERKERNEL_FIELDS(family::Rope, frequencies, gain)
EVERKERNEL_FIELDS(family::QueryGrowth, rate, period)
EVERKERNEL_FIELDS(family::AttentionBlock, norm, qkv, query_norm, key_norm, norms_span_heads, rope, query_growth, scale,
                  soft_cap, window, output, output_norm, gated, sinks)
EVERKERNEL_FIELDS(family::FeedForwardBlock, norm, up, gated, activation, down, output_norm)
EVERKERNEL_FIELDS(family::ExpertWeights, name, parts, bias, transposed, interleaved)
EVERKERNEL_FIELDS(family::SharedExpert, ffn, up, down, gate)
EVERKERNEL_FIELDS(family::ExpertsBlock, norm, experts, choices, ffn, logits, router, selection_bias, up, activation,
                  swiglu_limit, down, shared)
EVERKERNEL_FIELDS(family::Architecture, shape, norm_epsilon, embeddings, embedding_scale, positions, blocks, final_norm,
                  head, tied, logit_scale, logit_cap, ignored_tensors, prefers_fp16)
EVERKERNEL_FIELDS(Family, model_type, architectures, describe, reads_layer_settings)
EVERKERNEL_FIELDS(LoadOptions, dtype, adapter, quantize, compress, families, progress, draft, draft_quantize)
EVERKERNEL_FIELDS(CacheFormat, page_tokens, type)
EVERKERNEL_FIELDS(ForwardStep, rows, hidden, sequences, page_table, cache, workspace, live_rows, logits, final_hidden,
                  cache_format, window_cache, window_page_table, logit_rows, live_logit_rows, states, state_rows,
                  separate_rows, discards_hidden, tokens)
EVERKERNEL_FIELDS(StepLogits, rows, logits, hidden)
EVERKERNEL_FIELDS(DecoderOptions, max_running, cache_tokens, cache_states, cache_share, share_prefixes, final_hidden,
                  cache_format, chunk_tokens, busy_chunk_tokens, token_gap, draft_tokens)
EVERKERNEL_FIELDS(DecoderStatistics, steps, rows, drafted, accepted, pages_taken, requests, pages, free_pages, states,
                  free_states, waiting, running, turns, tokens, prompt_tokens, cached_tokens, evicted_pages,
                  preemptions)
EVERKERNEL_FIELDS(TurnStatistics, prompt_tokens, cached_tokens, queue_seconds, first_token_seconds)
EVERKERNEL_FIELDS(RequestOptions, max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty,
                  frequency_penalty, seed, stop_ids, ignore_eos, logit_bias, allowed, log_probability, top_count,
                  keep_logits, keep_hidden, score_prompt, lock_step, tag, speculate, priority, scope)

}  // namespace everkernel::detail
