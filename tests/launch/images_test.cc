#include <gmock/gmock.h>

#include <csignal>

#include "base/base64.h"
#include "base/bytes.h"
#include "base/file.h"
#include "kernels/backend.h"
#include "tests/launch/seeing_model.h"
#include "tests/launch/server.h"

namespace volley {
namespace {

using nlohmann::json;
using testing::HasSubstr;

constexpr const char* kModel = "qwen4_exp_mtp";
constexpr const char* kChat = "/v1/chat/completions";

std::string picture(const std::string& name) { return read_file(kVisionData / name, kMiB); }
std::string data_url(const std::string& file) { return "data:image/png;base64," + encode_base64(file); }
json text_part(const std::string& text) { return {{"type", "text"}, {"text", text}}; }
json image_part(const std::string& url) { return {{"type", "image_url"}, {"image_url", {{"url", url}}}}; }
json user(const json& content) { return {{"role", "user"}, {"content", content}}; }

// Two have one image each, and the last has two.
json recorded_chats() { return json::parse(std::ifstream(kVisionData / kModel / "expected.json")); }
json recorded_chat() { return recorded_chats().back(); }

json parts_of(const json& chat) {
  json parts = json::array();
  size_t images = 0;
  for (const int32_t token : chat["prompt"]) {
    if (token == kImageStart) parts.push_back(image_part(data_url(picture(chat["images"][images++]))));
    if (token > 2 && token < kImageStart) parts.push_back(text_part(TinyModel::text_of(std::array{token})));
  }
  return parts;
}

class ServeImages : public Serve {
 protected:
  explicit ServeImages(const std::string& device = "cpu") : seer(kModel, device) {
    add_image_tokens(seer);
    add_vision_tower(kModel, seer.folder.path());
  }

  void serve(const Words& flags) {
    start_as(seer.command("serve", Words{"--port", "0", "--threads", "1", "--image-tokens", "64"} + flags));
  }
  Json post(const char* path, json body) const {
    body[path == std::string("/v1/responses") ? "max_output_tokens" : "max_tokens"] = 1;
    body["temperature"] = 0;
    return HttpExchange(port, path, body.dump()).json();
  }
  Json chat(const json& messages) const { return post(kChat, {{"messages", messages}, {"logprobs", true}}); }
  std::string refusal(const json& messages) const {
    HttpExchange exchange(port, kChat, json{{"messages", messages}, {"max_tokens", 1}}.dump());
    EXPECT_EQ(exchange.finish(), 400);
    return exchange.json()["error"]["message"];
  }
  int expect_recorded_answer(const json& recorded = recorded_chat()) const {
    Json answer = chat(json::array({user(parts_of(recorded))}));
    EXPECT_EQ(answer["usage"]["prompt_tokens"], recorded["prompt"].size()) << answer;
    EXPECT_NEAR(answer["choices"][0]["logprobs"]["content"][0]["logprob"], recorded["best_logprob"], 0.005);
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"];
  }

