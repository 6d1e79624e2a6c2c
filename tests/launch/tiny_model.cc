#include "tests/launch/tiny_model.h"

#include <array>
#include <nlohmann/json.hpp>

namespace volley {
namespace {

using nlohmann::json;

constexpr int kVocabulary = 200;
constexpr std::array kControls{"<|user|>", "<|end|>", "<|assistant|>"};
constexpr int kSpace = 3;
constexpr int kNewline = kSpace + 95;

// Printable ASCII and the newline, then characters of two bytes from U+0400 on.
std::string text_of_token(int id) {
  if (id < kSpace) return kControls.at(id);
  if (id <= kNewline) return {id == kNewline ? '\n' : static_cast<char>(' ' + id - kSpace)};
  const int index = id - kNewline - 1;
  return {static_cast<char>(0xD0 + index / 64), static_cast<char>(0x80 + index % 64)};
}

json tokenizer() {
  json file = json::parse(R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "decoder": {"type": "ByteLevel"}, "model": {"type": "BPE", "merges": []}})");
  for (int id = 0; id < kVocabulary; ++id) {
    const std::string text = text_of_token(id);
    file["model"]["vocab"][id == kSpace ? "Ġ" : id == kNewline ? "Ċ" : text] = id;
    if (text.size() > 1) file["added_tokens"].push_back({{"id", id}, {"content", text}, {"special", id < kSpace}});
  }
  return file;
}

}  // namespace

TinyModel::TinyModel(const std::string& name, std::string device) : device_(std::move(device)) {
  std::filesystem::copy("tests/data/models/" + name, folder.path());
  const json expected = json::parse(std::ifstream(folder.path() / "expected.json"));
  expected.at("tokens").get_to(tokens);
  expected.at("logprobs").get_to(logprobs);
  expected.at("argmax").get_to(argmax);
  folder.write("text", text_of(tokens));
  folder.write("tokenizer.json", tokenizer().dump());
  folder.write("tokenizer_config.json", R"({"eos_token": "<|end|>"})");
  folder.write("chat_template.jinja",
               "{% for m in messages %}{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}"
               "<|end|>{% endfor %}<|assistant|>{% if enable_thinking is false %}no{% endif %}");
}

std::string TinyModel::text_of(std::span<const int32_t> ids) {
  std::string text;
  for (const int32_t id : ids) text += text_of_token(id);
  return text;
}

Words TinyModel::command(const std::string& name, const Words& more) const {
  return Words{volley_binary(), name, "--model", folder.path(), "--device", device_} + more;
}

Words TinyModel::score(const Words& more) const {
  return command("score", Words{"--text", folder.path() / "text"} + more);
}

json json_of(const Words& command) {
  Words with_json = command;
  with_json.insert(std::ranges::find(with_json, "--model"), "--json");
  const Outcome outcome = run_to_end(with_json);
  if (outcome.status != 0) throw Failure("the command ended with status {}: {}", outcome.status, outcome.err);
  return json::parse(outcome.out);
}

}  // namespace volley
