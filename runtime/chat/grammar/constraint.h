#pragma once

#include <memory>

#include "runtime/chat/grammar/grammar.h"
#include "runtime/chat/grammar/vocabulary.h"
#include "runtime/engine/scheduler/request.h"

namespace volley::grammar {

// The vocabulary must outlive it.
std::shared_ptr<Constraint> constrain(std::shared_ptr<const Grammar> grammar, const Vocabulary& vocabulary);

}  // namespace volley::grammar
