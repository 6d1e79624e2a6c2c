#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "runtime/chat/reply.h"
#include "runtime/engine/scheduler/request.h"
#include "runtime/text/chat_template.h"
#include "runtime/text/tokenizer.h"

namespace volley {

// It refers to its ChatModel, but not to the request. Each answer needs a constraint and a parser of its own.
struct PreparedChat {
  std::vector<int32_t> prompt;
  std::vector<int> boundaries;                                   // as in Request, ascending
  std::function<std::shared_ptr<Constraint>()> make_constraint;  // gives null if the answer is free
  std::function<std::unique_ptr<ReplyParser>()> make_parser;
};

// Stands between OpenAI chat requests and one model's tokens. Safe to use from several threads.
class ChatModel {
 public:
  virtual ~ChatModel() = default;

  // Reads messages, tools, tool_choice, parallel_tool_calls, response_format, stop, chat_template_kwargs,
  // reasoning_effort, reasoning and enable_thinking. It refuses functions, function_call, continue_final_message and
  // add_generation_prompt where they would change anything, and leaves other fields to the caller.
  // BadInput names the field that is wrong or not supported.
  virtual PreparedChat prepare(const nlohmann::ordered_json& request) const = 0;
};

// The tokenizer and the template must outlive it. `stop_tokens` are those of each Request.
std::unique_ptr<ChatModel> make_chat_model(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                                           std::vector<int32_t> stop_tokens);

// For a plain completion: all its text is content, up to one of the request's `stop` strings.
std::unique_ptr<ReplyParser> make_completion_parser(const Tokenizer& tokenizer, const nlohmann::ordered_json& request);

}  // namespace volley
