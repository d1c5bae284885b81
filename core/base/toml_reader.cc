#include "core/base/toml_reader.h"

#include <toml++/toml.h>

#include <algorithm>
#include <cmath>

#include "core/base/check.h"

namespace gpuadmit::core {
namespace {

std::uint32_t line_at(std::string_view text, std::size_t offset) {
  return static_cast<std::uint32_t>(1 + std::ranges::count(text.substr(0, offset), '\n'));
}

// The offset of the last character of the comment or string that starts at `at`.
std::size_t skip_comment_or_string(std::string_view text, std::size_t at) {
  const char mark = text[at];
  if (mark == '#') {
    return std::min(text.find('\n', at), text.size()) - 1;
  }
  const std::string fence(text.substr(at).starts_with(std::string(3, mark)) ? 3 : 1, mark);
  for (at += fence.size(); at < text.size() && !text.substr(at).starts_with(fence); ++at) {
    at += mark == '"' && text[at] == '\\' ? 1U : 0U;
  }
  at += fence.size() - 1;
  while (fence.size() == 3 && at + 1 < text.size() && text[at + 1] == mark) {
    ++at;
  }
  return at;
}

// toml++ recurses once for each part of a dotted key, so a long enough key overflows its stack.
std::optional<TomlError> check_nesting(std::string_view text) {
  std::size_t brackets = 0;
  std::size_t dots = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char mark = text[at];
    if (mark == '#' || mark == '"' || mark == '\'') {
      at = skip_comment_or_string(text, at);
    } else if (mark == '[' || mark == '{') {
      ++brackets;
    } else if (mark == ']' || mark == '}') {
      brackets -= brackets > 0 ? 1U : 0U;
    } else if (mark == '.') {
      ++dots;
    } else if (mark == ',' || mark == '=' || mark == '\n') {
      dots = 0;
    }
    if (brackets > kMaxTomlNesting || dots >= kMaxTomlNesting) {
      return TomlError{"", line_at(text, at), cat("nested more than ", kMaxTomlNesting, " deep")};
    }
  }
  return std::nullopt;
}

// Says what was probably meant where the line is a key and a value that is not TOML.
TomlError explain(std::string_view text, const toml::parse_error& error) {
  TomlError explained{"", error.source().begin.line, printable(error.description())};
  for (std::uint32_t line = 1; line < explained.line && !text.empty(); ++line) {
    text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
  }
  text = text.substr(0, text.find_first_of("\n#"));
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    return explained;
  }
  explained.key = printable(trim(text.substr(0, equals)).substr(0, 64));
  const std::string_view value = trim(text.substr(equals + 1));
  const bool numeric = value.find_first_of("0123456789") == 0;
  if (numeric && value.find(',') != std::string_view::npos) {
    explained.problem = cat(quote(value), " has a comma; write decimals with a point (0.85), ",
                            "and thousands with _ or nothing");
  } else if (numeric && value.ends_with('%')) {
    explained.problem = cat(quote(value), " is a percentage; write a fraction, like 0.85");
  } else if (numeric && !parse_integer<Bytes>(value) &&
             (parse_size(value) || parse_duration(value)) && value.back() > '9') {
    explained.problem = cat("a value with a unit needs quotes: ", quote(value));
  } else if (value.starts_with("\u201c") || value.starts_with("\u2018")) {
    explained.problem = "has curly quotes; use straight ones (\")";
  }
  return explained;
}

// Such as 16.0 or 1e9.
std::optional<std::int64_t> whole_number(const toml::node& node) {
  const std::optional<double> real = node.value_exact<double>();
  if (real && std::abs(*real) < 0x1p53 && *real == std::trunc(*real)) {
    return static_cast<std::int64_t>(*real);
  }
  return node.value_exact<std::int64_t>();
}

std::optional<std::string> word_of(const toml::node& node) {
  const auto number = node.value_exact<std::int64_t>();
  return number ? cat(*number) : node.value_exact<std::string>();
}

}  // namespace

struct TomlTable::Document {
  toml::table root;
  std::optional<TomlError> error;
};

