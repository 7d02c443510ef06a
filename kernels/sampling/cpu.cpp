#include "kernels/sampling/cpu.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "kernels/sampling/rules.hpp"

namespace everkernel::detail::sampling {
namespace {

/// One row's keys. They are computed anew for each pass, so that sampling allocates nothing.
class Keys {
 public:
  Keys(const SamplingArguments& arguments, std::size_t row, Adjustments adjustments)
      : logits_(&arguments.logits[row * arguments.vocabulary], arguments.vocabulary), adjustments_(adjustments) {}

  template <class Visit>
  void each_from(Key floor, Visit visit) const {
    for (std::uint32_t token = 0; token < logits_.size(); ++token) {
      if (const Key key = adjustments_.key(logits_[token], token); key >= floor) visit(key);
    }
  }

  [[nodiscard]] Key best() const {
    Key best = 0;
    each_from(kLowestKey, [&](Key key) { best = std::max(best, key); });
    return best;
  }

  [[nodiscard]] Mass mass_from(Key floor, const Weights& weights) const {
    Mass total = 0;
    each_from(floor, [&](Key key) { total += weights.mass(key); });
    return total;
  }

  /// Raises `floor` past the keys that have `limit` or more weight above them, fixing one byte with each pass.
  template <class Weigh>
  [[nodiscard]] Key cut(Key floor, Mass limit, Weigh weigh) const {
    struct Bin {
      std::uint32_t keys;
      Mass weight;
    };
    Key prefix = 0;
    for (int shift = kKeyBits - 8; shift >= 0; shift -= 8) {
      std::array<Bin, 256> bins{};
      each_from(std::max(floor, prefix), [&](Key key) {
        if (const Key digit = (key - prefix) >> shift; digit < bins.size()) {
          ++bins[digit].keys;
          bins[digit].weight += weigh(key);
        }
      });
      Key border = 0;
      Mass above_border = 0;
      Mass above = 0;
      for (Key digit = bins.size(); digit-- > 0 && above < limit; above += bins[digit].weight) {
        if (bins[digit].keys == 0) continue;
        border = digit;
        above_border = above;
      }
      prefix |= border << shift;
      limit -= above_border;
      if (bins[border].keys <= 1) break;
    }
    return std::max(floor, prefix);
  }

  /// A floor that leaves the `count` greatest keys.
  [[nodiscard]] Key floor_of_best(int count) const {
    return cut(kLowestKey, count, [](Key) { return 1; });
  }

 private:
  std::span<const float> logits_;
  Adjustments adjustments_;
};

/// Calls `visit` with the ticket of each token that top-k, top-p and min-p keep.
template <class Visit>
void each_ticket(const Keys& keys, const SamplingRow& request, Key best, Visit visit) {
  const SamplingParameters& parameters = request.parameters;
  if (is_greedy(parameters)) return visit(best);

  const Lottery lottery(request, best);
  Key floor = parameters.top_k > 0 ? with_ties(keys.floor_of_best(parameters.top_k)) : kLowestKey;
  if (parameters.top_p < 1) {
    const Mass limit = top_p_limit(parameters.top_p, keys.mass_from(floor, lottery.weights()));
    floor = keys.cut(floor, limit, [&](Key key) { return lottery.weights().mass(key); });
  }
  keys.each_from(floor, [&](Key key) {
    if (const Key ticket = lottery.ticket(key); ticket != 0) visit(ticket);
  });
}

Verdict choose(const Keys& keys, const SamplingRow& request) {
  const Key best = keys.best();
  if (error_of(best) != SamplingError::none) return {.error = error_of(best)};
  Key winner = 0;
  each_ticket(keys, request, best, [&](Key ticket) { winner = std::max(winner, ticket); });
  return {.token = static_cast<std::int32_t>(token_of(winner))};
}

Verdict add_log_probabilities(const SamplingArguments& arguments, std::size_t row, std::int32_t token) {
  const Keys keys(arguments, row, Adjustments{});
  const Key best = keys.best();
  if (error_of(best) != SamplingError::none) return {.error = error_of(best)};
  const Weights weights(best, 1);
  const Mass total = keys.mass_from(kLowestKey, weights);

  std::array<Key, kMaxTopTokens> top{};
  std::int32_t listed = 0;
  if (const int wanted = arguments.requests[row].top_count; wanted > 0) {
    keys.each_from(keys.floor_of_best(wanted), [&](Key key) { top.at(listed++) = key; });
    std::ranges::sort(top, std::greater{});
  }
  for (int i = 0; i < listed; ++i) {
    const TopToken entry{static_cast<std::int32_t>(token_of(top[i])), weights.log_probability(score_of(top[i]), total)};
    arguments.results[row].top[i] = entry;
    if (!arguments.results_copy.empty()) arguments.results_copy[row].top[i] = entry;
  }
  const float logit = arguments.logits[row * arguments.vocabulary + token];
  return {.token = token, .log_probability = weights.log_probability(logit, total), .top_count = listed};
}

Verdict sample_row(const SamplingArguments& arguments, std::size_t row) {
  const SamplingRow& request = arguments.requests[row];
  if (!is_valid(request, arguments)) return {.error = SamplingError::bad_row};
  Verdict verdict{.token = request.forced_token};
  if (request.forced_token < 0) verdict = choose(Keys(arguments, row, Adjustments(request, arguments)), request);
  if (verdict.token >= 0 && wants_log_probabilities(request)) {
    verdict = add_log_probabilities(arguments, row, verdict.token);
  }
  if (verdict.token >= 0 && request.use_counts) ++arguments.counts[slot_start(request, arguments) + verdict.token];
  return verdict;
}

}  // namespace

void run_on_cpu(const SamplingArguments& arguments, Tile tile) {
  for (std::size_t row = tile.index; row < static_cast<std::size_t>(arguments.rows); row += tile.count) {
    if (arguments.requests[row].skip) continue;
    const Verdict verdict = sample_row(arguments, row);
    write(verdict, arguments.results[row]);
    if (!arguments.results_copy.empty()) write(verdict, arguments.results_copy[row]);
  }
}

void visit_kept_tokens(const SamplingArguments& arguments, int row, const std::function<void(std::int32_t)>& visit) {
  const SamplingRow& request = arguments.requests[row];
  const Keys keys(arguments, row, Adjustments(request, arguments));
  const Key best = keys.best();
  if (error_of(best) != SamplingError::none) return;
  each_ticket(keys, request, best, [&](Key ticket) { visit(static_cast<std::int32_t>(token_of(ticket))); });
}

}  // namespace everkernel::detail::sampling
