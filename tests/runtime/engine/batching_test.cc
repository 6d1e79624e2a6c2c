#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "tests/runtime/engine/requests.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::HasSubstr;

TEST_P(EngineTest, BatchedRequestsGiveTheRecordedLogProbabilities) {
  for (const char* name : {"qwen4_exp", "qwen3_5_moe", "llama"}) {
    SCOPED_TRACE(name);
    const RecordedModel model(name);
    const Settings settings{.pp = on_gpu() ? 1 : 2, .context = 256, .chunk = 13, .sequences = 3, .saved_states = 2};
    run_job(*model.weights, settings, [&](Engine& engine) {
      Client client(engine);
      std::vector<Exchange*> exchanges;
      for (const int length : {40, 1, 64, 65, 17}) {
        const Tokens rest(model.tokens.begin() + length, model.tokens.end());
        exchanges.push_back(&client.send({.prompt = first(model.tokens, length),
                                          .max_tokens = static_cast<int>(rest.size()),
                                          .constraint = forcing(rest)}));
        client.send(sampled(random_text(length, 30), 10));
      }
      client.finish_and_check();
      for (const Exchange* exchange : exchanges) {
        EXPECT_EQ(exchange->request.prompt + exchange->tokens, model.tokens);
        EXPECT_LE(mean_difference(exchange->logprobs, std::span(model.logprobs).last(exchange->tokens.size())),
                  kLossless);
      }
    });
  }
}

// As the requests end, the steps pass through every number of rows, with a graph and without.
TEST_P(EngineTest, StepsOfUpToThirtyRequestsGiveSoloAnswers) {
  const auto weights = without_choices(RecordedModel("qwen4_exp").weights);
  run_job(*weights, {.context = 64, .chunk = 40, .sequences = 30, .drafts = 0}, [&](Engine& engine) {
    Client client(engine);
    for (int request = 0; request < 30; ++request) client.send(sampled(random_text(request, 3), 4 + request, request));
    client.finish_and_check();
  });
}

TEST_P(EngineTest, PromptsOfEqualLengthKeepTheirOwnStateInSwappedSlots) {
  for (const auto& [name, drafts] : {std::pair("qwen4_exp", 0), std::pair("qwen4_exp_mtp", 3)}) {
    SCOPED_TRACE(name);
    const RecordedModel model(name);
    run_job(*model.weights, {.context = 256, .chunk = 16, .sequences = 2, .drafts = drafts}, [&](Engine& engine) {
      Client client(engine, {.prefix_cache = false});
      const int length = 4 * engine.model().attention.indexer.budget + 1;
      for (const int seed : {1, 2, 2, 1, 1, 2}) client.send(sampled(random_text(seed, length), 30));
      client.finish_and_check();
    });
  }
}

TEST_P(EngineTest, NoKindOfWorkStarvesAnother) {
  const RecordedModel model("qwen3");
  run_job(*model.weights, {.context = 512, .chunk = 16, .sequences = 4}, [&](Engine& engine) {
    Client client(engine);
    const Exchange& decoding = client.send(sampled(random_text(1, 5), 200));
    client.advance_until([&] { return !decoding.tokens.empty(); });
    const Exchange& long_prompt = client.send(sampled(random_text(2, 400), 1));
    const Exchange& short_prompt = client.send(sampled(random_text(3, 20), 1));
    client.advance_until([&] { return short_prompt.last.finish_reason.has_value(); });
    EXPECT_EQ(client.stats().steps, 1 + 3) << "at 7 rows a step";
    // Short prompts keep coming, and the long one still gets half of the rows.
    for (int seed = 4; !long_prompt.last.finish_reason; ++seed) {
      if (client.stats().waiting == 0) client.send(sampled(random_text(seed, 10), 1));
      client.advance();
    }
    EXPECT_LE(client.stats().steps, 1 + 400 / 8);
    EXPECT_EQ(decoding.tokens.size(), client.stats().steps);
    client.finish_and_check();
  });
}

TEST_P(EngineTest, StagesOverlapChunksAndDecodes) {
  if (on_gpu()) GTEST_SKIP() << "a GPU job here has one rank";
  const RecordedModel model("qwen3_5");
  run_job(*model.weights, {.pp = 2, .context = 256, .chunk = 16, .sequences = 4}, [&](Engine& engine) {
    Client client(engine, {.prefix_cache = false});
    client.ask(sampled(random_text(1, 160), 1));
    EXPECT_EQ(client.stats().steps, 10);
    EXPECT_EQ(client.stats().overlapped_steps, 9);
    for (int seed = 0; seed < 4; ++seed) client.send(sampled(random_text(seed, 4), 41));
    client.finish_and_check();
    EXPECT_EQ(client.stats().steps, 10 + 1 + 2 * 40);
    EXPECT_EQ(client.stats().overlapped_steps, 9 + 2 * 40 - 1);
  });
}

