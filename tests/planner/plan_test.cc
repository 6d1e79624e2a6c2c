#include "planner/plan.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <limits>

#include "planner/layer_split.h"
#include "tests/planner/models.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;

std::vector<RankDevice> devices_of(const std::vector<size_t>& capacities, size_t on_a_host = 8) {
  std::vector<RankDevice> devices;
  for (const size_t capacity : capacities) {
    devices.push_back({"node" + std::to_string(devices.size() / on_a_host), "card", capacity});
  }
  return devices;
}

std::vector<RankDevice> equal_devices(size_t count, size_t capacity, size_t on_a_host = 8) {
  return devices_of(std::vector<size_t>(count, capacity), on_a_host);
}

size_t need_on_one_device(const ModelSpec& model, const Settings& settings) {
  return make_plan(model, settings, equal_devices(1, 1024 * kGiB)).ranks[0].ledger.total();
}

TEST(Settings, ValidDegreesFollowShapesAndFormats) {
  EXPECT_THAT(valid_tp_degrees(real_model({}), {}), ElementsAre(1, 2, 4, 8));
  EXPECT_THAT(valid_tp_degrees(real_model(), kInt8Trunk), ElementsAre(1, 2, 4, 8));
  ModelSpec model = tiny_model("llama");
  model.attention.heads = 12;
  model.attention.kv_heads = 3;
  model.feed_forward_width = 96;
  EXPECT_THAT(valid_tp_degrees(model, {}), ElementsAre(1, 3, 6, 12));
  EXPECT_THAT(valid_tp_degrees(model, kInt8Trunk), ElementsAre(1, 3, 6));
}

TEST(Settings, RefusalsSayWhatWouldBeValid) {
  const ModelSpec model = real_model();
  const auto refusal = [&](const Settings& settings) {
    return message_of<BadInput>([&] { check_settings(model, settings); });
  };
  EXPECT_THAT(refusal({.tp = 3}), AllOf(HasSubstr("2 KV heads"), EndsWith("Valid degrees: 1, 2, 4, 8")));
  for (const int tp : {-1, 0, 16, std::numeric_limits<int>::max()}) {
    EXPECT_THAT(refusal({.tp = tp}), EndsWith("Valid degrees: 1, 2, 4, 8"));
  }
  EXPECT_THAT(refusal({.pp = 49}), HasSubstr("--pp must be from 1 to 48"));
  EXPECT_THAT(refusal({.context = 262145}), HasSubstr("--context must be from 1 to 262144"));
  EXPECT_THAT(refusal({.chunk = 0}), HasSubstr("--chunk"));
  EXPECT_THAT(refusal({.sequences = 0}), HasSubstr("sequences"));
  EXPECT_THAT(refusal({.weights = {.trunk_group = 24}}), HasSubstr("--trunk-group"));
  EXPECT_THAT(refusal({.weights = {.awq_metadata_bytes = 2}}), HasSubstr("--awq-metadata"));
}

