// Packs a quantised matrix, with one thread for each group of a row. Both executors give the same bits: long sums are
// of integers, and no product goes straight into a sum, so there is nothing that a compiler could reorder or fuse.
#pragma once

#include <kernels/gemm/pack_arguments.hpp>

#ifdef __CUDA_ARCH__
#define EVERKERNEL_KEEP_LOOP _Pragma("unroll 1")
#else
#define EVERKERNEL_KEEP_LOOP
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

/// Takes codes, scales and zeros as they are.
struct CopyCodes {
  float scale = 0;
  int zero = 0;

  EVERKERNEL_PORTABLE CopyCodes(const PackArguments& arguments, const Group& group) {
    if (group.begin >= group.end) return;
    const PackedLayout& layout = arguments.layout;
    const std::size_t at =
        std::size_t{1} * group.row * ceil_div(layout.columns, layout.group) + group.begin / layout.group;
    scale = arguments.scales[at];
    if (layout.is(Quantization::int4)) zero = arguments.zeros[at];
  }

  EVERKERNEL_PORTABLE int code(const PackArguments& arguments, int row, int column) {
    const std::size_t index = arguments.source_index(row, arguments.order.empty() ? column : arguments.order[column]);
    const auto* bytes = arguments.source.as<const std::uint8_t>();
    if (arguments.layout.is(Quantization::int4)) return bytes[index / 2] >> index % 2 * 4 & 15;
    if (!is_e4m3_nan(bytes[index])) return bytes[index];
    scale = not_a_number();
    return 0;
  }
};

/// The smallest and the largest of a group's numbers and 0.
struct Extremes {
  float low = 0;
  float high = 0;
  bool finite = true;

  EVERKERNEL_PORTABLE Extremes(const PackArguments& arguments, const Group& group) {
    EVERKERNEL_KEEP_LOOP
    for (int column = group.begin; column < group.end; ++column) {
      const float value = arguments.number(group.row, column);
      low = value < low ? value : low;
      high = value > high ? value : high;
      finite = finite && value > -1e38F && value < 1e38F;
    }
  }
};

EVERKERNEL_PORTABLE float at_least(float value, float least) { return value > least ? value : least; }

/// Rounds to nearest, ties to even. `value` is at most 464 in size.
EVERKERNEL_PORTABLE int e4m3_code(float value) {
  const float size = value < 0 ? -value : value;
  // The steps are even below 2^-5, and then double with each power of two.
  int exponent = 0;
  auto steps = static_cast<unsigned>(size * 0x1p22F);
  const bool inexact = static_cast<float>(steps) != size * 0x1p22F;
  EVERKERNEL_KEEP_LOOP
  while (steps >> exponent >= 16 << 13) ++exponent;
  const int shift = exponent + 13;
  steps += (1U << (shift - 1)) - 1 + (inexact ? 1 : steps >> shift & 1);
  return (value < 0 ? 0x80 : 0) + 8 * exponent + static_cast<int>(steps >> shift);
}

/// Gives the group's largest weight the largest code.
class QuantizeFp8 {
 public:
  float scale = not_a_number();
  int zero = 0;

  EVERKERNEL_PORTABLE QuantizeFp8(const PackArguments& arguments, const Group& group) {
    const Extremes extremes(arguments, group);
    if (!extremes.finite) return;
    scale = at_least(at_least(extremes.high, -extremes.low) * (1.0F / 448), 0x1p-100F);
    inverse_ = 1 / scale;
  }

  EVERKERNEL_PORTABLE int code(const PackArguments& arguments, int row, int column) const {
    return inverse_ == 0 ? 0 : e4m3_code(arguments.number(row, column) * inverse_);
  }

 private:
  float inverse_ = 0;
};

/// Spreads the codes over the group's range, and narrows that where finer steps gain more than clipping loses.
class QuantizeInt4 {
 public:
  float scale = not_a_number();
  int zero = 0;

