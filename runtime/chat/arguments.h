#pragma once

#include <string>

#include "runtime/chat/call_splitter.h"
#include "runtime/chat/json.h"

namespace volley {

// A JSON object. Tags do not say whether 30 is a number or a string, so `parameters`, the tool's schema, decides. It is
// null for an unknown tool. Values keep their text, whether or not the schema admits them.
std::string arguments_of(const WrittenCall& call, const Json* parameters);

// False too if that is past the limits of a schema to find out.
bool satisfies(const std::string& arguments, const Json& parameters);

}  // namespace volley
