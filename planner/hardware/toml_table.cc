#include "planner/hardware/toml_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/typed_names.h"
#include "planner/hardware/toml_library.h"

namespace volley {
namespace {

// The library nests one call for each part of a dotted key, without a limit.
constexpr std::ptrdiff_t kMostDotsInALine = 256;
constexpr int kDeepest = 8;
// Keys are compared with each other, and an unknown name with every known one.
constexpr size_t kMostKeys = 128;
constexpr size_t kMostElements = 1024;
constexpr size_t kLongestText = 256;

void check_limit(const TomlValue& value, std::string_view what, size_t count, size_t most, std::string_view unit) {
  if (count > most) value.refuse(fmt::format("{} has {} {}; the limit is {}", what, count, unit, most));
}

TomlValue convert(const toml::node& node, const std::string& key, const std::string& file, int depth) {
  using enum TomlValue::Kind;
  const size_t line = node.source().begin.line;
  TomlValue value{.place = fmt::format("{}, line {}", file, line), .line = line, .key = key};
  if (depth > kDeepest) value.refuse("values are nested too deeply");
  if (const toml::table* table = node.as_table()) {
    check_limit(value, "a table", table->size(), kMostKeys, "keys");
    value.kind = kTable;
    for (const auto& [name, member] : *table) {
      check_limit(value, "a key", name.length(), kLongestText, "bytes");
      TomlValue converted = convert(member, fold_case(name.str()), file, depth + 1);
      const auto same = std::ranges::find(value.members, converted.key, &TomlValue::key);
      if (same == value.members.end()) {
        value.members.push_back(std::move(converted));
      } else if (member.is_array_of_tables() && same->kind == kList) {
        // [[host]] and [[Host]] are one list, in the file's order.
        same->members.insert(same->members.end(), converted.members.begin(), converted.members.end());
        check_limit(converted, "a list", same->members.size(), kMostElements, "entries");
        std::ranges::stable_sort(same->members, {}, &TomlValue::line);
      } else {
        converted.refuse(fmt::format("'{}' is given twice", converted.key));
      }
    }
  } else if (const toml::array* array = node.as_array()) {
    check_limit(value, "a list", array->size(), kMostElements, "entries");
    value.kind = kList;
    for (const toml::node& element : *array) value.members.push_back(convert(element, key, file, depth + 1));
  } else if (node.is_string()) {
    value.kind = kText;
    value.string_value = node.as_string()->get();
    check_limit(value, "a text", value.string_value.size(), kLongestText, "bytes");
  } else if (node.is_boolean()) {
    value.kind = kBoolean;
    value.number_value = node.as_boolean()->get() ? 1 : 0;
  } else if (node.is_number()) {
    value.kind = kNumber;
    value.number_value = node.is_integer() ? static_cast<double>(node.as_integer()->get()) : node.value_or(0.0);
  }
  return value;
}

}  // namespace

TomlValue TomlValue::parse(std::string_view text, const std::string& file) {
  for (size_t start = 0, line = 1; start < text.size(); ++line) {
    const size_t end = std::min(text.find('\n', start), text.size());
    if (std::ranges::count(text.substr(start, end - start), '.') > kMostDotsInALine) {
      throw BadInput("{}, line {}: values are nested too deeply", file, line);
    }
    start = end + 1;
  }
  try {
    return convert(toml::parse(text), "", file, 0);
  } catch (const toml::parse_error& error) {
    throw BadInput("{}, line {}: {}. Names and sizes go in quotes, like ram = \"128 GB\"", file,
                   error.source().begin.line, error.description());
  }
}

void TomlValue::refuse(std::string_view problem) const { throw BadInput("{}: {}", place, problem); }

void TomlValue::require(Kind wanted, std::string_view what) const {
  if (kind != wanted) refuse(fmt::format("'{}' must be {}", key, what));
}

const std::vector<TomlValue>& TomlValue::entries() const {
  require(Kind::kTable, "a table");
  return members;
}

void TomlValue::allow_keys(std::span<const std::string_view> keys) const {
  for (const TomlValue& member : entries()) {
    if (std::ranges::count(keys, member.key) > 0) continue;
    member.refuse(fmt::format("unknown key '{}'; the nearest is '{}'", member.key, nearest_name(member.key, keys)));
  }
}

const TomlValue* TomlValue::find(std::string_view name) const {
  const auto found = std::ranges::find(members, name, &TomlValue::key);
  return found == members.end() ? nullptr : &*found;
}

const TomlValue& TomlValue::at(std::string_view name) const {
  const TomlValue* found = find(name);
  if (found == nullptr) refuse(fmt::format("'{}' is missing", name));
  return *found;
}

const std::string& TomlValue::text() const {
  require(Kind::kText, "text in quotes");
  return string_value;
}

double TomlValue::number(double least, double most) const {
  require(Kind::kNumber, "a number");
  if (number_value >= least && number_value <= most) return number_value;
  refuse(fmt::format("'{}' must be from {} to {}, but is {}", key, least, most, number_value));
}

int TomlValue::integer(int least, int most) const {
  const double value = number(least, most);
  if (value != std::floor(value)) refuse(fmt::format("'{}' must be a whole number, but is {}", key, value));
  return static_cast<int>(value);
}

bool TomlValue::boolean() const {
  require(Kind::kBoolean, "true or false");
  return number_value != 0;
}

const std::vector<TomlValue>& TomlValue::list() const {
  require(Kind::kList, kind == Kind::kTable ? fmt::format("written [[{}]]", key) : "a list in square brackets");
  return members;
}

}  // namespace volley
