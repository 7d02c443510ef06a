// One thread's share of a row of logits.
#pragma once

#include <everkernel/streaming.cuh>

#include <kernels/sampling/rules.hpp>
#include <kernels/sampling/scratch.hpp>

namespace everkernel::detail::sampling {

class Share {
 public:
  /// Runs of eight tokens, a memory sector each, are dealt round the team. A tokenizer's likely tokens have
  /// neighbouring ids, and the shortlist is short only if they fall into different parts.
  __device__ Share(const float* logits, std::uint32_t vocabulary, std::uint32_t member, std::uint32_t team_size,
                   std::uint32_t thread)
      : logits_(logits),
        vocabulary_(vocabulary),
        start_((thread / 8 * team_size + member) * 8 + thread % 8),
        stride_(kStreamingThreads * team_size),
        first_(load(start_)) {}

  __device__ float logit(std::uint32_t token) const { return logits_[min(token, vocabulary_ - 1)]; }

  /// Calls `visit` with the key of each of this thread's tokens, and with some zeros.
  template <class Visit>
  __device__ void each(const Adjustments& adjustments, Visit visit) const {
    Batch next = first_;
#pragma unroll 1
    for (std::uint32_t token = start_; token < vocabulary_; token += kBatch * stride_) {
      Batch batch = next;
      next = load(token + kBatch * stride_);
      if (adjustments.any()) adjust(adjustments, token, batch);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(make_key(batch.values[i], token + i * stride_));
    }
  }

 private:
  static constexpr int kBatch = 4;

  struct Batch {
    float values[kBatch];
  };

  __device__ Batch load(std::uint32_t token) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, token += stride_) {
      batch.values[i] = token < vocabulary_ ? logits_[token] : float_of(kMinusInfinityBits);
    }
    return batch;
  }

  __device__ void adjust(const Adjustments& adjustments, std::uint32_t token, Batch& batch) const {
    // All loads first, so that they wait together. Past the end, the last token's entry leaves -infinity as it is.
    Adjustments::Entry entries[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) entries[i] = adjustments.look_up(min(token + i * stride_, vocabulary_ - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      batch.values[i] = adjustments.score(batch.values[i], entries[i], token + i * stride_);
  }

  const float* logits_;
  std::uint32_t vocabulary_;
  std::uint32_t start_;
  std::uint32_t stride_;
  /// Loaded before the request has arrived, and kept: for a single row on a large GPU it is the whole share.
  Batch first_;
};

}  // namespace everkernel::detail::sampling
