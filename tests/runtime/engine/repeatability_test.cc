#include <gtest/gtest.h>

#include <variant>

#include "tests/runtime/engine/requests.h"

namespace volley {
namespace {

// Routers and indexers of zeros, so that all experts tie, and so do all blocks of keys.
class TiedWeights final : public WeightSource {
 public:
  explicit TiedWeights(const WeightSource& untied) : untied_(untied) {}

  const ModelSpec& model() const override { return untied_.model(); }
  std::unique_ptr<NgramTable> ngram_table(int layer) const override { return untied_.ngram_table(layer); }
  void load(const StageMemory& memory, Backend& backend, int threads, const Progress& progress) const override {
    untied_.load(memory, backend, threads, progress);
    const auto clear = [&](const Matrix& matrix) {
      backend.upload_bytes(std::vector<std::byte>(matrix.code_bytes()), matrix.codes);
    };
    for (const Layer& layer : memory.layers) {
      clear(std::get<MixtureBlock>(layer.feed_forward).weights.router);
      if (const auto* attention = std::get_if<AttentionBlock>(&layer.mixer)) clear(attention->index);
    }
  }

 private:
  const WeightSource& untied_;
};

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
  const TiedWeights tied(*model.weights);
  for (const WeightSource* weights : std::initializer_list<const WeightSource*>{model.weights.get(), &tied}) {
    run_job(*weights, {.context = 256, .sequences = 2}, [&](Engine& engine) {
      Client client(engine, {.prefix_cache = false});
      const int budget = engine.model().attention.indexer.budget;
      for (const int length : {budget - 1, budget, budget + 1}) {
        SCOPED_TRACE(testing::Message() << length << " tokens" << (weights == &tied ? ", tied" : ""));
        expect_ten_equal_answers(client, random_text(99, length));
      }
    });
  }
}

}  // namespace
}  // namespace volley
