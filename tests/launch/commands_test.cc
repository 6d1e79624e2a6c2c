#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/file.h"
#include "kernels/backend.h"
#include "tests/launch/tiny_model.h"

namespace volley {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using Tokens = std::vector<int32_t>;

double drift(const json& scores, const TinyModel& model) {
  double sum = 0;
  for (size_t i = 0; i < model.logprobs.size(); ++i) {
    sum += std::abs(scores.at("logprobs").at(i).get<double>() - model.logprobs[i]);
  }
  return sum / static_cast<double>(model.logprobs.size());
}

void expect_refusal(const Words& command, const std::string& message, int status = 2) {
  const Outcome outcome = run_to_end(command);
  EXPECT_EQ(outcome.status, status) << message;
  EXPECT_EQ(outcome.out, "") << message;
  EXPECT_THAT(outcome.err, HasSubstr(message));
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
}

// On one GPU, the ranks share it over NCCL.
class Commands : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && survey_gpus().gpus.empty()) GTEST_SKIP() << survey_gpus().why_none;
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, Commands, testing::Values("cpu", "cuda"), [](const auto& run) { return run.param; });

TEST_P(Commands, ScoreAgreesWithTransformersOnEveryGrid) {
  const TinyModel model("qwen4_exp_awq", GetParam());
  for (const Words& flags : {Words{}, {"--tp", "4"}, {"--pp", "3", "--chunk", "1"}, {"--tp", "2", "--pp", "2"}}) {
    const json scores = json_of(model.score(flags));
    EXPECT_EQ(scores.at("tokens").get<Tokens>(), model.tokens);
    EXPECT_LE(drift(scores, model), 0.005) << testing::PrintToString(flags);
  }
}

TEST_P(Commands, ScoreAgreesWithTransformersForEveryFamilyOnSeveralRanks) {
  for (const char* name : {"qwen4_moe", "qwen4", "qwen3_next", "qwen2", "granitemoe"}) {
    const TinyModel model(name, GetParam());
    for (const Words& flags : {Words{"--tp", "2", "--chunk", "37"}, {"--pp", "2", "--chunk", "5"}}) {
      EXPECT_LE(drift(json_of(model.score(flags)), model), 0.005) << name << testing::PrintToString(flags);
    }
  }
}

// The first chunk shares its rows and runs in halves. The rest of the text has too few rows, and takes short sums.
TEST_P(Commands, ScoreAgreesWithTransformersHoweverTensorRanksSum) {
  const TinyModel model("qwen4_exp", GetParam());
  const std::string chunk = std::to_string(model.tokens.size() - 8);
  for (const char* way : {"nccl", "peer", "host"}) {
    for (const Words& grid : {Words{"--tp", "2"}, {"--tp", "4"}, {"--tp", "2", "--pp", "2"}}) {
      const Words flags = grid + Words{"--allreduce", way, "--overlap", "on", "--chunk", chunk};
      EXPECT_LE(drift(json_of(model.score(flags)), model), 0.005) << testing::PrintToString(flags);
    }
    if (GetParam() == "cpu") break;
  }
  expect_refusal(model.score({"--overlap", "on", "--expert-slots", "8"}), "--overlap on needs every expert resident");
}

TEST_P(Commands, RunStreamsTheLikeliestTokensFromThePlannedMemory) {
  const TinyModel model("qwen4_exp", GetParam());
  const std::string prompt = TinyModel::text_of(std::span(model.tokens).first(20));
  const Words command = model.command("run", {"--raw", "--max-tokens", "6", "--tp", "2", "--pp", "2", "--", prompt});
  const json answer = json_of(command);
  const auto tokens = answer.at("tokens").get<Tokens>();
  ASSERT_EQ(tokens.size(), 6);
  EXPECT_EQ(tokens[0], model.argmax[19]);
  EXPECT_EQ(answer.at("text"), TinyModel::text_of(tokens));
  EXPECT_EQ(answer.at("finish_reason"), "max_tokens");
  EXPECT_EQ(answer.at("ranks").size(), 4);
  for (const json& rank : answer.at("ranks")) EXPECT_EQ(rank.at("allocated_bytes"), rank.at("planned_bytes"));
  EXPECT_EQ(run_to_end(command).out, TinyModel::text_of(tokens) + '\n');
}

