// The task types that a Runtime's kernel holds, and their numbers.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "jit/kernel_source.hpp"
#include "runtime/executor/task_names.hpp"

namespace everkernel::detail {

class VariantTable {
 public:
  static constexpr std::size_t kMaxVariants = 1024;

  [[nodiscard]] std::optional<std::uint16_t> find(const TypeRecord& type) const;

  /// Makes `code` the code of `type`, which is added if it is new. Throws InvalidArgument.
  void set(const std::shared_ptr<const TypeRecord>& type, std::shared_ptr<const TypeRecord> code);

  [[nodiscard]] std::span<const Variant> all() const { return variants_; }
  /// The name of a task of this variant that is submitted alone.
  [[nodiscard]] const SharedTaskNames& lone_name(std::uint16_t number) const { return lone_names_[number]; }
  /// Of each variant, as "Scale<float, 4>".
  [[nodiscard]] std::vector<std::string> full_names() const;

 private:
  std::vector<Variant> variants_;
  std::vector<SharedTaskNames> lone_names_;
  std::vector<std::shared_ptr<const TypeRecord>> keys_;  // Keeps the addresses below from being reused.
  std::unordered_map<const TypeRecord*, std::uint16_t> by_address_;
  std::unordered_map<std::string, std::uint16_t> by_identity_;
};

}  // namespace everkernel::detail
