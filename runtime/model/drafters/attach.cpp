// Finds a model's drafter, and checks that the two fit.
#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>

#include "kernels/built_in.hpp"
#include "kernels/gemm/layout.hpp"
#include "runtime/model/drafters/drafters.hpp"

namespace everkernel::detail {
namespace {

/// The sizes of one tokenizer's models may pad their vocabularies differently, by up to this.
constexpr int kMostVocabularyPadding = 512;

constexpr const char* kDflashPreset = "qwen3-8b-dflash";
constexpr std::string_view kDflashPresetConfig = R"({
    "architectures": ["DFlashDraftModel"], "hidden_size": 4096, "num_hidden_layers": 5, "num_attention_heads": 32,
    "num_key_value_heads": 8, "intermediate_size": 12288, "vocab_size": 151936, "max_position_embeddings": 40960,
    "rope_theta": 1e6, "num_target_layers": 36, "block_size": 16, "mask_token_id": 151669})";

/// The files that a drafter lies in. A preset has no tensors.
struct DrafterFiles {
  std::string name;
  std::filesystem::path folder;
  Field config;
  std::shared_ptr<const MappedTensors> mapped;
};

/// A preset makes any tensor that the drafter in it asks for. A drafter's own preset has no optional ones.
family::HasTensor tensor_test_of(const DrafterFiles& files, bool in_target) {
  return files.mapped ? tensor_test(*files.mapped) : [in_target](const std::string&) { return in_target; };
}

[[noreturn]] void refuse_fit(const Config& drafter, const Config& target, std::string_view reason) {
  throw CheckpointError(fmt::format("{} cannot draft for {}: {}", drafter.info.name, target.info.name, reason));
}

void check_fit(const Config& drafter, const Config& target) {
  const family::Architecture& model = drafter.architecture;
  const family::Drafting& drafting = *drafter.drafting;
  const ModelInfo& info = target.info;
  if ((model.embeddings.empty() || model.head.empty()) && model.shape.hidden != info.hidden) {
    refuse_fit(drafter, target, fmt::format("its hidden size is {}, and not {}.", model.shape.hidden, info.hidden));
  }
  const int padding = model.head.empty() ? 0 : kMostVocabularyPadding;
  if (drafting.token_offsets.empty() && std::abs(model.shape.vocabulary - info.vocabulary) > padding) {
    refuse_fit(drafter, target,
               fmt::format("its vocabulary has {} tokens, and not {}.", model.shape.vocabulary, info.vocabulary));
  }
  for (const int state : drafting.target_states) {
    if (state < family::kFinalState || state > info.layers) {
      refuse_fit(drafter, target, fmt::format("it reads the output of layer {}, of {}.", state, info.layers));
    }
    if (state > 0 && target.builds.size() % info.layers != 0) {
      refuse_fit(drafter, target, "it reads the outputs of layers, and these do not have equally many blocks.");
    }
  }
}

void declare_drafting(Config& config, const family::Shape& target) {
  const family::Drafting& drafting = *config.drafting;
  const family::Shape& shape = config.architecture.shape;
  require_range("Drafting::most_tokens", drafting.most_tokens, 1, kMaxDrafterTokens);
  require_range("Drafting::mask_token", drafting.mask_token.value_or(0), 0, target.vocabulary - 1);
  require_format("Drafting::format", drafting.format);
  require_rule(drafting.mask_token || drafting.markov.rank == 0, "Drafting::markov needs a mask_token.");
  require_rule(drafting.token_offsets.empty() || !config.architecture.head.empty(),
               "Drafting::token_offsets needs a head of the drafter's own.");
  if (drafting.markov.rank == 0) return;
  family::Declarations declare(shape, config.inventory);
  config.markov_table = declare.table(drafting.markov.table, target.vocabulary, drafting.markov.rank);
  config.markov_head = declare.matrix({{drafting.markov.head}}, {{shape.vocabulary}, drafting.markov.rank});
}

std::vector<std::int32_t> read_token_places(const DrafterFiles& files, const Config& config, int vocabulary) {
  const std::string& name = config.drafting->token_offsets;
  if (name.empty()) return {};
  const int count = config.info.vocabulary;
  const Tensors& tensors = files.mapped->tensors;
  const auto offsets = tensors.find(name);
  if (offsets == tensors.end() || offsets->second.dtype != "I64" ||
      offsets->second.bytes.size() != sizeof(std::int64_t) * count) {
    refuse(files.folder, fmt::format("the drafter needs a tensor {} of {} times I64.", quote(name), count));
  }
  std::vector<std::int32_t> places(vocabulary, -1);
  for (int place = 0; place < count; ++place) {
    const auto offset = offsets->second.at<std::int64_t>(place);
    if (offset < -place || offset >= vocabulary - place) {
      refuse(files.folder, fmt::format("tensor {} names a token that the target lacks.", quote(name)));
    }
    places[place + offset] = place;
  }
  return places;
}

