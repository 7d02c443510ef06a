// Functors as a user writes them: the tests include this file, and give it to the device's compiler.
#pragma once

#include <everkernel/portable.hpp>

namespace functors {

/// x -> scale x + shift. Their composition is associative, but not commutative.
struct Affine {
  std::uint32_t scale;
  std::uint32_t shift;
};

struct Compose {
  EVERKERNEL_PORTABLE Affine operator()(const Affine& first, const Affine& then) const {
    return {then.scale * first.scale, then.scale * first.shift + then.shift};
  }
};

/// Of a size that no vector is a multiple of.
struct Triple {
  std::uint32_t parts[3];
};

struct AddTriples {
  EVERKERNEL_PORTABLE Triple operator()(Triple a, Triple b) const {
    return {{a.parts[0] + b.parts[0], a.parts[1] ^ b.parts[1], a.parts[2] | b.parts[2]}};
  }
};

struct SameFirstPart {
  EVERKERNEL_PORTABLE bool operator()(const Triple& a, const Triple& b) const { return a.parts[0] == b.parts[0]; }
};

struct Below {
  std::uint32_t limit;
  EVERKERNEL_PORTABLE bool operator()(std::uint32_t x) const { return x < limit; }
};

struct HighBits {
  int shift;
  EVERKERNEL_PORTABLE std::uint32_t operator()(std::uint32_t x) const { return x >> shift; }
};

}  // namespace functors
