#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "runtime/text/tokenizer.h"

namespace volley {

struct RenderedChat {
  std::string text;
  std::vector<TextSpan> literal;  // what came from the messages and tools, for Tokenizer::encode
};

// A checkpoint's own Jinja chat template, rendered as transformers renders it.
class ChatTemplate {
 public:
  virtual ~ChatTemplate() = default;

  // `variables` is an object: messages, add_generation_prompt, and perhaps tools, enable_thinking and others. The
  // special tokens of tokenizer_config.json are added. BadInput carries a template's own raise_exception message.
  virtual RenderedChat render(const nlohmann::ordered_json& variables) const = 0;
  // The eos_token of tokenizer_config.json, or empty.
  virtual std::string end_token() const = 0;
};

// From chat_template.jinja or tokenizer_config.json in `folder`. BadInput if there is none, or names the line and the
// syntax that is not supported.
std::unique_ptr<ChatTemplate> read_chat_template(const std::filesystem::path& folder);

}  // namespace volley
