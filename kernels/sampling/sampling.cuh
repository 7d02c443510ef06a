// The sampling task on the device. The SMs form one team for each row, or take rows in turn if they are fewer.
#pragma once

#include <kernels/sampling/search.cuh>

namespace everkernel::detail {
namespace sampling {

/// One member's work on one row.
class RowSampler {
 public:
  __device__ RowSampler(const SamplingArguments& arguments, StreamingTile& tile, Search::Shared& shared,
                        std::uint32_t row, std::uint32_t member, std::uint32_t team_size, std::uint32_t thread)
      : arguments_(arguments),
        shared_(shared),
        row_(row),
        request_(arguments.requests[row]),
        share_(&arguments.logits[row * arguments.vocabulary], arguments.vocabulary, member, team_size, thread),
        block_(tile, shared.block, thread),
        team_(tile, block_, arguments.scratch.as<RowScratch>()[row], member, team_size) {}

  __device__ void run() {
    Verdict verdict{.token = request_.forced_token};
    // Were `skip` tested first, the rest of the request would be loaded only after it had arrived.
    if (!is_valid(request_, arguments_) || request_.skip) {
      if (request_.skip) return;
      verdict = {.error = SamplingError::bad_row};
    } else {
      if (request_.forced_token < 0) verdict = choose();
      if (verdict.error == SamplingError::none && wants_log_probabilities(request_)) {
        verdict = add_log_probabilities(verdict.token);
      }
    }

    const bool writes = team_.leads() && block_.thread() == 0;
    if (writes) {
      write(verdict, arguments_.results[row_]);
      if (!arguments_.results_copy.empty()) write(verdict, arguments_.results_copy[row_]);
    }
    team_.disband();
    // An aborted command can leave any token.
    if (writes && request_.use_counts && verdict.token >= 0 && verdict.token < arguments_.vocabulary) {
      atomicAdd(&arguments_.counts[slot_start(request_, arguments_) + verdict.token], 1U);
    }
  }

 private:
  /// Only the leader's token is right. All members agree on the error if more work follows.
  __device__ Verdict choose() {
    const SamplingParameters& parameters = request_.parameters;
    Search search(team_, block_, shared_, share_, Adjustments(request_, arguments_));
    Key winner = search.best(is_greedy(parameters) && !wants_log_probabilities(request_));
    if (error_of(winner) != SamplingError::none) return {.error = error_of(winner)};

    if (!is_greedy(parameters)) {
      const Lottery lottery(request_, winner);
      Search::Leaders top_k{false, kLowestKey};
      if (parameters.top_k > 0 && parameters.top_k < arguments_.vocabulary) {
        top_k = search.leaders(parameters.top_k, true);
      }
      if (!top_k.sorted) {
        winner = search.draw(lottery, top_k.floor, parameters.top_p, !wants_log_probabilities(request_));
      } else if (team_.leads()) {
        winner = search.draw_from_sorted(lottery, parameters.top_k, parameters.top_p);
      }
    }
    return {.token = static_cast<std::int32_t>(token_of(winner))};
  }

  __device__ Verdict add_log_probabilities(std::int32_t token) {
    const float logit = share_.logit(token);
    Search search(team_, block_, shared_, share_, Adjustments{});
    const Key best = search.best(false);
    if (error_of(best) != SamplingError::none) return {.error = error_of(best)};
    if (request_.top_count > 0) search.leaders(request_.top_count, false);
    const Weights weights(best, 1);
    const Mass total = search.mass(weights);
    if (!team_.leads()) return {};

    const Key key = block_.thread() < request_.top_count ? block_.sorted(block_.thread()) : 0;
    if (key != 0) {
      const TopToken entry{static_cast<std::int32_t>(token_of(key)), weights.log_probability(score_of(key), total)};
      arguments_.results[row_].top[block_.thread()] = entry;
      if (!arguments_.results_copy.empty()) arguments_.results_copy[row_].top[block_.thread()] = entry;
    }
    // The list fits in the first warp, whose first thread writes the verdict.
    static_assert(kMaxTopTokens <= 32);
    const int listed = __popc(__ballot_sync(~0U, key != 0));
    return {.token = token, .log_probability = weights.log_probability(logit, total), .top_count = listed};
  }

  const SamplingArguments& arguments_;
  Search::Shared& shared_;
  std::uint32_t row_;
  SamplingRow request_;
  Share share_;
  Block block_;
  Team team_;
};

}  // namespace sampling

struct SampleTokens {
  using Arguments = SamplingArguments;
  using Shared = sampling::Search::Shared;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const std::uint32_t rows = arguments.rows;
    const int team_bits = 31 - __clz(min(max(tile.count / rows, 1U), std::uint32_t{sampling::kParts}));
    const std::uint32_t team_size = 1U << team_bits;
#pragma unroll 1
    for (std::uint32_t row = tile.index >> team_bits; row < rows; row += tile.count) {
      // The second term is 0. It keeps the compiler from working out all that follows from the thread's number ahead of
      // the kernel's main loop, where it would hold registers through every other task.
      const std::uint32_t thread = threadIdx.x + row / sampling::kMaxSamplingRows;
      sampling::RowSampler(arguments, tile, shared, row, tile.index & (team_size - 1), team_size, thread).run();
    }
  }
};

}  // namespace everkernel::detail
