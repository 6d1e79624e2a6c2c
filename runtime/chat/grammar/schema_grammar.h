#pragma once

#include "runtime/chat/grammar/schema.h"
#include "runtime/chat/grammar/speller.h"

namespace volley::grammar {

enum class Notation : uint8_t {
  kAnswer,         // JSON, with properties in the schema's order
  kJsonArguments,  // a JSON object, with properties in any order
  kTagArguments,   // such an object as lines of <parameter=...> tags, with strings as they are
};

// A rule that reads only instances of the schema. It leads nowhere if there is none.
int add_schema_rule(GrammarBuilder& builder, Speller& speller, Schema& schema, Notation notation);

}  // namespace volley::grammar
