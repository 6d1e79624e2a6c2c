#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "runtime/chat/json.h"
#include "runtime/text/text_metadata.h"
#include "tests/fuzz/targets.h"
#include "tests/support/temporary_folder.h"

namespace volley::fuzz {
namespace {

const Json& recorded_tokenizers() {
  static const Json content = parse_json(fixture("tests/runtime/text/tokenizers.json"));
  return content;
}

const Json& recorded_templates() {
  static const Json content = parse_json(fixture("tests/runtime/text/templates.json"));
  return content;
}

bool is_utf8(std::string_view text) { return find_invalid_utf8(text) == std::string_view::npos; }

Json files_of(const Json& variant, const Json& model) {
  Json file = variant["parts"];
  file["model"] = model;
  file["model"].update(variant["parts"]["model"]);
  return {{"tokenizer", file}, {"config", variant["config"].is_null() ? Json::object() : variant["config"]}};
}

std::unique_ptr<Tokenizer> tokenizer_of(const Json& files) {
  const TemporaryFolder folder;
  folder.write("tokenizer_config.json", field_of(files, "config").dump());
  return read_tokenizer(folder.write("tokenizer.json", field_of(files, "tokenizer").dump()));
}

// The middle third is literal, wherever that cuts.
std::string encoded_and_decoded(const Tokenizer& tokenizer, std::string_view text) {
  const TextSpan literal{text.size() / 3, 2 * text.size() / 3};
  std::string decoded;
  for (const int32_t token : tokenizer.encode(text, {&literal, 1})) {
    expect(token >= 0 && token < tokenizer.size(), "a token is in the vocabulary");
    decoded += tokenizer.bytes_of(token);
  }
  return decoded;
}

// The input is {"tokenizer": ..., "config": ..., "text": ...}.
void read_tokenizer_files(std::string_view input) {
  const Json files = parse_json(input);
  const std::unique_ptr<Tokenizer> tokenizer = tokenizer_of(files);
  const std::string& text = string_at(field_of(files, "text"), "text");
  encoded_and_decoded(*tokenizer, text);
  tokenizer->encode_document(text);
}

Inputs tokenizer_seeds() {
  // Few tokens, so that mutations fall on the rest.
  const Json model = parse_json(R"({"type": "BPE", "merges": [["a", "b"], "ab a"], "unk_token": "<unk>",
      "vocab": {"a": 0, "b": 1, "ab": 2, "aba": 3, "Ġ": 4, "1": 5, "Ã": 6, "©": 7, "<unk>": 8, "!": 9}})");
  const Json& texts = recorded_tokenizers()["texts"];
  Inputs seeds;
  for (const Json& variant : recorded_tokenizers()["tokenizers"]) {
    Json files = files_of(variant, model);
    files["text"] = "abab é <|im_end|> " + texts[seeds.size() % texts.size()].get<std::string>();
    seeds.push_back(files.dump());
  }
  return seeds;
}

void encode_text(std::string_view input) {
  static const auto tokenizers = [] {
    std::map<std::string, std::unique_ptr<Tokenizer>> named;
    for (const Json& variant : recorded_tokenizers()["tokenizers"]) {
      const Json& model = recorded_tokenizers()["models"][variant["trained"].get<std::string>()];
      named[variant["name"].get<std::string>()] = tokenizer_of(files_of(variant, model));
    }
    return named;
  }();
  TextDecoder at_once;
  TextDecoder by_byte;
  std::string whole = at_once.push(input);
  whole += at_once.finish();
  std::string joined;
  for (const char& byte : input) joined += by_byte.push({&byte, 1});
  joined += by_byte.finish();
  expect(is_utf8(whole) && whole == joined, "decoding gives the same UTF-8 however the bytes are cut");
  expect((whole == input) == is_utf8(input), "decoding changes only what is not UTF-8");

  expect(encoded_and_decoded(*tokenizers.at("llama3"), input) == input, "tokens spell their text");
  for (const char* name : {"qwen3_5", "smollm2", "flags", "empty_matches"}) {
    encoded_and_decoded(*tokenizers.at(name), input);
  }
}

Inputs text_seeds() { return recorded_tokenizers()["texts"].get<Inputs>(); }

void render_template(std::string_view source) {
  static const Json variables = [] {
    Json all = recorded_templates()["variables"];
    all.update(recorded_templates()["chats"][2]);
    return all;
  }();
  TextMetadata metadata{.tokens = {"<s>", "</s>"}, .bos_token = 0, .eos_token = 1};
  metadata.chat_template = source;
  const RenderedChat chat = make_chat_template(metadata)->render(variables);
  const std::string_view text = chat.text;
  size_t done = 0;
  for (const auto [begin, end] : chat.literal) {
    expect(done <= begin && begin < end && end <= text.size(), "literal spans are in order");
    expect(is_utf8(text.substr(begin, end - begin)), "a literal span holds whole characters");
    done = end;
  }
  expect(is_utf8(text), "a template writes UTF-8");
}

Inputs template_seeds() {
  Inputs seeds;
  for (const auto& [source, result] : recorded_templates()["snippets"].get_ref<const Json::object_t&>()) {
    if (!result.is_null()) seeds.push_back(source);
  }
  for (const auto& file : files_under("tests/runtime", ".jinja")) seeds.push_back(fixture(file));
  return seeds;
}

}  // namespace

std::vector<Target> text_targets() {
  return {{"tokenizer", read_tokenizer_files, tokenizer_seeds},
          {"text", encode_text, text_seeds},
          {"template", render_template, template_seeds}};
}

}  // namespace volley::fuzz