// Two families stand in for two settings, so that transformers can give both sides.
TEST_P(Commands, ReferenceGivesTheDivergenceThatTorchComputes) {
  const json want = json::parse(std::ifstream("tests/launch/divergence.json")).at("models");
  const TinyModel first("qwen3", GetParam());
  const TinyModel second("qwen3_5", GetParam());
  const std::string file = first.folder.path() / "reference";
  second.folder.write("text", TinyModel::text_of(first.tokens));
  const json saved = json_of(first.score({"--save-reference", file}));
  EXPECT_EQ(json_of(first.score({"--reference", file})).at("kl").at("p99"), 0);
  for (const Words& flags : {Words{"--chunk", "1"}, {"--chunk", "37", "--tp", "2", "--pp", "2"}}) {
    const json got = json_of(second.score(flags + Words{"--reference", file}));
    EXPECT_EQ(got.at("reference_perplexity"), saved.at("perplexity"));
    for (const char* figure : {"mean", "median", "p99"}) {
      EXPECT_NEAR(got.at("kl").at(figure).get<double>() / want.at(figure).get<double>(), 1, 0.005) << figure;
    }
    EXPECT_NEAR(got.at("argmax_same"), want.at("argmax_same"), 0.011);
    EXPECT_NEAR(got.at("top10_overlap"), want.at("top10_overlap"), 0.005);
  }
}

TEST_P(Commands, SelfTestCoversEachSettingOnEveryStageAndChangesNoScore) {
  const TinyModel model("qwen4_exp", GetParam());
  const Words flags{"--hc", "int8", "--pp", "2"};
  const json tested = json_of(model.score(flags + Words{"--selftest"}));
  // Down and up, before both blocks of four layers.
  EXPECT_EQ(tested.at("selftest").at("quantized"), 2 * 2 * 4);
  EXPECT_EQ(tested.at("selftest").at("experts"), 4);
  EXPECT_EQ(tested.at("logprobs"), json_of(model.score(flags)).at("logprobs"));
  EXPECT_GT(json_of(model.score({"--trunk", "int8", "--selftest"})).at("selftest").at("quantized"), 40);
}

TEST_P(Commands, BenchNeedsOnlyAConfig) {
  const json result =
      json_of({volley_binary(), "bench", "--synthetic", "--model", "tests/data/models/qwen4_exp_awq/config.json",
               "--device", GetParam(), "--context", "128", "--runs", "1"});
  for (const char* figure :
       {"decode_tokens_per_second", "prefill_tokens_per_second", "floor_share", "distinct_experts_64"}) {
    EXPECT_GT(result.at(figure), 0) << figure;
  }
}

TEST_P(Commands, BenchSamplesAsItIsTold) {
  const Words bench = Words{volley_binary(), "bench", "--synthetic", "--device", GetParam()} +
                      Words{"--model", "tests/data/models/qwen4_exp_mtp/config.json"};
  const auto accepted = [&](const Words& flags) {
    return json_of(bench + Words{"--context", "80", "--runs", "2", "--draft", "2"} + flags).at("draft").at("accepted");
  };
  // Drafts are drawn with the model's noise, so they are right where that outweighs the logits.
  EXPECT_GT(accepted({"--temperature", "100", "--top-k", "0", "--top-p", "1"}), 60);
  EXPECT_LT(accepted({"--temperature", "0", "--presence-penalty", "1", "--top-logprobs", "5"}), 30);
  expect_refusal(bench + Words{"--top-p", "2"}, "top-p is 2");
  expect_refusal(bench + Words{"--top-logprobs", "21"}, "--top-logprobs");
  expect_refusal(bench + Words{"--calibrate", "unwritten.toml", "--min-p", "0.1"}, "leave out --min-p");
}

TEST_P(Commands, BenchTimesARoundOfDrafts) {
  const Words bench{volley_binary(),
                    "bench",
                    "--synthetic",
                    "--model",
                    "tests/data/models/qwen4_exp_mtp/config.json",
                    "--device",
                    GetParam(),
                    "--context",
                    "80",
                    "--runs",
                    "1"};
  const json plain = json_of(bench);
  const json drafting = json_of(bench + Words{"--draft", "4"});
  EXPECT_EQ(plain.at("draft").at("proposed"), 0);
  EXPECT_GT(drafting.at("draft").at("proposed"), 200);
  EXPECT_GT(drafting.at("round_milliseconds"), 0);
  EXPECT_NEAR(drafting.at("floor_share").get<double>() * drafting.at("round_milliseconds").get<double>() /
                  drafting.at("floor_milliseconds").get<double>(),
              1, 1e-9);
  const json batch = json_of(bench + Words{"--sequences", "3"});
  EXPECT_NEAR(batch.at("floor_tokens_per_second").get<double>() * batch.at("floor_milliseconds").get<double>(), 3000,
              1e-6);
  EXPECT_GT(drafting.at("distinct_experts_step"), plain.at("distinct_experts_step"));
}

