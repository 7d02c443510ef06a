// Reading a checkpoint's files, none of which is trusted. Everything here throws CheckpointError.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "jit/os/mapped_file.hpp"

namespace everkernel::detail {

/// The index of a quantised model with 256 experts in a layer takes about half of this.
inline constexpr std::size_t kMaxJsonBytes = std::size_t{32} << 20;
inline constexpr int kMaxJsonDepth = 64;

/// Throws "<file>: <problem>".
[[noreturn]] void refuse(const std::filesystem::path& file, std::string_view problem);

/// Text from a file, made fit for a message: in quotes, on one line, and short.
std::string quote(std::string_view text);

/// True for a link that leads nowhere too, since that is damage and not absence.
bool is_present(const std::filesystem::path& file);

MappedFile map_file(const std::filesystem::path& file);

/// A value in a JSON file that knows where it is, for its messages. One that is absent behaves like null.
class Field {
 public:
  /// The object that `file` holds.
  static Field read(const std::filesystem::path& file);
  /// The object in `text`, which is part of `file`.
  static Field parse(const std::filesystem::path& file, std::string_view text);

  /// Whether it is there and not null.
  explicit operator bool() const;
  [[nodiscard]] bool is_present() const { return value_ != nullptr; }
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_text() const;
  /// Whether it is absent, null, false, or an empty list or object: the ways in which files say "none".
  [[nodiscard]] bool is_unset() const;
  [[nodiscard]] bool equals(const Field& other) const;

  Field operator[](const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] std::vector<Field> elements() const;

  /// Each gives `fallback` for null, and refuses null if there is none.
  [[nodiscard]] std::int64_t integer(std::int64_t low, std::int64_t high,
                                     std::optional<std::int64_t> fallback = {}) const;
  [[nodiscard]] double number(double low, double high, std::optional<double> fallback = {}) const;
  [[nodiscard]] std::string text(std::optional<std::string> fallback = {}) const;
  [[nodiscard]] bool flag(bool fallback) const;

  /// Throws "<file>: <this field> is <its value>, but <objection>".
  [[noreturn]] void refuse(std::string_view objection) const;

 private:
  struct Document;
  Field(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string name)
      : document_(std::move(document)), value_(value), name_(std::move(name)) {}

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string name_;
};

}  // namespace everkernel::detail
