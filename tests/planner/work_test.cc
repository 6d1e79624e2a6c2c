#include "planner/cost/work.h"

#include <gtest/gtest.h>

#include "tests/model/models.h"

namespace volley {
namespace {

TEST(RealModel, MovesThePublishedBytesForAToken) {
  const ModelSpec model = real_model();
  const auto gigabytes = [&](WeightSettings weights) {
    return static_cast<double>(decode_bytes(counted_stage(model, shard_of(model, weights)), {8192})) / 1e9;
  };
  EXPECT_NEAR(gigabytes(kInt8Trunk), 4.63 + 1.40 + 0.28, 0.03);
  EXPECT_NEAR(gigabytes({}), 8.62 + 1.40 + 0.28, 0.03);
}

TEST(RealModel, ReadsItsTrunkOnceForABatchAndItsHeadForEachDraft) {
  ModelSpec model = real_model_with_head();
  model.layer(model.draft_index()).experts = model.layers.front().experts;
  StageShard shard = shard_of(model, kInt8Trunk);
  shard.drafts = 4;
  const StageMemory memory = counted_stage(model, shard);
  const auto gigabytes = [&](const DecodeLoad& load) { return static_cast<double>(decode_bytes(memory, load)) / 1e9; };
  const double token = gigabytes({.context = 8192});
  EXPECT_NEAR(gigabytes({.context = 8192, .experts = 30}), token + 2 * 1.40, 0.01);
  EXPECT_NEAR(gigabytes({.context = 8192, .sequences = 5}), token + 4 * 0.28, 0.1);

  const double pass = gigabytes({.context = 8192, .drafts = 1}) - token;
  const double output_matrix = static_cast<double>(memory.head.value_or(Head{}).matrix.bytes()) / 1e9;
  const double layer = (token - output_matrix) / 48;
  EXPECT_NEAR(pass, output_matrix * (40'960 + 4'096) / model.vocabulary + layer, layer / 2);
  EXPECT_NEAR(gigabytes({.context = 8192, .drafts = 4}), token + 4 * pass, 1e-6);
}

TEST(Work, IsTheSameOnARealArenaAsOnOneThatCounts) {
  for (const char* name : {"qwen4_exp", "qwen4_exp_awq", "qwen3_5", "qwen3_5_moe", "qwen3", "llama"}) {
    const ModelSpec model = tiny_model(name);
    for (const WeightSettings weights : {WeightSettings{}, kInt8Trunk}) {
      const StageShard shard = shard_of(model, weights, 2, 1);
      const Ledger planned = counted_ledger(model, shard);
      std::vector<std::byte> block(planned.total());
      Arena arena(block, planned);
      EXPECT_EQ(decode_bytes(lay_out_stage(model, shard, arena), {50}), decode_bytes(counted_stage(model, shard), {50}))
          << name;
    }
  }
}

}  // namespace
}  // namespace volley
