// Reads typed values from TOML text, and names the line and key of the first that is wrong.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/units.h"

namespace gpuadmit::core {

inline constexpr std::size_t kMaxTomlBytes = kMiB;
inline constexpr std::size_t kMaxTomlNesting = 32;

struct TomlError {
  std::string key;  // dotted; empty for an error of syntax
  std::uint32_t line = 0;
  std::string problem;

  // "FILE:LINE: KEY: PROBLEM"
  [[nodiscard]] std::string message(std::string_view file) const;
};

// A table of a document. Getters return nothing for a key that is absent or wrong, and the
// document keeps the first error, so a caller reads everything and checks error() once.
class TomlTable {
 public:
  static TomlTable parse(std::string_view text);

  [[nodiscard]] const std::optional<TomlError>& error() const;
  [[nodiscard]] bool exists() const { return table_ != nullptr; }
  [[nodiscard]] bool has(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  // The key's line, or the table's where the key is absent.
  [[nodiscard]] std::uint32_t line(std::string_view key) const;

  void fail(std::string_view key, std::string problem) const;
  void require(const std::vector<std::string_view>& keys) const;
  void allow_only(const std::vector<std::string_view>& keys) const;

  [[nodiscard]] TomlTable table(std::string_view key) const;
  [[nodiscard]] std::vector<TomlTable> tables(std::string_view key) const;
  [[nodiscard]] bool is_table(std::string_view key) const;
  [[nodiscard]] bool is_word(std::string_view key, std::string_view word) const;
  [[nodiscard]] std::optional<std::string> text(std::string_view key) const;
  // Text, or a whole number as text.
  [[nodiscard]] std::optional<std::string> word(std::string_view key) const;
  // A list of those, or one alone.
  [[nodiscard]] std::optional<std::vector<std::string>> words(std::string_view key) const;
  [[nodiscard]] std::optional<bool> boolean(std::string_view key) const;
  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view key, std::int64_t least,
                                                    std::int64_t most) const;
  [[nodiscard]] std::optional<std::uint32_t> count(std::string_view key, std::uint32_t least,
                                                   std::uint32_t most) const;
  [[nodiscard]] std::optional<std::vector<std::uint32_t>> counts(std::string_view key) const;
  [[nodiscard]] std::optional<std::vector<std::string>> texts(std::string_view key) const;
  // A number in (0, 1].
  [[nodiscard]] std::optional<double> fraction(std::string_view key) const;
  [[nodiscard]] std::optional<Bytes> size(std::string_view key) const;
  [[nodiscard]] std::optional<Duration> duration(std::string_view key) const;
  // What `read` makes of a value like 12.1, which may stand with or without quotes.
  template <class T>
  [[nodiscard]] std::optional<T> version(std::string_view key,
                                         Result<T> (*read)(std::string_view)) const {
    return has(key) ? accept(key, read(spelling(key))) : std::nullopt;
  }

 private:
  struct Document;
  struct Access;

  [[nodiscard]] std::string spelling(std::string_view key) const;
  template <class T>
  std::optional<T> accept(std::string_view key, Result<T> parsed) const {
    if (!parsed) {
      fail(key, parsed.error().message);
      return std::nullopt;
    }
    return *parsed;
  }

  std::shared_ptr<Document> document_;
  const void* table_ = nullptr;  // a toml::table; opaque so that only one file compiles toml++
  std::string path_;
};

}  // namespace gpuadmit::core
