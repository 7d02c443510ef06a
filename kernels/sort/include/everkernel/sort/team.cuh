// The blocks that sort one range together: their barrier, and their exchange of digit counts.
#pragma once

#include <everkernel/sort/intrinsics.cuh>
#include <everkernel/sort/scratch.hpp>

namespace everkernel::detail::sort {

// How often one digit occurs in the tiles that the team's blocks hold.
struct DigitCounts {
  U32 before;  // in blocks of lower rank
  U32 total;
};

template <int kKeyBytes>
struct Membership {
  Slot<kKeyBytes>* slots;  // from that of the team's first block
  U32 rank;
  U32 size;
};

// A block belongs to at most one team of several blocks per sort, so mailboxes start out cleared.
//
// In an exchange each block stores its counts, and adds them to those of its group of 16 blocks. It then reads the
// earlier blocks of its group and every group. The high bits of each word count arrivals, so a word says itself
// whether it is complete, and the exchange takes one trip through L2 with no fence. Exchanges alternate between two
// rows: nobody can publish number n + 2 before everybody has published n + 1, and so has collected n.
template <int kKeyBytes>
class Team {
 public:
  static constexpr U32 kMaxCount = 65535;

  __device__ __forceinline__ explicit Team(const Membership<kKeyBytes>& member) : member_(member) {}

  __device__ __forceinline__ U32 rank() const { return member_.rank; }
  __device__ __forceinline__ U32 size() const { return member_.size; }
  __device__ __forceinline__ U64* histogram(int place) const { return slots()->histogram[place]; }

  __device__ __forceinline__ void arrive() {
    __syncthreads();
    arrivals_ += size();
    if (size() > 1 && threadIdx.x == 0) add_release(&slots()->mailbox.arrivals, 1);
  }

  __device__ __forceinline__ void wait() const {
    if (size() > 1 && threadIdx.x == 0) {
      while (load_acquire(&slots()->mailbox.arrivals) < arrivals_) {
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void sync() {
    arrive();
    wait();
  }

  // Thread d < kDigits publishes the count of digit d, and later collects it.
  __device__ __forceinline__ void publish(U32 count) {
    // A group's word is never cleared: each block replaces the count that it added two exchanges ago.
    const U32 change = count - (history_ >> 16);
    history_ = history_ << 16 | count;
    ++exchanges_;
    if (size() == 1) return;
    const U32 stands_for = rank() + 1 == size() ? kGroup - rank() % kGroup : 1;
    store_relaxed(&slots()[rank()].mailbox.counts[row()][thread_index()], tag() + count);
    add_relaxed(&slots()[rank() / kGroup].mailbox.group_counts[row()][thread_index()], stands_for * kArrival + change);
  }

  __device__ __forceinline__ DigitCounts collect() const {
    if (size() == 1) return {0, history_ & kMaxCount};
    DigitCounts counts;
    while (!try_collect(counts)) {
    }
    __syncwarp();  // Lanes leave a poll one by one, and shuffles are slow until they have met again.
    return counts;
  }

 private:
  static constexpr U32 kGroup = 16;
  static constexpr U32 kArrival = kGroup * (kMaxCount + 1);
  static constexpr U32 kGroupsAtOnce = 9;

  __device__ __forceinline__ Slot<kKeyBytes>* slots() const { return in_global_memory(member_.slots); }
  __device__ __forceinline__ U32 row() const { return exchanges_ % 2; }
  __device__ __forceinline__ U32 tag() const { return (exchanges_ + 1) / 2 * kGroup * kArrival; }

  // The words at `first` and in the following slots, less the tag; zero from `count` on.
  template <U32 kWords>
  __device__ __forceinline__ void read(const U32* first, U32 count, U32 (&words)[kWords]) const {
#pragma unroll
    for (U32 i = 0; i < kWords; ++i) {
      words[i] = tag();
      if (i < count) words[i] = load_relaxed(first + i * (sizeof(Slot<kKeyBytes>) / sizeof(U32)));
    }
  }

  __device__ __forceinline__ bool try_collect(DigitCounts& counts) const {
    const U32 group = rank() / kGroup;
    const U32 groups = ceil_div(size(), kGroup);
    U32 seen = 0;
    counts = {0, 0};
    U32 of_blocks[kGroup - 1];
    read(&slots()[group * kGroup].mailbox.counts[row()][thread_index()], rank() % kGroup, of_blocks);
    U32 first = 0;
#pragma unroll 1
    do {
      U32 of_groups[kGroupsAtOnce];
      read(&slots()[first].mailbox.group_counts[row()][thread_index()], groups - first, of_groups);
#pragma unroll
      for (U32 i = 0; i < kGroupsAtOnce; ++i) {
        const U32 count = of_groups[i] - tag();
        seen |= count;
        counts.total += count;
        if (first + i < group) counts.before += count;
      }
      first += kGroupsAtOnce;
    } while (first < groups);
#pragma unroll
    for (const U32 word : of_blocks) {
      seen |= word - tag();
      counts.before += word - tag();
    }
    return seen < kArrival;
  }

  const Membership<kKeyBytes>& member_;
  U32 arrivals_ = 0;
  U32 exchanges_ = 0;
  U32 history_ = 0;  // this thread's last two counts
};

}  // namespace everkernel::detail::sort