TEST_P(Commands, RunDraftsByDefaultAndGivesTheSameAnswer) {
  const TinyModel model("qwen4_exp_mtp", GetParam());
  const auto answer = [&](const Words& more) {
    return json_of(model.command("run", Words{"--raw", "--max-tokens", "12", "Hello"} + more));
  };
  const json plain = answer({"--draft", "0"});
  const json drafted = answer({});
  EXPECT_EQ(plain.at("draft").at("proposed"), 0);
  EXPECT_GT(drafted.at("draft").at("proposed"), 0);
  EXPECT_EQ(drafted.at("tokens"), plain.at("tokens"));
}

TEST_P(Commands, EveryStageFillsItsOwnCache) {
  const TinyModel model("qwen4_exp_awq", GetParam());
  const json answer = json_of(model.command("run", {"--raw", "--max-tokens", "40", "Hello", "--pp", "2", "--cold"}));
  ASSERT_EQ(answer.at("ranks").size(), 2);
  for (const json& rank : answer.at("ranks")) {
    EXPECT_GT(rank.at("expert_uploads"), 0);
    EXPECT_GT(rank.at("expert_hits"), 0);
  }
}

TEST(Trace, ShowsTheChunksOfAPromptOnTwoStagesAtOnce) {
  const TemporaryFolder folder;
  const std::string file = folder.path() / "trace.json";
  const Words bench{volley_binary(), "bench",   "--synthetic", "--model", "tests/data/models/qwen4_exp_awq/config.json",
                    "--device",      "cpu",     "--pp",        "2",       "--context",
                    "512",           "--chunk", "64",          "--runs",  "3",
                    "--trace"};
  json_of(bench + Words{file});
  std::array<std::vector<json>, 2> stages;
  const json trace = json::parse(read_file(file, kMiB));
  for (const json& event : trace.at("traceEvents")) {
    if (event.at("ph") == "X") stages.at(event.at("tid")).push_back(event);
  }
  ASSERT_EQ(stages[0].size(), stages[1].size());
  const auto begin = [](const json& event) { return event.at("ts").get<double>(); };
  const auto end = [&](const json& event) { return begin(event) + event.at("dur").get<double>(); };
  int ahead = 0;
  for (size_t step = 1; step < stages[0].size(); ++step) {
    EXPECT_LE(end(stages[0][step]), begin(stages[1][step])) << "step " << step << " visits the stages in turn";
    const bool early = begin(stages[0][step]) < end(stages[1][step - 1]);
    if (stages[0][step].at("args").at("rows") == 1) {
      EXPECT_FALSE(early) << "a decode needs the token before it";
    }
    ahead += early ? 1 : 0;
  }
  EXPECT_GT(ahead, 0);
  expect_refusal(bench + Words{folder.path() / "missing/trace.json"}, "missing/trace.json");
}

TEST(Run, PromptsReachTheRanksAsTyped) {
  const TinyModel model("qwen3");
  for (const std::string prompt : {"--np 7 : 'a' \"$b\"\n\\ Ж", ":"}) {
    const json answer = json_of(model.command("run", {"--raw", "--max-tokens", "1", "--pp", "2", "--", prompt}));
    const auto characters = std::ranges::count_if(prompt, [](char byte) { return (byte & 0xC0) != 0x80; });
    EXPECT_EQ(answer.at("prompt_tokens"), characters) << prompt;
  }
}

TEST(Run, AppliesTheTemplateAndKeepsControlTokensOutOfMessages) {
  const TinyModel model("qwen3");
  const auto length = [&](const Words& more) {
    return json_of(model.command("run", Words{"--max-tokens", "1"} + more)).at("prompt_tokens").get<int>();
  };
  EXPECT_EQ(length({"hi"}), 3 + 2);
  EXPECT_EQ(length({"hi", "--no-think"}), 3 + 2 + 2);
  EXPECT_EQ(length({"hi", "--system", "abc"}), 3 + 2 + 5);
  EXPECT_EQ(length({"<|end|>"}), 3 + 7);
  EXPECT_EQ(length({"<|end|>", "--raw"}), 1);
}

TEST(Run, SamplesAsTheCheckpointSaysAndASeedReplaysIt) {
  const TinyModel model("qwen3");
  const auto tokens = [&](const Words& more) {
    return json_of(model.command("run", Words{"hi", "--max-tokens", "12"} + more)).at("tokens");
  };
  const json greedy = tokens({});
  model.folder.write("generation_config.json", R"({"do_sample": true, "temperature": 2})");
  const json sampled = tokens({"--seed", "10"});
  EXPECT_NE(sampled, greedy);
  EXPECT_NE(tokens({"--seed", "8"}), sampled);
  EXPECT_EQ(tokens({"--seed", "010", "--pp", "2"}), sampled);
  EXPECT_EQ(tokens({"--temperature", "0"}), greedy);
  model.folder.write("generation_config.json", json{{"eos_token_id", {greedy.at(0)}}}.dump());
  EXPECT_EQ(tokens({}), json::array());
}

