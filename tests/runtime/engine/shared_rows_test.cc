#include <gmock/gmock.h>

#include "tests/runtime/engine/requests.h"

namespace volley {
namespace {

// Grids of threads run on the CPU only; tests/launch covers GPU ranks.
class SharedRowsTest : public EngineTest {
 protected:
  static void run_grid(const WeightSource& weights, Settings settings, bool halves,
                       const std::function<void(Engine&)>& drive) {
    settings.context = 256;
    Plan plan = plan_job(weights, settings);
    if (halves) plan.halved_rows = kFewestSharedRows;
    run_plan(weights, plan, drive);
  }

  static std::vector<float> logprobs(const RecordedModel& model, const Settings& settings, bool halves) {
    Scores scores;
    run_grid(*model.weights, settings, halves, [&](Engine& engine) { scores = score(engine, model.tokens); });
    return scores.logprobs;
  }
};
INSTANTIATE_TEST_SUITE_P(Devices, SharedRowsTest, testing::Values("cpu"), [](const auto& run) { return run.param; });

// No number of ranks divides these chunks or their halves.
TEST_P(SharedRowsTest, AgreesWithTransformersAndAnyPipelineCutGivesTheSameBits) {
  for (const char* name : {"qwen4_exp", "qwen4_exp_awq", "qwen3_5_moe", "llama", "qwen2", "granitemoe"}) {
    const RecordedModel model(name);
    ASSERT_GT(model.tokens.size(), 71);
    const int tp = valid_tp_degrees(model.weights->model(), {}).back();
    for (const bool halves : {false, true}) {
      SCOPED_TRACE(testing::Message() << name << " at TP " << tp << (halves ? " in halves" : ""));
      const std::vector<float> got = logprobs(model, {.tp = tp, .chunk = 71}, halves);
      EXPECT_LE(mean_difference(got, model.logprobs), kLossless);
      EXPECT_EQ(logprobs(model, {.tp = tp, .pp = 2, .chunk = 71}, halves), got);
    }
  }
}

TEST_P(SharedRowsTest, HalvesServePromptsBesideWindowsOfDrafts) {
  for (const char* name : {"qwen4_exp_mtp", "qwen3_5_mtp"}) {
    const auto weights = predictable(without_choices(RecordedModel(name).weights));
    run_grid(*weights, {.tp = 2, .pp = 2, .chunk = 90, .sequences = 24, .drafts = 3}, true, [&](Engine& engine) {
      Client client(engine);
      for (int seed = 0; seed < 24; ++seed) {
        client.send({.prompt = random_text(seed, seed % 4 == 3 ? 150 : 3 + seed), .max_tokens = 30});
      }
      client.finish_and_check();
      EXPECT_GT(client.stats().drafts.accepted, 0);
    });
  }
}

// On the CPU each rank sends its share to every other, which comes to the bytes of a ring.
TEST_P(SharedRowsTest, SendsTheBytesThatThePlanReports) {
  constexpr int kRows = 128;
  constexpr int kRanks = 4;
  const RecordedModel model("qwen4_exp");
  run_grid(*model.weights, {.tp = kRanks, .pp = 2, .chunk = kRows}, false, [&](Engine& engine) {
    Sequence sequence = engine.new_sequence();
    sequence.tokens = random_text(1, kRows + 1);
    const auto run = [&](int rows) {
      take_sent_bytes(Channel::kCollective);
      take_sent_bytes(Channel::kStage);
      Step step;
      step.sample(step.add(sequence, rows) + rows - 1, {});
      engine.run(step);
      engine.reports();
    };
    const Plan& plan = engine.plan();
    const ResidualShape& residual = engine.model().residual;
    run(kRows);
    EXPECT_EQ(take_sent_bytes(Channel::kCollective),
              2 * (kRanks - 1) * (kRows * plan.prefill_traffic.group_bytes + logit_bytes(engine.model())));
    EXPECT_EQ(take_sent_bytes(Channel::kStage), kRows * plan.prefill_traffic.hop_bytes);
    EXPECT_EQ(plan.prefill_traffic.hop_bytes, sizeof(float) * residual.streams * residual.hidden);
    run(1);
    EXPECT_EQ(take_sent_bytes(Channel::kStage), plan.decode_traffic.hop_bytes);
    EXPECT_EQ(plan.decode_traffic.hop_bytes, plan.prefill_traffic.hop_bytes);
  });
}

// A step that describes its distributions gathers whole rows on every rank.
TEST_P(SharedRowsTest, RanksThatDivideTheSamplingDrawTheSameTokensAndSendLess) {
  constexpr int kRanks = 4;
  const RecordedModel model("qwen4_exp");
  run_grid(*model.weights, {.tp = kRanks, .chunk = 48, .sequences = 48}, false, [&](Engine& engine) {
    const auto draw = [&](int rows, bool whole) {
      Sequence sequence = engine.new_sequence();
      sequence.tokens = random_text(1, rows);
      Step step{.describe = whole};
      step.add(sequence, rows);
      for (int row = 0; row < rows; ++row) {
        step.sample(row, {.temperature = 1, .top_p = 0.9F, .seed = 7});
        step.rank_alternatives();
      }
      take_sent_bytes(Channel::kCollective);
      engine.submit(step);
      const StepResult result = engine.collect();
      engine.take_distributions();
      std::vector<std::tuple<int32_t, float, int32_t>> drawn;
      drawn.reserve(rows);
      for (int row = 0; row < rows; ++row)
        drawn.emplace_back(result.samples[row].token, result.samples[row].logprob,
                           result.alternatives[row].at(1).token);
      engine.reports();
      return std::pair(drawn, static_cast<double>(take_sent_bytes(Channel::kCollective)));
    };
    for (const int rows : {17, 30, 48}) {
      const auto [expected, whole_bytes] = draw(rows, true);
      const auto [drawn, bytes] = draw(rows, false);
      EXPECT_EQ(drawn, expected);
      EXPECT_LT(bytes, whole_bytes);
    }
  });
}

TEST_P(SharedRowsTest, ATraceHasTheTurnsOfBothHalves) {
  const RecordedModel model("llama");
  run_grid(*model.weights, {.tp = 2, .chunk = 64}, true, [&](Engine& engine) {
    engine.start_trace();
    score(engine, std::span(model.tokens).first(70));
    const std::vector<StepSpan> steps = engine.take_trace().at(0);
    ASSERT_EQ(steps.size(), 2);
    const int reads = 2 * engine.model().draft_index() + 1;
    for (const int half : {0, 1}) {
      EXPECT_EQ(std::ranges::count_if(steps[0].parts,
                                      [&](const HalfSpan& part) { return part.transfers && part.half == half; }),
                reads);
    }
    EXPECT_THAT(steps[1].parts, testing::IsEmpty());
  });
}

}  // namespace
}  // namespace volley
