#pragma once

#include <memory>

#include "runtime/chat/answer_rules.h"
#include "runtime/chat/grammar/grammar.h"

namespace volley {

// All the texts that keep the rules, reasoning included. Null if any text does.
// BadInput names the schema, and what in it cannot be enforced.
std::shared_ptr<const grammar::Grammar> make_answer_grammar(const AnswerRules& rules, CallFormat format);

}  // namespace volley
