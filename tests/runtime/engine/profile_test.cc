#include "runtime/diagnostics/rank/profile.h"

#include <gmock/gmock.h>

#include <numeric>

#include "kernels/launch_times.h"
#include "runtime/diagnostics/benchmark.h"
#include "tests/runtime/engine/job.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

TEST(Profile, TellsTheHeadFromOtherProductsAndCountsOnlyDecodeBytes) {
  const std::vector<LaunchTime> launches{{"unheard_of", 1}, {"gemv_streamed", 2}, {"attention", 4},     {"gemv", 8},
                                         {"attention", 16}, {"gemv", 32},         {"choose_token", 64}, {"gemv", 128}};
  ByCost work;
  work[Cost::kDenseBytes] = 100;
  work[Cost::kDenseUnpack] = work[Cost::kPrefillDenseBytes] = 7;
  work[Cost::kKvBytes] = 20;
  work[Cost::kIndexBytes] = 3;
  work[Cost::kHeadBytes] = 50;
  EXPECT_THAT(
      profile_by_class(launches, 5, work),
      ElementsAre(
          FieldsAre("projections", 2, 10, 100, ElementsAre(FieldsAre("gemv_streamed", 1, 2), FieldsAre("gemv", 1, 8))),
          FieldsAre("attention", 2, 20, 23, ElementsAre(FieldsAre("attention", 2, 20))),
          FieldsAre("output_head", 2, 160, 50, ElementsAre(FieldsAre("gemv", 2, 160))),
          FieldsAre("other", 2, 65, 0, ElementsAre(FieldsAre("unheard_of", 1, 1), FieldsAre("choose_token", 1, 64)))));
}

TEST(Profile, TimesAFewLayersForAll) {
  std::vector<std::string_view> kernels{"embed"};
  std::vector<double> seconds{1};
  const auto add = [&](std::string_view kernel, double time) {
    kernels.push_back(kernel);
    seconds.push_back(time);
  };
  for (int layer = 0; layer < 96; ++layer) {
    const bool attends = layer % 4 == 3;
    add("norm", 2);
    add("gemv", attends ? 30 : 40);
    add(attends ? "attention" : "delta_net", attends ? 9 : 5);
    add("gemv", 11);
    add("norm", 2);
    add("gemv", 60);
  }
  add("gemv", 250);
  size_t runs = 0;
  const std::vector<LaunchTime> times = sample_launch_times(kernels, [&](int count) {
    ++runs;
    return std::accumulate(seconds.begin(), seconds.begin() + count, 0.0);
  });
  ASSERT_EQ(times.size(), kernels.size());
  for (size_t index = 0; index < times.size(); ++index) {
    EXPECT_THAT(times[index], FieldsAre(kernels[index], seconds[index])) << index;
  }
  EXPECT_LT(runs, kernels.size() / 4);
}

TEST_P(EngineTest, AProfileHasEveryLaunchOfAStepOnAGpu) {
  const RecordedModel model("qwen4_exp");
  const RankDevice device{.host = "host", .free_bytes = kGiB, .spec = {.compute_capability = on_gpu() ? 70 : 0}};
  run_plan(*model.weights, make_plan(model.weights->model(), {.context = 128}, {&device, 1}), [](Engine& engine) {
    const BenchmarkOptions options{.runs = 1, .profile = true};
    if (!on_gpu()) {
      EXPECT_THAT(message_of<BadInput>([&] { benchmark(engine, options); }), testing::HasSubstr("one rank on a GPU"));
      return;
    }
    const BenchmarkResult result = benchmark(engine, options);
    int launches = 0;
    for (const ClassProfile& each : result.profile) launches += each.launches;
    EXPECT_EQ(launches, result.launches_per_token);
    EXPECT_EQ(result.profile.size(), 7);
  });
}

TEST_P(EngineTest, WithLocalityAWindowSharesMoreExpertsThanABatch) {
  ModelSpec model = RecordedModel("qwen4_exp_mtp").weights->model();
  model.moe.experts = 512;
  model.moe.top_k = 10;
  const auto distinct = [&](int sequences, int drafts) {
    BenchmarkResult result;
    const auto drive = [&](Engine& engine) { result = benchmark(engine, {.runs = 1, .sequences = sequences}); };
    run_job(*generated_weights(model, 1), {.context = 128, .sequences = sequences, .drafts = drafts}, drive,
            {.locality = Locality::kProse});
    return result.distinct_experts_step;
  };
  const double window = distinct(1, 4);
  EXPECT_GT(window, 20);
  EXPECT_LT(window, 0.9 * distinct(5, 0));
}

TEST_P(EngineTest, AStepOfSeveralWindowsCanBeRunAgainForAProfile) {
  const RecordedModel model("qwen4_exp");
  const RankDevice device{.host = "host", .free_bytes = kGiB, .spec = {.compute_capability = on_gpu() ? 70 : 0}};
  const Plan plan = make_plan(model.weights->model(), {.context = 128, .sequences = 2, .lookup = 2}, {&device, 1});
  run_plan(*model.weights, plan, [](Engine& engine) {
    Step step;
    for (int slot = 0; slot < 2; ++slot) {
      Sequence sequence = engine.new_sequence(slot);
      sequence.tokens = {slot + 1};
      const int first = step.verify(sequence, std::vector<int32_t>{5, 6});
      for (int row = first; row < first + 3; ++row) step.sample(row, {});
    }
    const std::vector<ClassProfile> profile = engine.profile(step, {.context = 128, .sequences = 2});
    EXPECT_EQ(profile.size(), on_gpu() ? 7 : 0);
    const std::vector<uint64_t> uses = engine.expert_uses();
    const uint64_t routes = std::reduce(uses.begin(), uses.end());
    EXPECT_GE(routes, 6 * engine.model().moe.top_k * engine.model().moe_layer_count());
  });
}

}  // namespace
}  // namespace volley
