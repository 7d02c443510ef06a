// What the Decoder's tests share: one tiny model, so that they need few kernels, and an oracle without a scheduler.
#pragma once

#include <everkernel/decoder.hpp>

#include "tests/support/checkpoint.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {

using Ids = std::vector<std::int32_t>;
using Mask = std::vector<std::uint32_t>;

inline constexpr int kVocabulary = CheckpointShape{}.vocabulary;

Ids random_ids(std::size_t count, std::uint32_t seed = 1);
Ids join(Ids first, const Ids& second);
Ids ids_of(const std::vector<Token>& tokens);
Mask mask_of(const Ids& allowed);
std::vector<Token> read_all(Request request);

/// In the tests, a negative id stands for this embedding row.
std::vector<float> embedding_for(std::int32_t id);
Input input_of(const Ids& items);

/// Computes one sequence from its start, with nothing but Model::forward and the sampling task.
class Oracle {
 public:
  Oracle(const Model& model, const CacheFormat& format);

  /// For each position from `first` on, a Token with the logits and the hidden state that follow it.
  std::vector<Token> forward(const Ids& items, std::size_t first);

  /// What the sampler makes of `logits` after `items`, of which the first `prompt_length` are the prompt.
  struct Choice {
    std::vector<float> logits;
    Ids items;
    Answer answer;
  };
  std::vector<SamplingResult> choose(std::span<const Choice> choices, std::size_t prompt_length,
                                     const RequestOptions& options);

 private:
  void write_row(int row, const Choice& choice, std::size_t prompt_length, const RequestOptions& options);

  Runtime runtime_;
  Buffer<std::int32_t> tokens_, page_table_, live_rows_;
  Buffer<AttentionRow> rows_;
  Buffer<std::byte> cache_, states_, workspace_, scratch_;
  Buffer<StateRow> state_rows_;
  Buffer<float> hidden_, final_hidden_, logits_, bias_;
  Buffer<std::uint32_t> counts_, mask_;
  Buffer<SamplingRow> request_;
  Buffer<SamplingResult> result_;
  Program forward_, choose_;
};

class DecoderTest : public OnBothExecutors {
 protected:
  void SetUp() override;

  static Model load(const Runtime& runtime, const CheckpointShape& shape = {});

  /// Always with the final hidden state, and by default for 32 requests, so that most Decoders have the same kernel.
  Decoder make_decoder(DecoderOptions options = {});

  /// Replaces the model with one whose layers have this window where `slides` says so.
  void load_with_windows(const CheckpointShape& shape, int window, const std::vector<bool>& slides);

  /// Whether the prompt, on its own and in the latest Decoder's cache format, gives these tokens and all that they
  /// carry. The CPU gives a row the same bits in any step. The GPU does not, so there a token is checked only if it has
  /// its logits, and they to a tolerance.
  ::testing::AssertionResult as_if_alone(const Ids& prompt, const RequestOptions& options,
                                         const std::vector<Token>& tokens, const std::vector<Answer>& answers = {});

  /// The same for the scores of `items`, of which the first `earlier` were there before the turn.
  ::testing::AssertionResult scored_as_if_alone(const Ids& items, std::size_t earlier, const RequestOptions& options,
                                                const std::vector<Token>& scores);

  std::optional<Model> model;

 private:
  CacheFormat format_;
  std::optional<Oracle> oracle_;
};

}  // namespace everkernel::test

#define EVERKERNEL_INSTANTIATE_DECODER_SUITE(Suite)                                                            \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::Values(::everkernel::Device::cpu, ::everkernel::Device::gpu), \
                           [](const auto& info) { return info.param == ::everkernel::Device::gpu ? "gpu" : "cpu"; })

#define EVERKERNEL_DECODER_SUITE(Suite)                    \
  class Suite : public ::everkernel::test::DecoderTest {}; \
  EVERKERNEL_INSTANTIATE_DECODER_SUITE(Suite)
