// The limits of docs/limits.md, where the input that passes one is large or grows as it is read.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "base/bytes.h"
#include "model/config/config_section.h"
#include "tests/fuzz/targets.h"
#include "tests/runtime/chat/test_model.h"
#include "tests/support/errors.h"
#include "tests/support/temporary_folder.h"

namespace volley::fuzz {
namespace {

using testing::HasSubstr;

// While it lives, the process can grow by so much and no more.
class MemoryCap {
 public:
  explicit MemoryCap(size_t bytes) {
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    EXPECT_EQ(getrlimit(RLIMIT_AS, &before_), 0);
    if (VOLLEY_SANITIZED) return;  // a sanitizer pads each allocation, and holds on to freed ones
    const rlimit capped{pages * getpagesize() + bytes, before_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_AS, &capped), 0);
  }
  MemoryCap(const MemoryCap&) = delete;
  MemoryCap& operator=(const MemoryCap&) = delete;
  ~MemoryCap() { setrlimit(RLIMIT_AS, &before_); }

 private:
  rlimit before_{};
};

std::string refusal_of(const std::function<void()>& read) {
  const MemoryCap cap(kGiB);
  return message_of<BadInput>(read);
}

std::string refusal_of(std::string_view target, const std::string& input) {
  return refusal_of([&] { target_named(target).read(input); });
}

// `format` has one field, for the number.
std::string numbered(std::string_view format, int count) {
  std::string text;
  for (int number = 0; number < count; ++number) text += fmt::format(fmt::runtime(format), number);
  return text;
}

std::string nested_lists(size_t levels) { return std::string(levels, '[') + std::string(levels, ']'); }

TEST(Limits, OfPlanAndHeatFiles) {
  for (const char* target : {"plan", "heat"}) {
    EXPECT_THAT(refusal_of(target, nested_lists(8 * kMiB)), HasSubstr("deeper than the limit of 8"));
    EXPECT_THAT(refusal_of(target, "[" + repeated("{},", 5 * kMiB) + "0]"), HasSubstr("limit of 1000000 values"));
    // Brackets in a text are not nesting.
    EXPECT_THAT(refusal_of(target, R"({"a": "\"[[[[[[[[[["})"), HasSubstr("its format is not"));
  }
}

TEST(Limits, OfClusterAndDeviceFiles) {
  const std::pair<std::string, const char*> cases[] = {
      {"a = " + nested_lists(9), "nested too deeply"},
      {"a = " + nested_lists(500'000), "line 1"},
      {repeated("a.", 500'000) + "a = 1", "nested too deeply"},
      {numbered("key{} = 1\n", 60'000), "60000 keys; the limit is 128"},
      {repeated("[[host]]\n", 100'000), "100000 entries; the limit is 1024"},
      {repeated("[[host]]\n", 1000) + repeated("[[Host]]\n", 1000), "2000 entries; the limit is 1024"},
      {std::string(1'000'000, 'a') + " = 1", "a key has 1000000 bytes; the limit is 256"},
      {"a = '" + std::string(1'000'000, 'a') + "'", "a text has 1000000 bytes; the limit is 256"},
  };
  for (const auto& [text, named] : cases) {
    for (const char* target : {"cluster", "devices"}) EXPECT_THAT(refusal_of(target, text), HasSubstr(named));
  }
  EXPECT_THAT(refusal_of("cluster", numbered("[[host]]\nname = 'h{}'\ngpus = ['64xt4']\n", 1000)),
              HasSubstr("at most 1024 GPUs"));
}

TEST(Limits, OfAConfig) {
  const auto refusal = [](const std::string& text) {
    return refusal_of([&] { const ConfigSection config(text, "config.json"); });
  };
  EXPECT_THAT(refusal(nested_lists(8 * kMiB)), HasSubstr("config.json: it is nested deeper than the limit of 64"));
  EXPECT_THAT(refusal("[" + repeated("{},", 5 * kMiB) + "0]"), HasSubstr("limit of 1000000 values"));
}

TEST(Limits, OfTheJsonOfATokenizer) {
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path() / "tokenizer.json";
  const auto read = [&] { read_tokenizer(file); };
  folder.write("tokenizer.json", nested_lists(32 * kMiB));
  EXPECT_THAT(refusal_of(read), HasSubstr("tokenizer.json: it is nested deeper than the limit of 64"));
  folder.write("tokenizer.json", "[" + repeated(repeated("{},", kKiB), 20 * kKiB) + "0]");
  EXPECT_THAT(refusal_of(read), HasSubstr("limit of 5000000 values"));
  std::filesystem::resize_file(file, 2 * kGiB);
  EXPECT_THAT(refusal_of(read), HasSubstr("larger than the limit of 128"));
}

TEST(Limits, OfATokenizer) {
  const std::string split = R"("pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")";
  const std::string frame = R"("post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [)";
  const std::pair<std::string, const char*> cases[] = {
      {R"("added_tokens": [")" + std::string(513, 'a') + "\"]", "513 bytes; the limit is 512"},
      {R"("added_tokens": [)" + numbered("\"{:a<500}\",", 5000) + "\"\"]", "added tokens pass the limit of 2"},
      {split + std::string(20'000, 'a') + "\"}}", "20000 bytes is past the limit of 16384"},
      {R"("normalizer": {"type": "Sequence", "normalizers": [)" + repeated(R"({"type": "NFC"},)", 33) + "null]}",
       "more normalizers than the limit of 32"},
      {frame + repeated("0,", 30'000) + R"(0]}}, "single": [)" + repeated(R"({"SpecialToken": {"id": "s"}},)", 30'000) +
           R"({"Sequence": {}}]})",
       "more than the limit of 64 tokens"},
  };
  const std::string start = R"({"text": "a", "config": {}, "tokenizer": {"model": {"vocab": {"a": 0}, "merges": []},
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}, )";
  for (const auto& [members, named] : cases) {
    EXPECT_THAT(refusal_of("tokenizer", fmt::format("{}{}}}}}", start, members)),
                testing::AllOf(HasSubstr("tokenizer.json"), HasSubstr(named)));
  }
}

TEST(Limits, OfASafetensorsHeader) {
  EXPECT_THAT(refusal_of("safetensors", R"({"__metadata__": )" + nested_lists(32 * kMiB) + "}"),
              HasSubstr("more than 32 levels"));
  EXPECT_THAT(refusal_of("safetensors", R"({"w": {"shape": [)" + repeated("1,", 8 * kMiB) + "1]}}"),
              HasSubstr("at most 8 whole numbers"));
  EXPECT_THAT(refusal_of("safetensors", R"({"weight_map": {)" + numbered(R"("{}": "a",)", 1'000'000) + R"("w": "a"}})"),
              HasSubstr("limit of 1000000 tensors"));
}

TEST(Limits, OfAGgufHeader) {
  const auto header = [](std::initializer_list<uint64_t> numbers) {
    return std::string("GGUF\3\0\0\0", 8).append(reinterpret_cast<const char*>(numbers.begin()), 8 * numbers.size());
  };
  constexpr uint64_t kHuge = uint64_t{1} << 33;
  EXPECT_THAT(refusal_of("gguf", header({kHuge, 0})), HasSubstr("at most 1048576"));
  EXPECT_THAT(refusal_of("gguf", header({0, kHuge})), HasSubstr("at most 65536"));
  EXPECT_THAT(refusal_of("gguf", header({0, 1, kHuge})), HasSubstr("at most 512"));
}

TEST(Limits, OfARequest) {
  const std::string tool = R"({"type": "function", "function": {"name": "f"}})";
  const std::pair<std::string, const char*> cases[] = {
      {R"({"a": )" + nested_lists(8 * kMiB) + "}", "nesting is past the limit of 128"},
      {R"({"tools": [)" + repeated(tool + ",", 1024) + tool + "]}", "1025 tools are past the limit of 1024"},
      {R"({"stop": [)" + repeated(R"("a",)", 64) + R"("a"]})", "65 stop strings are past the limit of 64"},
      {R"({"stop": ")" + std::string(1025, 'a') + "\"}", "limit of 1024 bytes"},
      {R"({"chat_template_kwargs": {)" + numbered(R"("{}": 0,)", 64) + R"("a": 0}})", "at most 64 members"},
  };
  for (const auto& [request, named] : cases) EXPECT_THAT(refusal_of("request", request), HasSubstr(named));
}

TEST(Limits, OfAPatternInASchema) {
  const std::pair<std::string, const char*> cases[] = {
      {std::string(100'000, '(') + std::string(100'000, ')'), "nest deeper than 64"},
      {"^(((a{1000}){1000}){1000})$", "more than 30000 states"},
  };
  for (const auto& [pattern, named] : cases) {
    EXPECT_THAT(refusal_of("schema", R"({"type": "string", "pattern": ")" + pattern + "\"}"), HasSubstr(named));
  }
}

// Each keeps all that it makes.
TEST(Limits, OfATemplateThatHoardsMemory) {
  const std::string often = "{% for i in range(100000) %}{% for j in range(1000) %}";
  const std::pair<const char*, const char*> cases[] = {
      {"namespace(kept=text ~ 'a')", "handles more text than the limit"},
      {"namespace(kept=range(100000))", "limit of 10000000 steps"},
      {"namespace(kept=text | list)", "limit of 10000000 steps"},
  };
  for (const auto& [value, named] : cases) {
    const std::string source =
        "{% set text = 'a' * 1000 * 1000 %}" + often + "{% set x = " + value + " %}{% endfor %}{% endfor %}";
    const MemoryCap cap(2 * kGiB);
    EXPECT_THAT(message_of<BadInput>([&] { target_named("template").read(source); }), HasSubstr(named));
  }
}

}  // namespace
}  // namespace volley::fuzz
