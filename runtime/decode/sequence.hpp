// Sequence: all that the scheduler knows about one request.
#pragma once

#include <everkernel/request.hpp>

#include <exception>

#include "runtime/decode/items.hpp"
#include "runtime/decode/settings.hpp"

namespace everkernel::detail {

/// Tokens that the caller has yet to read. It allocates only when more are unread than ever before.
class Unread {
 public:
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

/// The part of the KV cache that a sequence holds. Only KvCache changes it.
struct Pages {
  int computed = 0;                     ///< The positions that are there, or will be after the queued steps.
  std::vector<std::int32_t> held;       ///< Just enough for those.
  std::vector<std::uint64_t> prefixes;  ///< For each of the first full pages, the name of the prefix that it ends.
};

/// In lock-step, logits that were computed ahead of the caller's Answer.
struct Offer {
  std::uint64_t step;
  int row;
  bool drawn;                              ///< A token was drawn too, on the guess that the Answer will be empty.
  std::optional<SamplingResult> result{};  ///< Set when the step has ended. It means nothing unless `drawn`.
};

/// An Answer that no draw has used yet.
struct Reply {
  std::int32_t forced_token = -1;
  bool masked = false;  ///< By Sequence::reply_mask.
};

struct Sequence : std::enable_shared_from_this<Sequence> {
  [[nodiscard]] bool waits_for_answer() const {
    if (finish || settings.lock_step == LockStep::off || reply || drawing > 0) return false;
    return settings.lock_step == LockStep::tokens || (offer && offer->result);
  }

  /// The length that it will have after the queued steps.
  [[nodiscard]] int planned_length() const { return items.size() + drawing; }
  [[nodiscard]] bool generates() const { return settings.length_limit > settings.prompt_length; }

  [[nodiscard]] bool needs_rows() const {
    return !offer && (generates() ? planned_length() < settings.length_limit : pages.computed < items.size());
  }

  Items items;
  Settings settings;
  Pages pages;
  std::optional<Finish> finish = Finish::cancelled;
  std::exception_ptr error;

  /// Grows when the queued steps' results are no longer wanted.
  std::uint32_t epoch = 0;
  int drawing = 0;   ///< Tokens that queued steps draw.
  int last_row = 0;  ///< Where the latest of them is drawn.
  int slot = -1;
  bool slot_loaded = false;
  bool mask_loaded = false;  ///< Whether the slot's mask is that of the settings.

  std::optional<Offer> offer;
  std::optional<Reply> reply;
  std::vector<std::uint32_t> reply_mask;
  bool last_answer_was_empty = true;

  Token draft;  ///< The logits and the hidden state of the next token.
  Unread unread;

  /// Set if it has callbacks.
  std::weak_ptr<RequestState> listener;
  bool has_news = false;
  bool finish_told = false;
};

}  // namespace everkernel::detail