TEST(Plan, FillsInTheDefaults) {
  const Plan real = make_plan(real_model(), {}, equal_devices(4, 31 * kGiB));
  EXPECT_EQ(real.tp, 4);
  EXPECT_EQ(real.limits().context, 8192);
  EXPECT_EQ(real.limits().rows, 512);
  EXPECT_EQ(real.ranks[3].shard.tp_rank, 3);
  EXPECT_EQ(real.ranks[3].expert_slots, 24'576);

  const ModelSpec tiny = tiny_model("llama");
  EXPECT_EQ(make_plan(tiny, {}, equal_devices(1, kGiB)).limits().context, 1024);
  const Settings settings{.context = 65, .sequences = 100, .saved_states = 2};
  const StageShard shard = make_plan(tiny, settings, equal_devices(1, kGiB)).ranks[0].shard;
  EXPECT_EQ(shard.limits.rows, 100);
  EXPECT_EQ(shard.kv_pages, 200);
  EXPECT_EQ(shard.state_slots, 102);
}

TEST(Plan, ChoosesTheGrid) {
  const ModelSpec model = real_model();
  const auto grid = [&](const Settings& settings, const std::vector<RankDevice>& devices) {
    const Plan plan = make_plan(model, settings, devices);
    return std::pair(plan.tp, plan.pp);
  };
  EXPECT_EQ(grid({}, equal_devices(8, 31 * kGiB)), std::pair(8, 1));
  EXPECT_EQ(grid({}, equal_devices(4, 31 * kGiB, 2)), std::pair(2, 2));
  EXPECT_EQ(grid({}, equal_devices(3, 31 * kGiB)), std::pair(1, 3));
  EXPECT_EQ(grid({}, devices_of({70 * kGiB, 15 * kGiB})), std::pair(1, 2));
  EXPECT_EQ(grid({.tp = 2}, equal_devices(6, 31 * kGiB)), std::pair(2, 3));
  EXPECT_EQ(grid({.pp = 1}, equal_devices(4, 31 * kGiB, 2)), std::pair(4, 1));
  EXPECT_THAT(message_of<BadInput>([&] { grid({.tp = 2, .pp = 2}, equal_devices(3, kGiB)); }), HasSubstr("3 ranks"));
  EXPECT_THAT(message_of<BadInput>([&] { grid({}, {}); }), HasSubstr("0 ranks"));
}

TEST(Plan, UsesTheFewestDevicesThatHoldTheModel) {
  const ModelSpec model = real_model();
  const std::vector<RankDevice> devices = equal_devices(8, 31 * kGiB);
  EXPECT_EQ(choose_rank_count(model, {}, devices), 3);
  EXPECT_EQ(choose_rank_count(model, {.tp = 2}, devices), 4);
  EXPECT_EQ(choose_rank_count(model, {.pp = 3}, devices), 3);
  EXPECT_EQ(choose_rank_count(model, {.pp = 2}, devices), 4);
  EXPECT_THAT(message_of<DoesNotFit>([&] { choose_rank_count(model, {.tp = 2}, std::span(devices).first(3)); }),
              HasSubstr("--tp 2 --pp 1"));
}

TEST(LayerSplit, FollowsUnevenLayersAndDevices) {
  const std::vector<LayerBytes> layers{{40}, {40}, {10}, {10}, {10}, {10}};
  EXPECT_THAT(split_layers(layers, 0, std::vector<size_t>{85, 45}), ElementsAre(Range{0, 2}, Range{2, 4}));
  EXPECT_THAT(split_layers(layers, 0, std::vector<size_t>{45, 85}), ElementsAre(Range{0, 1}, Range{1, 5}));
  EXPECT_THAT(split_layers(layers, 0, std::vector<size_t>{1000, 0}), ElementsAre(Range{0, 5}, Range{5, 1}));
}

TEST(Plan, NoOtherCutLeavesTheFullestDeviceEmptier) {
  ModelSpec model = tiny_model("qwen4_exp");
  model.layers.resize(9, model.layers[0]);
  model.layers[6] = model.layers[3];
  for (const size_t first_capacity : {20, 23, 26, 30, 40, 60}) {
    const std::vector<RankDevice> devices = devices_of({first_capacity * kMiB, 30 * kMiB, 25 * kMiB});
    const Plan plan = make_plan(model, {.pp = 3, .chunk = 64}, devices);
    const auto fullest = [&](int second, int third) {
      const std::array<Range, 3> stages{{{0, second}, {second, third - second}, {third, 9 - third}}};
      double most = 0;
      for (int stage = 0; stage < 3; ++stage) {
        StageShard shard = plan.ranks[stage].shard;
        shard.layers = stages[stage];
        most = std::max(most, fullness(counted_ledger(model, shard).total(), devices[stage].capacity_bytes));
      }
      return most;
    };
    const double chosen = fullest(plan.ranks[1].shard.layers.first, plan.ranks[2].shard.layers.first);
    for (int second = 1; second < 8; ++second) {
      for (int third = second + 1; third < 9; ++third) EXPECT_LE(chosen, fullest(second, third));
    }
  }
}

TEST(Plan, ARefusalNamesTheNeedAndASettingThatFits) {
  const ModelSpec model = real_model();
  const size_t need = need_on_one_device(model, {});
  const auto refusal = [&](size_t capacity) {
    return message_of<DoesNotFit>([&] { make_plan(model, {}, equal_devices(1, capacity)); });
  };
  EXPECT_EQ(refusal(need), "nothing was thrown");
  EXPECT_THAT(refusal(need - kMiB),
              AllOf(HasSubstr("rank 0 (card on node0) needs " + format_bytes(need)), HasSubstr("1.00 MiB short"),
                    HasSubstr("Largest items: expert_slots 66.80 GiB, trunk "), EndsWith("fits with --chunk 256")));
  EXPECT_LE(need_on_one_device(model, {.chunk = 256}), need - kMiB);
  EXPECT_THAT(refusal(need - 2 * kGiB), EndsWith("fits with --trunk int8"));
  EXPECT_LE(need_on_one_device(model, {.weights = kInt8Trunk}), need - 2 * kGiB);
  EXPECT_THAT(refusal(16 * kGiB), AllOf(HasSubstr("has 16.00 GiB"), HasSubstr("more or larger devices")));
}

}  // namespace
}  // namespace volley
