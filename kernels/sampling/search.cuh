// A team's searches through one row's keys: for the best, for the k best, and for a draw.
#pragma once

#include <kernels/sampling/share.cuh>
#include <kernels/sampling/team.cuh>

namespace everkernel::detail::sampling {

/// All threads of the team make the same calls, starting with `best`.
class Search {
 public:
  struct Shared {
    Block::Shared block;
    std::uint32_t bins[kBins];
  };

  /// Where the k greatest keys are.
  struct Leaders {
    /// They are sorted in the leader's block, perhaps with more after them. If not, `floor` leaves exactly them.
    bool sorted;
    Key floor;
  };

  __device__ Search(Team& team, Block block, Shared& shared, const Share& share, Adjustments adjustments)
      : team_(team), block_(block), shared_(shared), share_(share), adjustments_(adjustments) {}

  __device__ Key best(bool last) {
    Tally mine;
    share_.each(adjustments_, [&](Key key) { mine.best = greater(mine.best, key); });
    return team_.exchange(mine, last).best;
  }

  /// Call it right after `best`. With `ties`, the keys that share the score of the last one count as well.
  __device__ Leaders leaders(std::uint32_t k, bool ties) {
    // The k-th greatest of the parts' best keys has at least k keys at or above it, and rarely many more. That saves
    // the four or more exchanges of an exact search.
    bool exact = k > kParts;
#pragma unroll 1
    for (;; exact = true) {
      Key floor = exact ? select(k, ties ? kTokenBits : 0) : kth_part_best(k);
      floor = ties ? with_ties(floor) : greater(floor, kLowestKey);
      if (k <= kListKeys && shortlist(floor)) return {true, floor};
      if (exact) return {false, floor};
    }
  }

  /// The mass of the logits as given. It is the row's last exchange.
  __device__ Mass mass(const Weights& weights) {
    Tally mine;
    share_.each(Adjustments{}, [&](Key key) { mine.sum += key != 0 ? weights.mass(key) : 0; });
    return team_.exchange(mine, true).sum;
  }

  /// The winning ticket among the sorted leaders that top-k and top-p keep. For the leader alone.
  __device__ Key draw_from_sorted(const Lottery& lottery, std::uint32_t top_k, float top_p) {
    team_.look_for_leavers();
    const Key key = block_.sorted(block_.thread());
    const bool in_top_k = key >= with_ties(block_.sorted(top_k - 1));
    const Key ticket = lottery.ticket(key);
    const auto [above, total] = block_.scan(in_top_k ? lottery.weights().mass(key) : 0);
    return block_.reduce({.best = in_top_k && above < top_p_limit(top_p, total) ? ticket : 0}).best;
  }

  /// The winning ticket among the keys from `floor` up that top-p keeps. The border of top-p is never found: if the
  /// winner among all lies inside, it is also the winner inside, and if not, only greater keys can be. That takes
  /// 2 + ln(1 / top_p) rounds on average, whatever the logits.
  __device__ Key draw(const Lottery& lottery, Key floor, float top_p, bool last) {
    Key candidate = 0;
    Mass limit = 0;
#pragma unroll 1
    while (true) {
      Tally mine;
      share_.each(adjustments_, [&](Key key) {
        const Tally token{lottery.ticket(key), lottery.weights().mass(key)};
        mine.add(key >= floor ? token : Tally{});
      });
      const Tally above = team_.exchange(mine, last && top_p == 1);
      if (top_p == 1) return above.best;
      if (candidate == 0) limit = top_p_limit(top_p, above.sum);
      if (above.best == 0 || (candidate != 0 && above.sum < limit)) return candidate;
      candidate = above.best;
      floor = adjustments_.key(share_.logit(token_of(candidate)), token_of(candidate)) + 1;
    }
  }

 private:
  __device__ Key kth_part_best(std::uint32_t k) {
    block_.sort(team_.part_best(), kParts);
    return block_.sorted(k - 1);
  }

  /// Sorts the keys from `floor` up in the leader's block, unless they are too many.
  __device__ bool shortlist(Key floor) {
    Tally mine;
    share_.each(adjustments_, [&](Key key) {
      if (key < floor) return;
      team_.append(key);
      ++mine.sum;
    });
    const std::uint64_t count = team_.exchange(mine).sum;
    const Key key = team_.take_list(count);
    if (count > kListKeys) return false;
    if (team_.leads()) block_.sort(key, static_cast<std::uint32_t>(count));
    return true;
  }

  /// A floor that leaves the k greatest keys, found a byte at a time down to `last_bit`.
  __device__ Key select(std::uint32_t k, int last_bit) {
    Key prefix = 0;
#pragma unroll 1
    for (int shift = kKeyBits - 8; shift >= last_bit; shift -= 8) {
      // Thread 0 has the greatest digit, so the scan gives the keys above each bin.
      const std::uint32_t digit = kBins - 1 - block_.thread();
      shared_.bins[digit] = 0;
      block_.sync();
      share_.each(adjustments_, [&](Key key) {
        if (const Key bin = (key ^ prefix) >> shift; key != 0 && bin < kBins) atomicAdd(&shared_.bins[bin], 1U);
      });
      block_.sync();
      const std::uint32_t count = team_.add_histograms(shared_.bins[digit]);
      const std::uint64_t above = block_.scan(count).before;
      const bool has_kth = above < k && k <= above + count;
      const Tally border = block_.reduce(has_kth ? Tally{digit, above + count == k ? 0 : k - above} : Tally{});
      prefix |= border.best << shift;
      k = static_cast<std::uint32_t>(border.sum);
      if (k == 0) break;  // The whole bin is in, or the row has fewer than k keys.
    }
    return prefix;
  }

  Team& team_;
  Block block_;
  Shared& shared_;
  const Share& share_;
  Adjustments adjustments_;
};

}  // namespace everkernel::detail::sampling
