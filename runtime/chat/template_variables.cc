#include "runtime/chat/template_variables.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace volley {
namespace {

constexpr size_t kMaxTemplateSettings = 64;

std::string item_of(const std::string& where, size_t index) { return where + "[" + std::to_string(index) + "]"; }

std::string text_of(const Json& content, const std::string& where) {
  if (content.is_null()) return {};
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) {
    throw BadInput("{} must be a string, an array of parts or null, found {}", where, content.type_name());
  }
  std::string text;
  for (size_t index = 0; index < content.size(); ++index) {
    const Json& part = content[index];
    const std::string place = item_of(where, index);
    if (part.is_string()) {
      text += part.get_ref<const std::string&>();
      continue;
    }
    const std::string& type = string_at(field_of(part, "type"), place + ".type");
    if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
      throw BadInput("{} has the type {}: images, audio, video and files are not supported, only text", place,
                     excerpt(type));
    }
    const char* const key = type == "refusal" ? "refusal" : "text";
    text += string_at(field_of(part, key), place + "." + key);
  }
  return text;
}

// Templates take an object. Text that is not one is kept inside one: a refusal would end the conversation for good,
// since the client sends its history again with each turn.
Json arguments_object(const Json& arguments) {
  if (arguments.is_object()) return arguments;
  if (arguments.is_null() || (arguments.is_string() && trimmed(arguments.get_ref<const std::string&>()).empty())) {
    return Json::object();
  }
  const auto wrapped = [&] { return Json{{"arguments", arguments}}; };
  if (!arguments.is_string()) return wrapped();
  try {
    Json parsed = parse_json(arguments.get_ref<const std::string&>());
    return parsed.is_object() ? std::move(parsed) : wrapped();
  } catch (const BadInput&) {
    return wrapped();
  }
}

Json read_call(const Json& function, const Json& id, const std::string& where) {
  Json call = {{"type", "function"}};
  if (id.is_string()) call["id"] = id;
  call["function"]["name"] = string_at(field_of(function, "name"), where + ".name");
  call["function"]["arguments"] = arguments_object(field_of(function, "arguments"));
  return call;
}

void read_assistant(const Json& message, const std::string& where, Json& turn) {
  for (const char* unsupported : {"audio", "prefix"}) {
    const Json& value = field_of(message, unsupported);
    if (!value.is_null() && value != false) throw BadInput("{}.{} is not supported", where, unsupported);
  }
  auto& content = turn["content"].get_ref<std::string&>();
  if (content.empty()) content = text_of(field_of(message, "refusal"), where + ".refusal");
  for (const char* key : {"reasoning", "reasoning_content"}) {
    const Json& reasoning = field_of(message, key);
    if (!reasoning.is_null() && !string_at(reasoning, where + "." + key).empty()) turn["reasoning_content"] = reasoning;
  }
  const Json& calls = field_of(message, "tool_calls");
  if (!calls.is_null() && !calls.is_array()) {
    throw BadInput("{}.tool_calls must be an array, found {}", where, calls.type_name());
  }
  for (size_t index = 0; index < calls.size(); ++index) {
    const std::string place = item_of(where + ".tool_calls", index) + ".function";
    turn["tool_calls"].push_back(read_call(field_of(calls[index], "function"), field_of(calls[index], "id"), place));
  }
  if (const Json& call = field_of(message, "function_call"); !call.is_null()) {
    turn["tool_calls"].push_back(read_call(call, nullptr, where + ".function_call"));
  }
}

Json read_message(const Json& message, const std::string& where) {
  std::string role = string_at(field_of(message, "role"), where + ".role");
  if (role == "developer") role = "system";
  if (role == "function") role = "tool";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    throw BadInput("{}.role must be system, developer, user, assistant or tool, found {}", where, excerpt(role));
  }
  if (!field_of(message, "images").empty()) throw BadInput("{}.images: images are not supported, only text", where);
  Json turn = {{"role", role}};
  turn["content"] = text_of(field_of(message, "content"), where + ".content");
  for (const char* key : {"name", "tool_call_id"}) {
    if (field_of(message, key).is_string()) turn[key] = field_of(message, key);
  }
  if (role == "assistant") read_assistant(message, where, turn);
  return turn;
}

// Templates leave out the ids, so only its place tells the model which call a result answers. Clients that run calls at
// once may list the results as they finish. Unless every id is known, the client's order stands.
void put_results_in_order(Json::array_t& turns) {
  for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
    std::map<Json, size_t> places;
    const Json& calls = field_of(*turn, "tool_calls");
    for (const Json& call : calls) places.emplace(field_of(call, "id"), places.size());
    if (calls.size() < 2 || places.size() < calls.size()) continue;
    const std::ranges::subrange results(
        turn + 1, std::find_if(turn + 1, turns.end(), [](const Json& next) { return next["role"] != "tool"; }));
    const auto id_of = [](const Json& result) -> const Json& { return field_of(result, "tool_call_id"); };
    if (!std::ranges::all_of(results, [&](const Json& result) { return places.contains(id_of(result)); })) continue;
    std::ranges::stable_sort(results, {}, [&](const Json& result) { return places.at(id_of(result)); });
  }
}

