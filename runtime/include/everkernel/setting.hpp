// A value in a checkpoint's config.json.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace everkernel {
namespace detail {
class Field;
}

namespace family {

/// It knows its file and its key, and names both in the CheckpointError that it throws for a value of the wrong type
/// or out of range. One that is absent behaves like null.
class Setting {
 public:
  explicit Setting(const detail::Field& field);

  /// Whether it is there and not null.
  explicit operator bool() const;
  /// Whether it is there, if only as null.
  [[nodiscard]] bool is_present() const;

  /// A member of an object, and the elements of a list.
  Setting operator[](const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] std::vector<Setting> elements() const;

  /// Each gives `fallback` for null, and refuses null if there is none.
  [[nodiscard]] int integer(int low, int high, std::optional<int> fallback = {}) const;
  [[nodiscard]] double number(double low, double high, std::optional<double> fallback = {}) const;
  [[nodiscard]] std::string text(std::optional<std::string> fallback = {}) const;
  [[nodiscard]] bool flag(bool fallback) const;

  /// Throws "<file>: <key> is <value>, but <objection>".
  [[noreturn]] void refuse(std::string_view objection) const;

 private:
  std::shared_ptr<const detail::Field> field_;
};

}  // namespace family
}  // namespace everkernel
