// What the quantisers share. Both executors give the same bits: long sums are of integers, and no product goes straight
// into a sum, so there is nothing that a compiler could reorder or fuse.
//
// A quantiser's Source has `number(row, column)`, and the matrix's `packed_type`.
#pragma once

#include <everkernel/gemm_kinds.hpp>
#include <everkernel/numbers.hpp>

#include <kernels/common/fragment.hpp>

#ifdef __CUDA_ARCH__
#define EVERKERNEL_KEEP_LOOP _Pragma("unroll 1")
#define EVERKERNEL_UNROLL _Pragma("unroll")
#else
#define EVERKERNEL_KEEP_LOOP
#define EVERKERNEL_UNROLL
#endif

namespace everkernel::detail {

/// The columns of one row that share a scale. It is empty if all are padding.
struct Group {
  int row;
  int begin;
  int end;
};

/// A group with a weight that is not finite has this scale, so that the damage shows as it would in 16 bits.
EVERKERNEL_PORTABLE float not_a_number() {
  Bf16 value;
  value.bits = 0x7FFF;
  return static_cast<float>(value);
}

/// The smallest and the largest of a group's numbers and 0.
struct Extremes {
  float low = 0;
  float high = 0;
  bool finite = true;

  template <class Source>
  EVERKERNEL_PORTABLE Extremes(const Source& source, const Group& group) {
    EVERKERNEL_KEEP_LOOP
    for (int column = group.begin; column < group.end; ++column) {
      const float value = source.number(group.row, column);
      low = value < low ? value : low;
      high = value > high ? value : high;
      finite = finite && value > -1e38F && value < 1e38F;
    }
  }
};

EVERKERNEL_PORTABLE float at_least(float value, float least) { return value > least ? value : least; }

}  // namespace everkernel::detail
