#include <gmock/gmock.h>

#include <filesystem>
#include <numeric>

#include "base/random.h"
#include "tests/runtime/engine/job.h"
#include "tests/support/errors.h"
#include "tests/support/temporary_folder.h"

namespace volley {
namespace {

struct CachedRun {
  std::vector<float> logprobs;
  std::vector<RankReport> ranks;
};

class CacheTest : public EngineTest {
 protected:
  static CachedRun run_cached(const WeightSource& weights, const Settings& settings, std::span<const int32_t> tokens,
                              const CacheOptions& options = {}) {
    CachedRun run;
    const auto drive = [&](Engine& engine) { run = {score(engine, tokens).logprobs, engine.reports()}; };
    run_job(weights, settings, drive, options);
    for (const RankReport& rank : run.ranks) EXPECT_EQ(rank.allocated_bytes, rank.planned_bytes);
    return run;
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, CacheTest, testing::Values("cpu", "cuda"), [](const auto& run) { return run.param; });

// Its layers take these formats in turn.
ModelSpec model_in(const std::vector<std::string>& formats, int experts = 32) {
  ModelSpec model = read_model_spec("tests/data/models/qwen3_5_moe/config.json");
  model.draft.reset();
  model.layers.resize(2);
  model.residual.hidden = 256;
  MoeShape& moe = model.moe;
  moe = {model.residual.hidden, experts, 4, 256, 64};
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    const auto stored = named_expert_formats(formats[layer % formats.size()], moe.hidden, moe.width);
    model.layers[layer].experts = expert_format(stored, moe.hidden, moe.width);
  }
  return model;
}

// Few kinds, so that experts come again.
std::vector<int32_t> some_tokens(size_t count) {
  std::vector<int32_t> tokens(count);
  for (size_t at = 0; at < count; ++at) tokens[at] = static_cast<int32_t>(random_bits(3, at) % 5);
  return tokens;
}

TEST_P(CacheTest, AgreesWithTransformersWhoeverGetsTheMisses) {
  for (const char* name : {"qwen4_exp", "qwen4_exp_awq"}) {
    const RecordedModel model(name);
    for (const MissWay way : {MissWay::kAuto, MissWay::kPcie, MissWay::kHost}) {
      for (const auto& [slots, chunk] : {std::pair(7, 1), {7, 5}, {0, 20}, {7, 37}, {0, 256}}) {
        const Settings settings{.context = 256, .chunk = chunk, .expert_slots = slots};
        const CachedRun run = run_cached(*model.weights, settings, model.tokens, {.misses = way});
        EXPECT_LE(mean_difference(run.logprobs, model.logprobs), kLossless)
            << name << ", way " << static_cast<int>(way) << ", " << slots << " slots, chunks of " << chunk;
        EXPECT_GT(run.ranks[0].expert_misses, 0);
      }
    }
  }
}

TEST_P(CacheTest, EveryFormatFillsFromColdByDecodeAlone) {
  const std::vector<int32_t> tokens = some_tokens(40);
  for (const std::string format : {"bf16", "awq", "fp8", "nvfp4", "int4", "q2_0", "q4_k", "iq3_s", "q8_0", "qpn8"}) {
    const bool qpn8 = format == "qpn8";
    const auto weights = generated_weights(model_in({qpn8 ? "q2_0" : format}), 1);
    Settings settings{.context = 64, .chunk = 1, .weights = {.qpn8 = qpn8}};
    const std::vector<float> resident = score_with(*weights, settings, tokens).logprobs;
    settings.expert_slots = 24;
    settings.cold = true;
    for (const MissWay way : {MissWay::kPcie, MissWay::kHost}) {
      SCOPED_TRACE(format + (way == MissWay::kPcie ? " over the bus" : " on the host"));
      const CachedRun run = run_cached(*weights, settings, tokens, {.misses = way});
      // A fetched expert goes through the same kernels as a resident one.
      EXPECT_LE(mean_difference(run.logprobs, resident), way == MissWay::kPcie ? 0 : kLossless);
      EXPECT_GE(run.ranks[0].expert_uploads, 24);
      // The slots are for three experts in eight.
      EXPECT_GT(run.ranks[0].expert_hits * 5, run.ranks[0].expert_misses * 3);
    }
  }
}

TEST_P(CacheTest, StepsOfEveryLengthGetTheExpertsOfEveryPool) {
  const std::vector<int32_t> tokens = some_tokens(330);
  const auto weights = generated_weights(model_in({"q2_0", "awq"}), 2);
  // Past a graph's rows, past the miss path's, and so many that experts stream in ahead.
  for (const int chunk : {9, 32, 33, 300}) {
    Settings settings{.context = 512, .chunk = chunk, .weights = {.qpn8 = true}};
    const std::vector<float> resident = score_with(*weights, settings, tokens).logprobs;
    settings.expert_slots = 21;
    EXPECT_LE(mean_difference(run_cached(*weights, settings, tokens).logprobs, resident), kLossless) << chunk;
  }
}

TEST_P(CacheTest, AColdCacheWithRoomForAllMissesEachExpertOnlyAtFirst) {
  const auto weights = generated_weights(model_in({"awq"}, 8), 3);
  const auto report = [&](size_t tokens) {
    return run_cached(*weights, {.context = 256, .chunk = 1, .cold = true}, some_tokens(tokens)).ranks[0];
  };
  const RankReport first = report(2);
  EXPECT_EQ(first.expert_hits, 0);
  const RankReport later = report(100);
  EXPECT_LE(later.expert_uploads, later.expert_slots);
  EXPECT_LE(later.expert_misses, 2 * later.expert_uploads);
}

TEST_P(CacheTest, AStoreOnDiskGivesTheSameAndLeavesNoFile) {
  const RecordedModel model("qwen4_exp_awq");
  const TemporaryFolder folder;
  for (const int chunk : {1, 64}) {
    const Settings settings{.context = 256, .chunk = chunk, .expert_slots = 7, .expert_store = StorePlace::kDisk};
    const CachedRun run = run_cached(*model.weights, settings, model.tokens, {.store_folder = folder.path()});
    EXPECT_LE(mean_difference(run.logprobs, model.logprobs), kLossless);
    EXPECT_GT(run.ranks[0].expert_hits, 0);
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_P(CacheTest, ScriptedRoutesAreTheOnesThatRun) {
  const auto weights = generated_weights(model_in({"q2_0"}), 4);
  const int layers = static_cast<int>(weights->model().layers.size());
  constexpr size_t kTokens = 50;
  const std::vector<int16_t> routes = generate_routes(kTokens, layers, 32, 4, Locality::kProse, 0);
  std::vector<uint64_t> uses(size_t{32} * layers);
  for (size_t at = 0; at < routes.size(); ++at) ++uses[at / 4 % layers * 32 + routes[at]];
  for (const int chunk : {1, 5, 40}) {
    const auto uses_with = [&](std::optional<int> slots, bool only_cached) {
      const Settings settings{.context = 64, .chunk = chunk, .expert_slots = slots};
      const CacheOptions options{.locality = Locality::kProse, .steers_only_cached = only_cached};
      return run_cached(*weights, settings, some_tokens(kTokens + 1), options).ranks[0].expert_uses;
    };
    EXPECT_EQ(uses_with(40, true), uses);
    EXPECT_EQ(uses_with({}, false), uses);
    EXPECT_NE(uses_with({}, true), uses);
  }
}

class CachedGridTest : public CacheTest {};
INSTANTIATE_TEST_SUITE_P(Devices, CachedGridTest, testing::Values("cpu"), [](const auto& run) { return run.param; });

TEST_P(CachedGridTest, TheRanksOfATensorGroupStayInStep) {
  const RecordedModel model("qwen4_exp_awq");
  const Settings settings{.tp = 2, .pp = 2, .context = 256, .chunk = 3, .expert_slots = 5, .cold = true};
  const CachedRun run = run_cached(*model.weights, settings, model.tokens);
  EXPECT_LE(mean_difference(run.logprobs, model.logprobs), kLossless);
  for (const int first : {0, 2}) {
    EXPECT_GT(run.ranks[first].expert_hits, 0);
    EXPECT_EQ(run.ranks[first].expert_hits, run.ranks[first + 1].expert_hits);
    EXPECT_EQ(run.ranks[first].expert_uploads, run.ranks[first + 1].expert_uploads);
  }
}

TEST_P(CachedGridTest, PlacementsMoveSlotsOnAllRanksAlikeAndLateOnesAreIgnored) {
  const RecordedModel model("qwen4_exp_awq");
  const int layers = static_cast<int>(model.weights->model().layers.size());
  std::vector<int> lopsided(layers, 2);
  lopsided.front() = 0;
  lopsided.back() = 4;
  const std::vector<int> even(layers, 2);
  run_job(*model.weights, {.tp = 2, .context = 256, .chunk = 1, .expert_slots = 2 * layers}, [&](Engine& engine) {
    std::vector<CacheReport> reports;
    int steps = 0;
    const auto take_placements = [&]() -> std::vector<Placement> {
      if (++steps == 10) return {{0, 3, lopsided}};
      if (steps == 20) return {{0, 2, even}, {0, 3, even}, {1, 4, even}};
      return {};
    };
    engine.connect({[&](CacheReport report) { reports.push_back(std::move(report)); }, take_placements});
    EXPECT_LE(mean_difference(score(engine, model.tokens).logprobs, model.logprobs), kLossless);
    const std::vector<RankReport> ranks = engine.reports();
    for (const RankReport& rank : ranks) {
      EXPECT_EQ(rank.expert_placement, 3);
      EXPECT_EQ(rank.expert_residents, lopsided);
      EXPECT_EQ(rank.expert_hits, ranks[0].expert_hits);
    }
    ASSERT_EQ(reports.size(), steps / kStepsPerReport);
    EXPECT_EQ(reports.back().residents, lopsided);
    EXPECT_EQ(std::reduce(reports.back().uses.begin(), reports.back().uses.end()),
              reports.back().hits + reports.back().misses);
  });
}

TEST(ExpertStore, NamesAFolderThatCannotHoldIt) {
  const RecordedModel model("qwen4_exp");
  const RankDevice device{"host", "cpu", kGiB};
  const Plan plan =
      make_plan(model.weights->model(), {.expert_slots = 7, .expert_store = StorePlace::kDisk}, {&device, 1});
  const std::unique_ptr<World> world = make_lone_world();
  const auto start = [&] {
    const Engine engine(*world, plan, make_cpu_backend(1), *model.weights, 1, {}, {.store_folder = "/no/such/folder"});
  };
  EXPECT_THAT(message_of<BadInput>(start), testing::HasSubstr("/no/such/folder: No such file or directory"));
}

}  // namespace
}  // namespace volley