// As a projection it is quantised like the rest, which costs only a draft now and then.
void copy_head(ModelSource& drafter, const ModelSource& target) {
  Config& config = drafter.config;
  if (drafter.mapped && !target.mapped) {
    refuse_fit(config, target.config, "it needs the head of a real model. Give the target's folder.");
  }
  const ModelInfo& info = config.info;
  config.head = family::Declarations(config.architecture.shape, config.inventory)
                    .matrix({{"the target's head"}}, {{info.vocabulary}, info.hidden});
  const MatrixSource& head = target.matrices[target.config.head.index].front();
  drafter.matrices.push_back(
      {drafter.mapped ? MatrixSource{head.stored, head.update} : MatrixSource{{info.vocabulary, info.hidden}}});
}

ModelSource open_described(const DrafterFamily& family, const DrafterFiles& files, const ModelSource& target) {
  const family::Shape& shape = target.config.architecture.shape;
  if (!family.describe) throw InvalidArgument("A DrafterFamily has no `describe`.");
  const family::HasTensor has_tensor = tensor_test_of(files, family.lies_in_target);
  family::Drafter drafter = family.describe(family::Setting(files.config), has_tensor, shape);
  // transformers' name for the type is the target's, or it is left to the tensors.
  Config config{.architecture = std::move(drafter.model),
                .model_type = files.name,
                .dtype = family.lies_in_target ? target.config.dtype : "",
                .drafting = std::move(drafter.drafting)};
  config.info.name = files.name;
  check_fit(config, target.config);
  declare_model(config);
  declare_drafting(config, shape);
  config.info.name = files.name;
  config.info.random_weights = !files.mapped;

  ModelSource source{std::move(config), files.mapped};
  if (files.mapped) {
    source.config.token_places = read_token_places(files, source.config, shape.vocabulary);
    source.matrices = read_tensors(files.folder, files.config, source.config, *files.mapped, nullptr);
  } else {
    source.matrices = blank_matrices(source.config.inventory);
  }
  if (source.config.architecture.head.empty()) copy_head(source, target);
  return source;
}

std::optional<ModelSource> open_own(const ModelSource& target, const LoadOptions& options) {
  if (!target.config.file) return std::nullopt;
  const DrafterFiles files{"the drafter in " + target.config.info.name, target.folder, *target.config.file,
                           target.mapped};
  const family::HasTensor has_tensor = tensor_test_of(files, true);
  const std::optional<DrafterFamily> family = find_drafter_family(options, true, files.config, has_tensor);
  if (!family) return std::nullopt;
  try {
    return open_described(*family, files, target);
  } catch (const CheckpointError& error) {
    throw CheckpointError(fmt::format("{} {}", error.what(), kAdviceWithoutDrafter));
  }
}

ModelSource open_named(const ModelSource& target, const LoadOptions& options) {
  const std::string& name = *options.draft;
  if (const std::optional<std::filesystem::path> found = find_folder(name)) {
    const std::filesystem::path& folder = *found;
    const auto [config, mapped] = map_folder(folder);
    if (const auto family = find_drafter_family(options, false, config, tensor_test(*mapped))) {
      return open_described(*family, {name_of(folder), folder, config, mapped}, target);
    }
    if (const Field kind = config["speculators_model_type"]) kind.refuse("only dflash and dspark are supported.");
  } else if (name == kDflashPreset) {
    return open_described(dflash_family(), {name, {}, Field::parse(name, kDflashPresetConfig), nullptr}, target);
  }
  ModelSource source = open_model(name, {.families = options.families});
  source.config.drafting.emplace();
  check_fit(source.config, target.config);
  return source;
}

}  // namespace

std::optional<DrafterFamily> find_drafter_family(const LoadOptions& options, bool in_target, const Field& config,
                                                 const family::HasTensor& has_tensor) {
  std::vector<DrafterFamily> families = options.drafters;
  families.insert(families.end(), {dflash_family(), qwen3_5_mtp_family()});
  for (const DrafterFamily& family : families) {
    if (!family.recognizes) throw InvalidArgument("A DrafterFamily has no `recognizes`.");
    if (family.lies_in_target == in_target && family.recognizes(family::Setting(config), has_tensor)) return family;
  }
  return std::nullopt;
}

void attach_drafter(ModelSource& target, const LoadOptions& options) {
  if (options.draft_quantize) require_format("LoadOptions::draft_quantize", *options.draft_quantize);
  if (options.draft && options.draft->empty()) return;
  std::optional<ModelSource> found = options.draft ? open_named(target, options) : open_own(target, options);
  if (!found) return;
  const LoadOptions formats{.dtype = options.dtype,
                            .quantize = options.draft_quantize.value_or(found->config.drafting->format),
                            .compress = options.compress};
  target.drafter = std::make_unique<ModelSource>(with_formats(*std::move(found), formats));

  Config& drafter = target.drafter->config;
  target.config.taps = drafter.drafting->target_states;
  drafter.target_width = static_cast<int>(target.config.taps->size()) * target.config.info.hidden;
  target.config.info.drafter = drafter.info.name;
  target.config.info.drafter_bytes = drafter.info.weight_bytes;
}

std::vector<std::string> drafter_preset_names() { return {kDflashPreset}; }

}  // namespace everkernel::detail