struct TomlTable::Access {
  static const toml::table* table(const TomlTable& self) {
    return static_cast<const toml::table*>(self.table_);
  }
  static const toml::node* find(const TomlTable& self, std::string_view key) {
    return self.exists() ? table(self)->get(key) : nullptr;
  }
  static std::string path(const TomlTable& self, std::string_view key) {
    return cat(self.path_, self.path_.empty() ? "" : ".", printable(key.substr(0, 64)));
  }
  static TomlTable child(const TomlTable& self, std::string_view key, const toml::table* table) {
    TomlTable child = self;
    child.table_ = table;
    child.path_ = path(self, key);
    return child;
  }
  template <class T>
  static std::optional<T> exact(const TomlTable& self, std::string_view key, const char* wanted) {
    const toml::node* node = find(self, key);
    if (node != nullptr && !node->is<T>()) {
      self.fail(key, cat("must be ", wanted));
    }
    return node == nullptr ? std::nullopt : node->value_exact<T>();
  }
  template <class T>
  static std::optional<std::vector<T>> list(const TomlTable& self, std::string_view key,
                                            const char* wanted) {
    const toml::node* node = find(self, key);
    if (node == nullptr) {
      return std::nullopt;
    }
    std::vector<T> items;
    if (const toml::array* array = node->as_array()) {
      for (const toml::node& item : *array) {
        if (auto value = item.value<T>(); value && !item.is_boolean()) {
          items.push_back(*value);
        }
      }
      if (items.size() == array->size()) {
        return items;
      }
    }
    self.fail(key, cat("must be a list of ", wanted));
    return std::nullopt;
  }
};

std::string TomlError::message(std::string_view file) const {
  return cat(printable(file), line == 0 ? "" : cat(":", line), ": ", key, key.empty() ? "" : ": ",
             problem);
}

TomlTable TomlTable::parse(std::string_view text) {
  TomlTable root;
  root.document_ = std::make_shared<Document>();
  std::optional<TomlError>& error = root.document_->error;
  if (text.size() > kMaxTomlBytes) {
    error = TomlError{"", 0, cat("is larger than ", format_size(kMaxTomlBytes))};
  } else if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    error = TomlError{"", 1, "is UTF-16; save it as UTF-8"};
  } else {
    error = check_nesting(text);
  }
  if (!error) {
    try {
      root.document_->root = toml::parse(text);
      root.table_ = &root.document_->root;
    } catch (const toml::parse_error& syntax) {
      error = explain(text, syntax);
    }
  }
  return root;
}

const std::optional<TomlError>& TomlTable::error() const { return document_->error; }

bool TomlTable::has(std::string_view key) const { return Access::find(*this, key) != nullptr; }

std::vector<std::string> TomlTable::keys() const {
  std::vector<std::string> names;
  if (exists()) {
    for (const auto& entry : *Access::table(*this)) {
      names.emplace_back(entry.first.str());
    }
  }
  return names;
}

std::uint32_t TomlTable::line(std::string_view key) const {
  const toml::node* node = has(key) ? Access::find(*this, key) : Access::table(*this);
  return node == nullptr ? 0 : node->source().begin.line;
}

void TomlTable::fail(std::string_view key, std::string problem) const {
  if (!document_->error) {
    document_->error = TomlError{Access::path(*this, key), line(key), std::move(problem)};
  }
}

void TomlTable::require(const std::vector<std::string_view>& keys) const {
  for (const std::string_view key : keys) {
    if (!has(key)) {
      fail(key, "is required");
    }
  }
}

void TomlTable::allow_only(const std::vector<std::string_view>& keys) const {
  for (const std::string& key : this->keys()) {
    if (!error() && std::ranges::find(keys, key) == keys.end()) {
      fail(key, cat("unknown key; the nearest known key is ", quote(nearest(key, keys))));
    }
  }
}

TomlTable TomlTable::table(std::string_view key) const {
  const toml::node* node = Access::find(*this, key);
  if (node != nullptr && !node->is_table()) {
    fail(key, cat("must be a table: [", Access::path(*this, key), "]"));
  }
  return Access::child(*this, key, node == nullptr ? nullptr : node->as_table());
}

std::vector<TomlTable> TomlTable::tables(std::string_view key) const {
  std::vector<TomlTable> children;
  const toml::node* node = Access::find(*this, key);
  if (node != nullptr && node->is_array_of_tables()) {
    for (const toml::node& item : *node->as_array()) {
      children.push_back(Access::child(*this, key, item.as_table()));
    }
  } else if (node != nullptr && !(node->is_array() && node->as_array()->empty())) {
    fail(key, cat("must be a list of tables: [[", Access::path(*this, key), "]]"));
  }
  return children;
}

bool TomlTable::is_table(std::string_view key) const {
  return has(key) && Access::find(*this, key)->is_table();
}

