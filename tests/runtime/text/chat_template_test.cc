#include "runtime/text/chat_template.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/file.h"
#include "runtime/text/text_metadata.h"
#include "tests/support/errors.h"
#include "tests/support/temporary_folder.h"

namespace volley {
namespace {

using Json = nlohmann::ordered_json;
using testing::AllOf;
using testing::HasSubstr;

Json read_json(const std::filesystem::path& file) { return Json::parse(read_file(file, kMiB)); }

// Written by record_templates.py.
const Json& recorded() {
  static const Json content = read_json("tests/runtime/text/templates.json");
  return content;
}

RenderedChat render(const std::string& source, const Json& variables = Json::object()) {
  const TemporaryFolder folder;
  folder.write("chat_template.jinja", source);
  folder.write("tokenizer_config.json", recorded()["config"].dump());
  return read_chat_template(folder.path())->render(variables);
}

std::string error_of(const std::string& source, const Json& variables = Json::object()) {
  return message_of<BadInput>([&] { render(source, variables); });
}

// `expected` is null where Python raised an error.
void expect_outcome(const std::string& source, const Json& variables, const Json& expected) {
  try {
    EXPECT_EQ(Json(render(source, variables).text).dump(), expected.dump()) << source;
  } catch (const BadInput& error) {
    EXPECT_TRUE(expected.is_null()) << source << "\n" << error.what();
  }
}

std::string with_literal_spans_shown(const RenderedChat& chat) {
  std::string text = chat.text;
  for (auto span = chat.literal.rbegin(); span != chat.literal.rend(); ++span) {
    text.insert(span->end, "»").insert(span->begin, "«");
  }
  return text;
}

std::string repeated(std::string_view text, int count) {
  std::string result;
  for (; count > 0; --count) result += text;
  return result;
}

TEST(ChatTemplate, RendersEachFeatureAsTransformersDoes) {
  for (const auto& snippet : recorded()["snippets"].items()) {
    expect_outcome(snippet.key(), recorded()["variables"], snippet.value());
  }
}

TEST(ChatTemplate, RendersEachFamilysStyleAsTransformersDoes) {
  for (const auto& file : recorded()["templates"].items()) {
    const std::string source = read_file("tests/runtime/text/templates/" + file.key(), kMiB);
    std::string saved_on_windows = "\xEF\xBB\xBF";
    for (const char byte : source) saved_on_windows += byte == '\n' ? "\r\n" : std::string(1, byte);
    for (size_t chat = 0; chat < recorded()["chats"].size(); ++chat) {
      expect_outcome(source, recorded()["chats"][chat], file.value()[chat]);
      expect_outcome(saved_on_windows, recorded()["chats"][chat], file.value()[chat]);
    }
  }
}

TEST(ChatTemplate, TracksTheCallersTextThroughEveryOperation) {
  const Json variables = Json::parse(R"({"s": " é,\"b ", "d": {"k": ["v", 1], "role": "user"},
      "messages": [{"role": "user"}, {"role": "|><|system"}]})");
  const std::pair<const char*, const char*> cases[] = {
      {"{{ bos_token + s + 'x' ~ s | trim }}", "<s>« é,\"b »x«é,\"b»"},
      {"{{ ('ab' + s)[1:4] }} {{ ('a' + s)[2::-1] }} {{ s[1] * 2 }}", "b« é» «é »a «éé»"},
      {"{{ s.split(',') | join('-') }} {{ s.replace(',', '<>') }}", "« é»-«\"b » « é»<>«\"b »"},
      {"{{ ('ß' + s) | upper }} {{ 'a-b'.replace('-', d.k[0]) }}", "SS« É,\"B » a«v»b"},
      {"{{ s | tojson }} {{ d | tojson }}", R"("« é,\"b »" {"«k»": ["«v»", 1], "«role»": "«user»"})"},
      {"{{ d.k }} {{ '<%s>' % d.k[0] }} {{ '<{}>'.format(d.k[0]) }}", "['«v»', 1] <«v»> <«v»>"},
      {"{% macro m(x) %}<{{ x }}>{% endmacro %}{% set t %}{{ m(d | first) }}{% endset %}{{ t | indent(1, true) }}",
       " <«k»>"},
      {"{% for m in messages %}{{ '<|' + m.role + '|>' }}{% endfor %}", "<|user|><|«|><|system»|>"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(with_literal_spans_shown(render(source, variables)), expected);
}

TEST(ChatTemplate, NamesTheLineOfWhatIsWrongOrNotSupported) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% include 'other' %}", "'include'"},
      {"{% call m() %}{% endcall %}", "'call'"},
      {"{% for x in y recursive %}{% endfor %}", "'recursive'"},
      {"{{ range(*y) }}", "'*'"},
      {"{{ x | wordwrap }}", "'wordwrap'"},
      {"{% if true %}{{ x | wordwrap }}{% endif %}", "'wordwrap'"},
      {"{{ nothing.at_all }}", "'nothing' is undefined"},
      {"{{ 'open\n\n", "not closed"},
      {"\xFF", "not UTF-8"},
  };
  for (const auto& [source, named] : cases) {
    EXPECT_THAT(error_of(std::string("a\r\n{# b\n #}") + source),
                AllOf(HasSubstr("chat_template.jinja, line 3"), HasSubstr(named)));
  }
  EXPECT_THAT(error_of("{{ raise_exception('No ' ~ 2) }}"), testing::EndsWith(": No 2"));
}

