// Holdings: the part of the device's state that belongs to one sequence. Only the StateCache and its stores change it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace everkernel::detail {

/// RequestOptions::scope, or null if it is empty. Pages keep it after their sequence has gone.
using ScopeName = std::shared_ptr<const std::string>;

inline std::string_view text_of(const ScopeName& scope) { return scope ? *scope : std::string_view(); }

/// A sequence's pages in one pool.
struct PageList {
  std::vector<std::int32_t> pages;  ///< By position, and just enough for the computed ones.
  int first = 0;                    ///< Those before it have left the window, and are not held.
  int described = 0;                ///< Those before it are as the sequence's last step knew them.
};

/// The recurrent state after so many positions.
struct Snapshot {
  int positions;
  std::int32_t state;
  std::uint64_t step;  ///< The one that writes it.
};

struct Holdings {
  int computed = 0;          ///< The positions that are there, or will be after the queued steps.
  int drafter_computed = 0;  ///< Those of them that the drafter is known to have computed too.
  // Sequences share prefixes only if they agree in these two.
  ScopeName scope;
  std::uint64_t root = 0;  ///< The name of the empty prefix. Without `share_prefixes`, only forks have the same.
  std::vector<std::uint64_t> prefixes;  ///< For each of the first full pages, the name of the prefix that it ends.
  int known_positions = 0;              ///< So many were another sequence's too, when this one last looked.
  std::vector<PageList> lists;          ///< For each pool.
  std::vector<Snapshot> snapshots;      ///< In order.
};

}  // namespace everkernel::detail
