// DraftPolicy: how many tokens a drafter should draft, from how often it has been right and what a step costs.
#pragma once

#include <span>

#include "runtime/decode/sizes.hpp"

namespace everkernel::detail {

/// Of drafted tokens that followed only right ones. Older ones count less.
struct Acceptance {
  static constexpr int kShortestPause = 8;

  [[nodiscard]] double share() const { return right / tried; }
  /// Whether it has gone without drafts for so long that one should be tried again.
  [[nodiscard]] bool is_stale() const { return idle_steps >= pause; }

  void add(bool is_right);
  void count_step(bool has_drafts);

  double right = 1.4;
  double tried = 2;
  int idle_steps = 0;
  int pause = kShortestPause;
};

/// One range of a step.
struct DraftWish {
  const Acceptance* acceptance;
  int position;
  int rows;  ///< Without the drafter's tokens.
  int most;
  int tokens = 0;  ///< The answer.
};

class DraftPolicy {
 public:
  explicit DraftPolicy(const Sizes& sizes) : sizes_(sizes) {}

  /// What a new turn starts from.
  [[nodiscard]] Acceptance expected() const;
  void record(Acceptance& acceptance, bool is_right);

  /// Shares up to `spare` rows out, for the most tokens a second.
  void choose(std::span<DraftWish> wishes, int spare) const;

 private:
  [[nodiscard]] double gain_of_next(const DraftWish& wish) const;
  [[nodiscard]] double seconds(std::span<const DraftWish> wishes) const;

  const Sizes& sizes_;
  Acceptance overall_;
};

}  // namespace everkernel::detail
