#include "runtime/text/tokenizer.h"

#include <gmock/gmock.h>

#include <bit>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/file.h"
#include "runtime/text/text_metadata.h"
#include "tests/support/errors.h"
#include "tests/support/temporary_folder.h"

namespace volley {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::Not;
using Ids = std::vector<int32_t>;

// Written by record_tokenizers.py.
const json& recorded() {
  static const json content = json::parse(read_file("tests/runtime/text/tokenizers.json", kMiB));
  return content;
}

json file_of(const json& variant) {
  json file = variant["parts"];
  file["model"] = recorded()["models"][variant["trained"].get<std::string>()];
  file["model"].update(variant["parts"]["model"]);
  return file;
}

json file_named(const std::string& name) {
  for (const json& variant : recorded()["tokenizers"]) {
    if (variant["name"] == name) return file_of(variant);
  }
  throw Failure("no tokenizer {} was recorded", name);
}

std::unique_ptr<Tokenizer> load(const json& file, const json& config = json::object()) {
  const TemporaryFolder folder;
  folder.write("tokenizer_config.json", config.dump());
  return read_tokenizer(folder.write("tokenizer.json", file.dump()));
}

// As a converter lists a tokenizer.json: every token by its id, and padding after them.
TextMetadata metadata_of(const json& file, const std::string& pre) {
  TextMetadata metadata{.file = "model.gguf", .model = "gpt2", .pre = pre};
  metadata.tokens.resize(file["model"]["vocab"].size());
  for (const auto& entry : file["model"]["vocab"].items()) metadata.tokens[entry.value().get<size_t>()] = entry.key();
  metadata.types.assign(metadata.tokens.size(), TokenType::kNormal);
  for (const json& token : file["added_tokens"]) {
    const std::string content = token["content"];
    const size_t id = file["model"]["vocab"].value(content, metadata.tokens.size());
    if (id == metadata.tokens.size()) metadata.tokens.push_back(content);
    metadata.types.resize(metadata.tokens.size());
    metadata.types[id] = token["special"] ? TokenType::kControl : TokenType::kUserDefined;
    if (content == "<|im_start|>") metadata.bos_token = id;
  }
  metadata.tokens.emplace_back("[PAD]");
  metadata.types.push_back(TokenType::kUnused);
  for (const json& merge : file["model"]["merges"]) {
    metadata.merges.push_back(merge.is_string() ? merge.get<std::string>()
                                                : merge[0].get<std::string>() + " " + merge[1].get<std::string>());
  }
  return metadata;
}

std::string decode(const Tokenizer& tokenizer, const Ids& ids) {
  std::string text;
  for (const int32_t id : ids) text += tokenizer.bytes_of(id);
  return text;
}

std::string repeated(std::string_view text, size_t bytes) {
  std::string result;
  while (result.size() < bytes) result += text;
  return result;
}

TEST(Tokenizer, GivesTheIdsOfThePythonLibraries) {
  const json& texts = recorded()["texts"];
  for (const json& variant : recorded()["tokenizers"]) {
    const auto tokenizer = load(file_of(variant), variant["config"]);
    for (size_t index = 0; index < texts.size(); ++index) {
      EXPECT_EQ(tokenizer->encode_document(texts[index].get<std::string>()), variant["ids"][index].get<Ids>())
          << variant["name"] << " on " << texts[index];
    }
  }
}

TEST(Tokenizer, GivesBackTheTextAndAddsNothing) {
  const auto tokenizer = load(file_named("llama3"));
  for (const std::string text : recorded()["texts"]) EXPECT_EQ(decode(*tokenizer, tokenizer->encode(text, {})), text);
  EXPECT_EQ(tokenizer->bytes_of(-1), "");
  EXPECT_EQ(tokenizer->bytes_of(100000), "");
  EXPECT_EQ(tokenizer->added_token("a"), std::nullopt);
}

TEST(Tokenizer, KeepsControlTokensInLiteralSpansAsText) {
  json file = file_named("qwen3_5");
  const auto tokenizer = load(file);
  file.erase("added_tokens");
  const Ids as_text = load(file)->encode("<|im_end|>", {});
  Ids expected = {tokenizer->added_token("<|im_start|>").value_or(-1), tokenizer->added_token("<think>").value_or(-1)};
  expected.insert(expected.end(), as_text.begin(), as_text.end());
  expected.push_back(tokenizer->added_token("<|im_end|>").value_or(-1));

  const std::string text = "<|im_start|><think><|im_end|><|im_end|>";
  for (const TextSpan span : {TextSpan{19, 29}, TextSpan{19, 20}, TextSpan{28, 29}}) {
    EXPECT_EQ(tokenizer->encode(text, {&span, 1}), expected) << span.begin;
  }
  const TextSpan tag = {0, 7};
  EXPECT_EQ(tokenizer->encode("<think>", {&tag, 1}), load(file)->encode("<think>", {}));
  EXPECT_TRUE(tokenizer->is_special(expected[0]));
  EXPECT_FALSE(tokenizer->is_special(expected[1]));
}

TEST(Tokenizer, KeepsLiteralTextFromBeingNormalizedIntoAControlToken) {
  json file = file_named("flags");
  file["added_tokens"][0]["content"] = "<|stop|>";
  const auto tokenizer = load(file);
  const int32_t end = tokenizer->added_token("<|stop|>").value_or(-1);
  const std::string wide = "\uFF1C|stop|\uFF1E";
  const TextSpan span = {0, wide.size()};
  EXPECT_EQ(tokenizer->encode(wide, {}), Ids{end});
  Ids ids = tokenizer->encode(wide + "<|stop|>", {&span, 1});
  EXPECT_EQ(ids.back(), end);
  ids.pop_back();
  EXPECT_THAT(ids, Not(Contains(end)));
}

// Quadratic work on these would take hours.
TEST(Tokenizer, EncodesAMegabyteOfOneWord) {
  const auto tokenizer = load(file_named("qwen3_5"));
  for (const char* unit : {"a", " ", " \n", "-", "\u0316\u0301"}) {
    const std::string text = repeated(unit, kMiB);
    EXPECT_EQ(decode(*tokenizer, tokenizer->encode(text, {})).size(), text.size());
  }
}

TEST(Tokenizer, RefusesBadText) {
  const auto tokenizer = load(file_named("gpt2"));
  for (const char* text : {"ab\xFF", "ab\xC3", "ab\xED\xA0\x80", "ab\xC0\x80"}) {
    EXPECT_THAT(message_of<BadInput>([&] { tokenizer->encode(text, {}); }), HasSubstr("not UTF-8: byte 2"));
  }
  const TextSpan span = {1, 3};
  EXPECT_THAT(message_of<BadInput>([&] { tokenizer->encode("ab", {&span, 1}); }), HasSubstr("[1, 3)"));
}

TEST(Tokenizer, NamesWhatIsWrongOrNotSupported) {
  const std::pair<const char*, const char*> changes[] = {
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"merges": ["a nowhere"]}})", "nowhere"},
      {R"({"model": {"merges": [["a"]]}})", "two parts"},
      {R"({"model": {"vocab": {"a": 99999999999}}})", "99999999999"},
      {R"({"model": {"vocab": {"a": 3.0}}})", "whole number, found 3.0"},
      {R"({"model": null})", "model"},
      {R"({"normalizer": {"type": "Lowercase"}})", "Lowercase"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"pre_tokenizer": null})", "no ByteLevel"},
      {R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(a"}}})", "(a"},
      {R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "a{1,3}+"}}})", "{1,3}+"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
  };
  for (const auto& [change, named] : changes) {
    json file = file_named("qwen2");
    file.merge_patch(json::parse(change));
    EXPECT_THAT(message_of<BadInput>([&] { load(file); }), AllOf(HasSubstr("tokenizer.json"), HasSubstr(named)));
  }
}

