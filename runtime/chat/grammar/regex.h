#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/chat/grammar/automaton.h"

namespace volley::grammar {

// The texts in which an ECMAScript regular expression finds a match. BadInput names syntax that is wrong, or that an
// automaton cannot follow, such as a lookahead.
Automaton compile_regex(std::string_view source, Budget& budget);

// A regular expression whose matches all have a JSON Schema `format`, if one is known.
std::optional<std::string> regex_of_format(std::string_view format);

}  // namespace volley::grammar
