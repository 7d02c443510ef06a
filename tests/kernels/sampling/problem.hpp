// What the sampling tests share: a task's inputs on the host, and ways to see which tokens it can draw.
#pragma once

#include <everkernel/sampling.hpp>

#include <limits>
#include <optional>
#include <vector>

#include "tests/support/executors.hpp"

namespace everkernel::test {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct SamplingProblem {
  std::vector<float> logits;
  std::vector<SamplingRow> requests;
  std::vector<std::uint32_t> counts{};
  std::vector<float> bias{};
  std::vector<std::uint32_t> masks{};

  [[nodiscard]] int vocabulary() const { return static_cast<int>(logits.size() / requests.size()); }
};

/// Runs problems one after another on one scratch.
class Sampler {
 public:
  explicit Sampler(const Runtime& runtime);

  /// Updates the problem's counts. The test fails if the logits change, or if the copy of the results differs.
  std::vector<SamplingResult> run(SamplingProblem& problem);
  std::vector<SamplingResult> run(SamplingProblem&& problem) { return run(problem); }

  /// How often each token comes up for a problem of one row, at `draws` positions. That is a multiple of 32.
  std::vector<int> tally(const SamplingProblem& problem, int draws);

  /// Whether a problem of one row gives `token` for a seed at which it wins if nothing is filtered out.
  /// Empty if the token is too improbable for such a seed to be found quickly.
  std::optional<bool> can_draw(SamplingProblem problem, std::int32_t token);

  [[nodiscard]] bool scratch_is_zero();

 private:
  template <class T>
  Span<T> stage(const std::vector<T>& values);

  Runtime runtime_;
  Buffer<std::uint64_t> scratch_;
  Buffer<SamplingResult> copy_;
  /// Freeing memory parks the kernel, so the problems take turns in this.
  Buffer<void> arena_;
  Span<void> free_;
};

/// Normal deviates times `spread`.
std::vector<float> random_logits(std::size_t count, float spread, unsigned seed);

/// The ids that the CPU version keeps for the problem's first row.
std::vector<std::int32_t> kept_tokens(SamplingProblem problem);

}  // namespace everkernel::test

namespace everkernel {

/// Compares the bits, and of `top` only what was written.
bool operator==(const SamplingResult& a, const SamplingResult& b);
void PrintTo(const SamplingResult& result, std::ostream* out);

}  // namespace everkernel