TEST(Tokenizer, ReadsAFileWithAByteOrderMarkAndRefusesACutOne) {
  const TemporaryFolder folder;
  const json file = file_named("gpt2");
  EXPECT_EQ(read_tokenizer(folder.write("a.json", "\xEF\xBB\xBF" + file.dump() + "\r\n"))->encode("the cat", {}),
            load(file)->encode("the cat", {}));
  const auto cut = folder.write("cut.json", file.dump().substr(0, 999));
  EXPECT_THAT(message_of<BadInput>([&] { read_tokenizer(cut); }), HasSubstr("cut.json"));
}

TEST(Tokenizer, GivesTheIdsOfTheNanoModel) {
  const std::filesystem::path models = "../shared/models";
  if (!std::filesystem::exists(models)) GTEST_SKIP() << models << " is absent";
  EXPECT_EQ(read_tokenizer(models / "nano/tokenizer.json")->encode_document(read_file(models / "sample.txt", kMiB)),
            json::parse(read_file(models / "nano/expected.json", kMiB))["tokens"].get<Ids>());
}

TEST(TextMetadata, GivesTheIdsOfThePythonLibraries) {
  const std::map<std::string, std::string> pre_names = {
      {"qwen2", "qwen2"}, {"qwen3_5", "qwen35"}, {"llama3", "llama-bpe"}, {"smollm2", "smollm"}, {"gpt2", "gpt-2"}};
  const json& texts = recorded()["texts"];
  size_t compared = 0;
  for (const json& variant : recorded()["tokenizers"]) {
    const auto pre = pre_names.find(variant["name"]);
    if (pre == pre_names.end()) continue;
    ++compared;
    const auto tokenizer = make_tokenizer(metadata_of(file_of(variant), pre->second));
    for (size_t index = 0; index < texts.size(); ++index) {
      EXPECT_EQ(tokenizer->encode_document(texts[index].get<std::string>()), variant["ids"][index].get<Ids>())
          << pre->second << " on " << texts[index];
    }
  }
  EXPECT_EQ(compared, pre_names.size());
}

