#include "model/memory/stage_memory.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "model/memory/rank_shapes.h"
#include "tests/model/models.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using enum LedgerItem;
using testing::Each;
using testing::HasSubstr;

size_t state_bytes(const StageMemory& memory) {
  size_t bytes = 0;
  for (const StateRegion& region : memory.state) bytes += region.bytes;
  return bytes;
}

TEST(RealModel, HasThePublishedParameters) {
  const ModelSpec model = real_model({});
  EXPECT_EQ(count_weights(model), 125'743'653'760);
  EXPECT_EQ(counted_stage(model, shard_of(model)).vectors.size(), 341U - 48);  // the shared gates are matrices here
  const Ledger ledger = counted_ledger(model, shard_of(model));
  EXPECT_EQ(ledger[kEmbedding], 2 * size_t{635'699'200});
  EXPECT_EQ(ledger[kHyperConnections], (1200 + 20) * kMiB);  // with the inject matrices and the final mixer
  EXPECT_EQ(ledger[kExpertSlots], 230'400 * kMiB);
  EXPECT_EQ(ledger[kScaleTables], 0U);
}

TEST(RealModel, HasThePublishedInt8Trunk) {
  const ModelSpec model = real_model();
  size_t matrices = 0;
  size_t codes = 0;
  size_t bytes = 0;
  for (const MatrixLoad& load : counted_stage(model, shard_of(model, kInt8Trunk)).matrices) {
    if (load.target.format.encoding != MatrixEncoding::kInt8) continue;
    ++matrices;
    codes += load.target.code_bytes();
    bytes += load.target.bytes();
  }
  EXPECT_EQ(matrices, 553U);
  EXPECT_EQ(codes, 4'257'218'560U);
  EXPECT_EQ(bytes, codes / 16 * 17);
  EXPECT_EQ(counted_ledger(model, shard_of(model, kInt8Trunk))[kScaleTables], (codes - 629'145'600) / 16);
}

TEST(RealModel, HyperConnectionsHaveTheirOwnSetting) {
  const ModelSpec model = real_model();
  const auto bytes = [&](WeightSettings weights) {
    return counted_ledger(model, shard_of(model, weights))[kHyperConnections];
  };
  EXPECT_EQ(bytes({.hyper_connections = Precision::kInt8}), (675 + 20) * kMiB);
  EXPECT_EQ(bytes({.trunk = Precision::kInt8, .hyper_connections = Precision::kNative}), (1200 + 20) * kMiB);
}

TEST(RealModel, HasThePublishedState) {
  const ModelSpec model = real_model();
  EXPECT_EQ(counted_ledger(model, shard_of(model))[kKvCache], 198 * kMiB);
  EXPECT_EQ(counted_ledger(model, shard_of(model, {}, 4))[kKvCache], (12'288U + 768) * 8192);
  // A history holds one position more than the published look-back.
  constexpr size_t kSplit = 113'246'208 + 4'423'680 / 3 * 4;
  constexpr size_t kReplicated = 368'640 / 9 * 10 + 18'432 / 3 * 4;
  EXPECT_EQ(state_bytes(counted_stage(model, shard_of(model))), kSplit + kReplicated);
  EXPECT_EQ(state_bytes(counted_stage(model, shard_of(model, {}, 4))), kSplit / 4 + kReplicated);
}

TEST(RealModel, ThreeByteMetadataSaves900MiBOnATp4Rank) {
  const ModelSpec model = real_model();
  const StageMemory memory = counted_stage(model, shard_of(model, {}, 4));
  ASSERT_EQ(memory.pools.size(), 1U);
  EXPECT_EQ(memory.pools[0].slots, 24'576);
  EXPECT_EQ(memory.pools[0].layout.slot_bytes(), 729'600U);
  EXPECT_EQ(counted_ledger(model, shard_of(model, {.awq_metadata_bytes = 4}, 4))[kExpertSlots] -
                counted_ledger(model, shard_of(model, {}, 4))[kExpertSlots],
            900 * kMiB);
}

TEST(RealModel, DescribesThePublishedTensors) {
  const std::filesystem::path folder = "../shared/reference/data";
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << folder << " is absent";
  std::map<std::string, std::string> published;
  std::ifstream table(folder / "tensors_bf16.tsv");
  for (std::string name, type, shape; table >> name >> type >> shape;) {
    const bool listed_elsewhere = name.find(".experts.") != name.npos || name.find("ple_embedding") != name.npos;
    if (type == "BF16" && !listed_elsewhere) published[name] = shape;
  }
  for (const ModelSpec& model : {read_model_spec(folder / "config.json"), real_model_with_head()}) {
    std::map<std::string, std::string> described;
    StageShard shard = shard_of(model);
    shard.drafts = 1;
    for (const TensorSpec& tensor : tensors_of(counted_stage(model, shard))) {
      std::string& shape = described[tensor.name];
      for (const int64_t size : tensor.shape) shape += (shape.empty() ? "" : ",") + std::to_string(size);
    }
    EXPECT_EQ(described, published);
  }
}

TEST(RealModel, EveryRankDraftsFromAnEqualShareOfAShortVocabulary) {
  const auto rows_read = [](const ModelSpec& model, int tp, int tp_rank) {
    StageShard shard = shard_of(model, kInt8Trunk, tp, tp_rank);
    shard.drafts = 4;
    const std::optional<DraftHead> draft = counted_stage(model, shard).draft;
    return draft && draft->short_head ? draft->short_head->common.rows + draft->short_head->own.rows : 0;
  };
  ModelSpec model = real_model_with_head();
  EXPECT_EQ(rows_read(model, 1, 0), 40'960 + 4'096);
  for (const int tp_rank : {0, 3}) EXPECT_EQ(rows_read(model, 4, tp_rank), 10'240 + 4'096);
  EXPECT_EQ(rows_read(shard_as_model(model, 4), 1, 0), 10'240 + 4'096);
  model.vocabulary = 65'536;
  EXPECT_EQ(rows_read(model, 1, 0), 0);
}

TEST(StageMemory, LayersOfOneExpertLayoutShareAPool) {
  ModelSpec model = tiny_model("qwen4_exp_awq");
  model.layers[2].experts = {};
  const StageMemory memory = counted_stage(model, shard_of(model, {}, 2, 1));
  ASSERT_EQ(memory.pools.size(), 2U);
  EXPECT_EQ(memory.pools[0].slots, 18);
  EXPECT_EQ(memory.experts[2].pool.layout.format.encoding, ExpertEncoding::kF16);
  EXPECT_EQ(memory.experts[2].pool_slots, (Range{0, 6}));
  EXPECT_EQ(memory.experts[3].pool_slots, (Range{12, 6}));
  EXPECT_EQ(memory.experts[3].channels, (Range{64, 64}));
  EXPECT_EQ(memory.experts[3].prefix, "model.language_model.layers.3.mlp.experts.");
}

TEST(StageMemory, ATiedHeadLoadsTheEmbeddingOnlyWhereItCannotShareIt) {
  const ModelSpec model = tiny_model("qwen3_5");
  const auto loads = [&](Range layers, WeightSettings weights) {
    StageShard shard = shard_of(model, weights);
    shard.layers = layers;
    return std::ranges::count(tensors_of(counted_stage(model, shard)), "model.language_model.embed_tokens.weight",
                              &TensorSpec::name);
  };
  EXPECT_EQ(loads({0, 4}, {}), 1);
  EXPECT_EQ(loads({0, 4}, kInt8Trunk), 2);
  EXPECT_EQ(loads({2, 2}, {}), 1);
  EXPECT_EQ(loads({1, 2}, {}), 0);
}

TEST(StageMemory, ACutInsideAGroupRepeatsItsScale) {
  const ModelSpec model = tiny_model("qwen4_exp");
  const StageMemory memory = counted_stage(model, shard_of(model, kInt8Trunk, 4, 3));
  const auto& block = std::get<DeltaNetBlock>(memory.layers[0].mixer);
  EXPECT_EQ(block.out.cols, 48);
  EXPECT_EQ(block.out.format, int8_format(16));
  EXPECT_EQ(block.qkv.format, int8_format(64));
}

TEST(StageMemory, EachRankHoldsTheKvHeadOfItsQueries) {
  const ModelSpec model = real_model();
  for (int rank = 0; rank < 4; ++rank) {
    const std::vector<TensorSpec> tensors = tensors_of(counted_stage(model, shard_of(model, {}, 4, rank)));
    const auto rows = [&](const std::string& name) {
      return std::ranges::find(tensors, model.prefix + name, &TensorSpec::name)->rows;
    };
    EXPECT_EQ(rows("layers.3.self_attn.q_proj.weight"), (std::vector<Range>{{3072 * rank, 3072}}));
    EXPECT_EQ(rows("layers.3.self_attn.v_proj.weight"), (std::vector<Range>{{256 * (rank / 2), 256}}));
    EXPECT_EQ(rows("layers.0.linear_attn.conv1d.weight"),
              (std::vector<Range>{{512 * rank, 512}, {2048 + 512 * rank, 512}, {4096 + 1536 * rank, 1536}}));
  }
}

TEST(Arena, NoItemOutgrowsItsPlan) {
  const ModelSpec model = tiny_model("llama");
  StageShard shard = shard_of(model);
  const Ledger planned = counted_ledger(model, shard);
  std::vector<std::byte> block(2 * planned.total());
  Arena arena(block, planned);
  ++shard.kv_pages;
  EXPECT_THAT(message_of<Failure>([&] { lay_out_stage(model, shard, arena); }), HasSubstr("does not fit"));
  EXPECT_THAT(message_of<Failure>([&] { Arena(std::span(block).first(1), planned); }), HasSubstr("needs an arena"));
}

class EveryFamily : public testing::TestWithParam<const char*> {
 protected:
  const ModelSpec model = tiny_model(GetParam());
};

// Of `tp` ranks, how many hold each weight of a tensor.
int expected_holders(const ModelSpec& model, const std::string& name, int tp) {
  const auto has = [&](const char* part) { return name.find(part) != name.npos; };
  if (has("norm") || has("hyper_connection") || has(".ple.") || has("indexer") || has("gate.weight")) return tp;
  return has("k_proj") || has("v_proj") ? std::max(1, tp / model.attention.kv_heads) : 1;
}

void count_holders(const TensorSpec& tensor, std::vector<int>& holders) {
  const int64_t columns = tensor.shape.size() == 1 ? 1 : tensor.shape.back();
  holders.resize(tensor.shape[0] * columns);
  for (const Range piece : tensor.rows) {
    for (int row = piece.first; row < piece.end(); ++row) {
      for (int column = tensor.columns.first; column < tensor.columns.end(); ++column) {
        ++holders.at(row * columns + column);
      }
    }
  }
}

TEST_P(EveryFamily, ShardsCoverEveryWeightExactly) {
  for (const int tp : {1, 2, 4}) {
    std::map<std::string, std::vector<int>> holders;
    for (int rank = 0; rank < 2 * tp; ++rank) {
      StageShard shard = shard_of(model, kInt8Trunk, tp, rank % tp);
      shard.layers = rank < tp ? Range{0, 1} : Range{1, 3};
      for (const TensorSpec& tensor : tensors_of(counted_stage(model, shard)))
        count_holders(tensor, holders[tensor.name]);
    }
    EXPECT_EQ(holders.size(), tensors_of(counted_stage(model, shard_of(model))).size());
    for (const auto& [name, counts] : holders) {
      const int copies = model.tied_head && name.ends_with("embed_tokens.weight") ? 2 : 1;
      EXPECT_THAT(counts, Each(copies * expected_holders(model, name, tp))) << name << " at TP " << tp;
    }
  }
}

std::vector<std::span<const std::byte>> buffers_of(const StageMemory& memory, int state_slots) {
  std::vector<std::span<const std::byte>> buffers{memory.workspace, memory.activations.mixer,
                                                  std::as_bytes(memory.activations.residual.flat()),
                                                  std::as_bytes(memory.rope.frequencies)};
  for (const MatrixLoad& load : memory.matrices) {
    buffers.emplace_back(load.target.codes, load.target.code_bytes());
    buffers.push_back(std::as_bytes(std::span(load.target.scales, load.target.scale_count())));
  }
  for (const VectorLoad& load : memory.vectors) buffers.push_back(std::as_bytes(load.target));
  for (const StateRegion& region : memory.state) buffers.emplace_back(region.base, region.bytes * state_slots);
  for (const ExpertLoad& load : memory.experts) {
    buffers.push_back(std::as_bytes(load.slots));
    for (int slot = load.pool_slots.first; slot < load.pool_slots.end(); ++slot)
      buffers.emplace_back(load.pool.slot(slot));
  }
  std::erase_if(buffers, [](std::span<const std::byte> buffer) { return buffer.empty(); });
  return buffers;
}

TEST_P(EveryFamily, ARealArenaCarvesWhatWasCounted) {
  for (const WeightSettings weights : {WeightSettings{}, kInt8Trunk}) {
    StageShard shard = shard_of(model, weights, 2, 1);
    shard.state_slots = 3;
    const Ledger planned = counted_ledger(model, shard);
    std::vector<std::byte> block(planned.total());
    Arena arena(block, planned);
    const StageMemory memory = lay_out_stage(model, shard, arena);
    EXPECT_EQ(arena.carved(), planned);

    std::vector<std::span<const std::byte>> buffers = buffers_of(memory, shard.state_slots);
    std::ranges::sort(buffers, {}, [](std::span<const std::byte> buffer) { return buffer.data(); });
    const std::byte* next_free = block.data();
    for (const std::span<const std::byte> buffer : buffers) {
      ASSERT_GE(buffer.data(), next_free);
      next_free = buffer.data() + buffer.size();
    }
    EXPECT_LE(next_free, block.data() + block.size());

    for (const Layer& layer : memory.layers) {
      Carver room(memory.activations.mixer);
      EXPECT_NO_THROW(carve_mixer_buffers(mixer_inputs(layer), shard.limits.rows, room));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Planner, EveryFamily,
                         testing::Values("qwen4_exp", "qwen4_exp_awq", "qwen3_5", "qwen3_5_moe", "qwen3", "qwen3_moe",
                                         "llama"),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace volley
