// Sequence: all that the scheduler knows about one request.
#pragma once

#include <everkernel/request.hpp>

#include <algorithm>
#include <array>
#include <exception>

#include "runtime/decode/draft.hpp"
#include "runtime/decode/items.hpp"
#include "runtime/decode/settings.hpp"
#include "runtime/decode/sizes.hpp"

namespace everkernel::detail {

/// Lets a vector grow to `size` without allocating. Unlike `reserve`, it allocates ever more rarely.
template <class T>
void make_room(std::vector<T>& vector, std::size_t size) {
  if (size > vector.capacity()) vector.reserve(2 * size);
}

/// Tokens that the caller has yet to read. It allocates only when more are unread than ever before.
class Unread {
 public:
  void make_room_for(std::size_t tokens) { make_room(entries_, entries_.size() + tokens); }
  void push(int position, Token token) { entries_.push_back({position, std::move(token)}); }

  std::optional<Token> pop() {
    if (first_ == entries_.size()) return std::nullopt;
    Token token = std::move(entries_[first_++].token);
    if (2 * first_ >= entries_.size()) {
      entries_.erase(entries_.begin(), entries_.begin() + static_cast<std::ptrdiff_t>(first_));
      first_ = 0;
    }
    return token;
  }

  void drop_from(int position) {
    while (entries_.size() > first_ && entries_.back().position >= position) entries_.pop_back();
  }

 private:
  struct Entry {
    int position;
    Token token;
  };
  std::vector<Entry> entries_;
  std::size_t first_ = 0;
};

/// A sequence's pages in one pool.
struct PageList {
  std::vector<std::int32_t> pages;  ///< By position, and just enough for the computed ones.
  int first = 0;                    ///< Those before it have left the window, and are not held.
  int sent = 0;                     ///< The page table of the sequence's slot is right for those before it.
};

/// The part of the KV cache that a sequence holds. Only KvCache changes it, and StepRunner `sent`.
struct Pages {
  int computed = 0;  ///< The positions that are there, or will be after the queued steps.
  std::array<PageList, kMaxPools> lists;
  std::vector<std::uint64_t> prefixes;  ///< For each of the first full pages, the name of the prefix that it ends.
};

/// The logits of the sequence's latest run that has any: for the next token, and for the one after each drafted token.
struct Choices {
  /// Which of the step's choices serves the next token.
  [[nodiscard]] int current() const { return first + accepted; }
  [[nodiscard]] bool has_more() const { return accepted < drafted; }

  std::uint64_t step = 0;
  int first = 0;
  int drafted = 0;
  int accepted = 0;
  bool landed = false;
  bool all_drawn = false;  ///< The step draws from those after the drafted tokens too.
  std::array<std::int32_t, kMaxDraftTokens> draft{};
};

/// What the device made of one choice.
struct Outcome {
  Token token;
  std::exception_ptr error;
};

/// What there is of the next token ahead of its turn: before the caller's Answer, or behind a drafted token.
enum class Offer : std::uint8_t {
  none,
  logits,
  token,  ///< It is drawn too, on the guess that the Answer will be empty.
};

/// An Answer that no draw has used yet.
struct Reply {
  std::int32_t forced_token = -1;
  bool masked = false;  ///< By Sequence::reply_mask.
};

struct Sequence : std::enable_shared_from_this<Sequence> {
  [[nodiscard]] bool has_offer() const { return offer != Offer::none; }

  [[nodiscard]] bool waits_for_answer() const {
    if (finish || settings.lock_step == LockStep::off || reply || drawing > 0) return false;
    return settings.lock_step == LockStep::tokens || (has_offer() && choices.landed);
  }

  /// The length that it will have after the queued steps, if no drafted token is right.
  [[nodiscard]] int planned_length() const { return items.size() + drawing; }
  [[nodiscard]] bool generates() const { return settings.length_limit > settings.prompt_length; }

  [[nodiscard]] bool needs_rows() const {
    return !has_offer() && (generates() ? planned_length() < settings.length_limit : pages.computed < items.size());
  }

  /// Whether it is past its prompt, and so takes a step for each token.
  [[nodiscard]] bool decodes() const {
    return has_offer() || (planned_length() > settings.prompt_length && pages.computed + 1 >= items.size());
  }

  /// Makes room for verifying a draft of so many tokens.
  void expect_draft(std::size_t tokens) {
    outcomes.resize(std::max(outcomes.size(), 1 + std::min<std::size_t>(tokens, kMaxDraftTokens)));
    unread.make_room_for(2 * outcomes.size());
  }

  Items items;
  Settings settings;
  Pages pages;
  std::optional<Finish> finish = Finish::cancelled;
  std::exception_ptr error;

  /// Grows when the queued steps' results are no longer wanted.
  std::uint32_t epoch = 0;
  int drawing = 0;  ///< Tokens that queued steps draw.
  int slot = -1;
  bool slot_loaded = false;
  bool mask_loaded = false;  ///< Whether the slot's mask is that of the settings.

  Draft draft;
  Choices choices;
  std::vector<Outcome> outcomes;  ///< Of the choices that landed last.
  Offer offer = Offer::none;
  std::optional<Reply> reply;
  std::vector<std::uint32_t> reply_mask;
  bool last_answer_was_empty = true;

  Unread unread;

  /// Set if it has callbacks.
  std::weak_ptr<RequestState> listener;
  bool has_news = false;
  bool finish_told = false;
};

}  // namespace everkernel::detail
