#pragma once

#include <memory>

#include "runtime/chat/answer_rules.h"
#include "runtime/chat/reply.h"

namespace volley {

// The tokenizer must outlive it.
std::unique_ptr<ReplyParser> make_reply_parser(const Tokenizer& tokenizer, std::shared_ptr<const AnswerRules> rules);

}  // namespace volley
