// The sampling task on the device. The SMs form one team for each row, or take rows in turn if they are fewer.
#pragma once

#include <kernels/sampling/search.cuh>

namespace everkernel::detail {
namespace sampling {

/// One member's work on one row.
class RowSampler {
 public:
  __device__ RowSampler(const SamplingArguments& arguments, StreamingTile& tile, Search::Shared& shared,
                        std::uint32_t row, std::uint32_t member, std::uint32_t team_size)
      : arguments_(arguments),
        shared_(shared),
        row_(row),
        request_(arguments.requests[row]),
        share_(&arguments.logits[row * arguments.vocabulary], arguments.vocabulary, member, team_size, tile.thread),
        block_(tile, shared.block),
        team_(tile, block_, arguments.scratch.as<RowScratch>()[row], member, team_size) {}

  __device__ void run() {
    Verdict verdict{.token = request_.forced_token};
    // Were `skip` tested first, the rest of the request would be loaded only after it had arrived.
    if (!is_valid(request_, arguments_) || request_.skip) {
      if (request_.skip) return;
      verdict = {.error = SamplingError::bad_row};
    } else {
      // One search of the adjusted scores for the token, then one of the plain logits for its log-probability. As a
      // loop they share their code.
      const int stages = wants_log_probabilities(request_) ? 2 : 1;
#pragma unroll 1
      for (int stage = request_.forced_token < 0 ? 0 : 1; stage < stages; ++stage) {
        verdict = search_row(stage == 0, stage == stages - 1, verdict.token);
        if (verdict.error != SamplingError::none) break;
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
  /// Only the leader's verdict is right, but all members agree on its error unless this is the `last` search.
  __device__ Verdict search_row(bool choosing, bool last, std::int32_t chosen) {
    const SamplingParameters& parameters = request_.parameters;
    const bool greedy = choosing && is_greedy(parameters);
    Search search(team_, block_, shared_, share_, choosing ? Adjustments(request_, arguments_) : Adjustments{});
    const Key best = search.best(greedy && last);
    if (error_of(best) != SamplingError::none) return {.error = error_of(best)};
    if (greedy) return {.token = static_cast<std::int32_t>(token_of(best))};

    const std::int32_t k = choosing ? parameters.top_k : request_.top_count;
    Search::Leaders leaders{false, kLowestKey};
    if (k > 0 && (k < arguments_.vocabulary || !choosing)) leaders = search.leaders(k, choosing);
    if (!choosing) return report(search, Weights(best, 1), chosen);

    const Lottery lottery(request_, best);
    Key winner = 0;
    if (!leaders.sorted) {
      winner = search.draw(lottery, leaders.floor, parameters.top_p, last);
    } else if (team_.leads()) {
      winner = search.draw_from_sorted(lottery, k, parameters.top_p);
    }
    return {.token = static_cast<std::int32_t>(token_of(winner))};
  }

  /// Adds the log-probabilities of the token and of the sorted leaders.
  __device__ Verdict report(Search& search, const Weights& weights, std::int32_t token) {
    const float logit = share_.logit(token);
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
  static constexpr bool kCompiledApart = true;
  using Shared = sampling::Search::Shared;

  static __device__ void run(const Arguments& arguments, StreamingTile& tile, Shared& shared) {
    const std::uint32_t rows = arguments.rows;
    const int team_bits = 31 - __clz(min(max(tile.count / rows, 1U), std::uint32_t{sampling::kParts}));
    const std::uint32_t team_size = 1U << team_bits;
#pragma unroll 1
    for (std::uint32_t row = tile.index >> team_bits; row < rows; row += tile.count) {
      sampling::RowSampler(arguments, tile, shared, row, tile.index & (team_size - 1), team_size).run();
    }
  }
};

}  // namespace everkernel::detail
