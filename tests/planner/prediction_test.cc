#include <fmt/format.h>
#include <gmock/gmock.h>

#include "model/memory/rank_shapes.h"
#include "planner/advice.h"
#include "planner/cost/fit.h"
#include "planner/cost/hit_rate.h"
#include "planner/cost/speed_ranges.h"
#include "planner/cost/step_costs.h"
#include "planner/cost/work.h"
#include "planner/hardware/cluster.h"
#include "planner/plan_file.h"
#include "tests/model/models.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::HasSubstr;

ByCost work_of(const ModelSpec& model, const StageShard& shard) {
  return count_work(counted_stage(model, shard), shard.limits);
}

TEST(Work, CountsTheBytesOfTheBandwidthFloor) {
  const ModelSpec model = real_model();
  const StageShard shard = shard_of(model, kInt8Trunk);
  double bytes = 0;
  for (const Cost cost : kAllCosts) {
    if (for_one_row(cost) && info(cost).unit == Unit::kBytes) bytes += work_of(model, shard)[cost];
  }
  EXPECT_NEAR(bytes / static_cast<double>(decode_bytes(counted_stage(model, shard), {8191})), 1, 0.005);
}

TEST(Work, OfAShardAloneIsThatOfARank) {
  const ModelSpec model = real_model();
  const ModelSpec part = shard_as_model(model, 4);
  const ByCost in_a_group = work_of(model, shard_of(model, kInt8Trunk, 4));
  const ByCost alone = work_of(part, shard_of(part, kInt8Trunk));
  for (const Cost cost : kAllCosts) EXPECT_NEAR(alone[cost], in_a_group[cost], 0.002 * alone[cost]) << info(cost).name;
}

TEST(Fit, PredictsADeviceThatItWasNotStartedFrom) {
  DeviceSpec truth = Catalogue().named("v100-sxm2-32gb");
  for (const Cost cost : kAllCosts)
    truth.constants[cost] = info(cost).start * (0.4 + 0.7 * (static_cast<int>(cost) % 4));
  const auto measure = [&](int trial) {
    ModelSpec model = real_model();
    set_expert_format(model, std::array{"awq", "bf16", "q2_0"}[trial % 3]);
    model.layers.resize(8 + trial % 5 * 10);
    StageShard shard = shard_of(model, trial % 2 == 0 ? kInt8Trunk : WeightSettings{}, trial % 7 < 3 ? 2 : 1);
    shard.limits = {128 << trial % 4, 1, 1024 << trial % 7};
    Arena counting;
    const StageMemory memory = lay_out_stage(model, shard, counting);
    const int sequences = 2 << trial % 5;
    std::array<Measurement, 3> of_trial{
        {{step_work(model, memory, shard.limits.context, {})},
         {step_work(model, memory, shard.limits.context, {sequences, sequences * (1 + trial % 3)})},
         {prefill_work(memory, shard.limits.context, shard.limits.rows)}}};
    for (Measurement& each : of_trial) each.seconds = predicted_seconds(each.work, truth);
    return of_trial;
  };
  std::vector<Measurement> measurements;
  for (int trial = 0; trial < 24; ++trial) std::ranges::copy(measure(trial), std::back_inserter(measurements));
  DeviceSpec fitted = truth;
  fitted.constants = fit_constants(truth, measurements);
  for (int trial = 24; trial < 36; ++trial) {
    const auto [token, batch, prefill] = measure(trial);
    EXPECT_NEAR(predicted_seconds(token.work, fitted) / token.seconds, 1, 0.03);
    EXPECT_NEAR(predicted_seconds(batch.work, fitted) / batch.seconds, 1, 0.05);
    EXPECT_NEAR(predicted_seconds(prefill.work, fitted) / prefill.seconds, 1, 0.05);
  }
}

