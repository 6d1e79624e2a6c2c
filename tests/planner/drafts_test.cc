#include <gmock/gmock.h>

#include "model/config/published_head.h"
#include "planner/advice.h"
#include "planner/cost/step_costs.h"
#include "planner/hardware/cluster.h"
#include "planner/plan_file.h"
#include "tests/model/models.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using enum LedgerItem;
using testing::HasSubstr;

std::vector<RankDevice> cards(size_t count, size_t capacity = 512 * kGiB) {
  return std::vector<RankDevice>(count, {"node", "card", capacity});
}

TEST(Drafts, TheHeadHasThePublishedSize) {
  const ModelSpec model = real_model_with_head();
  const Plan plan = make_plan(model, {.pp = 2}, cards(2));
  const Ledger& last = plan.ranks[1].ledger;
  StageShard shard = plan.ranks[1].shard;
  int64_t weights = 0;
  for (const TensorSpec& tensor : tensors_of(counted_stage(model, shard))) {
    if (tensor.name.starts_with("mtp.")) weights += int64_t{tensor.held_rows()} * tensor.columns.count;
  }
  EXPECT_EQ(weights, 90'568'448);
  EXPECT_EQ(last[kDraftExperts], 4800 * kMiB);
  EXPECT_EQ(last[kEmbedding], plan.ranks[0].ledger[kEmbedding]);
  EXPECT_EQ(plan.ranks[0].ledger[kDraftExperts], 0);
  EXPECT_EQ(plan.ranks[0].expert_slots + plan.ranks[1].expert_slots, 48 * 512);
  shard.drafts = 0;
  EXPECT_EQ(last[kKvCache] - counted_ledger(model, shard)[kKvCache], 2112 * 8192);
  EXPECT_EQ(counted_ledger(model, shard)[kEmbedding], 0);
}

TEST(Drafts, TheHeadsExpertsAreResidentWhateverTheSlots) {
  const Plan plan = make_plan(real_model_with_head(), {.expert_slots = 100}, cards(1));
  EXPECT_EQ(plan.ranks[0].expert_slots, 100);
  EXPECT_EQ(plan.ranks[0].ledger[kDraftExperts], 4800 * kMiB);
}

TEST(Drafts, AreOnByDefaultWhereTheHeadFits) {
  const ModelSpec model = real_model_with_head();
  const Plan plan = make_plan(model, {}, cards(1));
  EXPECT_EQ(plan.drafts(), 4);
  EXPECT_FALSE(plan.drafts_asked_for);
  EXPECT_EQ(make_plan(model, {.chunk = 3}, cards(1)).drafts(), 2);
  EXPECT_EQ(make_plan(real_model(), {}, cards(1)).drafts(), 0);

  const std::vector<RankDevice> small = cards(1, plan.ranks[0].ledger.total() - kGiB);
  EXPECT_EQ(make_plan(model, {}, small).drafts(), 0);
  EXPECT_THAT(message_of<DoesNotFit>([&] { make_plan(model, {.drafts = 4, .expert_cache = false}, small); }),
              HasSubstr("It fits with --draft 0"));
}

TEST(Drafts, AreCopiedByDefaultUnlessTheirNumberIsGiven) {
  const auto lookup = [](const Settings& settings) {
    return make_plan(real_model_with_head(), settings, cards(1)).lookup();
  };
  EXPECT_EQ(lookup({}), 15);
  EXPECT_EQ(lookup({.chunk = 8}), 7);
  EXPECT_EQ(lookup({.drafts = 0}), 0);
  EXPECT_EQ(lookup({.drafts = 2}), 0);
  EXPECT_EQ(lookup({.drafts = 0, .lookup = 9}), 9);
  EXPECT_EQ(make_plan(real_model(), {}, cards(1)).lookup(), 15);
}

TEST(Drafts, AreCopiedOnlyAsFarAsTheMemoryThatIsLeftAllows) {
  const ModelSpec model = real_model_with_head();
  const size_t without = make_plan(model, {.chunk = 512, .lookup = 0}, cards(1)).ranks[0].ledger.total();
  const Plan plan = make_plan(model, {.chunk = 512}, cards(1, without + kMiB));
  EXPECT_TRUE(plan.all_experts_resident());
  EXPECT_EQ(plan.drafts(), 4);
  EXPECT_EQ(plan.lookup(), 4);
}

TEST(Drafts, CostMoreWhereFurtherRowsMissTheCache) {
  const auto window_in_tokens = [](const Settings& settings) {
    const StepCosts costs = step_costs(real_model(), make_plan(real_model(), settings, cards(1)), 2048);
    return costs.seconds({.rows = 5}) / costs.seconds({});
  };
  EXPECT_GT(window_in_tokens({.expert_slots = 1000}), window_in_tokens({}));
}