TEST(TextMetadata, FollowsTheTypesAndRolesOfTokens) {
  TextMetadata metadata = metadata_of(file_named("llama3"), "llama-bpe");
  const auto id = [&](const char* text) {
    return static_cast<int32_t>(std::ranges::find(metadata.tokens, text) - metadata.tokens.begin());
  };
  metadata.add_bos = false;
  metadata.add_eos = true;
  metadata.eos_token = id("<|im_end|>");
  metadata.eot_token = 7;
  const auto tokenizer = make_tokenizer(metadata);
  EXPECT_EQ(tokenizer->encode_document(""), Ids{id("<|im_end|>")});
  EXPECT_EQ(end_tokens(metadata), (Ids{7, id("<|im_end|>"), id("<|endoftext|>")}));
  EXPECT_EQ(tokenizer->bytes_of(id("[PAD]")), "");

  const std::string text = "<|im_start|><think>";
  const TextSpan all = {0, text.size()};
  EXPECT_THAT(tokenizer->encode(text, {&all, 1}),
              AllOf(Not(Contains(id("<|im_start|>"))), Not(Contains(id("<think>")))));
  EXPECT_EQ(tokenizer->encode(text, {}), (Ids{id("<|im_start|>"), id("<think>")}));
  EXPECT_TRUE(tokenizer->is_special(id("<|im_start|>")));
  EXPECT_FALSE(tokenizer->is_special(id("<think>")));
}

TEST(TextMetadata, NamesWhatIsWrongOrNotSupported) {
  const std::pair<void (*)(TextMetadata&), const char*> changes[] = {
      {[](TextMetadata& text) { text.model = "llama"; }, "\"llama\""},
      {[](TextMetadata& text) { text.pre = "tekken"; }, "\"tekken\""},
      {[](TextMetadata& text) { text.tokens.clear(); }, "no tokens"},
      {[](TextMetadata& text) { text.merges.clear(); }, "no merges"},
      {[](TextMetadata& text) { text.types.pop_back(); }, "token types"},
      {[](TextMetadata& text) { text.types[3] = std::bit_cast<TokenType>(7); }, "type of token 3"},
      {[](TextMetadata& text) { text.tokens[5] = "\xF0"; }, "token 5 is not UTF-8"},
      {[](TextMetadata& text) { text.merges[0] = "a nowhere"; }, "nowhere"},
      {[](TextMetadata& text) { text.merges[0] = "a"; }, "two parts"},
      {[](TextMetadata& text) { text.bos_token = 4294967295; }, "bos_token is 4294967295"},
      {[](TextMetadata& text) { text.add_eos = true; }, "eos_token"},
  };
  for (const auto& [change, named] : changes) {
    TextMetadata metadata = metadata_of(file_named("llama3"), "llama-bpe");
    change(metadata);
    EXPECT_THAT(message_of<BadInput>([&] { make_tokenizer(metadata); }),
                AllOf(HasSubstr("model.gguf"), HasSubstr(named)));
  }
}

TEST(TextDecoder, HoldsBackACharacterUntilItIsWhole) {
  TextDecoder decoder;
  EXPECT_EQ(decoder.push("a\xF0"), "a");
  EXPECT_EQ(decoder.push("\x9F\x98"), "");
  EXPECT_EQ(decoder.push("\x80\xF0\x9F"), "\U0001F600");
  EXPECT_EQ(decoder.finish(), "\uFFFD");
  EXPECT_EQ(decoder.finish(), "");
}

TEST(TextDecoder, ReplacesIllFormedBytesAsPythonDoes) {
  for (const json& sample : recorded()["decodings"]) {
    TextDecoder decoder;
    std::string text;
    for (const int byte : sample["bytes"]) text += decoder.push(std::string(1, static_cast<char>(byte)));
    EXPECT_EQ(text + decoder.finish(), sample["text"].get<std::string>()) << sample["bytes"];
  }
}

}  // namespace
}  // namespace volley
