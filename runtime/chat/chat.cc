#include "runtime/chat/chat.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "runtime/chat/answer_grammar.h"
#include "runtime/chat/grammar/constraint.h"
#include "runtime/chat/reply_parser.h"
#include "runtime/chat/template_variables.h"

namespace volley {
namespace {

// To copy or print JSON takes stack for each level.
void check_nesting(const Json& value, int depth = 1) {
  if (value.is_primitive()) return;
  if (depth > kMaxJsonNesting) throw BadInput("the request's nesting is past the limit of {}", kMaxJsonNesting);
  for (const Json& part : value) check_nesting(part, depth + 1);
}

std::vector<std::string_view> answer_texts(const Tokenizer& tokenizer) {
  std::vector<std::string_view> texts(tokenizer.size());
  for (int32_t token = 0; token < tokenizer.size(); ++token) texts[token] = answer_text(tokenizer, token);
  return texts;
}

class TemplateChatModel final : public ChatModel {
 public:
  TemplateChatModel(const Tokenizer& tokenizer, const ChatTemplate& chat_template, std::vector<int32_t> stop_tokens)
      : tokenizer_(tokenizer),
        template_(chat_template),
        dialect_(find_dialect(chat_template)),
        stop_tokens_(std::move(stop_tokens)),
        think_token_(tokenizer.added_token(kThinkOpen)),
        vocabulary_(answer_texts(tokenizer), stop_tokens_) {}

  PreparedChat prepare(const Json& request) const override {
    if (!request.is_object()) throw BadInput("a request must be a JSON object, found {}", request.type_name());
    check_nesting(request);
    const auto rules = std::make_shared<AnswerRules>(read_answer_rules(request));
    const RenderedChat rendered = template_.render(template_variables(request, dialect_));
    rules->thinking = thinking_after(rendered);

    PreparedChat chat;
    chat.make_constraint = [this, texts = make_answer_grammar(*rules, dialect_.call_format)] {
      return texts ? grammar::constrain(texts, vocabulary_) : nullptr;
    };
    chat.make_parser = [this, rules] { return make_reply_parser(tokenizer_, rules); };
    chat.prompt = tokenizer_.encode(rendered.text, rendered.literal);
    chat.boundaries = boundaries_of(chat.prompt);
    return chat;
  }

 private:
  Thinking thinking_after(const RenderedChat& chat) const {
    const size_t own_start = chat.literal.empty() ? 0 : chat.literal.back().end;
    const std::string_view own_end = trimmed(std::string_view(chat.text).substr(own_start));
    if (own_end.ends_with(kThinkOpen)) return Thinking::kOpen;
    return think_token_ && !own_end.ends_with(kThinkClose) ? Thinking::kOptional : Thinking::kOff;
  }

  // A turn starts at the first special token after a stop token. The last boundary is as late as a follow-up is sure to
  // agree, which is up to the reasoning: templates and clients drop that.
  std::vector<int> boundaries_of(const std::vector<int32_t>& prompt) const {
    std::vector<int> boundaries;
    bool turn_ended = false;
    for (int index = 0; index < std::ssize(prompt); ++index) {
      if (!tokenizer_.is_special(prompt[index])) continue;
      if (turn_ended) boundaries.push_back(index);
      turn_ended = std::ranges::count(stop_tokens_, prompt[index]) > 0;
    }
    if (boundaries.empty() || !think_token_) return boundaries;
    const auto reasoning = std::find(prompt.begin() + boundaries.back(), prompt.end(), *think_token_);
    if (reasoning != prompt.end()) boundaries.back() = static_cast<int>(reasoning - prompt.begin());
    return boundaries;
  }

  const Tokenizer& tokenizer_;
  const ChatTemplate& template_;
  Dialect dialect_;
  std::vector<int32_t> stop_tokens_;
  std::optional<int32_t> think_token_;
  grammar::Vocabulary vocabulary_;
};

}  // namespace

std::unique_ptr<ChatModel> make_chat_model(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                                           std::vector<int32_t> stop_tokens) {
  return std::make_unique<TemplateChatModel>(tokenizer, chat_template, std::move(stop_tokens));
}

std::unique_ptr<ReplyParser> make_completion_parser(const Tokenizer& tokenizer, const Json& request) {
  return make_reply_parser(tokenizer, std::make_shared<const AnswerRules>(AnswerRules{.stops = read_stops(request)}));
}

}  // namespace volley