TEST(Run, AChatRemembersItsTurns) {
  const TinyModel model("qwen3");
  const auto continuation = [&](const std::string& prompt) {
    return json_of(model.command("run", {prompt, "--raw", "--max-tokens", "4"})).at("text").get<std::string>();
  };
  const std::string opening = "<|user|>one<|end|><|assistant|>";
  const std::string first = continuation(opening);
  const std::string second = continuation(opening + first + "<|end|><|user|>two<|end|><|assistant|>");
  for (const char* stages : {"1", "2"}) {
    const Outcome chat = run_to_end(model.command("run", {"--max-tokens", "4", "--pp", stages}), "one\r\n\ntwo");
    EXPECT_EQ(chat.status, 0) << chat.err;
    EXPECT_EQ(chat.out, fmt::format("{}\n{}\n", first, second));
    EXPECT_THAT(chat.err, HasSubstr("(9 reused)"));
  }
}

TEST(Run, SaysThatItDoesNotReadInputBesideAPrompt) {
  const TinyModel model("qwen3");
  const auto log_with = [&](const std::string& file) {
    return run_to_end(Words{"/bin/sh", "-c", R"(exec "$@" < "$0")", file} +
                      model.command("run", {"hi", "--max-tokens", "1"}))
        .err;
  };
  EXPECT_THAT(log_with(model.folder.write("input", "text")), HasSubstr("standard input is not read"));
  EXPECT_THAT(log_with("/dev/null"), testing::Not(HasSubstr("standard input")));
}

TEST(Run, AChatRefusesAnEndlessLine) {
  const TinyModel model("qwen3");
  const Outcome chat = run_to_end(Words{"/bin/sh", "-c", R"(exec "$@" < /dev/zero)", "sh"} + model.command("run", {}));
  EXPECT_EQ(chat.status, 2);
  EXPECT_THAT(chat.err, HasSubstr("a line is longer than the limit of 16.00 MiB"));
}

TEST(Usage, EveryFileInAnotherEncodingIsNamed) {
  const TinyModel model("qwen3");
  const std::string wide = model.folder.write("wide", {"\xFF\xFE{\0}\0", 6});
  for (const Words& flags : {Words{"plan", "--cluster"},
                             {"plan", "--gpus", "t4", "--device-file"},
                             {"plan", "--gpus", "t4", "--experts", "q2_0", "--heat"},
                             {"plan", "--gpus", "t4", "--model"},
                             {"score", "--text"},
                             {"run", "hi", "--plan"},
                             {"status", "--api-key-file"}}) {
    expect_refusal(Words{volley_binary()} + flags + Words{wide}, wide + ", line 1: the byte 0xFF is not UTF-8");
  }
}

TEST(Score, ReadsATextAsWindowsSavesItAndFromAPipe) {
  const TinyModel model("qwen3");
  const Words command = model.command("score", {"--text", "/dev/stdin", "--json", "--pp", "2"});
  const Outcome plain = run_to_end(command, "ab\ncd\n");
  EXPECT_EQ(json::parse(plain.out).at("tokens").size(), 6);
  EXPECT_EQ(run_to_end(command, "\uFEFFab\r\ncd\r\n").out, plain.out);
}

TEST(Score, RefusesAReferenceThatDoesNotBelong) {
  const TinyModel model("qwen3");
  const std::string file = model.folder.path() / "reference";
  json_of(model.score({"--save-reference", file}));
  const std::string saved = read_file(file, kMiB);
  const auto expect_for = [&](const std::string& content, const std::string& message) {
    expect_refusal(model.score({"--reference", model.folder.write("reference", content)}), file + message);
  };
  const auto changed = [&](size_t offset, const std::string& bytes) {
    return std::string(saved).replace(offset, bytes.size(), bytes);
  };
  expect_for("", " is not a file that --save-reference wrote");
  expect_for(changed(8, "\x02"), " has version 2");
  expect_for(changed(12, "\x05"), " is of a model with 5 tokens");
  expect_for(changed(20, "\x05"), " is of another text or tokenizer: it has 5 tokens");
  expect_for(changed(24 + 4 * 3 + 1, "\x01"), " is of another text or tokenizer: its token 3");
  expect_for(saved.substr(0, saved.size() - 1), " is damaged: it should have");
  expect_for(changed(saved.size() - 4, std::string(4, '\0')), " is damaged: position 99");
  expect_for(changed(24 + 4 * 201 + 2, "\x01"), " is damaged: position 0");
  expect_refusal(model.score({"--save-reference", file + "/below"}), "cannot write " + file);
  expect_refusal(model.score({"--save-reference", model.folder.path() / "text"}), "would replace the text");
}