  EVERKERNEL_PORTABLE QuantizeInt4(const PackArguments& arguments, const Group& group) {
    const Extremes extremes(arguments, group);
    if (!extremes.finite) return;
    const float widest = at_least((extremes.high - extremes.low) * (1.0F / 15), 0x1p-100F);
    zero = code_at(steps(-extremes.low, 1 / widest));

    float inverses[kTrials];
    int errors[kTrials];
    for (int i = 0; i < kTrials; ++i) {
      inverses[i] = 1 / trial_scale(arguments.packed_type, widest, i);
      errors[i] = 0;
    }
    EVERKERNEL_KEEP_LOOP
    for (int column = group.begin; column < group.end; ++column) {
      const float value = arguments.number(group.row, column);
      for (int i = 0; i < kTrials; ++i) {
        const float exact = steps(value, inverses[i]), miss = exact - static_cast<float>(code_at(exact) - zero);
        errors[i] += static_cast<int>(miss * miss * 0x1p14F);
      }
    }
    float least = 0;
    for (int i = 0; i < kTrials; ++i) {
      const float trial = trial_scale(arguments.packed_type, widest, i), ratio = trial * inverses[0];
      const float error = static_cast<float>(errors[i]) * ratio * ratio;
      if (i > 0 && !(error < least)) continue;
      least = error;
      scale = trial;
      inverse_ = inverses[i];
    }
  }

  EVERKERNEL_PORTABLE int code(const PackArguments& arguments, int row, int column) const {
    return inverse_ == 0 ? 0 : code_at(steps(arguments.number(row, column), inverse_));
  }

 private:
  static constexpr int kTrials = 8;

  /// 41/40 of the scale that spans the range, then 40/40, and so on; each as it would be stored.
  static EVERKERNEL_PORTABLE float trial_scale(DataType type, float widest, int trial) {
    const float wanted = widest * (static_cast<float>(41 - trial) / 40);
    if (type == DataType::bf16) return static_cast<float>(Bf16(wanted));
    return static_cast<float>(Fp16(at_least(wanted, 0x1p-24F)));
  }

  /// The limit is never reached. It keeps the product from being fused with a sum.
  static EVERKERNEL_PORTABLE float steps(float value, float inverse) { return at_least(value * inverse, -64); }

  EVERKERNEL_PORTABLE int code_at(float steps) const {
    const float above = at_least(steps + (static_cast<float>(zero) + 0.5F), 0);
    return static_cast<int>(above < 15 ? above : 15);
  }

  float inverse_ = 0;
};

template <class Coder>
EVERKERNEL_PORTABLE void pack_group(const PackArguments& arguments, int source_row, int begin) {
  const PackedLayout& layout = arguments.layout;
  const int row = arguments.first_row + source_row;
  const bool is_fp8 = layout.is(Quantization::fp8);
  auto* bytes = arguments.packed.as<std::uint8_t>();

  Coder coder(arguments, {source_row, begin, smaller(begin + layout.group, layout.columns)});
  const unsigned place = layout.place_of(row) % kBlockSide;
  const std::size_t unit = layout.index(row, begin) - layout.code_in_unit(place, begin % 128);
  EVERKERNEL_KEEP_LOOP
  for (int column = begin; column < begin + layout.group; ++column) {
    const int code = column < layout.columns ? coder.code(arguments, source_row, column) : coder.zero;
    const std::size_t index = unit + layout.code_in_unit(place, column & 127);
    if (is_fp8) {
      bytes[index] = code;
    } else {
      const int shift = index % 2 * 4;
      bytes[index / 2] = (bytes[index / 2] & ~(15 << shift)) | code << shift;
    }
  }
  const std::size_t scale = layout.scale_offset(row, begin);
  if (is_fp8) {
    arguments.packed.as<float>()[scale / 4] = coder.scale;
  } else {
    arguments.packed.as<std::uint16_t>()[scale / 2] = arguments.packed_bits(coder.scale);
    bytes[layout.zero_offset(row, begin)] = coder.zero;
  }
}

EVERKERNEL_PORTABLE int groups_in_row(const PackedLayout& layout) { return layout.padded_columns() / layout.group; }

/// Rows r and r + 8 of a strip share their bytes, so the thread of the first packs the second too.
template <class Coder>
EVERKERNEL_PORTABLE void pack_groups(const PackArguments& arguments, std::size_t item) {
  const PackedLayout& layout = arguments.layout;
  const auto row = static_cast<int>(item / groups_in_row(layout));
  const auto begin = static_cast<int>(item - std::size_t{1} * row * groups_in_row(layout)) * layout.group;
  const int apart = layout.gated ? layout.rows / 2 : 8;
  const bool is_second = layout.place_of(arguments.first_row + row) % kBlockSide >= 8;
  if (is_second && row >= apart) return;
  const int last = is_second || row + apart >= arguments.rows ? row : row + apart;
  EVERKERNEL_KEEP_LOOP
  for (int each = row; each <= last; each += apart) pack_group<Coder>(arguments, each, begin);
}

}  // namespace everkernel::detail

#undef EVERKERNEL_KEEP_LOOP
