// How the model's tasks reach the values that they pass to each other. These are plain memory, ordered by the
// runtime's counters.
#pragma once

#include <everkernel/numbers.hpp>

#include <device/traits.hpp>

namespace everkernel::detail {

template <class T>
inline constexpr DataType kTypeOf = kIsSame<T, Bf16>   ? DataType::bf16
                                    : kIsSame<T, Fp16> ? DataType::fp16
                                                       : DataType::fp32;

/// Neighbouring values, as they lie in memory.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Several {
  T values[kCount];

  __device__ float operator[](int index) const { return static_cast<float>(values[index]); }
};

template <class T>
class Activations {
 public:
  template <class View>
  __device__ explicit Activations(const View& view) : values_(view.template as<T>()) {}

  /// The same values, counted from `index`.
  __device__ Activations from(int index) const {
    Activations rest = *this;
    rest.values_ += index;
    return rest;
  }

  __device__ float load(int index) const { return static_cast<float>(values_[index]); }

  /// `index` is a multiple of 4.
  __device__ auto load_four(int index) const {
    using Word = Conditional<sizeof(T) == 2, uint2, uint4>;
    const Word word = *reinterpret_cast<const Word*>(values_ + index);
    return reinterpret_cast<const Several<RemoveConst<T>, 4>&>(word);
  }

  __device__ void store(int index, float value) const { values_[index] = T(value); }

 private:
  T* values_;
};

}  // namespace everkernel::detail
