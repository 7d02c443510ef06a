// Model: a language model's checkpoint, packed into a Runtime's memory.
#pragma once

#include <everkernel/attention_row.hpp>
#include <everkernel/drafter.hpp>
#include <everkernel/family.hpp>
#include <everkernel/gemm_kinds.hpp>
#include <everkernel/numbers.hpp>
#include <everkernel/runtime.hpp>
#include <everkernel/state_row.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace everkernel {
namespace detail {
struct ModelState;
}

struct ModelInfo {
  std::string name;
  bool random_weights;        ///< True for a preset, whose output means nothing.
  DataType type;              ///< Of the packed weights and the KV cache: bf16 or fp16.
  Quantization quantization;  ///< Of the matrices that have the fewest bits.
  int hidden;
  int layers;
  int heads;
  int kv_heads;
  int head_dim;
  int ffn;
  int vocabulary;
  int context;  ///< The longest sequence that the model takes.
  /// For each layer that has attention, how many tokens each one sees, itself included; 0 for the whole context.
  std::vector<int> windows;
  std::vector<std::int32_t> eos_ids;
  std::size_t weight_bytes;           ///< What all weights take in the device's memory.
  std::size_t step_weight_bytes;      ///< What a step of one row reads: each weight once, but only the chosen experts.
  std::size_t kv_bytes_per_token;     ///< Over all layers.
  std::size_t state_bytes;            ///< One recurrent state of one sequence, over all layers; 0 if there is none.
  std::size_t parameters;             ///< How many weights there are. A tied table counts once.
  int experts = 0;                    ///< In a layer that has any.
  int expert_choices = 0;             ///< How many of them a row uses.
  std::size_t expert_parameters = 0;  ///< The part of `parameters` that is in the experts' matrices.
  std::string drafter{};              ///< Its name, if the model has one. Nothing above counts it.
  std::size_t drafter_bytes = 0;      ///< What its weights take.
};

/// What the steps with one number of rows in use have read, on average.
struct ExpertReads {
  std::uint64_t steps = 0;  ///< 0 if there are no experts. Without a step, the rest is as for one row.
  double experts = 0;       ///< Different ones, in a layer that has experts.
  std::size_t step_weight_bytes = 0;
};

struct LoadOptions {
  /// bf16 or fp16, for the weights, the 16-bit activations and the KV cache. By default the checkpoint chooses.
  std::optional<DataType> dtype{};
  /// A folder with a PEFT LoRA adapter, to merge into the model. By default, the one that lies beside it, if any.
  std::string adapter{};
  /// Rounds the layers' matrices to this format, unless they have as few bits already. The embeddings and the head
  /// stay as they are.
  Quantization quantize = Quantization::none;
  /// For bf16 matrices that are not quantised. It saves a quarter of their memory, and changes no weight.
  Compression compress = Compression::automatic;
  /// Families of your own. One wins over a built-in one of the same `model_type`.
  std::vector<Family> families{};
  /// Told how many bytes of weights are loaded. An exception from it ends the load.
  std::function<void(std::size_t done, std::size_t total)> progress{};
  /// The drafter: what `load` takes, or one of `drafter_presets()`. Empty for none. By default the one that lies in
  /// the checkpoint, if any.
  std::optional<std::string> draft{};
  /// As `quantize`, for the drafter and its copy of the head. It changes no token. By default INT4 for an MTP head,
  /// and else FP8.
  std::optional<Quantization> draft_quantize{};
  /// Kinds of drafter of your own, which are asked first.
  std::vector<DrafterFamily> drafters{};
};

/// What Model::check_files found.
struct CheckpointFiles {
  std::string folder;                ///< The one that was given, or its snapshot in the Hugging Face cache.
  std::vector<std::string> missing;  ///< Fetch these into the folder and ask again, until there are none.
  /// If the folder holds only an adapter: the folder or Hub id of its model. Load that with LoadOptions::adapter.
  std::string base{};
};

struct CacheFormat {
  int page_tokens = kPageTokens;  ///< A multiple of 16, up to 128.
  KvType type = KvType::same;
};

/// Which layers a cache is for, by their entry in ModelInfo::windows.
enum class CacheLayers : std::uint8_t { all, global, windowed };

/// The memory of one forward step. Rows of one sequence see each other causally; see also `Attention`.
struct ForwardStep {
  static constexpr int kMostRows = 65536;

