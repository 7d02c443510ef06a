// Attention in double precision over a plain list of tokens, with the error that an executor is allowed.
#pragma once

#include <everkernel/attention.hpp>

#include <cstddef>
#include <ostream>
#include <random>
#include <vector>

#include "tests/support/numeric.hpp"

namespace everkernel::test {

struct AttentionSetup {
  AttentionShape shape;
  int window = 0;
  float soft_cap = 0;
  bool rope = false;
  bool norm = false;
  bool sinks = false;
  bool tree = false;
  bool tiled = false;
  bool handed = false;
  float scale = 0;
};

std::ostream& operator<<(std::ostream& stream, const AttentionSetup& setup);

class AttentionReference {
 public:
  static constexpr float kEpsilon = 0.01F;

  /// What the cache holds of one token: [kv_heads][head_dim] each.
  struct Token {
    Values keys;
    Values values;
  };

  /// A row of qkv, and what it should become.
  struct Row {
    Values qkv;
    Values queries;
    Token token;
  };

  AttentionReference(const AttentionSetup& setup, std::mt19937& engine);

  /// For an 8-bit cache, no key or value comes so near the middle between two codes that executors could differ.
  [[nodiscard]] Row random_row(int position, std::mt19937& engine) const;

  [[nodiscard]] std::vector<Expected> attend(const Row& row, int head, const std::vector<const Token*>& seen) const;

  Values frequencies;
  Values gains;
  Values sinks;

 private:
  [[nodiscard]] bool is_coded() const;
  [[nodiscard]] DataType number_type() const;
  [[nodiscard]] Values rotated(Values head, int position) const;
  [[nodiscard]] Values normalised(Values head, std::size_t first_gain) const;
  [[nodiscard]] Values nearest_codes(Values head) const;

  AttentionSetup setup_;
};

}  // namespace everkernel::test
