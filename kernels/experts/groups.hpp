// The memory of a Grouping. A *pair* is one choice of one row, and its number is `row * choices + choice`. A *group* is
// some pairs that chose one expert, as many as a product takes at once.
//
//   | numbers of groups and of their pairs | groups, by expert | the pairs, by expert | each pair's expert, or -1 |
//     4 words                                4 words a pair      1 word a pair          1 word a pair
//
// The order of one expert's pairs is left to chance, and a single row's experts may be in any. No result depends on it.
#pragma once

#include <everkernel/router.hpp>

#include <kernels/gemm/arguments.hpp>

namespace everkernel::detail {

/// The most pairs in a group, for more than kNarrowRows rows. They lie within 24 blocks of 8, wherever they begin.
inline constexpr int kWideGroupPairs = 184;
inline constexpr int kMostNarrowPairs = kNarrowRows * kMostChoices;

EVERKERNEL_PORTABLE constexpr int most_group_pairs(int rows) {
  return rows <= kNarrowRows ? kNarrowRows : kWideGroupPairs;
}

struct alignas(16) PairGroup {
  int expert;
  int first;  ///< In the list of pairs.
  int count;
};

/// `Word` is std::int32_t, or that as a constant.
template <class Word>
struct Groups {
  static constexpr int kHeadWords = 4;
  static constexpr int kPairWords = 6;

  Word* words;
  int pairs;

  EVERKERNEL_PORTABLE Word& count() const { return words[0]; }
  EVERKERNEL_PORTABLE Word& sorted_count() const { return words[1]; }
  EVERKERNEL_PORTABLE Word* sorted_pairs() const { return words + kHeadWords + 4 * pairs; }
  EVERKERNEL_PORTABLE Word* experts() const { return sorted_pairs() + pairs; }

  EVERKERNEL_PORTABLE PairGroup group(int index) const {
    return reinterpret_cast<const PairGroup*>(words + kHeadWords)[index];
  }
  EVERKERNEL_PORTABLE void set_group(int index, PairGroup group) const {
    reinterpret_cast<PairGroup*>(words + kHeadWords)[index] = group;
  }
};

}  // namespace everkernel::detail
