#include "runtime/decode/draft.hpp"

#include <algorithm>

namespace everkernel::detail {
namespace {

/// One token alone predicts too little to pay for the wider step.
constexpr std::size_t kShortestMatch = 2;
/// The search ends at a match this long.
constexpr std::size_t kLongestMatch = 8;

/// Where the best match for the end of `ids` ends, or `ids.size()` if there is none.
std::size_t find_match(std::span<const std::int32_t> ids) {
  std::size_t best_end = ids.size();
  std::size_t best_length = kShortestMatch - 1;
  const std::int32_t last = ids.back();
  for (std::size_t end = ids.size() - 1; end > best_length; --end) {
    if (ids[end - 1] != last) continue;
    std::size_t length = 1;
    while (length < std::min(end, kLongestMatch) && ids[end - 1 - length] == ids[ids.size() - 1 - length]) ++length;
    if (length == kLongestMatch) return end;
    if (length > best_length) {
      best_length = length;
      best_end = end;
    }
  }
  return best_end;
}

}  // namespace

void Draft::clear() { propose({}); }

void Draft::propose(std::span<const std::int32_t> tokens) {
  tokens_.assign(tokens.begin(), tokens.end());
  next_ = 0;
  looked_up_ = false;
}

void Draft::follow(std::int32_t id) {
  if (looked_up_ || tokens().empty() || tokens().front() != id) return clear();
  ++next_;
}

void Draft::look_up(std::span<const std::int32_t> ids, int count) {
  if (count == 0 || looked_up_ || !tokens().empty()) return;
  clear();
  looked_up_ = true;
  const std::size_t end = find_match(ids);
  if (end == ids.size()) return;
  // A match near the end continues into the draft itself, so a short cycle is drafted in full.
  for (std::size_t from = end; std::ssize(tokens_) < count; ++from) {
    const std::int32_t id = from < ids.size() ? ids[from] : tokens_[from - ids.size()];
    if (id < 0) break;
    tokens_.push_back(id);
  }
}

}  // namespace everkernel::detail
