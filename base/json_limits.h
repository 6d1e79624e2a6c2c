#pragma once

#include <string_view>

#include "base/error.h"

namespace volley {

// A tree takes up to 30 times the size of its JSON, so this pass comes first. It leaves the syntax to the parser.
inline void check_json_limits(std::string_view text, int most_levels, size_t most_values) {
  int levels = 0;
  size_t values = 1;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '"') in_string = !in_string;
    if (in_string) {
      if (byte == '\\') ++at;
      continue;
    }
    const bool opens = byte == '[' || byte == '{';
    if (byte == ']' || byte == '}') --levels;
    if (opens && ++levels > most_levels) throw BadInput("it is nested deeper than the limit of {}", most_levels);
    if ((opens || byte == ',') && ++values > most_values) {
      throw BadInput("it has more than the limit of {} values", most_values);
    }
  }
}

}  // namespace volley
