#include "runtime/capacity/capacity.h"

#include <gmock/gmock.h>

#include "planner/hardware/cluster.h"
#include "tests/model/models.h"

namespace volley {
namespace {

using testing::DoubleNear;

class Capacity : public testing::Test {
 protected:
  Capacity() { set_expert_format(model, "awq"); }

  std::vector<RankDevice> gpus(const char* list) const { return parse_gpus(list, catalogue); }
  LoadPrediction load(const Settings& settings, const char* list, const Traffic& workload, int users) const {
    const Plan plan = make_plan(model, settings, gpus(list));
    return predict_load(model, settings, std::span(&plan, 1), workload, users);
  }

  const Catalogue catalogue;
  ModelSpec model = real_model_with_head();
  const char* node = "4xv100-sxm2-32gb";
};

TEST_F(Capacity, ALoneUserGetsWhatThePlanPredictsForOneRequest) {
  const Settings settings{.tp = 4, .context = 4096, .chunk = 1024, .drafts = 0};
  const Plan plan = make_plan(model, settings, gpus(node));
  const LoadPrediction alone = load(settings, node, {{.prompt_tokens = 4000, .answer_tokens = 90}}, 1);
  EXPECT_THAT(alone.tokens_per_second_per_user / plan.decode_tokens_per_second(), DoubleNear(1, 0.01));
  EXPECT_THAT(alone.first_token_seconds / plan.predicted.prefill_seconds, DoubleNear(1, 0.05));
}

TEST_F(Capacity, FixedDraftsGainWhatTheirAcceptanceAndTheirCostImply) {
  const Settings settings{.tp = 4, .context = 2048, .drafts = 3};
  const Plan plan = make_plan(model, settings, gpus(node));
  const StepCosts costs = step_costs(model, plan, 2048);
  for (const double chance : {0.0, 0.5, 1.0}) {
    const double tokens = 1 + chance + chance * chance + chance * chance * chance;
    EXPECT_THAT(predict_speculation(model, settings, plan, chance) / plan.decode_tokens_per_second() /
                    (tokens * costs.seconds({}) / costs.seconds({1, 4, 3})),
                DoubleNear(1, 0.03));
  }
}

TEST_F(Capacity, DraftsThatAdaptLoseLittleWhenAllAreWrong) {
  const Settings settings{.tp = 4, .context = 2048};
  const Plan plan = make_plan(model, settings, gpus(node));
  ASSERT_EQ(plan.drafts(), 4);
  EXPECT_GT(predict_speculation(model, settings, plan, 0) / plan.decode_tokens_per_second(), 0.95);
}

TEST_F(Capacity, UsersBeyondTheSequencesWaitInTheQueue) {
  const Settings settings{.tp = 4, .context = 1024, .drafts = 0};
  const Traffic workload{{.prompt_tokens = 500, .answer_tokens = 100}};
  const LoadPrediction one = load(settings, node, workload, 1);
  const LoadPrediction three = load(settings, node, workload, 3);
  EXPECT_THAT(three.tokens_per_second / one.tokens_per_second, DoubleNear(1, 0.05));
  EXPECT_THAT(three.first_token_seconds - one.first_token_seconds, DoubleNear(2 * 100 / one.tokens_per_second, 0.1));
}

TEST_F(Capacity, StagesWorkOnDifferentUsersAtOnce) {
  const Settings settings{
      .tp = 1, .pp = 4, .context = 1024, .sequences = 4, .drafts = 0, .objective = Objective::kThroughput};
  const Traffic workload{{.prompt_tokens = 2, .answer_tokens = 300}};
  EXPECT_GT(load(settings, node, workload, 4).tokens_per_second,
            3.3 * load(settings, node, workload, 1).tokens_per_second);
}

TEST_F(Capacity, AChunkBesideStreamsFitsThePauseUnlessThatHalvesPrefill) {
  const auto chunk = [&](const char* list, double pause) {
    const Plan plan = make_plan(model, {.context = 32768, .chunk = 4096}, gpus(list));
    const StepPrices prices(model, {}, plan, {.prompt_tokens = 32768});
    const auto time_of = [&](int rows) { return prices.seconds({rows, rows, 1}); };
    const int rows = paced_rows(model, plan, pause);
    return std::pair(time_of(rows), rows / time_of(rows) / (4096 / time_of(4096)));
  };
  EXPECT_THAT(chunk("h200", 0.1).first, DoubleNear(0.059, 0.001));
  EXPECT_EQ(chunk("h200", 1000).second, 1);
  const auto [seconds, speed] = chunk("h200", 0.025);
  EXPECT_GT(seconds, 0.025);
  EXPECT_THAT(speed, DoubleNear(0.51, 0.01));
  EXPECT_EQ(chunk("rtx-3090", 0.1).second, 1) << "each chunk streams in most of the experts";
}

TEST_F(Capacity, ACachedPromptShortensTheWait) {
  const Settings settings{.tp = 4, .context = 32768, .drafts = 0};
  const auto wait = [&](int cached) { return load(settings, node, {{30'000, cached, 50}}, 1).first_token_seconds; };
  EXPECT_THAT(wait(27'000) / wait(0), DoubleNear(0.11, 0.02));
}

TEST_F(Capacity, ACrowdGetsEveryCardAndALoneUserTheFastestLayout) {
  const std::vector<RankDevice> cards = parse_cluster(example_cluster("dgx-1"), "dgx-1", catalogue);
  const Settings settings{.context = 1024};
  const Question question{model, settings, cards, DeviceChoice::kBest};
  const Demand demand{.workload = {{.prompt_tokens = 200, .answer_tokens = 100}}};
  const Deployment alone = plan_for_users(question, demand, 1).front();
  EXPECT_EQ(alone.plans.size(), 1);
  EXPECT_EQ(alone.plans.front().tp, 4);
  const Deployment crowd = plan_for_users(question, demand, 16).front();
  EXPECT_EQ(crowd.plans.size() * crowd.plans.front().ranks.size(), 8);
  EXPECT_EQ(crowd.plans.size() * crowd.plans.front().limits().sequences, 16);
}

TEST_F(Capacity, TheMostUsersMeetTheLevelAndOneMoreDoesNot) {
  const std::vector<RankDevice> cards = gpus(node);
  const Settings settings{.tp = 4, .pp = 1, .context = 1024};
  const Question question{model, settings, cards, DeviceChoice::kBest};
  Demand demand{.workload = {{.prompt_tokens = 200, .answer_tokens = 100}}, .level = {.min_speed = 50}};
  const auto speed = [&](int users) {
    return plan_for_users(question, demand, users).front().load.value_or(LoadPrediction()).tokens_per_second_per_user;
  };
  const int most = most_users(question, demand);
  ASSERT_GT(most, 1);
  EXPECT_GE(speed(most), 50);
  EXPECT_LT(speed(most + 1), 50);
  demand.level = {.max_first_token = 1e-6};
  EXPECT_EQ(most_users(question, demand), 0);
}

}  // namespace
}  // namespace volley
