#pragma once

#include <optional>

#include "runtime/text/jinja/value.h"

// Values as text, in Python's spellings.
namespace volley::jinja {

// Python's str.
void print(const Value& value, Text& out);
Text to_text(const Value& value);
Text to_repr(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator{", "};
  Text key_separator{": "};
};

// Python's json.dumps.
Text to_json(const Value& value, const JsonStyle& style);

// `format % values`, with %s, %r, %d and %%.
Text format_percent(const Text& format, const Items& values);
// str.format, with {}, {0} and {name}.
Text format_braces(const Text& format, const Arguments& arguments);

}  // namespace volley::jinja
