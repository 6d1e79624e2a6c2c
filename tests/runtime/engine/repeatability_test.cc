#include <gtest/gtest.h>

#include "tests/runtime/engine/requests.h"

namespace volley {
namespace {

// With another request before each, which leaves its own state and keys behind.
void expect_ten_equal_answers(Client& client, const Tokens& prompt) {
  const Request greedy{.prompt = prompt, .sampling = {.temperature = 0}, .max_tokens = 6};
  const Exchange& earliest = client.ask(greedy);
  ASSERT_EQ(earliest.logprobs.size(), 6);
  for (int run = 1; run < 10; ++run) {
    client.ask(sampled(random_text(run, 5 * run), 2));
    const Exchange& again = client.ask(greedy);
    EXPECT_EQ(again.tokens, earliest.tokens) << "run " << run;
    EXPECT_EQ(again.logprobs, earliest.logprobs) << "run " << run;
  }
}

TEST_P(EngineTest, AGreedyAnswerRepeatsBitForBitAroundTheIndexersBudget) {
  const RecordedModel model("qwen4_exp");
  const auto tied = with_ties(RecordedModel("qwen4_exp").weights);
  for (const WeightSource* weights : {model.weights.get(), tied.get()}) {
    run_job(*weights, {.context = 256, .sequences = 2}, [&](Engine& engine) {
      Client client(engine, {.prefix_cache = false});
      const int budget = engine.model().attention.indexer.budget;
      for (const int length : {budget - 1, budget, budget + 1}) {
        SCOPED_TRACE(testing::Message() << length << " tokens" << (weights == tied.get() ? ", tied" : ""));
        expect_ten_equal_answers(client, random_text(99, length));
      }
    });
  }
}

}  // namespace
}  // namespace volley
