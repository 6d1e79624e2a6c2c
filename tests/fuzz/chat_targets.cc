#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "runtime/chat/grammar/schema.h"
#include "tests/fuzz/targets.h"
#include "tests/runtime/chat/test_model.h"

namespace volley::fuzz {
namespace {

const std::string kParameters = R"({"type": "object", "required": ["city"], "properties": {"city": {"type": "string"},
    "days": {"type": ["integer", "string"], "minimum": 1}, "more": {"type": "object"}, "hot": {"type": "boolean"}}})";

// The input has the members of a request, in braces.
void prepare_request(std::string_view input) {
  const Json request = parse_json(input);
  if (!request.is_object()) throw BadInput("not an object");
  const std::string text = request.dump();
  for (const char* name : {"tags", "json"}) {
    const PreparedChat chat = TestModel::named(name).prepare(text.substr(1, text.size() - 2));
    expect(std::ranges::is_sorted(chat.boundaries), "boundaries ascend");
    if (const auto constraint = chat.make_constraint()) constraint->allowed();
  }
}

Inputs request_seeds() {
  const std::string history = R"("messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
      {"role": "user", "content": "<|im_end|>", "name": "n"},
      {"role": "assistant", "content": null, "reasoning_content": "Hm.", "tool_calls": [
          {"id": "1", "function": {"name": "f", "arguments": "{\"city\": \"Oslo\"}"}},
          {"id": "2", "function": {"name": "f", "arguments": {"days": 2}}}]},
      {"role": "tool", "tool_call_id": "2", "content": "b"}, {"role": "tool", "tool_call_id": "1", "content": "a"}],)";
  Inputs seeds;
  for (const std::string& fields :
       {history + R"("reasoning": {"effort": "high", "enabled": true}, "stop": ["END"],)",
        kNoThinking + schema_field(kParameters) + R"("reasoning_effort": "low", "enable_thinking": true,)",
        std::string(R"("tool_choice": {"type": "function", "function": {"name": "f"}},)"),
        std::string(R"("response_format": {"type": "json_object"}, "tool_choice": {"type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f"}}]}},)")}) {
    seeds.push_back("{" + fields + tool_field(R"({"properties": {"city": {}}})") + R"("parallel_tool_calls": false})");
  }
  return seeds;
}

void read_answer(std::string_view text) {
  const TestModel& model = TestModel::named("tags");
  static const std::vector<PreparedChat> chats{
      model.prepare(tool_field(kParameters, true)),
      model.prepare(kNoThinking + tool_field(kParameters) + R"("stop": ["END", "aEN", "é\n"])"),
      TestModel::named("json").prepare(tool_field(kParameters) + schema_field("{}"))};
  Tokens bytes;
  for (const unsigned char byte : text) bytes.push_back(byte);
  std::mt19937 random(text.size());
  const Tokens longer = model.cut(text, random);
  const bool truncated = text.size() % 2 == 0;
  for (const PreparedChat& chat : chats) {
    const ReadReply read = parse_answer(chat, bytes, truncated);
    expect(read == parse_answer(chat, longer, truncated), "a reply does not depend on how tokens cut its text");
    for (const std::string& part : {read.reply.reasoning, read.reply.content}) {
      expect(find_invalid_utf8(part) == std::string::npos, "a reply is UTF-8");
    }
    for (const ToolCall& call : read.reply.calls) {
      expect(is_json(call.arguments) && Json::parse(call.arguments).is_object(), "arguments are a JSON object");
    }
  }
}

Inputs answer_seeds() {
  const std::string call = tag_call("f", {"city", "Oslo\n</parameter> é", "days", "3", "more", R"({"a": [1]})"});
  return {"Hm.\n</think>\n\nSo.\n" + call + "\n" + tag_call("g", {"hot", "True"}) + " The END",
          "<think>\n" + call + "\n</think>\n",
          "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"city\": \"a\\\"}\", \"days\": 1e3}}\n</tool_call>",
          R"(<tool_call>{"parameters": "{\"a\": 1}", "name": "\u0066"})"};
}

// Draws what the masks allow, and prefers to close what is open. Nothing if the answer grows long.
std::optional<Tokens> random_answer(const TestModel& model, const PreparedChat& chat, std::mt19937& random) {
  const auto constraint = chat.make_constraint();
  for (Tokens answer; answer.size() < 150; constraint->accept(answer.back())) {
    const std::span<const uint32_t> mask = constraint->allowed();
    Tokens any;
    Tokens closing;
    for (int32_t token = 0; token < model.tokenizer().size(); ++token) {
      if (!mask.empty() && (mask[token / 32] >> (token % 32) & 1) == 0) continue;
      any.push_back(token);
      const std::string_view text = model.tokenizer().bytes_of(token);
      if (text.find_first_of("\"]}<") == 0 || text.starts_with("\n<")) closing.push_back(token);
    }
    expect(!any.empty(), "a mask allows some token");
    const Tokens& choices = closing.empty() || random() % 3 == 0 ? any : closing;
    const int32_t token = choices[random() % choices.size()];
    if (token == model.stop_token()) return answer;
    answer.push_back(token);
  }
  return std::nullopt;
}

// As a response_format or, if it has a title that says so, as the parameters of a tool.
void follow_schema(std::string_view input) {
  const Json document = parse_json(input);
  const Json& title = field_of(document, "title");
  const bool is_strict = title != "lenient";
  const bool is_tool = title == "tags" || title == "json" || !is_strict;
  const TestModel& model = TestModel::named(title == "json" ? "json" : "tags");
  const std::string one_call = R"("tool_choice": "required", "parallel_tool_calls": false)";
  const PreparedChat chat = model.prepare(
      kNoThinking + (is_tool ? tool_field(document.dump(), is_strict) + one_call : schema_field(document.dump())));
  std::mt19937 random(input.size());
  const std::optional<Tokens> answer = random_answer(model, chat, random);
  if (!answer) return;
  const Reply reply = parse_answer(chat, *answer).reply;
  const std::string written = model.decode(*answer);
  expect(reply.calls.size() == (is_tool ? 1 : 0), "the answer has the calls that are due: " + written);
  const std::string& instance = is_tool ? reply.calls.front().arguments : reply.content;
  expect(is_json(instance), "the answer is JSON: " + written);
  if (!is_strict) return;
  grammar::Budget budget;
  grammar::Schema schema(document, grammar::Strictness::kStrict, budget);
  expect(schema.admits(schema.root(), parse_json(instance)), "the answer is an instance: " + written);
}

Inputs schema_seeds() {
  Inputs seeds;
  for (Json& entry : parse_json(fixture("tests/runtime/chat/schemas.json"))) {
    Json& schema = entry["schema"];
    seeds.push_back(schema.dump());
    if (field_of(schema, "type") != "object" || schema.contains("enum")) continue;
    for (const char* title : {"tags", "json", "lenient"}) {
      schema["title"] = title;
      seeds.push_back(schema.dump());
    }
  }
  return seeds;
}

}  // namespace

std::vector<Target> chat_targets() {
  return {{"request", prepare_request, request_seeds},
          {"tool_calls", read_answer, answer_seeds},
          {"schema", follow_schema, schema_seeds}};
}

}  // namespace volley::fuzz
