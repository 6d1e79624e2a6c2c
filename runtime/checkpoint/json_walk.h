#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace volley {

struct JsonValue {
  enum class Kind : uint8_t { kText, kCount, kOther, kObject, kArray };

  Kind kind = Kind::kOther;
  std::string_view text;
  uint64_t count = 0;  // a whole number that is not negative
};

// `path` has the key at each level that leads to the value; within an array it is empty.
using JsonVisitor = std::function<void(std::span<const std::string> path, const JsonValue& value)>;

// Visits every value of a JSON object in order, a container after its contents, without building a tree: a header can
// have millions of values. BadInput names `origin` if the text is not an object or is nested unreasonably deep.
void walk_json(std::string_view text, std::string_view origin, const JsonVisitor& visit);

}  // namespace volley
