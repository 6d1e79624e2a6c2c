#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>

#include "tests/runtime/engine/job.h"

namespace volley {
namespace {

constexpr int kContext = 256;
constexpr std::array kModels{"qwen4_exp",        "qwen4_exp_awq", "qwen3_5",   "qwen3_5_moe", "qwen3",      "qwen3_moe",
                             "qwen3_moe_sparse", "llama",         "qwen4_moe", "qwen4",       "qwen3_next", "qwen2",
                             "granitemoe"};

TEST_P(EngineTest, AgreesWithTransformersInAnyChunks) {
  for (const char* name : kModels) {
    const RecordedModel model(name);
    for (const int chunk : {kContext, 37, 5, 1}) {
      const Scores scores = score_with(*model.weights, {.context = kContext, .chunk = chunk}, model.tokens);
      EXPECT_LE(mean_difference(scores.logprobs, model.logprobs), kLossless) << name << " in chunks of " << chunk;
      size_t same = 0;
      for (size_t i = 0; i < model.argmax.size(); ++i) same += scores.argmax.at(i) == model.argmax[i] ? 1 : 0;
      EXPECT_GE(same, model.argmax.size() * 95 / 100) << name << " in chunks of " << chunk;
    }
  }
}

// The small models leave the paths that are tuned for the real shapes untried.
TEST_P(EngineTest, AgreesWithTransformersAtTheRealDimensions) {
  if (!std::filesystem::exists("tests/data/models/full_size")) {
    GTEST_SKIP() << "make the model with: python tests/data/record_full_size.py tests/data/models/full_size";
  }
  constexpr size_t kFirstSparse = 2051;
  const RecordedModel model("full_size");
  const std::span<const float> want = model.logprobs;
  for (const int chunk : {1024, 7, 1}) {
    const Scores scores = score_with(*model.weights, {.context = 4096, .chunk = chunk}, model.tokens);
    const std::span<const float> got = scores.logprobs;
    const double dense = mean_difference(got.first(kFirstSparse), want.first(kFirstSparse));
    const double sparse = mean_difference(got.subspan(kFirstSparse), want.subspan(kFirstSparse));
    EXPECT_LE(dense, kLossless) << "in chunks of " << chunk;
    EXPECT_LE(sparse, kLossless) << "in chunks of " << chunk;
    std::cout << "chunks of " << chunk << ": " << dense << " with dense attention, " << sparse << " with sparse\n";
  }
}

// Grids of threads run on the CPU only; tests/launch covers GPU ranks.
class GridTest : public EngineTest {};
INSTANTIATE_TEST_SUITE_P(Devices, GridTest, testing::Values("cpu"), [](const auto& run) { return run.param; });

TEST_P(GridTest, AgreesWithTransformersAtEveryTpDegree) {
  for (const char* name : kModels) {
    const RecordedModel model(name);
    for (const int tp : valid_tp_degrees(model.weights->model(), {})) {
      const Scores scores =
          score_with(*model.weights, {.tp = tp, .pp = 2, .context = kContext, .chunk = 37}, model.tokens);
      EXPECT_LE(mean_difference(scores.logprobs, model.logprobs), kLossless) << name << " at TP " << tp;
    }
  }
}

TEST_P(GridTest, PipelineCutsChangeNoBit) {
  for (const char* name : kModels) {
    const RecordedModel model(name);
    const Scores whole = score_with(*model.weights, {.context = kContext, .chunk = 16}, model.tokens);
    for (int pp = 2; pp <= std::ssize(model.weights->model().layers); ++pp) {
      const Scores split = score_with(*model.weights, {.pp = pp, .context = kContext, .chunk = 16}, model.tokens);
      EXPECT_EQ(split.logprobs, whole.logprobs) << name << " in " << pp << " stages";
    }
  }
}

TEST_P(GridTest, Int8WeightsDoNotDependOnTheTpDegree) {
  const RecordedModel model("qwen4_exp");
  for (const int group : {64, 0}) {
    // The ranks round no sum of so short a chunk.
    Settings settings{.context = kContext,
                      .chunk = kFewestSharedRows - 1,
                      .weights = {.trunk = Precision::kInt8, .trunk_group = group}};
    const Scores whole = score_with(*model.weights, settings, model.tokens);
    const double cost = mean_difference(whole.logprobs, model.logprobs);
    settings.tp = 4;
    const Scores split = score_with(*model.weights, settings, model.tokens);
    // Other codes would move the result about as much as quantizing does.
    EXPECT_LT(mean_difference(split.logprobs, whole.logprobs), cost / 10) << "group " << group;
  }
}

TEST_P(EngineTest, Int8TrunkAgreesWithItsCpuTwin) {
  const RecordedModel model("qwen3_5");
  const Settings settings{.context = kContext, .chunk = 8, .weights = {.trunk = Precision::kInt8}};
  const std::unique_ptr<World> world = make_lone_world();
  const RankDevice device{"host", "reference", kGiB};
  Engine twin(*world, make_plan(model.weights->model(), settings, {&device, 1}), make_reference_backend(),
              *model.weights, 1, [](std::string_view, size_t, size_t) {});
  const Scores want = score(twin, model.tokens);
  const Scores got = score_with(*model.weights, settings, model.tokens);
  EXPECT_LE(mean_difference(got.logprobs, want.logprobs), kLossless);
  EXPECT_GT(mean_difference(got.logprobs, model.logprobs), mean_difference(got.logprobs, want.logprobs));
}

TEST_P(EngineTest, Int8KvCostsOnlyItsRounding) {
  for (const char* name : {"qwen3_5", "qwen3", "llama"}) {
    const RecordedModel model(name);
    const double native =
        mean_difference(score_with(*model.weights, {.context = kContext}, model.tokens).logprobs, model.logprobs);
    for (const int chunk : {kContext, 1}) {
      const Settings settings{.context = kContext, .chunk = chunk, .weights = {.kv = Precision::kInt8}};
      const Scores scores = score_with(*model.weights, settings, model.tokens);
      const double cost = mean_difference(scores.logprobs, model.logprobs);
      EXPECT_GT(cost, native) << name << " in chunks of " << chunk;
      // On normal values, int8 rounds about 25 times as coarsely as FP16.
      EXPECT_LE(cost, 50 * native) << name << " in chunks of " << chunk;
    }
  }
}

// Loads a checkpoint, then deals its experts out to other slots, across layers.
class ShuffledExperts final : public WeightSource {
 public:
  ShuffledExperts(const WeightSource& source, bool update_tables) : source_(source), update_tables_(update_tables) {}