// Slots of 24,576 and the hit rates that Strata and colibri report with them.
TEST(Fit, LendsHoppersPrefillToHopperAlone) {
  const Catalogue catalogue;
  const ByCost ampere = catalogue.borrowed_constants(86);
  const ByCost hopper = catalogue.borrowed_constants(90);
  const ByCost blackwell = catalogue.borrowed_constants(120);
  EXPECT_LT(hopper[Cost::kPrefillDenseFlops], ampere[Cost::kPrefillDenseFlops]);
  EXPECT_GE(hopper[Cost::kPrefillDenseFlops], 1);
  for (const Cost cost : kAllCosts) EXPECT_EQ(blackwell[cost], (for_prefill(cost) ? ampere : hopper)[cost]);
}

TEST(HitRate, FollowsThePublishedPoints) {
  for (const auto& [slots, hits] : {std::pair(352, 0.223),
                                    {1536, 0.46},
                                    {4105, 0.645},
                                    {4866, 0.697},
                                    {12'758, 0.95},
                                    {15'553, 0.96},
                                    {22'473, 0.995}}) {
    EXPECT_NEAR(usual_hit_rate(slots / 24'576.0), hits, 0.055) << slots;
  }
}

TEST(HitRate, FollowsAHeatProfile) {
  ModelSpec model = tiny_model("qwen4_exp");
  model.layers.resize(2);
  const std::string text = heat_file_text(std::vector<uint64_t>{0, 6, 1, 0, 3, 0, 2, 2, 2, 2, 2, 0}, 6);
  const std::vector<double> curve = hit_curve(parse_heat_file(text, "heat.json", model), 6);
  EXPECT_DOUBLE_EQ(hit_rate(curve, 6, {0, 2}, 1 / 6.0), 0.4);
  EXPECT_DOUBLE_EQ(hit_rate(curve, 6, {0, 2}, 0.25), 0.525);
  EXPECT_NEAR(hit_rate(curve, 6, {0, 1}, 1 / 6.0), 0.6, 1e-12);
  EXPECT_NEAR(hit_rate(curve, 6, {1, 1}, 1 / 6.0), 0.2, 1e-12);
  const std::string unused = heat_file_text(std::vector<uint64_t>{0, 6, 1, 0, 3, 0, 0, 0, 0, 0, 0, 0}, 6);
  EXPECT_THAT(message_of<BadInput>([&] { parse_heat_file(unused, "heat.json", model); }), HasSubstr("of layer 1"));
  EXPECT_THAT(message_of<BadInput>([&] { parse_heat_file(text, "heat.json", real_model()); }), HasSubstr("48 layers"));
}

TEST(Prediction, NamesTheBottleneckAndGainsThatComeTrue) {
  const ModelSpec model = real_model();
  const std::vector<RankDevice> card = parse_gpus("v100-pcie-16gb", {});
  Settings settings;
  const Plan plan = make_plan(model, settings, card);
  EXPECT_EQ(plan.predicted.prefill.largest(), Part::kMisses);
  const std::vector<Suggestion> suggestions = suggest({model, settings, card, DeviceChoice::kBest}, plan);
  ASSERT_FALSE(suggestions.empty());
  EXPECT_EQ(suggestions[0].flags, "--trunk int8");
  settings.weights = kInt8Trunk;
  EXPECT_DOUBLE_EQ(make_plan(model, settings, card).decode_tokens_per_second(),
                   (1 + suggestions[0].decode_gain) * plan.decode_tokens_per_second());
}

// 1Cat-vLLM's records on four V100s, with NVFP4 experts and no speculation.
TEST(Prediction, TheRangeForV100sHoldsThePublishedSpeeds) {
  ModelSpec model = real_model();
  set_expert_format(model, "nvfp4");
  for (const auto& [context, decode, prefill] :
       {std::tuple{8192, 97.83, 6937}, {65'536, 90.73, 6246}, {131'072, 83.81, 5830}, {261'631, 73.98, 5137}}) {
    const Plan plan = make_plan(model, {.tp = 4, .context = context}, parse_gpus("4xv100-sxm2-32gb", {}));
    const SpeedRanges ranges = speed_ranges(plan).value_or(SpeedRanges());
    EXPECT_THAT(ranges.decode, testing::FieldsAre(testing::Lt(decode), testing::Gt(decode))) << context;
    EXPECT_THAT(ranges.prefill, testing::FieldsAre(testing::Lt(prefill), testing::Gt(prefill))) << context;
  }
}

TEST(Prediction, HasARangeOnlyForWhatWasNotMeasured) {
  std::vector<RankDevice> card = parse_gpus("h200", {});
  card[0].spec.measured = true;
  EXPECT_FALSE(speed_ranges(make_plan(real_model(), {}, card)));
  EXPECT_TRUE(speed_ranges(make_plan(real_model(), {.expert_slots = 5000}, card)));
}

TEST(Misses, FollowTheHostsMeasuredRates) {
  ModelSpec model = real_model();
  set_expert_format(model, "iq3_xxs");
  const auto misses = [&](std::string_view rates) {
    const std::string text = fmt::format("[[host]]\nname = 'a'\ngpus = ['rtx-3090']\n{}", rates);
    return make_plan(model, {.chunk = 512}, parse_cluster(text, "cluster.toml", {})).predicted;
  };
  const Prediction plain = misses("");
  const Prediction other_format = misses("experts_gb_s = {q4_k = [90, 90]}");
  const Prediction fast_cores = misses("experts_gb_s = {iq3_xxs = [90, 90]}");
  const Prediction slow_bus = misses("pcie_gb_s = 6.55");
  EXPECT_EQ(other_format.decode[Part::kMisses], plain.decode[Part::kMisses]);
  EXPECT_LT(fast_cores.decode[Part::kMisses], 0.6 * plain.decode[Part::kMisses]);
  EXPECT_EQ(fast_cores.prefill[Part::kMisses], plain.prefill[Part::kMisses]);
  EXPECT_NEAR(slow_bus.prefill[Part::kMisses] / plain.prefill[Part::kMisses], 4, 0.1);
  EXPECT_THAT(message_of<BadInput>([&] { misses("experts_gb_s = {q4k = [1, 1]}"); }), HasSubstr("'q4_k'"));
  EXPECT_THAT(message_of<BadInput>([&] { misses("experts_gb_s = {q4_k = [1]}"); }), HasSubstr("two rates"));
}

TEST(HostRates, ComeFromADeviceFileUnlessTheClusterHasItsOwnAndStopAtTheCardsBus) {
  Catalogue catalogue;
  catalogue.add("[host]\npcie_gb_s = 50\nexperts_gb_s = {q4_k = [40, 50]}", "host.toml");
  const std::vector<RankDevice> listed = parse_gpus("rtx-5090,v100-pcie-32gb", catalogue);
  EXPECT_EQ(listed[0].pcie_bandwidth(), 50e9);
  EXPECT_EQ(listed[1].pcie_bandwidth(), 13.1e9);
  const std::vector<RankDevice> cluster = parse_cluster(
      "[[host]]\nname = 'a'\ngpus = ['rtx-5090']\n[[host]]\nname = 'b'\ngpus = ['rtx-5090']\nram_gb_s = 9",
      "cluster.toml", catalogue);
  EXPECT_EQ(cluster[0].host_spec, catalogue.host());
  EXPECT_EQ(cluster[1].host_spec, HostSpec{.ram_bandwidth = 9e9});
}

TEST(Misses, GrowFasterThanTheRequestsOnceTheirTopicsOverflowTheCache) {
  const MoeShape moe = real_model().moe;
  for (const Routing routing : {Routing::kUsual, Routing::kProse, Routing::kCode}) {
    const auto absent = [&](int sequences, int rows) {
      return absent_experts(moe, routing, 0.33, usual_hit_rate(0.33), {sequences, rows});
    };
    EXPECT_GT(absent(4, 4), 4 * absent(1, 1));
    EXPECT_LT(absent(1, 4), 4 * absent(1, 1));
    EXPECT_LT(absent(64, 256), 0.67 * moe.experts);
  }
}

// Published for prose and code, as in docs/cache.md.
TEST(Routing, WindowsUseThePublishedNumbersOfExperts) {
  const MoeShape moe = real_model().moe;
  for (const auto& [rows, prose, code] : {std::tuple{4, 25.4, 27.7}, {8, 40.8, 45.0}, {16, 61.6, 70.0}}) {
    EXPECT_NEAR(used_experts(moe, Routing::kProse, {1, rows}) / prose, 1, 0.08) << rows;
    EXPECT_NEAR(used_experts(moe, Routing::kCode, {1, rows}) / code, 1, 0.12) << rows;
  }
}

TEST(Prediction, PaysForContextLinksAndHops) {
  const auto plan = [](const char* gpus, int tp, int context) {
    return make_plan(real_model(), {.tp = tp, .context = context}, parse_gpus(gpus, {}));
  };
  const Plan linked = plan("4xv100-sxm2-32gb", 4, 8192);
  // Published: 96 all-reduces of NCCL over PCIe take 1.5 to 1.9 ms.
  EXPECT_NEAR(plan("4xv100-pcie-32gb", 4, 8192).predicted.decode[Part::kCollectives], 1.7e-3, 0.2e-3);
  EXPECT_LT(linked.predicted.decode[Part::kCollectives], 1.2e-3);
  EXPECT_GT(plan("4xv100-sxm2-32gb", 4, 262'144).predicted.decode[Part::kAttention],
            linked.predicted.decode[Part::kAttention]);
  const Plan staged = plan("4xv100-sxm2-32gb", 1, 8192);
  EXPECT_GT(staged.predicted.decode[Part::kHops], 0);
  EXPECT_EQ(staged.predicted.decode[Part::kCollectives], 0);
  // Sixteen chunks pass four equal stages in 19 turns; these are nearly equal.
  const double stages_at_work = staged.predicted.prefill.total() / staged.predicted.prefill_seconds;
  EXPECT_THAT(stages_at_work, testing::AllOf(testing::Gt(2.5), testing::Le(4 * 16 / 19.0)));
}

TEST(Prediction, ACpuPaysForNoTilesAndKeepsTheConstantOfAnOlderFile) {
  Catalogue catalogue;
  DeviceSpec cpu{.memory_bytes = 16 * kGiB};
  cpu.constants[Cost::kPrefillCpuFlops] = 7;
  std::string text = device_file_text(cpu);
  text.replace(text.find("prefill_cpu_flops"), info(Cost::kPrefillCpuFlops).name.size(), "prefill_dense_flops");
  catalogue.add(text, "cpu.toml");
  cpu = catalogue.named("cpu");
  EXPECT_EQ(cpu.constants[Cost::kPrefillCpuFlops], 7);

  const ModelSpec model = real_model();
  const StageMemory memory = counted_stage(model, shard_of(model, kInt8Trunk));
  const auto seconds = [&](int rows) {
    return time_work(prefill_work(memory, rows, rows), cpu).prefill[Part::kProjections];
  };
  const double each = seconds(11) - seconds(10);
  EXPECT_NEAR(seconds(129) - seconds(128), each, 1e-6 * each);
  EXPECT_NEAR(seconds(600) - seconds(10), 590 * each, 1e-6 * each);
}

TEST(Prediction, ADenseLayerReadsNoFasterThanTheDataSheet) {
  const DeviceSpec card = Catalogue().named(kReferenceDevice);
  for (const Cost cost : {Cost::kPlainBytes, Cost::kPlainBlockBytes}) {
    ByCost work;
    work[cost] = 1e9;
    EXPECT_GE(time_work(work, card).decode.total(), 1e9 * card.unit_time(Unit::kBytes)) << info(cost).name;
  }
}

}  // namespace
}  // namespace volley
