// What a request is given, and the tokens that it gives back. See docs/decoding.md.
#pragma once

#include <everkernel/sampling_row.hpp>
#include <everkernel/view.hpp>

#include <concepts>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace everkernel {
namespace detail {
class Items;
}

class Request;

/// The most tokens of a draft that one step verifies.
inline constexpr int kMaxDraftTokens = 31;

/// Token ids and embedding rows, in any order. An embedding row is ModelInfo::hidden floats and takes one position.
class Input {
 public:
  Input() = default;
  Input(std::initializer_list<std::int32_t> ids) { add_ids({ids.begin(), ids.size()}); }

  template <std::convertible_to<std::span<const std::int32_t>> Ids>
  Input(const Ids& ids) {
    add_ids(ids);
  }

  Input& add_ids(std::span<const std::int32_t> ids);

  /// Whole rows in host memory. They are copied now.
  Input& add_embeddings(std::span<const float> rows);

  /// Whole rows in device memory. The call that takes this Input waits for the submitted commands and copies them.
  Input& add_device_embeddings(Span<const float> rows);

 private:
  friend class detail::Items;
  struct Part {
    std::vector<std::int32_t> ids{};
    std::vector<float> rows{};
    Span<const float> device_rows{};
  };
  std::vector<Part> parts_;
};

/// A generated token. All but `id` is zero or empty unless the request asked for it.
struct Token {
  std::int32_t id = 0;
  float log_probability = 0;
  std::vector<TopToken> top{};
  std::vector<float> logits{};  ///< [vocabulary]: those that it was chosen from.
  std::vector<float> hidden{};  ///< [hidden]: the state, after the last norm, that gave those logits.

  operator std::int32_t() const { return id; }
};

enum class Finish : std::uint8_t {
  stop,       ///< The last token is a stop id.
  length,     ///< It reached `max_tokens` or Decoder::max_length.
  cancelled,  ///< By Request::cancel, Request::rewind or Request::extend.
  failed,     ///< Request::error says why.
};

/// When a request asks its caller for an Answer. It asks once for every token, the first too.
enum class LockStep : std::uint8_t {
  off,
  tokens,  ///< As soon as the token before is known. The model runs on while the caller thinks.
  logits,  ///< When the logits for the token have reached the host.
};

/// The caller's say in one token. An empty Answer leaves it to the request's options.
struct Answer {
  /// The token to take, whatever the logits and masks say.
  std::optional<std::int32_t> token{};
  /// A mask like RequestOptions::allowed; the token must be in both. It is copied.
  std::span<const std::uint32_t> allowed{};
};

struct RequestOptions {
  /// The most tokens to generate; by default as many as fit. With 0 the input is computed and nothing is generated.
  std::optional<int> max_tokens{};

  /// As in SamplingParameters. By default the temperature is 0, which is greedy, or 1 if one of the three filters is
  /// on.
  std::optional<float> temperature{};
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  /// A sample depends on the logits, this seed and the token's position alone. By default a new one: Request::seed.
  std::optional<std::uint64_t> seed{};

  /// The request ends after any of these, and after the model's `eos_ids` unless `ignore_eos` is set.
  std::vector<std::int32_t> stop_ids{};
  bool ignore_eos = false;

  /// Added to the logits of these ids. -infinity rules one out.
  std::map<std::int32_t, float> logit_bias{};
  /// mask_words(vocabulary) words, in which bit t % 32 of word t / 32 allows token t. Empty allows all.
  std::vector<std::uint32_t> allowed{};

  bool log_probability = false;  ///< Fills Token::log_probability.
  int top_count = 0;             ///< Fills that and Token::top, with up to kMaxTopTokens entries.
  bool keep_logits = false;      ///< Fills Token::logits.
  bool keep_hidden = false;      ///< Fills Token::hidden. It needs DecoderOptions::final_hidden.
  bool score_prompt = false;     ///< Fills Turn::prompt_scores, with `top_count` entries in each Token::top.

  LockStep lock_step = LockStep::off;
  /// Yours to choose. A task before the sampler finds it in the LogitsRow.
  std::uint64_t tag = 0;
  /// Drafts up to so many tokens, at most kMaxDraftTokens, by looking up what followed the last ones earlier in the
  /// sequence. See Request::propose.
  int speculate = 0;

  /// A higher one gets rows, a slot and memory first. A turn that has been overtaken often rises, so none starves.
  int priority = 0;
  /// Only sequences of one scope share prefixes. `extend` and `fork` keep the sequence's, and refuse any other.
  std::string scope{};

  /// Called inside Decoder::step, or on the Decoder's thread for callbacks: `on_token` once for each of the turn's
  /// tokens, which then do not go to `poll`, `next` or an iterator, and `on_finish` once after them. They may call
  /// anything that does not step, and keep the request alive. An exception fails this turn and no other; only
  /// Interrupted leaves the step instead.
  std::function<void(Request& request, const Token& token)> on_token{};
  std::function<void(Request& request, Finish finish)> on_finish{};
};

}  // namespace everkernel
