// The order of keys, shared by the device code and by plain host C++.
#pragma once

#ifdef __CUDACC__
#define EVERKERNEL_SORT_INLINE __host__ __device__ __forceinline__
#else
#define EVERKERNEL_SORT_INLINE inline
#endif

// Only named here, so that their headers are needed only by those who sort them.
struct __half;         // NOLINT(readability-identifier-naming)
struct __nv_bfloat16;  // NOLINT(readability-identifier-naming)
namespace everkernel {
class Bf16;
class Fp16;
}  // namespace everkernel

namespace everkernel::detail::sort {

// NVRTC has no <cstdint>.
using U32 = unsigned int;
using U64 = unsigned long long;

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

template <class T>
EVERKERNEL_SORT_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EVERKERNEL_SORT_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Keys and values are moved as unsigned integers: `Stored` in memory, `Word` in registers.
template <int kBytes>
struct Unsigned;
// clang-format off
template <> struct Unsigned<0> { using Stored = U32;            using Word = U32; };  // never loaded or stored
template <> struct Unsigned<1> { using Stored = unsigned char;  using Word = U32; };
template <> struct Unsigned<2> { using Stored = unsigned short; using Word = U32; };
template <> struct Unsigned<4> { using Stored = U32;            using Word = U32; };
template <> struct Unsigned<8> { using Stored = U64;            using Word = U64; };

template <class T> struct SizeOf       { static constexpr int kBytes = sizeof(T); };
template <>        struct SizeOf<void> { static constexpr int kBytes = 0; };

enum class KeyKind : unsigned char { kUnsigned, kSigned, kFloat };

template <class Key> struct KindOf {
  static_assert(Key(1) / Key(2) == Key(0), "a key is an integer, __half, __nv_bfloat16, float or double");
  static constexpr KeyKind kKind = Key(-1) < Key(1) ? KeyKind::kSigned : KeyKind::kUnsigned;
};
template <> struct KindOf<__half>        { static constexpr KeyKind kKind = KeyKind::kFloat; };
template <> struct KindOf<__nv_bfloat16> { static constexpr KeyKind kKind = KeyKind::kFloat; };
template <> struct KindOf<Fp16>          { static constexpr KeyKind kKind = KeyKind::kFloat; };
template <> struct KindOf<Bf16>          { static constexpr KeyKind kKind = KeyKind::kFloat; };
template <> struct KindOf<float>         { static constexpr KeyKind kKind = KeyKind::kFloat; };
template <> struct KindOf<double>        { static constexpr KeyKind kKind = KeyKind::kFloat; };
// clang-format on

// Maps the bits of a key to an unsigned number, its code, so that ascending codes are the order asked for.
template <int kBytes, KeyKind kKind>
class KeyOrder {
 public:
  using Word = typename Unsigned<kBytes>::Word;

  // One digit of the code.
  struct Digit {
    int shift;
    U32 flip;
    U32 mask;
    EVERKERNEL_SORT_INLINE U32 operator()(Word key) const { return (U32(unfold(key) >> shift) ^ flip) & mask; }
  };

  // Needs 0 <= begin_bit <= end_bit <= 8 * kBytes.
  EVERKERNEL_SORT_INLINE KeyOrder(int begin_bit, int end_bit, bool descending)
      : flip_((kKind == KeyKind::kSigned ? kSign : 0) ^ (descending ? kAll : 0)),
        mask_(begin_bit < end_bit ? kAll >> (8 * kBytes - (end_bit - begin_bit)) : 0),
        shift_(begin_bit < end_bit ? begin_bit : 0),
        digits_(ceil_div(end_bit - begin_bit, kDigitBits)) {}

  EVERKERNEL_SORT_INLINE Word code(Word key) const { return (unfold(key) ^ flip_) >> shift_ & mask_; }

  EVERKERNEL_SORT_INLINE int digits() const { return digits_; }

  EVERKERNEL_SORT_INLINE Digit digit(int place) const {
    const int shift = shift_ + place * kDigitBits;
    return {shift, U32(flip_ >> shift), U32(mask_ >> place * kDigitBits) & (kDigits - 1)};
  }

  // A key with the greatest code.
  EVERKERNEL_SORT_INLINE Word last_key() const {
    if constexpr (kKind == KeyKind::kFloat) return flip_ | (kAll ^ kSign);
    return flip_ ^ kAll;
  }

 private:
  static constexpr Word kSign = Word(1) << (8 * kBytes - 1);
  static constexpr Word kAll = kSign | (kSign - 1);

  // Turns sign and magnitude into one ascending scale, on which -0 is +0.
  static EVERKERNEL_SORT_INLINE Word unfold(Word key) {
    if constexpr (kKind == KeyKind::kFloat) return key > kSign ? key ^ kAll : key | kSign;
    return key;
  }

  Word flip_;
  Word mask_;
  int shift_;
  int digits_;
};

}  // namespace everkernel::detail::sort
