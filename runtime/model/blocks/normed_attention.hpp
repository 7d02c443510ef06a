// Attention with a norm on queries, keys and values, and with heads of a size of its own.
#pragma once

#include <everkernel/family.hpp>

#include <cstdint>
#include <string>

#include "runtime/model/blocks/normed_residual.hpp"

namespace everkernel::detail {

enum class KvSource : std::uint8_t {
  own,
  keys_as_values,  ///< One projection gives both, before their norms.
  earlier,         ///< The earlier block whose PagedKv has the same name.
};

/// hidden = end(hidden, output(attention(norms(qkv(norm(hidden)))))), whose scores are not scaled
struct NormedAttentionBlock {
  family::Norm norm{};
  std::string module{};  ///< With its dot. Its tensors have Gemma's names.
  bool bias = false;
  family::PagedKv kv{};
  KvSource source = KvSource::own;
  family::Rope rope{};  ///< For whole heads.
  BlockEnd end{};

  family::Build operator()(family::Declarations& declare) const;
};

}  // namespace everkernel::detail
