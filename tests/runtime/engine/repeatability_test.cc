#include <gtest/gtest.h>

#include "runtime/checkpoint/dense_format.h"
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

ModelSpec four_real_layers() {
  ModelSpec model = read_model_spec("configs/models/qwen3.8-flash-next.json");
  model.layers.resize(4);
  model.draft.reset();
  set_expert_format(model, "q2_0");
  return model;
}

TEST_P(GpuTest, OverlappingLaunchesRepeatBitForBitAtTheRealDimensions) {
  ModelSpec model = four_real_layers();
  const Tokens text = random_text(1, 200);
  for (const auto& [dense, trunk] : {std::pair("bf16", Precision::kNative),
                                     {"bf16", Precision::kInt8},
                                     {"q8_0", Precision::kNative},
                                     {"q4_k", Precision::kNative}}) {
    set_dense_format(model, dense);
    const auto weights = generated_weights(model, 0);
    for (const int chunk : {1, 3, 8}) {
      SCOPED_TRACE(testing::Message() << dense << (trunk == Precision::kInt8 ? " as int8" : "") << " in chunks of "
                                      << chunk);
      run_job(*weights, {.context = 256, .chunk = chunk, .weights = {.trunk = trunk}}, [&](Engine& engine) {
        const Scores first = score(engine, text);
        EXPECT_EQ(score(engine, text).logprobs, first.logprobs);
      });
    }
  }
}

// Steps of one row have kernels of their own, which only these dimensions reach.
TEST_P(GpuTest, QuantizedTrunksScoreAlikeARowAtATimeAndInChunks) {
  ModelSpec model = four_real_layers();
  const Tokens text = random_text(1, 100);
  for (const char* dense : {"q8_0", "q4_k", "iq3_s"}) {
    set_dense_format(model, dense);
    const auto weights = generated_weights(model, 0);
    const auto logprobs = [&](int chunk) {
      return score_with(*weights, {.context = 128, .chunk = chunk}, text).logprobs;
    };
    EXPECT_LE(mean_difference(logprobs(1), logprobs(100)), kLossless) << dense;
  }
}

}  // namespace
}  // namespace volley