TEST_P(EngineTest, AFullPoolQueuesAndPreempts) {
  for (const char* name : {"qwen4_exp", "llama"}) {
    SCOPED_TRACE(name);
    const RecordedModel model(name);
    const Settings settings{.pp = on_gpu() ? 1 : 2, .context = 512, .chunk = 32, .sequences = 4, .saved_states = 2};
    run_job(*model.weights, settings, [&](Engine& engine) {
      Client client(engine, {.kv_pages = 4});
      std::vector<Exchange*> exchanges;
      exchanges.reserve(5);
      for (int seed = 0; seed < 5; ++seed) exchanges.push_back(&client.send(sampled(random_text(seed, 50), 90)));
      const Exchange& endless = client.send(sampled(random_text(9, 200), 1000));
      EXPECT_THAT(message_of<BadInput>([&] { client.send(sampled(random_text(9, 256), 1)); }),
                  HasSubstr("no room in a context of 256"));
      client.finish_and_check();
      EXPECT_GT(client.stats().preemptions, 1);
      EXPECT_EQ(client.stats().generated_tokens, 5 * 90 + 56);
      for (const Exchange* exchange : exchanges) EXPECT_EQ(exchange->last.finish_reason, FinishReason::kMaxTokens);
      EXPECT_EQ(endless.last.finish_reason, FinishReason::kContextFull);
    });
  }
}

TEST_P(EngineTest, ACancelledRequestGetsNoFurtherStepAndARetryResumes) {
  for (const char* name : {"qwen4_exp", "qwen3"}) {
    SCOPED_TRACE(name);
    const RecordedModel model(name);
    run_job(*model.weights, {.pp = on_gpu() ? 1 : 2, .context = 512, .chunk = 20}, [&](Engine& engine) {
      Client client(engine);
      const Request request = sampled(random_text(1, 300), 30);
      const Exchange& reading = client.send(request);
      const Exchange& queued = client.send(sampled(random_text(2, 300), 30));
      client.advance_until([&] { return client.stats().steps == 5; });
      queued.answer->cancel();
      client.advance();
      EXPECT_EQ(queued.last.finish_reason, FinishReason::kCancelled);
      reading.answer->cancel();
      const uint64_t rows = client.stats().rows;
      client.advance_until([&] { return reading.last.finish_reason.has_value(); });
      EXPECT_EQ(reading.last.finish_reason, FinishReason::kCancelled);
      EXPECT_EQ(client.stats().rows, rows);
      expect_nothing_held(client.stats(), engine);
      EXPECT_EQ(client.ask(request).last.cached_tokens, rows);
      client.finish_and_check();
    });
  }
}

TEST_P(EngineTest, AnActivationPastFp16FailsItsRequestByNameOnAGpu) {
  const auto weights = overflowing(RecordedModel("llama").weights);
  run_job(*weights, {.context = 64}, [&](Engine& engine) {
    Client client(engine);
    for (const int length : {1, 40}) {
      const OutputUpdate& last = client.ask(sampled(random_text(1, length), 1)).last;
      // The CPU multiplies in FP32.
      EXPECT_EQ(last.finish_reason == FinishReason::kFailed, on_gpu());
      EXPECT_THAT(last.error, HasSubstr(on_gpu() ? "ends at 65,504" : ""));
    }
  });
}

