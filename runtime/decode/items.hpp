// Items: what stands at each position of a sequence, a token id or an embedding row.
#pragma once

#include <everkernel/model.hpp>
#include <everkernel/request_options.hpp>

#include <memory>
#include <span>
#include <vector>

namespace everkernel::detail {

/// Embedding rows stay on the host, because a sequence that loses its pages is computed again.
using Embedding = std::shared_ptr<const std::vector<float>>;

class Items {
 public:
  Items() = default;
  /// Throws InvalidArgument.
  Items(const Input& input, const Model& model);

  [[nodiscard]] int size() const { return static_cast<int>(ids_.size()); }
  /// An embedding has a negative id that is a hash of its row: equal ids do not prove equal rows.
  [[nodiscard]] std::span<const std::int32_t> ids() const { return ids_; }
  [[nodiscard]] const Embedding& embedding(int position) const { return embeddings_[position]; }
  [[nodiscard]] bool has_embeddings() const { return !embeddings_.empty(); }

  /// Makes room for `size` positions in all, of which `more` are the next.
  void reserve(int size, const Items& more);
  void append(std::int32_t id) { ids_.push_back(id); }
  void append(const Items& more);
  void truncate(int size);

 private:
  void append_rows(std::span<const float> rows, const ModelInfo& model);

  std::vector<std::int32_t> ids_;
  std::vector<Embedding> embeddings_;  // By position, and no longer than the last one needs.
};

/// Throws InvalidArgument, naming `what`, unless `id` is in the vocabulary.
void require_token(std::string_view what, std::int32_t id, const ModelInfo& model);

}  // namespace everkernel::detail