  const ModelSpec& model() const override { return source_.model(); }
  std::unique_ptr<NgramTable> ngram_table(int layer) const override { return source_.ngram_table(layer); }
  void load(const LoadTargets& targets, Backend& backend, int threads, const Progress& progress) const override {
    source_.load(targets, backend, threads, progress);
    const StageMemory& memory = targets.stage;
    const ExpertPool& pool = memory.pools.at(0);
    std::vector<int32_t> moved_to(pool.slots);
    std::vector<std::vector<std::byte>> experts(pool.slots);
    for (int slot = 0; slot < pool.slots; ++slot) {
      moved_to[slot] = slot;
      std::swap(moved_to[slot], moved_to[random_bits(7, slot) % (slot + 1)]);
      experts[slot] = backend.download(pool.slot(slot));
    }
    for (int slot = 0; slot < pool.slots; ++slot) backend.upload_bytes(experts[slot], pool.slot(moved_to[slot]).data());
    if (!update_tables_) return;
    for (const ExpertLoad& layer : memory.experts) {
      std::vector<int32_t> table = backend.download(layer.slots);
      for (int32_t& slot : table) slot = moved_to.at(slot);
      backend.upload<int32_t>(table, layer.slots.data());
    }
  }

 private:
  const WeightSource& source_;
  bool update_tables_;
};

TEST_P(EngineTest, ReachesExpertsThroughTheSlotTable) {
  for (const char* name : {"qwen4_exp", "qwen4_exp_awq"}) {
    const RecordedModel model(name);
    for (const int chunk : {1, 4, 64}) {
      const Settings settings{.context = kContext, .chunk = chunk};
      const Scores in_order = score_with(*model.weights, settings, model.tokens);
      EXPECT_EQ(score_with(ShuffledExperts(*model.weights, true), settings, model.tokens).logprobs, in_order.logprobs);
      EXPECT_NE(score_with(ShuffledExperts(*model.weights, false), settings, model.tokens).logprobs, in_order.logprobs);
    }
  }
}

}  // namespace
}  // namespace volley