  TinyModel seer;
};

// The device, and the flag that asks for two ranks. On one GPU they share it.
class ServeImagesOnTwoRanks : public ServeImages,
                              public testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  ServeImagesOnTwoRanks() : ServeImages(std::get<0>(GetParam())) {}
  void SetUp() override {
    if (std::get<0>(GetParam()) == "cuda" && survey_gpus().gpus.empty()) GTEST_SKIP() << survey_gpus().why_none;
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, ServeImagesOnTwoRanks,
                         testing::Combine(testing::Values("cpu", "cuda"), testing::Values("tp", "pp")),
                         [](const auto& run) { return std::get<1>(run.param) + '_' + std::get<0>(run.param); });

TEST_P(ServeImagesOnTwoRanks, AnswersAsTransformersDoesColdAndCached) {
  serve({"--" + std::get<1>(GetParam()), "2", "--chunk", "19"});
  EXPECT_EQ(status()["ranks"].size(), 2);
  for (const json& recorded : recorded_chats()) {
    EXPECT_LT(expect_recorded_answer(recorded), 10);
    EXPECT_GT(expect_recorded_answer(recorded), recorded["prompt"].size() - 10);
  }
}

TEST_F(ServeImages, AnswersAsTransformersDoesColdCachedAndAfterARecovery) {
  serve({"--tp", "2", "--pp", "2", "--chunk", "16"});
  EXPECT_EQ(status()["images"], true);
  EXPECT_EQ(expect_recorded_answer(), 0);
  EXPECT_GT(expect_recorded_answer(), 70);

  const json endless{{"messages", json::array({user(parts_of(recorded_chat()))})},
                     {"max_tokens", 300},
                     {"temperature", 0},
                     {"ignore_eos", true},
                     {"stream", true}};
  const auto content_of = [](HttpExchange& stream) {
    std::string text;
    for (const Json& event : stream.events()) text += event.at("choices").at(0).at("delta").value("content", "");
    return text;
  };
  HttpExchange whole(port, kChat, endless.dump());
  const std::string undisturbed = content_of(whole);
  const pid_t victim = rank(1);
  HttpExchange interrupted(port, kChat, endless.dump());
  interrupted.wait_for("data:");
  kill(victim, SIGKILL);
  EXPECT_EQ(content_of(interrupted), undisturbed);
  wait_for_restarts(1);
  expect_recorded_answer();
}

TEST_F(ServeImages, TakesThemInToolResultsOfEveryApi) {
  serve({});
  const std::string url = data_url(picture("wide.png"));
  const json call{{"id", "a"}, {"type", "function"}, {"function", {{"name", "look"}, {"arguments", "{}"}}}};
  Json completion = chat({user("Go"),
                          {{"role", "assistant"}, {"tool_calls", json::array({call})}},
                          {{"role", "tool"}, {"tool_call_id", "a"}, {"content", {text_part("It"), image_part(url)}}}});
  const int tokens = completion["usage"]["prompt_tokens"];
  EXPECT_GT(tokens, 80);

  const json output{{{"type", "input_text"}, {"text", "It"}}, {{"type", "input_image"}, {"image_url", url}}};
  Json response =
      post("/v1/responses", {{"input",
                              {user("Go"),
                               {{"type", "function_call"}, {"call_id", "a"}, {"name", "look"}, {"arguments", "{}"}},
                               {{"type", "function_call_output"}, {"call_id", "a"}, {"output", output}}}}});
  EXPECT_EQ(response["usage"]["input_tokens"], tokens) << response;
  EXPECT_EQ(response["usage"]["input_tokens_details"]["cached_tokens"], tokens - 1);

  const json image{{"type", "image"}, {"source", {{"type", "base64"}, {"data", encode_base64(picture("wide.png"))}}}};
  const json use{{"type", "tool_use"}, {"id", "a"}, {"name", "look"}, {"input", json::object()}};
  const json result{{"type", "tool_result"}, {"tool_use_id", "a"}, {"content", {text_part("It"), image}}};
  Json message =
      post("/v1/messages",
           {{"messages",
             {user("Go"), {{"role", "assistant"}, {"content", json::array({use})}}, user(json::array({result}))}}});
  EXPECT_EQ(message["usage"]["cache_read_input_tokens"], tokens - 1) << message;
}

TEST_F(ServeImages, RefusesABadOneByItsPlace) {
  serve({});
  const auto with = [](const json& part) { return json{user({text_part("a"), part}), user("b")}; };
  const std::string file = picture("wide.png");
  EXPECT_THAT(refusal(with(image_part(data_url(file.substr(0, 3000))))),
              HasSubstr("messages[0].content[1]: the PNG is broken"));
  EXPECT_THAT(refusal(with(image_part("http://127.0.0.1:" + std::to_string(port)))), HasSubstr("No URL is fetched"));
  EXPECT_THAT(refusal(with(image_part(kVisionData / "wide.png"))), HasSubstr("no path is opened"));
  EXPECT_THAT(refusal(with({{"type", "video_url"}})), HasSubstr("video and files are not supported"));
  const json image = image_part(data_url(file));
  EXPECT_THAT(refusal({{{"role", "system"}, {"content", json::array({image})}}, user("b")}),
              HasSubstr("system message"));
  EXPECT_THAT(refusal(json::array({user(std::vector(257, image))})), HasSubstr("the limit is 256"));
  EXPECT_THAT(refusal(json::array({user(std::vector(30, image))})), HasSubstr("maximum context length"));
  // The pad's name in a message stays text.
  EXPECT_EQ(chat(json::array({user({text_part("<|image_pad|>"), image})}))["usage"]["prompt_tokens"], 3 + 13 + 2 + 40);
}

TEST_F(ServeImages, WithoutATowerLeavesOutAllButTheNewest) {
  serve({"--vision", "off"});
  EXPECT_EQ(status()["images"], false);
  const json shown = user({text_part("a"), image_part(data_url(picture("wide.png"))), text_part("b")});
  EXPECT_THAT(refusal(json::array({shown})),
              testing::AllOf(HasSubstr("messages[0].content[1]"), HasSubstr("--vision on")));
  Json noted = chat({shown, user("c")});
  EXPECT_EQ(noted["choices"], chat({user("a[An image was left out here.]b"), user("c")})["choices"]);
  EXPECT_EQ(noted["choices"].size(), 1);
}

TEST_F(ServeImages, RunTakesFilesAndPlanKeepsItsChoice) {
  const Words images{"--image", kVisionData / "wide.png", "--image", kVisionData / "tall.jpg"};
  const Words ask = Words{"hi", "--max-tokens", "12", "--temperature", "0"} + images;
  serve({});
  const json parts{image_part(data_url(picture("wide.png"))), image_part(data_url(picture("tall.jpg"))),
                   text_part("hi")};
  const json body{{"messages", json::array({user(parts)})}, {"max_tokens", 12}, {"temperature", 0}};
  Json served = HttpExchange(port, kChat, body.dump()).json();
  json ran = json_of(seer.command("run", ask + Words{"--pp", "2"}));
  EXPECT_EQ(ran["prompt_tokens"].get<int>(), served["usage"]["prompt_tokens"].get<int>());
  EXPECT_EQ(ran["text"].get<std::string>(), served["choices"][0]["message"]["content"].get<std::string>());

  const std::string plan = seer.folder.path() / "plan.json";
  EXPECT_EQ(json_of(seer.command("plan", {"--out", plan, "--image-tokens", "64"}))["image_tokens"], 64);
  EXPECT_EQ(json_of(seer.command("run", ask + Words{"--plan", plan}))["text"], ran["text"]);
  EXPECT_EQ(json_of(seer.command("plan", {"--out", plan, "--vision", "off"}))["image_tokens"], 0);
  EXPECT_THAT(run_to_end(seer.command("run", ask + Words{"--plan", plan})).err, HasSubstr("--vision on"));
  const Outcome blind = run_to_end(model.command("run", ask));
  EXPECT_EQ(blind.status, 2);
  EXPECT_THAT(blind.err, HasSubstr("this model has none"));
}

TEST_F(ServeImages, FindsTheProjectorBesideAGgufFile) {
  const TemporaryFolder folder;
  std::filesystem::copy(std::filesystem::path("tests/data/models") / kModel / "gguf/model.gguf", folder.path());
  const Words plan{volley_binary(), "plan", "--model", folder.path(), "--device", "cpu"};
  EXPECT_EQ(json_of(plan)["image_tokens"], 0);
  std::filesystem::copy(kVisionData / kModel / "mmproj-BF16.gguf", folder.path());
  EXPECT_EQ(json_of(plan)["image_tokens"], 2048);
  const Outcome other = run_to_end(plan + Words{"--mmproj", kVisionData / "qwen3_5_mtp/mmproj-BF16.gguf"});
  EXPECT_EQ(other.status, 2);
  EXPECT_THAT(other.err, HasSubstr("for a model of width 48"));
}

}  // namespace
}  // namespace volley
