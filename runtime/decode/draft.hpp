// Draft: a guess at the tokens that follow a sequence, the caller's own or one that is looked up in the sequence.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace everkernel::detail {

class Draft {
 public:
  [[nodiscard]] std::span<const std::int32_t> tokens() const { return std::span(tokens_).subspan(next_); }

  /// Lets `look_up` find so many tokens without allocating.
  void reserve(int count) { tokens_.reserve(count); }
  void clear();
  void propose(std::span<const std::int32_t> tokens);

  /// The sequence has grown by `id`. What is left of the caller's draft stays if it began with that.
  void follow(std::int32_t id);

  /// Unless there is a draft, takes up to `count` tokens from behind the latest, longest earlier match for the end of
  /// `ids`. It searches once for each length of the sequence.
  void look_up(std::span<const std::int32_t> ids, int count);

 private:
  std::vector<std::int32_t> tokens_;
  std::size_t next_ = 0;
  bool looked_up_ = false;
};

}  // namespace everkernel::detail