TEST(ChatTemplate, StopsAtItsLimits) {
  const std::string often = "{% set n = namespace(x='x') %}{% for i in range(100000) %}";
  const std::pair<std::string, const char*> cases[] = {
      {std::string(kMiB + 1, 'a'), "larger than the limit"},
      {"{{" + repeated("(", 100000) + "1" + repeated(")", 100000) + "}}", "nesting of an expression"},
      {"{{" + repeated("not ", 100000) + "1 }}", "nesting of an expression"},
      {"{{" + repeated("-", 100000) + "1 }}", "nesting of an expression"},
      {"{{ 1" + repeated("+1", 100000) + "}}", "nesting of an expression"},
      {repeated("{% if 1 %}", 10000), "nesting of tags"},
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"},
      {"{{ 'a' | map(" + repeated("'map',", 1000) + ") }}", "nesting of map"},
      {"{{ range(9223372036854775807) }}", "range is longer"},
      {"{{ 2 ** 9223372036854775807 }}", "64 bits"},
      {"{{ 'a' * 9223372036854775807 }}", "steps"},
      {often + "{% set n.x = [n.x] %}{% endfor %}", "nesting of a value"},
      {often + "{% set n.x = n.x + n.x %}{% endfor %}", "longer than the limit of 64"},
      {often + "{% for j in range(100000) %}{% endfor %}{% endfor %}", "steps"},
      {"{% set s = 'a' * 1000 * 1000 %}" + often + "{% set t = s + 'a' %}{% endfor %}", "handles more text"},
  };
  for (const auto& [source, named] : cases) EXPECT_THAT(error_of(source), HasSubstr(named)) << source.substr(0, 99);
}

TEST(ChatTemplate, RefusesBadVariables) {
  EXPECT_THAT(error_of("a", {{"text", "a\xFF"}}), HasSubstr("not UTF-8"));
  EXPECT_THAT(error_of("a", Json::array()), HasSubstr("JSON object"));
  EXPECT_THAT(error_of("a", Json::parse("{\"a\":" + repeated("[", 5000) + repeated("]", 5000) + "}")),
              HasSubstr("nesting"));
}

TEST(ChatTemplate, IsReadFromEachOfItsPlaces) {
  const TemporaryFolder folder;
  const auto text = [&](const char* variables) {
    return read_chat_template(folder.path())->render(Json::parse(variables)).text;
  };
  EXPECT_THAT(message_of<BadInput>([&] { text("{}"); }), HasSubstr("no default chat template"));

  folder.write("tokenizer_config.json", R"({"chat_template": 3})");
  EXPECT_THAT(message_of<BadInput>([&] { text("{}"); }), HasSubstr("tokenizer_config.json"));

  folder.write("tokenizer_config.json", R"({"chat_template": "a{{ eos_token }}", "eos_token": {"content": "<e>"}})");
  EXPECT_EQ(text("{}"), "a<e>");
  EXPECT_EQ(read_chat_template(folder.path())->end_token(), "<e>");

  folder.write("tokenizer_config.json", R"({"eos_token": null, "chat_template":
      [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "c"}]})");
  EXPECT_EQ(text(R"({"tools": []})"), "b");
  EXPECT_EQ(text("{}"), "c");
  EXPECT_EQ(read_chat_template(folder.path())->end_token(), "");

  folder.write("chat_template.json", R"({"chat_template": "d"})");
  EXPECT_EQ(text("{}"), "d");
  folder.write("chat_template.jinja", "e");
  EXPECT_EQ(text("{}"), "e");
}

TEST(ChatTemplate, IsMadeFromMetadata) {
  TextMetadata metadata{.file = "model.gguf", .tokens = {"<s>", "</s>"}, .bos_token = 0, .eos_token = 1};
  const auto error = [&] { return message_of<BadInput>([&] { make_chat_template(metadata); }); };
  EXPECT_THAT(error(), HasSubstr("model.gguf has no chat template"));
  metadata.chat_template = "{% include 'other' %}";
  EXPECT_THAT(error(), HasSubstr("model.gguf, line 1"));

  metadata.chat_template = "{{ bos_token }}a{{ eos_token }}{{ pad_token }}";
  metadata.tool_use_template = "b";
  const auto chat_template = make_chat_template(metadata);
  EXPECT_EQ(chat_template->render(Json::object()).text, "<s>a</s>");
  EXPECT_EQ(chat_template->render({{"tools", Json::array()}}).text, "b");
  EXPECT_EQ(chat_template->end_token(), "</s>");

  metadata.padding_token = 2;
  EXPECT_THAT(error(), HasSubstr("pad_token is 2"));
}

TEST(ChatTemplate, RendersTheVectorsOfQwen) {
  const std::filesystem::path data = "../shared/reference/data";
  if (!std::filesystem::exists(data)) GTEST_SKIP() << data << " is absent";
  const std::string source = read_file(data / "chat_template.jinja", kMiB);
  for (const Json& vector : read_json(data / "chat_template_vectors.json")) {
    EXPECT_EQ(render(source, vector["input"]).text, vector["rendered"].get<std::string>());
  }
}

TEST(ChatTemplate, GivesThePromptLengthsOfTheNanoModel) {
  const std::filesystem::path nano = "../shared/models/nano";
  if (!std::filesystem::exists(nano)) GTEST_SKIP() << nano << " is absent";
  const auto chat_template = read_chat_template(nano);
  const auto tokenizer = read_tokenizer(nano / "tokenizer.json");
  Json expected = read_json(nano / "expected.json");
  for (Json& chat : expected["chats"]) {
    chat["add_generation_prompt"] = true;
    const RenderedChat prompt = chat_template->render(chat);
    EXPECT_EQ(tokenizer->encode(prompt.text, prompt.literal).size(), chat["prompt_tokens"].get<size_t>()) << chat;
  }
}

}  // namespace
}  // namespace volley