bool TomlTable::is_word(std::string_view key, std::string_view word) const {
  const toml::node* node = Access::find(*this, key);
  return node != nullptr && lowercase(trim(node->value_or(std::string_view()))) == word;
}

std::optional<std::string> TomlTable::text(std::string_view key) const {
  return Access::exact<std::string>(*this, key, "text in quotes");
}

std::optional<std::string> TomlTable::word(std::string_view key) const {
  const auto found = has(key) ? word_of(*Access::find(*this, key)) : std::nullopt;
  return found ? found : text(key);
}

std::optional<std::vector<std::string>> TomlTable::words(std::string_view key) const {
  const toml::array* array = has(key) ? Access::find(*this, key)->as_array() : nullptr;
  if (array == nullptr) {
    const std::optional<std::string> one = word(key);
    return one ? std::optional(std::vector{*one}) : std::nullopt;
  }
  std::vector<std::string> items;
  for (const toml::node& item : *array) {
    const std::optional<std::string> one = word_of(item);
    if (!one) {
      fail(key, cat("entry ", items.size() + 1, " must be text in quotes"));
      return std::nullopt;
    }
    items.push_back(*one);
  }
  return items;
}

std::optional<bool> TomlTable::boolean(std::string_view key) const {
  return Access::exact<bool>(*this, key, "true or false, without quotes");
}

std::optional<std::int64_t> TomlTable::integer(std::string_view key, std::int64_t least,
                                               std::int64_t most) const {
  const toml::node* node = Access::find(*this, key);
  std::optional<std::int64_t> value = node == nullptr ? std::nullopt : whole_number(*node);
  value = value ? value : Access::exact<std::int64_t>(*this, key, "a whole number, without quotes");
  if (value && (*value < least || *value > most)) {
    fail(key, *value < least ? cat("is ", *value, ", and must be at least ", least)
                             : cat("is ", *value, ", and must be at most ", most));
    return std::nullopt;
  }
  return value;
}

std::optional<std::uint32_t> TomlTable::count(std::string_view key, std::uint32_t least,
                                              std::uint32_t most) const {
  const auto value = integer(key, least, most);
  return value ? std::optional(static_cast<std::uint32_t>(*value)) : std::nullopt;
}

std::optional<std::vector<std::uint32_t>> TomlTable::counts(std::string_view key) const {
  return Access::list<std::uint32_t>(*this, key, "whole numbers");
}

std::optional<std::vector<std::string>> TomlTable::texts(std::string_view key) const {
  return Access::list<std::string>(*this, key, "texts in quotes");
}

std::optional<double> TomlTable::fraction(std::string_view key) const {
  const toml::node* node = Access::find(*this, key);
  if (node == nullptr) {
    return std::nullopt;
  }
  const double value = node->is_number() ? node->value_or(0.0) : 0.0;
  if (value > 0 && value <= 1) {
    return value;
  }
  fail(key, cat("must be a number above 0 and at most 1",
                node->is_string() ? ", with a decimal point and without quotes" : "",
                value > 1 && value <= 100 ? "; it is a fraction, so 85% is 0.85" : ""));
  return std::nullopt;
}

std::optional<Bytes> TomlTable::size(std::string_view key) const {
  const toml::node* node = Access::find(*this, key);
  if (node != nullptr && node->is_string()) {
    return accept(key, parse_size(node->value_or(std::string_view())));
  }
  if (node != nullptr && !whole_number(*node)) {
    fail(key, "must be a size in quotes, like \"64GiB\", or a whole number of bytes");
  }
  const auto bytes = integer(key, 0, std::numeric_limits<std::int64_t>::max());
  return bytes ? std::optional(static_cast<Bytes>(*bytes)) : std::nullopt;
}

std::optional<Duration> TomlTable::duration(std::string_view key) const {
  const auto value = Access::exact<std::string>(*this, key, "a duration in quotes, like \"1s\"");
  return value ? accept(key, parse_duration(*value)) : std::nullopt;
}

std::string TomlTable::spelling(std::string_view key) const {
  const toml::node* node = Access::find(*this, key);
  std::string value = node->value_or(std::string());
  if (node->is_number()) {
    value = std::to_string(node->value_or(0.0));
    while (value.ends_with('0') && !value.ends_with(".0")) {
      value.pop_back();
    }
  }
  return value;
}

}  // namespace gpuadmit::core