TEST_P(EngineTest, ANanFailsItsOwnRequestAndLeavesNothingBehind) {
  for (const char* name : {"qwen4_exp_mtp", "qwen3_5_moe", "llama"}) {
    SCOPED_TRACE(name);
    const auto weights = poisoned(RecordedModel(name).weights);
    run_job(*weights, {.context = 192, .chunk = 24, .sequences = 2, .saved_states = 1}, [&](Engine& engine) {
      Client client(engine);
      const auto sound = [](int seed, int length) {
        return Request{
            .prompt = random_text(seed, length), .max_tokens = 40, .constraint = forcing(random_text(7, 40))};
      };
      const Exchange& neighbour = client.send(sound(1, 30));
      const Tokens bad = Tokens{5, kPoison} + random_text(2, 180);
      const Exchange& failed = client.ask(sampled(bad, 5));
      EXPECT_EQ(failed.last.finish_reason, FinishReason::kFailed);
      EXPECT_THAT(failed.last.error, HasSubstr("not finite at position 181"));
      EXPECT_THAT(failed.tokens, testing::IsEmpty());
      EXPECT_FALSE(neighbour.last.finish_reason);
      EXPECT_EQ(client.ask(sampled(bad, 5)).last.cached_tokens, 0);

      const Exchange& late = client.ask({.prompt = {9, 8}, .max_tokens = 9, .constraint = forcing({3, 4, kPoison, 5})});
      EXPECT_EQ(late.tokens, (Tokens{3, 4, kPoison}));
      EXPECT_THAT(late.last.error, HasSubstr("not finite at position 4"));
      // These take the slot and the pages that are full of NaN.
      for (const int length : {1, 70, 130})
        EXPECT_EQ(client.ask(sound(length, length)).last.finish_reason, FinishReason::kMaxTokens);
      EXPECT_EQ(neighbour.last.finish_reason, FinishReason::kMaxTokens);
      client.finish_and_check();
    });
  }
}

TEST_P(EngineTest, EachRequestInABatchHasItsOwnSettings) {
  const RecordedModel model("llama");
  run_job(*model.weights, {.context = 128, .sequences = 6}, [&](Engine& engine) {
    Client client(engine);
    const Tokens prompt = first(model.tokens, 10);
    const Exchange& plain = client.send({.prompt = prompt, .max_tokens = 40, .alternatives = 3});
    const Exchange& fresh = client.send({.prompt = prompt, .sampling = {.presence_penalty = 1000}, .max_tokens = 40});
    Request limited = sampled(prompt, 40);
    limited.alternatives = kMaxAlternatives;
    limited.constraint = constraint_of([](const Tokens&) { return Tokens{7, 33, 5000}; });
    const Exchange& masked = client.send(limited);
    const Exchange& throwing = client.send({.prompt = prompt, .max_tokens = 40, .constraint = forcing({1, 2})});
    const Exchange& stuck = client.send({.prompt = prompt, .max_tokens = 40, .constraint = forcing({1, 203})});
    Request stopping{.prompt = prompt, .max_tokens = 3, .stop_tokens = {9}, .constraint = forcing({8, 9, 7})};
    const Exchange& stopped = client.send(stopping);
    stopping.ignore_eos = true;
    stopping.constraint = forcing({8, 9, 7});
    const Exchange& unstopped = client.send(stopping);
    client.finish_and_check();

    EXPECT_EQ(plain.tokens.at(0), model.argmax[9]);
    EXPECT_EQ(std::set(fresh.tokens.begin(), fresh.tokens.end()).size(), 40);
    EXPECT_EQ(std::set(masked.tokens.begin(), masked.tokens.end()), (std::set{7, 33}));
    EXPECT_EQ(throwing.last.finish_reason, FinishReason::kFailed);
    EXPECT_EQ(throwing.tokens, (Tokens{1, 2}));
    EXPECT_THAT(stuck.last.error, HasSubstr("allows no token"));
    EXPECT_EQ(stopped.last.finish_reason, FinishReason::kStopToken);
    EXPECT_EQ(stopped.tokens, Tokens{8});
    EXPECT_EQ(unstopped.tokens, (Tokens{8, 9, 7}));

    EXPECT_THAT(fresh.alternatives, testing::Each(testing::IsEmpty()));
    EXPECT_THAT(plain.alternatives, testing::Each(testing::SizeIs(3)));
    const Scores scores = score(engine, prompt + masked.tokens, {.distributions = true});
    for (size_t i = 0; i < masked.tokens.size(); ++i) {
      const std::vector<float>& want = scores.distributions.at(9 + i).logprobs;
      ASSERT_EQ(masked.alternatives[i].size(), kMaxAlternatives);
      for (int k = 0; k < kMaxAlternatives; ++k) EXPECT_NEAR(masked.alternatives[i][k].logprob, want[k], 0.02);
      EXPECT_EQ(plain.alternatives[i][0].token, plain.tokens[i]);
    }
  });
}