  int rows = 1;  ///< 1 to kMostRows.
  /// [rows][hidden]: the input embeddings. The step overwrites them.
  Span<float> hidden;
  Span<const AttentionRow> sequences;  ///< [rows]
  Span<const std::int32_t> page_table;
  /// Model::cache_bytes bytes: all pages of the first layer, then those of the second, and so on.
  Span<void> cache;
  /// Model::workspace_bytes bytes or more, zero before the first use and after a failed command. Steps of any row
  /// counts may share it. If any has more than kMaxRows rows, all need one Model, one cache format and the same span.
  Span<void> workspace;
  /// One word, read on the device: only that many of the rows are computed. Optional.
  /// The other rows must have a negative position in `sequences`.
  Span<const std::int32_t> live_rows{};
  Span<float> logits{};        ///< [rows][vocabulary]. Optional.
  Span<float> final_hidden{};  ///< [rows][hidden], after the last norm. Optional.
  CacheFormat cache_format{};
  /// Optional. The layers that have a window then use these two, so that their pages can be reused sooner, and `cache`
  /// holds only the global layers. AttentionRow::first_page counts in both tables.
  Span<void> window_cache{};
  Span<const std::int32_t> window_page_table{};
  /// Indices of rows, read on the device: up to `rows` of them, or kMaxRows if that is more. Optional. `logits` and
  /// `final_hidden` then have a row for each.
  Span<const std::int32_t> logit_rows{};
  /// One word, read on the device: only that many of `logit_rows` are computed. Optional.
  Span<const std::int32_t> live_logit_rows{};
  /// For a model with recurrent state: any multiple of ModelInfo::state_bytes, aligned to 16. It need not be zeroed.
  Span<void> states{};
  Span<const StateRow> state_rows{};  ///< [rows]: which of `states` each row starts from, and which it writes.
  bool separate_rows = false;         ///< As Attention::separate_rows: a promise that no two rows are of one sequence.
  /// A promise that nobody reads `hidden` after the step. Products and norms that serve nothing else are left out.
  bool discards_hidden = false;
  /// [rows], for a model whose layers have embeddings of their own. An id outside the vocabulary marks a row whose
  /// input is no token.
  Span<const std::int32_t> tokens{};
};

/// A handle: copies share the weights, which never change. Any thread may call any function.
class Model {
 public:
  /// Loads a Hugging Face folder; or else makes one of `presets()`, or loads a Hub id from the Hugging Face cache.
  /// Throws CheckpointError, OutOfMemory or CompileError, and InvalidArgument for a faulty family of your own.
  static Model load(const Runtime& runtime, const std::string& source, const LoadOptions& options = {});

  /// Reads only what `load` would need to describe the model, which is quick. Throws CheckpointError.
  /// What compression saves shows only in loading, so the two sizes of the weights are bounds that are not exceeded.
  static ModelInfo inspect(const std::string& source, const LoadOptions& options = {});

  /// The small files that describe a model. A checkpoint has only some of them.
  static std::vector<std::string> settings_files();

  /// Makes the checks that need only those, and names the files of weights that `folder` lacks. If your source has no
  /// such files, ask again with a `listing` of those that it has. Throws CheckpointError.
  static CheckpointFiles check_files(const std::string& folder,
                                     const std::optional<std::vector<std::string>>& listing = {},
                                     const LoadOptions& options = {});

  static std::vector<std::string> presets();
  /// Those that can only draft.
  static std::vector<std::string> drafter_presets();

  [[nodiscard]] const ModelInfo& info() const;
  [[nodiscard]] Runtime runtime() const;

  [[nodiscard]] std::size_t cache_bytes(std::size_t pages, const CacheFormat& format = {},
                                        CacheLayers layers = CacheLayers::all) const;
  /// Enough for up to `rows` rows.
  [[nodiscard]] std::size_t workspace_bytes(int rows, const CacheFormat& format = {}) const;

  /// Over all steps since the model was loaded, up to family::Tally::kMostRows rows. If the model has experts, it waits
  /// for the submitted commands.
  [[nodiscard]] ExpertReads expert_reads(int rows) const;

  /// Adds the lookup of `tokens` into `hidden`. An id outside the vocabulary leaves its row alone.
  void embed(Graph& graph, Span<const std::int32_t> tokens, Span<float> hidden) const;

  /// Adds one forward step. Keep the Model as long as the Program. Throws InvalidArgument.
  void forward(Graph& graph, const ForwardStep& step) const;

 private:
  friend struct detail::Private;
  explicit Model(std::shared_ptr<const detail::ModelState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::ModelState> state_;
};

}  // namespace everkernel
