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

// Only at the real dimensions do the kernels of a row run long enough side by side for a race between them to show.
class GpuTest : public EngineTest {};
INSTANTIATE_TEST_SUITE_P(Devices, GpuTest, testing::Values("cuda"), [](const auto& run) { return run.param; });

TEST_P(GpuTest, OverlappingLaunchesRepeatBitForBitAtTheRealDimensions) {
  ModelSpec model = read_model_spec("configs/models/qwen3.8-flash-next.json");
  model.layers.resize(4);
  model.draft.reset();
  set_expert_format(model, "q2_0");
  const auto weights = generated_weights(model, 0);
  const Tokens text = random_text(1, 200);
  for (const Precision trunk : {Precision::kNative, Precision::kInt8}) {
    for (const int chunk : {1, 3, 8}) {
      run_job(*weights, {.context = 256, .chunk = chunk, .weights = {.trunk = trunk}}, [&](Engine& engine) {
        const Scores first = score(engine, text);
        EXPECT_EQ(score(engine, text).logprobs, first.logprobs)
            << "in chunks of " << chunk << (trunk == Precision::kInt8 ? ", int8" : "");
      });
    }
  }
}

}  // namespace
}  // namespace volley