// Conversations that grow, fork, repeat and are cancelled, in a pool that is too small for them.
void run_random_workload(Engine& engine, int seed) {
  std::mt19937 random(seed);
  const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
  Client client(engine, {.save_interval = 48, .kv_pages = 7});
  std::vector<Exchange*> sent;
  while (sent.size() < 40) {
    Tokens prompt;
    std::vector<int> boundaries;
    if (!sent.empty() && below(4) > 0) {
      const Exchange& earlier = *sent[sent.size() - 1 - below(std::min<size_t>(sent.size(), 5))];
      prompt = earlier.request.prompt + earlier.tokens;
      boundaries = earlier.request.boundaries;
      if (below(2) == 0 || prompt.size() > 200) prompt.resize(below(std::min<size_t>(prompt.size(), 200)));
    }
    prompt = prompt + random_text(random(), 1 + below(50));
    boundaries.push_back(static_cast<int>(prompt.size()) - below(12));
    Request request = sampled(prompt, below(70), random());
    request.boundaries = boundaries;
    request.sampling.frequency_penalty = static_cast<float>(below(2));
    request.sampling.temperature = static_cast<float>(below(2));
    request.stop_tokens = random_text(random(), 2);
    sent.push_back(&client.send(request));
    for (int count = below(60); count > 0; --count) client.advance();
    if (below(4) == 0) sent[sent.size() - 1 - below(std::min<size_t>(sent.size(), 4))]->answer->cancel();
  }
  // To run, this needs every page back.
  Request whole_pool = sampled(random_text(seed, 7 * kPageTokens - 3), 9);
  const Exchange& last = client.send(whole_pool);
  client.finish_and_check();
  EXPECT_EQ(last.tokens.size(), 3);
  for (const Exchange* exchange : sent)
    EXPECT_NE(exchange->last.finish_reason, FinishReason::kFailed) << exchange->last.error;
  EXPECT_GT(client.stats().cached_tokens, 0);
  if (engine.plan().drafts() > 0) {
    EXPECT_GT(client.stats().drafts.accepted, 0);
  } else if (engine.plan().lookup() == 0) {
    EXPECT_EQ(client.stats().drafts.proposed, 0);
  }
}

TEST_P(EngineTest, APromptIsPacedOnlyWhileAStreamIsOpen) {
  const RecordedModel model("llama");
  const Settings settings{.context = 512, .chunk = 256, .sequences = 2, .drafts = 0};
  const Plan plan =
      make_plan(model.weights->model(), settings, std::vector<RankDevice>{{"host", GetParam(), 64 * kGiB}});
  run_plan(*model.weights, plan, [](Engine& engine) {
    Client client(engine, {.paced_rows = 16});
    const auto steps_of_a_prompt = [&](int text) {
      const uint64_t before = client.stats().steps;
      client.ask(sampled(random_text(text, 160), 1));
      return client.stats().steps - before;
    };
    EXPECT_EQ(steps_of_a_prompt(1), 1);
    const Exchange& stream = client.send(sampled(random_text(2, 5), 100));
    client.advance_until([&] { return !stream.tokens.empty(); });
    EXPECT_EQ(steps_of_a_prompt(3), 10);
    EXPECT_GE(stream.tokens.size(), 11);
    client.finish_and_check();
  });
}

TEST_P(EngineTest, RandomWorkloadsGiveSoloAnswersAndReturnTheirMemory) {
  struct Case {
    const char* model;
    int tp;
    int pp;
    int saved_states;
    Precision kv = Precision::kNative;
  };
  int seed = 0;
  for (const Case& job : {Case{"qwen4_exp_awq", 1, 1, 5}, Case{"qwen4_exp_awq", 1, 3, 0}, Case{"qwen3_5", 2, 2, 3},
                          Case{"llama", 1, 2, 0}, Case{"qwen3", 1, 1, 0, Precision::kInt8},
                          Case{"qwen4_exp_mtp", 1, 1, 3}, Case{"qwen4_exp_mtp", 2, 2, 1}}) {
    SCOPED_TRACE(++seed);
    const Settings settings{.tp = on_gpu() ? 1 : job.tp,
                            .pp = on_gpu() ? 1 : job.pp,
                            .context = 512,
                            .chunk = 24,
                            .sequences = 4,
                            .saved_states = job.saved_states,
                            .weights = {.kv = job.kv}};
    std::unique_ptr<WeightSource> weights = RecordedModel(job.model).weights;
    if (on_gpu()) weights = without_choices(std::move(weights));
    if (weights->model().draft) weights = predictable(std::move(weights));
    run_job(*weights, settings, [&](Engine& engine) { run_random_workload(engine, seed); });
  }
}

}  // namespace
}  // namespace volley
