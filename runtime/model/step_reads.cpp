#include "runtime/model/step_reads.hpp"

#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace everkernel::detail {
namespace {

/// `members_read` has a number for each tally.
std::size_t count_read_bytes(const Config& config, const Weights& weights, const std::vector<double>& members_read) {
  const Inventory& inventory = config.inventory;
  const auto part_read = [&](std::size_t all, const DeclaredMatrix& matrix) -> std::size_t {
    const double read = matrix.tally.index < 0 ? matrix.members : members_read[matrix.tally.index];
    return std::llround(static_cast<double>(all) * read / matrix.members);
  };
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < inventory.matrices.size(); ++index) {
    const DeclaredMatrix& matrix = inventory.matrices[index];
    const bool only_looked_up =
        matrix.role == MatrixRole::table || (matrix.role == MatrixRole::embeddings && !config.architecture.tied);
    if (only_looked_up) continue;
    std::size_t all = 0;
    for (const PackedMatrix& member : weights.matrices[index].members) {
      all += member.storage == Storage::compressed ? member.data.bytes() : packed_bytes(member);
    }
    bytes += part_read(all, matrix);
    if (matrix.format.reordered) bytes += sizeof(std::int32_t) * matrix.columns;
  }
  for (const DeclaredVector& vector : inventory.vectors) {
    const std::size_t all = vector.parts.empty() ? 0 : sizeof(float) * vector.size;
    bytes += vector.stack.index < 0 ? all : part_read(all, inventory.matrices[vector.stack.index]);
  }
  return bytes;
}

std::vector<double> read_by_one_row(const Inventory& inventory) {
  return {inventory.tallies.begin(), inventory.tallies.end()};
}

}  // namespace

std::size_t count_step_bytes(const Config& config, const Weights& weights) {
  return count_read_bytes(config, weights, read_by_one_row(config.inventory));
}

ExpertReads read_tallies(const ModelState& model, int rows) {
  std::vector<double> read = read_by_one_row(model.config.inventory);
  if (read.empty()) return {.step_weight_bytes = model.config.info.step_weight_bytes};

  ExpertReads reads;
  if (rows <= family::Tally::kMostRows) {
    const std::vector<std::uint64_t> words = Runtime(model.runtime).download(model.weights.tallies);
    for (std::size_t tally = 0; tally < read.size(); ++tally) {
      const std::uint64_t* entry = &words[kTallyWords * tally + std::size_t{2} * (rows - 1)];
      if (entry[0] == 0) continue;
      reads.steps = entry[0];
      read[tally] = static_cast<double>(entry[1]) / static_cast<double>(entry[0]);
    }
  }
  reads.experts = std::accumulate(read.begin(), read.end(), 0.0) / static_cast<double>(read.size());
  reads.step_weight_bytes = count_read_bytes(model.config, model.weights, read);
  return reads;
}

}  // namespace everkernel::detail
