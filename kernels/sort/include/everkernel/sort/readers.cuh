// Reads a tile batch by batch. Each warp has one stretch of the tile, and its lanes take turns, so that input order
// is the order of warp, item and lane. A short tile is padded with keys that sort last, so only loads and stores
// need to know its size.
#pragma once

#include <everkernel/sort/config.cuh>

namespace everkernel::detail::sort {

template <class C, int kSize>
struct Batch {
  typename C::Word keys[kSize];
  typename C::Value values[kSize];
};

// The calling thread's items in a tile of `size` items and `items` per thread.
struct Stretch {
  int position;
  int left;

  __device__ __forceinline__ Stretch(int size, int items) {
    const int begin = warp_index() * kLanes * items;
    position = begin + lane_index();
    left = least(size, begin + kLanes * items) - position;
  }
};

template <class C>
class GlobalReader {
 public:
  __device__ __forceinline__ GlobalReader(typename C::Arrays from, U64 begin, Stretch stretch, typename C::Word padding)
      : keys_(from.keys + begin + stretch.position),
        values_(from.values + begin + stretch.position),
        position_(begin + stretch.position),
        padding_(padding),
        left_(stretch.left),
        has_values_(from.values != nullptr) {}

  template <int kSize>
  __device__ __forceinline__ void read_keys(Batch<C, kSize>& batch) {
    load(keys_, batch.keys);
    left_ -= kSize * kLanes;
  }

  template <int kSize>
  __device__ __forceinline__ void read(Batch<C, kSize>& batch) {
    load(keys_, batch.keys);
    read_values(batch);
  }

  template <int kSize>
  __device__ __forceinline__ void read_values(Batch<C, kSize>& batch) {
    if constexpr (C::kHasValues) {
      if (has_values_) {
        load(values_, batch.values);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i) batch.values[i] = position_ + i * kLanes;
        position_ += kSize * kLanes;
      }
    }
    left_ -= kSize * kLanes;
  }

 private:
  template <class Stored, class Word, int kSize>
  __device__ __forceinline__ void load(const Stored*& from, Word (&words)[kSize]) const {
    if (left_ > (kSize - 1) * kLanes) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) words[i] = __ldcg(from + i * kLanes);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) words[i] = i * kLanes < left_ ? __ldcg(from + i * kLanes) : Word(padding_);
    }
    from += kSize * kLanes;
  }

  const typename C::Key* keys_;
  const typename C::Value* values_;
  typename C::Value position_;
  typename C::Word padding_;
  int left_;
  bool has_values_;
};

// Where a position of the staging area lies in shared memory. Runs of one length, which consecutive keys produce,
// would otherwise all start in the same bank. `further` is a multiple of 32 that is added to the position.
__device__ __forceinline__ U32 shuffle_banks(U32 position, U32 further = 0) {
  constexpr U32 kGoldenRatio = 0x9E3779B1U / kLanes;
  return (position ^ (((position & ~(kLanes - 1U)) * kGoldenRatio + further * kGoldenRatio) >> 27)) + further;
}

// Reads a tile, with its padding, that is staged from position `origin` on.
template <class C>
class StagedReader {
 public:
  __device__ __forceinline__ StagedReader(const typename C::Shared& shared, int origin, int items)
      : staged_(shared.staged), stretch_(items * C::kThreads, items) {
    stretch_.position += origin;
  }

  template <int kSize>
  __device__ __forceinline__ void read(Batch<C, kSize>& batch) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      typename C::Item item = {};
      if (i * kLanes < stretch_.left) item = staged_[shuffle_banks(stretch_.position, i * kLanes)];
      batch.keys[i] = item.key;
      if constexpr (C::kHasValues) batch.values[i] = item.value;
    }
    stretch_.position += kSize * kLanes;
    stretch_.left -= kSize * kLanes;
  }

  template <int kSize>
  __device__ __forceinline__ void read_keys(Batch<C, kSize>& batch) {
    read(batch);
  }

 private:
  const typename C::Item* staged_;
  Stretch stretch_;
};

}  // namespace everkernel::detail::sort
