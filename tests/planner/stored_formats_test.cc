#include <gmock/gmock.h>

#include <algorithm>

#include "model/memory/precisions.h"
#include "planner/cost/work.h"
#include "tests/model/models.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::HasSubstr;

ModelSpec with_experts(std::string_view name) {
  ModelSpec model = real_model();
  set_expert_format(model, name);
  return model;
}

void store_as(ModelSpec& model, TensorClass kind, StoredFormat format) {
  for (const TensorSpec& tensor : tensors_of(counted_stage(model, shard_of(model)))) {
    if (tensor.kind == kind) model.stored[tensor.name] = format;
  }
}

MatrixFormat held_format(const StageMemory& memory, const std::string& name) {
  return std::ranges::find(memory.matrices, name, [](const MatrixLoad& load) { return load.tensor.name; })
      ->target.format;
}

TEST(StoredFormats, Qpn8DoublesOnlyQ2_0SlotsAndNoTraffic) {
  ModelSpec model = with_experts("q2_0");
  model.layers[5].experts = with_experts("nvfp4").layers[5].experts;
  const StageMemory plain = counted_stage(model, shard_of(model));
  const StageMemory doubled = counted_stage(model, shard_of(model, {.qpn8 = true}));
  ASSERT_EQ(doubled.pools.size(), 2U);
  EXPECT_EQ(plain.pools[0].layout.slot_bytes(), 1'382'400U);
  EXPECT_EQ(doubled.pools[0].layout.slot_bytes(), 2'764'800U);
  EXPECT_EQ(doubled.pools[1].layout.slot_bytes(), plain.pools[1].layout.slot_bytes());
  EXPECT_EQ(decode_bytes(doubled, {100}), decode_bytes(plain, {100}));
}

TEST(StoredFormats, QuantizedMatricesStayCompact) {
  ModelSpec model = real_model();
  const Ledger plain = counted_ledger(model, shard_of(model));
  store_as(model, TensorClass::kEmbedding, {StoredType::kQ6K});
  store_as(model, TensorClass::kTrunk, {StoredType::kQ8Zero});
  const Ledger packed = counted_ledger(model, shard_of(model));
  EXPECT_EQ(packed[LedgerItem::kEmbedding], size_t{248'320} * 10 * 210);
  EXPECT_NEAR(static_cast<double>(packed[LedgerItem::kTrunk]) / plain[LedgerItem::kTrunk], 8.5 / 16, 0.01);
}

TEST(StoredFormats, CutsAndRunsShrinkGroups) {
  ModelSpec model = real_model();
  const std::string out = model.prefix + "layers.0.linear_attn.out_proj.weight";
  const std::string down = model.prefix + "layers.0.mlp.shared_expert.down_proj.weight";
  model.stored[out] = {.type = StoredType::kQ4K, .run = 128};
  model.stored[down] = {StoredType::kQ2Zero};
  const StageMemory whole = counted_stage(model, shard_of(model));
  const StageMemory quarter = counted_stage(model, shard_of(model, {}, 4, 3));
  EXPECT_EQ(held_format(whole, out).group, 128);
  EXPECT_EQ(held_format(quarter, out).group, 128);
  EXPECT_EQ(held_format(whole, down).group, 64);
  EXPECT_EQ(held_format(quarter, down).group, 32);
}

TEST(StoredFormats, ATiedHeadSharesAQuantizedEmbedding) {
  ModelSpec model = tiny_model("qwen3_5");
  const std::string name = model.prefix + "embed_tokens.weight";
  model.stored[name] = {StoredType::kFp8};
  EXPECT_EQ(std::ranges::count(tensors_of(counted_stage(model, shard_of(model, kInt8Trunk))), name, &TensorSpec::name),
            1);
}

TEST(StoredFormats, Int8ConvertsPlainMatricesOrIsRefused) {
  ModelSpec model = real_model();
  const auto refusal = [&](WeightSettings weights) {
    return message_of<BadInput>([&] { check_precisions(model, shard_of(model, weights)); });
  };
  store_as(model, TensorClass::kTrunk, {StoredType::kQ4Zero});
  store_as(model, TensorClass::kHyperConnection, {StoredType::kQ8Zero});
  EXPECT_THAT(refusal(kInt8Trunk), HasSubstr("--trunk int8 has nothing to convert"));
  EXPECT_THAT(refusal({.hyper_connections = Precision::kInt8}), HasSubstr("input_mix_weight_down.weight is Q8_0"));

  model.stored["lm_head.weight"] = {StoredType::kF32};
  EXPECT_EQ(refusal(kInt8Trunk), "nothing was thrown");
  const StageMemory memory = counted_stage(model, shard_of(model, kInt8Trunk));
  EXPECT_EQ(held_format(memory, "lm_head.weight"), int8_format(64));
  EXPECT_TRUE(held_format(memory, model.prefix + "layers.0.mlp.gate.weight").packed());
}

}  // namespace
}  // namespace volley
