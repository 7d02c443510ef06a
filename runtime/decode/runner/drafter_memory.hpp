// DrafterMemory: the memory that a drafter's passes work on, beside that of the steps.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/draft/cycle.hpp"
#include "runtime/decode/sizes.hpp"

namespace everkernel::detail {

struct DrafterMemory {
  /// For the drafter of `model`. Throws OutOfMemory.
  DrafterMemory(const Model& model, const DecoderOptions& options, const Sizes& sizes);

  Model drafter;
  /// Its pages have the numbers of the first pool's, and its states those of the target's.
  Buffer<std::byte> cache;
  std::vector<Span<std::byte>> layer_caches;
  Buffer<std::byte> states;
  Buffer<std::uint32_t> workspace;
  Buffer<PassDescriptor> pass;
  Buffer<std::int32_t> token_places;

  // For each row of the widest step.
  Buffer<float> taps;
  Buffer<std::int32_t> tokens;
  Buffer<AttentionRow> rows;
  Buffer<StateRow> state_rows;
  Buffer<float> hidden;

  // For each row of a matched step.
  Buffer<float> head_logits;
  Buffer<float> markov_ranks;
  Buffer<float> markov_bias;
  Buffer<float> logits;  ///< In the target's vocabulary. Empty if the head's are that already.
  Buffer<SamplingResult> sampled;
  Buffer<std::int32_t> drafts;

  // Pinned, for each queued plan.
  Buffer<std::int32_t> host_drafts;
  Buffer<std::int32_t> missed_tokens;
};

}  // namespace everkernel::detail
