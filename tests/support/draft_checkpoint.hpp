// A tiny target with a tiny drafter of each kind.
#pragma once

#include <everkernel/model.hpp>

#include <array>
#include <cstdint>
#include <optional>

#include "tests/support/checkpoint.hpp"

namespace everkernel::test {

enum class DrafterKind : std::uint8_t {
  dflash,
  dspark,
  mtp,
  itself,     ///< The target's own weights, as a model that needs only the tokens.
  recurrent,  ///< Another model, with a recurrent state and a padded vocabulary.
};

inline constexpr std::array kDrafterKinds{DrafterKind::dflash, DrafterKind::dspark, DrafterKind::mtp,
                                          DrafterKind::itself, DrafterKind::recurrent};

const char* name_of(DrafterKind kind);

class DraftingPair {
 public:
  /// For an MTP head, the target's first layer becomes a DeltaNet.
  explicit DraftingPair(DrafterKind kind, CheckpointShape shape = {});

  /// The drafter is not quantised, so that it shares the target's variants.
  [[nodiscard]] LoadOptions options() const;
  [[nodiscard]] Model load(const Runtime& runtime) const { return Model::load(runtime, target.folder(), options()); }

  TinyCheckpoint target;
  std::optional<TinyCheckpoint> drafter;  ///< Unless it lies in the target's folder.

 private:
  DrafterKind kind_;
};

}  // namespace everkernel::test
