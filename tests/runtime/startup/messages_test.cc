#include "runtime/startup/messages.h"

#include <gmock/gmock.h>

#include "planner/hardware/cluster.h"

namespace volley {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::Optional;

TEST(StartupMessages, AConfigArrivesWhole) {
  const Settings settings{1,
                          2,
                          3,
                          4,
                          5,
                          6,
                          {Precision::kInt8, 7, Precision::kNative, 8, Precision::kInt8, true},
                          9,
                          10,
                          17,
                          false,
                          true,
                          StorePlace::kDisk,
                          true,
                          Objective::kThroughput,
                          {0.5},
                          1ULL << 41,
                          true,
                          Vision::kOn,
                          18};
  const EngineConfig config = decode_engine_config(encode(EngineConfig{
      {"path \xff", GeneratedWeights{"awq", "q8_0", 11}, {true, "a/b", "head"}, {false, "c/d", "tower"}, Yarn{4, 20}},
      {DeviceKind::kCuda, {1ULL << 40}, {12, 13}, true, {{"name", "text"}}, Seconds{14}, 19, {1ULL << 43}},
      {settings, TextFile{"plan", "{}"}},
      {15, {MissWay::kHost, "avx2", "/store", {16}, Locality::kProse, true}},
      AllReduce::kPeer,
      false,
      "heat",
      PrefixStoreConfig{"/prefixes", 1ULL << 42}}));
  EXPECT_THAT(config.weights,
              FieldsAre("path \xff", Optional(FieldsAre("awq", "q8_0", 11)), FieldsAre(true, "a/b", "head"),
                        FieldsAre(false, "c/d", "tower"), Optional(FieldsAre(4, 20))));
  EXPECT_THAT(config.devices,
              FieldsAre(DeviceKind::kCuda, ElementsAre(1ULL << 40), ElementsAre(12, 13), true,
                        ElementsAre(FieldsAre("name", "text")), Seconds{14}, 19, ElementsAre(1ULL << 43)));
  EXPECT_THAT(config.planning.settings,
              FieldsAre(1, 2, 3, 4, 5, 6, FieldsAre(Precision::kInt8, 7, Precision::kNative, 8, Precision::kInt8, true),
                        9, 10, 17, false, true, StorePlace::kDisk, true, Objective::kThroughput, ElementsAre(0.5),
                        1ULL << 41, true, Vision::kOn, 18));
  EXPECT_THAT(config.planning.saved_plan, Optional(FieldsAre("plan", "{}")));
  EXPECT_THAT(config.host,
              FieldsAre(15, FieldsAre(MissWay::kHost, "avx2", "/store", ElementsAre(16), Locality::kProse, true)));
  EXPECT_EQ(config.all_reduce, AllReduce::kPeer);
  EXPECT_THAT(config.overlap, Optional(false));
  EXPECT_EQ(config.heat_file, "heat");
  EXPECT_THAT(config.prefix_store, Optional(FieldsAre("/prefixes", 1ULL << 42)));
}

TEST(StartupMessages, WhatIsZeroOrEmptyDiffersFromWhatIsUnset) {
  const EngineConfig config = decode_engine_config(encode(EngineConfig{
      .weights = {.generated = GeneratedWeights{}}, .planning = {{.expert_slots = 0, .drafts = 0, .prefix_ram = 0}}}));
  EXPECT_TRUE(config.weights.generated);
  EXPECT_EQ(config.planning.settings.expert_slots, 0);
  EXPECT_EQ(config.planning.settings.drafts, 0);
  EXPECT_EQ(config.planning.settings.context, std::nullopt);
  EXPECT_EQ(config.planning.settings.weights.hyper_connections, std::nullopt);
  EXPECT_EQ(config.host.cache.locality, std::nullopt);
  EXPECT_EQ(config.planning.settings.prefix_ram, 0);
  EXPECT_FALSE(config.planning.saved_plan);
  EXPECT_FALSE(config.prefix_store);
  EXPECT_FALSE(decode_engine_config(encode(EngineConfig{})).weights.generated);
}

TEST(StartupMessages, ADeviceArrivesWhole) {
  RankDevice gpu = parse_gpus("4xv100-sxm2-32gb", Catalogue()).at(2);
  gpu.spec.multiprocessors = 80;
  gpu.host_spec.ram_bytes = 1;
  gpu.host_spec.pcie_bandwidth = 2;
  gpu.host_spec.expert_rates["awq"] = {3, 4};
  EXPECT_THAT(decode_rank_device(encode(gpu)),
              FieldsAre(gpu.host, gpu.name, gpu.free_bytes, gpu.limit_bytes, gpu.own_reserve, gpu.link_reserve,
                        gpu.index, gpu.nvlink_peers, gpu.spec, gpu.host_spec));
}

}  // namespace
}  // namespace volley