Json read_messages(const Json& messages, const Dialect& dialect) {
  if (!messages.is_array() || messages.empty()) throw BadInput("messages must be an array of at least one message");
  Json::array_t turns;
  bool has_user = false;
  for (size_t index = 0; index < messages.size(); ++index) {
    Json turn = read_message(messages[index], item_of("messages", index));
    if (dialect.call_format == CallFormat::kNone && (turn["role"] == "tool" || turn.contains("tool_calls"))) {
      throw BadInput("messages[{}] is part of a tool call, and this model's chat template does not support tools",
                     index);
    }
    if (turn["role"] == "system" && turns.size() == 1 && turns[0]["role"] == "system") {
      turns[0]["content"].get_ref<std::string&>().append("\n\n").append(turn["content"].get_ref<std::string&>());
      continue;
    }
    // To move it to the front would change every token after it, and lose the prefix cache.
    if (turn["role"] == "system" && !turns.empty() && !dialect.takes_late_system) turn["role"] = "user";
    has_user = has_user || turn["role"] == "user";
    turns.push_back(std::move(turn));
  }
  // As when an agent has cut its history short.
  if (dialect.needs_user && !has_user) {
    turns.insert(turns.begin() + (turns[0]["role"] == "system" ? 1 : 0), Json{{"role", "user"}, {"content", ""}});
  }
  put_results_in_order(turns);
  return turns;
}

// Clients expect the model to read the schema, with its descriptions. A mask alone would leave it to reason blindly.
// The system message is the place that stays the same from turn to turn.
void show_schema(const Json& format, Json& turns) {
  if (field_of(format, "type") != "json_schema") return;
  const Json& details = field_of(format, "json_schema");
  if (turns[0]["role"] != "system") turns.insert(turns.begin(), Json{{"role", "system"}, {"content", ""}});
  auto& text = turns[0]["content"].get_ref<std::string&>();
  if (!text.empty()) text += "\n\n";
  text += "Answer with JSON that follows this schema: " + field_of(details, "schema").dump();
  if (const Json& description = field_of(details, "description"); !description.is_null()) {
    text += "\n" + string_at(description, "response_format.json_schema.description");
  }
}

Json read_settings(const Json& settings) {
  if (settings.is_null()) return Json::object();
  if (!settings.is_object() || settings.size() > kMaxTemplateSettings) {
    throw BadInput("chat_template_kwargs must be an object of at most {} members", kMaxTemplateSettings);
  }
  for (const char* key : {"messages", "tools", "add_generation_prompt"}) {
    if (settings.contains(key)) throw BadInput("chat_template_kwargs cannot set {}", key);
  }
  boolean_at(field_of(settings, "enable_thinking"), "chat_template_kwargs.enable_thinking", true);
  Json variables = Json::object();
  for (const auto& [key, value] : settings.get_ref<const Json::object_t&>()) {
    if (!value.is_null()) variables[key] = value;
  }
  return variables;
}

void set_effort(const Json& effort, std::string_view where, const Dialect& dialect, Json& variables) {
  if (effort.is_null()) return;
  const std::string& name = string_at(effort, where);
  if (name == "none") {
    variables["enable_thinking"] = false;
    return;
  }
  const auto* const known = std::ranges::find(kEfforts, name);
  if (known == kEfforts.end()) {
    throw BadInput("{} must be none, minimal, low, medium, high, xhigh or max, found {}", where, excerpt(name));
  }
  variables["reasoning_effort"] = dialect.efforts[known - kEfforts.begin()];
}

void read_reasoning(const Json& request, const Dialect& dialect, Json& variables) {
  variables.erase("reasoning_effort");
  const Json& reasoning = field_of(request, "reasoning");
  if (!reasoning.is_null() && !reasoning.is_object()) {
    throw BadInput("reasoning must be an object, found {}", reasoning.type_name());
  }
  if (!field_of(reasoning, "max_tokens").is_null()) throw BadInput("reasoning.max_tokens is not supported");
  if (const Json& thinks = field_of(request, "enable_thinking"); !thinks.is_null()) {
    variables.emplace("enable_thinking", boolean_at(thinks, "enable_thinking", true));
  }
  if (!boolean_at(field_of(reasoning, "enabled"), "reasoning.enabled", true)) variables["enable_thinking"] = false;
  set_effort(field_of(reasoning, "effort"), "reasoning.effort", dialect, variables);
  set_effort(field_of(request, "reasoning_effort"), "reasoning_effort", dialect, variables);
  set_effort(field_of(field_of(request, "chat_template_kwargs"), "reasoning_effort"),
             "chat_template_kwargs.reasoning_effort", dialect, variables);
}

void refuse_unsupported(const Json& request) {
  if (!field_of(request, "functions").empty()) throw BadInput("functions is not supported: use tools");
  if (const Json& call = field_of(request, "function_call"); !call.is_null() && call != "none" && call != "auto") {
    throw BadInput("function_call is not supported: use tool_choice");
  }
  for (const auto& [key, usual] :
       {std::pair("continue_final_message", false), std::pair("add_generation_prompt", true)}) {
    if (boolean_at(field_of(request, key), key, usual) != usual) throw BadInput("{}: {} is not supported", key, !usual);
  }
}

}  // namespace

Json template_variables(const Json& request, const Dialect& dialect) {
  refuse_unsupported(request);
  Json variables = read_settings(field_of(request, "chat_template_kwargs"));
  read_reasoning(request, dialect, variables);
  variables["add_generation_prompt"] = true;
  if (const Json& tools = field_of(request, "tools"); !tools.empty()) {
    if (dialect.call_format == CallFormat::kNone) {
      throw BadInput("tools are not supported: this model's chat template has no <tool_call> format that can be read");
    }
    variables["tools"] = tools;
  }
  variables["messages"] = read_messages(field_of(request, "messages"), dialect);
  show_schema(field_of(request, "response_format"), variables["messages"]);
  return variables;
}

}  // namespace volley
