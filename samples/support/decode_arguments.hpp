// The decode sample's command line, and what it asks of the library.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/measure/timed_decode.hpp"
#include "support/loading.hpp"

struct DecodeArguments {
  std::string model = "smollm2-135m";
  LoadArguments loading;
  std::string device = "auto";
  std::optional<std::string> prompt_ids;
  int prompt_length = 32;
  int new_tokens = 128;
  bool ignore_eos = false;
  std::optional<float> temperature;
  everkernel::SamplingParameters sampling;
  std::uint64_t seed = 0;
  int batch = 1;
  bool own_prompts = false;
  int max_running = 0;
  std::optional<std::string> lock_step;
  std::string kv_dtype = "auto";
  int page_size = everkernel::kPageTokens;
  int chunk_size = 0;
  std::optional<std::string> draft;
  std::optional<int> draft_tokens;
  std::string draft_quantize;
  int speculate = 0;
  int time_draft = 0;
  std::string dump_logits;
  std::string trace;
  int trace_tasks = 1024;
  std::optional<std::string> compile_for;
  bool json = false;
};

/// Returns the exit status if the program is to end, after its help or an error message.
std::optional<int> parse(int argc, char** argv, DecodeArguments& to);

everkernel::LoadOptions load_options(const DecodeArguments& arguments);

/// Throws InvalidArgument.
everkernel::detail::DecodeJob make_job(const DecodeArguments& arguments, const everkernel::ModelInfo& model);

everkernel::DecoderOptions decoder_options(const DecodeArguments& arguments, const everkernel::detail::DecodeJob& job);

/// For --time-draft. Random ids are all but never right, so each token takes a step that verifies them.
std::vector<std::int32_t> wrong_draft(const DecodeArguments& arguments, const everkernel::ModelInfo& model);

/// Over all layers, with the cache that the arguments ask for.
std::size_t kv_bytes_per_token(const DecodeArguments& arguments, const everkernel::Model& model);