TEST(StepCosts, OneRowIsThePlansTokenAndMoreRowsCostMoreButLessEach) {
  for (const int count : {1, 4}) {
    const Plan plan = make_plan(real_model(), {.tp = std::min(count, 2), .context = 8192},
                                parse_gpus(std::to_string(count) + "xh200", {}));
    const StepCosts costs = step_costs(real_model(), plan, 8192);
    EXPECT_NEAR(costs.seconds({}) / plan.predicted.decode.total(), 1, 0.01);
    for (int rows = 2; rows <= 256; rows *= 2) {
      const double growth = costs.seconds({rows, rows}) / costs.seconds({rows / 2, rows / 2});
      EXPECT_GT(growth, 1) << rows;
      EXPECT_LT(growth, 2) << rows;
      EXPECT_LT(costs.seconds({1, rows}), costs.seconds({rows, rows})) << "a window shares its state and experts";
    }
  }
}

// The sizes are those of the published files. Of a Q4_K_M head's experts, gate and up are Q4_K and down is Q8_0.
TEST(Drafts, AShapeTakesTheHeadThatIsPublishedWithItsFormat) {
  const auto mebibytes = [](std::string_view experts) {
    ModelSpec model = real_model_with_head();
    set_published_formats(model, experts);
    return static_cast<double>(make_plan(model, {}, cards(1)).ranks[0].ledger[kDraftExperts]) / kMiB;
  };
  for (const char* experts : {"bf16", "awq", "nvfp4", "int4"}) EXPECT_EQ(mebibytes(experts), 4800) << experts;
  EXPECT_NEAR(mebibytes("fp8"), 2400, 48);
  for (const char* experts : {"q2_0", "q4_k", "q8_0"}) EXPECT_NEAR(mebibytes(experts), 900 + 850, 35) << experts;
}

TEST(Drafts, ThePlanSaysWhyItHasNoHead) {
  const auto why = [](const ModelSpec& model, const Settings& settings, size_t capacity) {
    return why_no_mtp_head(model, settings, search_plan(model, settings, cards(1, capacity), DeviceChoice::kBest));
  };
  ModelSpec model = real_model_with_head();
  const size_t whole = make_plan(model, {}, cards(1)).ranks[0].ledger.total();
  EXPECT_EQ(why(model, {}, whole), "");
  EXPECT_EQ(why(model, {.drafts = 0}, whole), "--draft is 0");
  EXPECT_THAT(why(model, {.chunk = 1}, whole), HasSubstr("--chunk"));
  EXPECT_THAT(why(model, {}, whole - kGiB), HasSubstr("without it every expert is resident"));
  EXPECT_THAT(why(model, {}, 24 * kGiB), HasSubstr("expert slots"));
  EXPECT_EQ(why(model, {.expert_cache = false}, whole - kGiB), "it does not fit");
  EXPECT_EQ(why(tiny_model("llama"), {}, whole), "");
  model.draft.reset();
  EXPECT_THAT(why(model, {}, whole), HasSubstr("--draft-model"));
  model.draft_problem = "it is cut short";
  EXPECT_EQ(why(model, {}, whole), "it cannot be used: it is cut short");
}

TEST(Drafts, AreRefusedWithTheReason) {
  ModelSpec model = real_model_with_head();
  const auto refusal = [&](const Settings& settings) {
    return message_of<BadInput>([&] { check_settings(model, settings); });
  };
  EXPECT_THAT(refusal({.drafts = 8}), HasSubstr("--draft must be from 0 to 7"));
  EXPECT_THAT(refusal({.drafts = -1}), HasSubstr("--draft must be from 0 to 7"));
  EXPECT_THAT(refusal({.chunk = 4, .drafts = 4}), HasSubstr("needs 5 rows in a step, but --chunk is 4"));
  EXPECT_THAT(refusal({.lookup = 16}), HasSubstr("--lookup must be from 0 to 15"));
  EXPECT_THAT(refusal({.chunk = 8, .lookup = 8}), HasSubstr("--lookup 8 needs 9 rows in a step, but --chunk is 8"));
  model.draft.reset();
  EXPECT_THAT(refusal({.drafts = 1}), HasSubstr("needs an MTP head, and this model has none"));
  model.draft_problem = "it is cut short";
  EXPECT_THAT(refusal({.drafts = 1}), HasSubstr("cannot be used: it is cut short"));
}

TEST(Drafts, SurviveAPlanFile) {
  const ModelSpec model = real_model_with_head();
  const auto restored = [&](std::optional<int> drafts, const ModelSpec& to_run) {
    const std::string text = plan_file_text(model, make_plan(model, {.pp = 2, .drafts = drafts}, cards(2)));
    return restore_plan(parse_plan_file(text, "p.json"), to_run, cards(2));
  };
  for (const std::optional<int> drafts : {std::optional<int>(), {0}, {4}, {7}}) {
    const Plan plan = restored(drafts, model);
    EXPECT_EQ(plan.drafts(), drafts.value_or(4));
    EXPECT_EQ(plan.drafts_asked_for, drafts.has_value());
    EXPECT_EQ(plan.lookup(), drafts ? 0 : 15);
  }
  EXPECT_EQ(restored(0, real_model()).drafts(), 0);
  ModelSpec with_another_head = model;
  with_another_head.draft = family_draft(model);
  EXPECT_LT(restored(4, with_another_head).ranks[1].ledger[kDraftExperts], 4800 * kMiB);
  EXPECT_THAT(message_of<BadInput>([&] { restored({}, real_model()); }), HasSubstr("this model has none"));
}

}  // namespace
}  // namespace volley
