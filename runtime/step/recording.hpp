// Recording: a Dataflow while blocks add to it, with the weights and the caller's memory that its nodes will use.
#pragma once

#include <everkernel/attention.hpp>
#include <everkernel/model.hpp>

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/step/dataflow.hpp"
#include "runtime/step/weights.hpp"

namespace everkernel::detail {

inline constexpr const char* kGemmScratch = "everkernel.gemm";
inline constexpr const char* kAttentionScratch = "everkernel.attention";

/// The rows that a node computes.
struct NodeRows {
  int count;
  Span<const std::int32_t> live;
  bool are_picked = false;
  Span<const std::int32_t> picked{};  ///< Where they are in its input.
};

/// One layer's part of a KV cache.
struct LayerCache {
  Span<void> pages;
  Span<const std::int32_t> page_table;
};

/// What a step is for, if its model has a drafter or is one.
struct DraftingRole {
  /// [rows][Config::target_width]. A target's step writes them, and a pass that follows it reads them.
  std::optional<Span<float>> taps{};
  bool matches_one_row = false;  ///< As in Links.
  bool is_drafting = false;
};

AttentionShape attention_shape(const family::PagedKv& kv, int heads, DataType type, const CacheFormat& format);

/// The handles that it is given come from a family, so each is checked. Everything throws InvalidArgument.
class Recording {
 public:
  /// In a step that is only measured, all spans of `step` are empty.
  Recording(const Inventory& inventory, const Weights& weights, const ForwardStep& step, const ModelInfo& info,
            float norm_epsilon, const DraftingRole& role = {});

  [[nodiscard]] const ForwardStep& step() const { return step_; }
  [[nodiscard]] const DraftingRole& role() const { return role_; }
  [[nodiscard]] DataType type() const { return type_; }
  [[nodiscard]] float norm_epsilon() const { return norm_epsilon_; }
  [[nodiscard]] NodeRows all_rows() const { return {step_.rows, step_.live_rows}; }
  [[nodiscard]] family::Value input() const;

  [[nodiscard]] const DeclaredMatrix& declared(family::Matrix matrix) const;
  [[nodiscard]] const family::PagedKv& declared(family::Pages pages) const;
  [[nodiscard]] std::size_t declared(family::State state) const;
  [[nodiscard]] const PlacedMatrix& placed(family::Matrix matrix) const;
  /// Empty for a Vector that stands for none.
  [[nodiscard]] Span<const float> placed(family::Vector vector) const;
  [[nodiscard]] LayerCache placed(family::Pages pages) const;
  [[nodiscard]] Span<void> placed(family::State state) const;
  [[nodiscard]] Span<std::uint64_t> placed(family::Tally tally) const;

  /// Whether no projection is quantised and compressed as it is, as for the head of a quantised model.
  [[nodiscard]] bool has_own_format(family::Matrix matrix) const;

  /// Refuses, as `what`, a value that is not of this step or does not have this width or type.
  void check(std::string_view what, family::Value value, std::optional<int> width = {},
             std::optional<DataType> type = {}) const;

  /// A value for the next node to write.
  family::Value new_value(int rows, int width, DataType type, std::optional<Span<void>> given = {});
  void add(StepNode node);

  void keep(const std::string& name, family::Value value);
  [[nodiscard]] family::Value kept(const std::string& name) const;

  /// Links the values.
  Dataflow finish(family::Value result) &&;

 private:
  const Inventory& inventory_;
  const Weights& weights_;
  const ForwardStep& step_;
  DraftingRole role_;
  DataType type_;
  std::size_t state_bytes_;
  float norm_epsilon_;
  Dataflow flow_;
  std::map<std::string, family::Value> kept_;
};

// The built-in nodes, each in its file.
family::Value record_linear(Recording& recording, const NodeRows& rows, family::Matrix matrix, family::Value input,
                            const family::LinearOptions& options, std::optional<Span<void>> given = {});

family::Value record_attention(Recording& recording, family::Pages pages, family::Value qkv,
                               const family::AttentionOptions& options);

void record_append(Recording& recording, family::Pages pages, family::Value qkv,
                   const family::AttentionOptions& options);

family::Value record_embedding(Recording& recording, family::Matrix table, float scale, int fallback);

struct NormNode {
  family::NormWeights weights{};
  Span<const std::int32_t> order{};
  std::optional<family::Value> residual{};
  DataType type = DataType::fp32;
  std::optional<Span<void>> given{};
};

family::Value record_norm(Recording& recording, const NodeRows& rows, family::Value input, const NormNode& options);

}  // namespace everkernel::detail