TEST(Usage, ARefusalIsOneLineAndHasItsStatus) {
  const TinyModel model("qwen3");
  expect_refusal({volley_binary()}, "name a command");
  expect_refusal(model.command("run", {"what", "is", "this"}), "A prompt goes in quotes");
  expect_refusal(model.command("run", {"--json"}), "--json needs a prompt");
  expect_refusal(model.command("run", {"hi", "--trunk", "int4"}), "--trunk must be native|int8, but is 'int4'");
  expect_refusal(model.command("run", {"hi", "--tp", "3"}), "Valid degrees: 1, 2, 4");
  expect_refusal(model.command("run", {"hi", "--top-p", "2"}), "top-p is 2");
  expect_refusal(model.command("run", {"hi", "--context", "5"}), "needs a context of 6 tokens");
  expect_refusal(model.command("run", {"a\xFF"}), "not UTF-8");
  expect_refusal(model.command("run", {"hi", "--pp", "2", "--device-memory", "1GiB,1KiB"}), "rank 1", 3);
  expect_refusal(model.command("score", {"--text", "missing.txt"}), "cannot read missing.txt");
  expect_refusal(model.command("score", {"--text", "/dev/null"}), "at least 2 tokens");
  expect_refusal({volley_binary(), "run", "hi", "--device", "cpu", "--model", "./missing"}, "there is no such folder");
}

TEST(Usage, ASlipIsNamedWithWhatWasMeant) {
  const auto expect_for = [](const Words& arguments, const std::string& message) {
    expect_refusal(Words{volley_binary()} + arguments, message);
  };
  expect_for({"chat"}, "there is no command 'chat'; the commands are run, serve,");
  expect_for({"--tp", "2", "run"}, "--tp must come after a command");
  expect_for({"run", "--modle", "x", "hi"}, "run has no flag --modle; the nearest is --model. See volley run --help");
  expect_for({"run", "--force: what is it?"}, "after -- if it starts with a dash");
  expect_for({"run", "--", "one", "two"}, "A prompt goes in quotes");
  expect_for({"score", "--txt=a"}, "score has no flag --txt; the nearest is --text");
  expect_for({"plan", "-tp", "2"}, "the nearest is --tp");
  expect_for({"status", "--host", "http://127.0.0.1:8000"}, "--host takes a name or an address alone");
  expect_for({"run", "-m", "x"}, "the nearest is --model");
  expect_for({"synth", "--out", "x", "--model", "https://example.com/owner/name"}, "a Hugging Face id is owner/name");
  expect_for({"plan", "t4"}, "no flag takes 't4'");
  expect_for({"plan", "--context", "64q"},
             "--context must be a whole number such as 16384 or 16k, or max, but is '64q'");
  expect_for({"plan", "--chunk", "4k"}, "--chunk takes a whole number, and cannot take '4k'");
  expect_for({"run", "--temperature", "hot"}, "--temperature takes a number, and cannot take 'hot'");
  expect_for({"plan", "--tp"}, "--tp needs a value");
  expect_for({"plan", "--tp", "1", "--tp", "2"}, "--tp is given more than once");
  expect_for({"plan", "--device-memory", "12G"}, "--device-memory: '12G' is not a size");
  expect_for({"plan", "--gpus", "t4", "--model", "SmolLM2"}, "a Hugging Face id is owner/name");
}

TEST(Usage, HelpIsAResult) {
  const Outcome outcome = run_to_end({volley_binary(), "score", "--help"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("--save-reference"));
  EXPECT_THAT(outcome.out, testing::Not(HasSubstr("Excludes")));
  EXPECT_EQ(outcome.err, "");
}

TEST(Usage, TakesTheWorldOfTheUsersMpirun) {
  const TinyModel model("qwen3");
  const Words mpirun{VOLLEY_MPIRUN, "-np", "2",      "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1",
                     "--mca",       "btl", "self,sm"};
  EXPECT_EQ(json_of(mpirun + model.command("run", {"hi", "--max-tokens", "1"})).at("ranks").size(), 2);
  const Outcome outcome = run_to_end(mpirun + model.command("run", {"hi", "--tp", "2", "--pp", "2"}));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("needs 4 ranks, but the job has 2"));
}

}  // namespace
}  // namespace volley
