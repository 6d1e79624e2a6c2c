#include "kernels/reference/attention.h"

#include <algorithm>
#include <cmath>

#include "tests/kernels/conformance.h"
#include "tests/kernels/sequences.h"

namespace volley {
namespace {

enum class Ties : uint8_t { kNone, kZeroQueries, kRepeatedKeys };

struct AttentionCase {
  AttentionShape shape;
  int rotated_pairs;
  Schedule schedule = varied_schedule();
  bool normed = true;
  float amplitude = 1;
  Ties ties = Ties::kNone;
  int spare_history = 0;
  bool skewed = false;
  bool replayed = false;
  KvEncoding encoding = KvEncoding::kF16;
  bool shifted = false;  // as images shift rotary positions
};

constexpr float kEpsilon = 0.05F;  // large enough to be missed
constexpr AttentionShape kTinySparse{8, 2, 64, true, kEpsilon, {4, 32, 16, 4}};
constexpr AttentionShape kRealTp1{24, 2, 256, true, kEpsilon, {4, 128, 2048, 4}};
constexpr AttentionShape kRealTp4{6, 1, 256, true, kEpsilon, {4, 128, 2048, 4}};

KvVectors on_side(const Twin::Side& on, const KvVectors& vectors) {
  return {vectors.format, on(vectors.elements), on(vectors.scales)};
}

Attention on_side(const Twin::Side& on, const Attention& op) {
  const AttentionParameters& norms = op.parameters;
  return {op.shape,
          {on(norms.query_norm), on(norms.key_norm), on(norms.index_query_norm), on(norms.index_key_norm)},
          {on(op.rope.frequencies), op.rope.amplitude, op.rope.row_pairs, op.rope.column_pairs},
          {on_side(on, op.cache.keys), on_side(on, op.cache.values), on(op.cache.block_keys), on(op.cache.index_keys)},
          on(op.query),
          on(op.key),
          on(op.value),
          on(op.index),
          on(op.out)};
}

KvVectors make_vectors(Twin& twin, const std::string& name, KvFormat format, int count) {
  if (!format.quantized())
    return {format, reinterpret_cast<std::byte*>(twin.table<Half>(name, count, format.dim).data)};
  return {format, twin.table<std::byte>(name, count, format.dim).data,
          twin.table<Half>("scales of " + name, count, format.scales()).data};
}

Attention make_layer(Twin& twin, const AttentionCase& test, const Sequences& sequences) {
  const AttentionShape& shape = test.shape;
  const IndexerShape& indexer = shape.indexer;
  std::vector<float> frequencies(test.rotated_pairs);
  for (int i = 0; i < test.rotated_pairs; ++i) frequencies[i] = std::pow(1e4F, -1.0F * i / test.rotated_pairs);
  Attention op{.shape = shape, .rope = {twin.array("frequencies", frequencies), test.amplitude, 3, 2}};
  if (test.normed) {
    op.parameters.query_norm = twin.parameter("query norm", shape.head_dim, 1, 0.3F);
    op.parameters.key_norm = twin.parameter("key norm", shape.head_dim, 1, 0.3F);
  }
  const int vectors = sequences.pages() * shape.kv_heads * kPageTokens;
  op.cache.keys = make_vectors(twin, "keys", {test.encoding, shape.head_dim}, vectors);
  op.cache.values = make_vectors(twin, "values", {test.encoding, shape.head_dim}, vectors);
  if (indexer.heads == 0) return op;
  op.parameters.index_query_norm = twin.parameter("index query norm", indexer.dim, 1, 0.3F);
  op.parameters.index_key_norm = twin.parameter("index key norm", indexer.dim, 1, 0.3F);
  op.cache.block_keys = twin.table<Half>("block keys", sequences.pages() * indexer.blocks_per_page(), indexer.dim).data;
  op.cache.index_keys = twin.history("index keys", sequences.slots(), indexer.ratio + test.spare_history, indexer.dim);
  return op;
}

// Random state for the positions before sequence 0's first step.
void make_up_past(Twin& twin, const AttentionCase& test, const Sequences& sequences, const AttentionCache& cache) {
  const AttentionShape& shape = test.shape;
  const IndexerShape& indexer = shape.indexer;
  const int length = test.schedule.first_position;
  const int32_t* pages = sequences.pages_of(0);
  std::vector<float> values(shape.head_dim);
  for (int position = 0; position < length; ++position) {
    for (int head = 0; head < shape.kv_heads; ++head) {
      for (const KvVectors* vectors : {&cache.keys, &cache.values}) {
        twin.randomize(values);
        vectors->store(reference::cache_index(shape, pages, head, position), values.data());
      }
    }
  }
  if (indexer.heads == 0) return;
  const auto dim = static_cast<size_t>(indexer.dim);
  const auto key = [&](int block) {
    return cache.block_keys + reference::block_key_index(indexer, pages, block) * dim;
  };
  for (int block = 0; block < length / indexer.ratio; ++block) {
    twin.randomize({key(block), dim});
    if (test.ties == Ties::kRepeatedKeys && block >= 7) std::copy_n(key(block % 7), dim, key(block));
  }
  for (int position = length - length % indexer.ratio; position < length; ++position) {
    twin.randomize({cache.index_keys.at(sequences.slot_of(0), position), dim});
  }
}

// Draws each row's index queries until no rounding can change which blocks it chooses.
void make_choices_clear(Twin& twin, const Sequences& sequences, const Batch& batch, const Attention& op) {
  const IndexerShape& indexer = op.shape.indexer;
  const History& history = op.cache.index_keys;
  std::vector<Half> block_keys(op.cache.block_keys,
                               op.cache.block_keys + sequences.pages() * indexer.blocks_per_page() * indexer.dim);
  std::vector<float> raw_keys(history.data, history.at(sequences.slots(), 0));
  Attention probe = op;
  probe.shape.heads = probe.shape.kv_heads = 0;
  probe.cache = {.block_keys = block_keys.data(), .index_keys = {raw_keys.data(), history.length, history.width}};
  for (int segment = 0; segment < std::ssize(batch.segments); ++segment)
    reference::store_block_keys(batch, probe, segment);

  std::vector<float> queries(static_cast<size_t>(indexer.heads) * indexer.dim);
  const float margin = 0x1p-9F * std::sqrt(static_cast<float>(queries.size()));
  for (int row = 0; row < batch.size(); ++row) {
    const BatchRow& token = batch.rows[row];
    while (true) {
      reference::prepare_row(batch, probe, row, {}, queries);
      const auto scores = reference::score_blocks(probe, batch.pages[token.segment], token.position, queries.data());
      if (has_clear_cut(scores, indexer.budget / indexer.ratio, margin)) break;
      twin.randomize({const_cast<float*>(op.index[row]), queries.size()});
    }
  }
}

void fill_inputs(Twin& twin, const AttentionCase& test, const Sequences& sequences, const Batch& batch, Attention& op) {
  const AttentionShape& shape = test.shape;
  const int rows = sequences.batch().size();
  op.query = twin.input("query", rows, shape.query_width());
  op.key = twin.input("key", rows, shape.kv_width());
  op.value = twin.input("value", rows, shape.kv_width());
  op.out = twin.output("out", rows, shape.out_width());
  if (shape.indexer.heads == 0) return;
  const Rows<float> index = twin.input("index", rows, shape.indexer.projection_width());
  for (int row = 0; row < rows && test.ties == Ties::kZeroQueries; ++row) {
    std::fill_n(index[row], shape.indexer.heads * shape.indexer.dim, 0.0F);
  }
  op.index = index;
  make_choices_clear(twin, sequences, batch, op);
}

std::vector<TwinOutput> attention_outputs(const Twin& twin, const Attention& op) {
  const AttentionShape& shape = op.shape;
  const IndexerShape& indexer = shape.indexer;
  // Another order of the FP32 operations can tip a rounding to FP16.
  constexpr Tolerance kStored{.noise = kSingleNoise, .rounding = 0x1p-10};
  const std::vector<Axis> cache_axes{
      {"page"}, {"kv head", shape.kv_heads}, {"token", kPageTokens}, {"dim", shape.head_dim}};
  constexpr Tolerance kOneStep{.noise = 1e-6, .least_scale = 1e6};
  const bool quantized = op.cache.keys.format.quantized();
  // Queries, probabilities and tipped keys; a head with an open gate has twice the error of the row's mean.
  // Decoding int8 rounds the keys and the values too.
  return {{"out", {twin.noise((quantized ? 5 : 3) * 4)}, {{"row"}, {"head", shape.heads}, {"dim", shape.head_dim}}},
          {"keys", quantized ? kOneStep : kStored, cache_axes},
          {"scales of keys", kStored},
          {"values", {}, cache_axes},
          {"block keys", kStored, {{"page"}, {"block", indexer.blocks_per_page()}, {"dim", indexer.dim}}},
          {"index keys", {}, {{"slot"}, {"entry", op.cache.index_keys.length}, {"dim", indexer.dim}}}};
}

std::span<const RowShifts> make_shifts(Twin& twin, const Batch& batch, int ratio) {
  const auto shift_at = [](int position) { return RotaryShift{-position / 2, -position / 3, -position / 5}; };
  std::vector<RowShifts> shifts;
  for (const BatchRow& row : batch.rows) {
    shifts.push_back({shift_at(row.position), shift_at(row.position / ratio * ratio)});
  }
  return twin.array("shifts", shifts);
}

void check_attention(Twin& twin, const AttentionCase& test) {
  const AttentionShape& shape = test.shape;
  twin.start_case(test.skewed);
  if (test.replayed) twin.replay_first_run();
  Sequences sequences(twin, test.schedule);
  Attention op = make_layer(twin, test, sequences);
  make_up_past(twin, test, sequences, op.cache);
  while (sequences.advance()) {
    Batch batch = sequences.batch();
    if (test.shifted) batch.shifts = make_shifts(twin, batch, std::max(shape.indexer.ratio, 1));
    fill_inputs(twin, test, sequences, batch, op);
    const std::string what =
        text("attend, {} heads on {} of {}, gated {}, {} pairs rotated, indexer {} x {} keeping {} in blocks of {}; {}",
             shape.heads, shape.kv_heads, shape.head_dim, shape.gated, test.rotated_pairs, shape.indexer.heads,
             shape.indexer.dim, shape.indexer.budget, shape.indexer.ratio, sequences.describe_step());
    expect_agreement(twin, what, attention_scratch_bytes(shape, sequences.limits()), attention_outputs(twin, op),
                     [=](const Twin::Side& on) { on->attend(on(batch), on_side(on, op)); });
  }
}

Schedule with_max_length(Schedule schedule, int max_length) {
  schedule.max_length = max_length;
  return schedule;
}

Schedule after(int first_position, Schedule schedule) {
  schedule.first_position = first_position;
  return schedule;
}

TEST_P(Conformance, AttendAtShiftedPositions) {
  check_attention(twin(), {.shape = {4, 2, 128, false, kEpsilon}, .rotated_pairs = 64, .shifted = true});
  check_attention(twin(), {.shape = kTinySparse, .rotated_pairs = 16, .shifted = true});
}

TEST_P(Conformance, AttendDensely) {
  check_attention(twin(), {.shape = {9, 3, 64}, .rotated_pairs = 32, .normed = false});
  check_attention(twin(), {{4, 2, 128, false, kEpsilon}, 64});
  check_attention(twin(), {.shape = {4, 1, 256, true, kEpsilon}, .rotated_pairs = 32, .amplitude = 1.14F});
}

TEST_P(Conformance, AttendAwkwardShapes) {
  check_attention(twin(), {{5, 5, 8, true, kEpsilon}, 1});
  check_attention(twin(), {{33, 1, 40, false, kEpsilon}, 20});
  check_attention(twin(), {{6, 2, 104, true, kEpsilon, {1, 24, 9, 3}}, 5});
  check_attention(twin(), {{2, 1, 24, false, kEpsilon, {5, 8, 7, 1}}, 4});
  check_attention(twin(), {{2, 2, 16, true, kEpsilon, {2, 40, 100, 10}}, 3});
}

TEST_P(Conformance, AttendSparsely) {
  check_attention(twin(), {kTinySparse, 8});
  check_attention(twin(), {.shape = {4, 1, 32, true, kEpsilon, {4, 32, 128, 8}},
                           .rotated_pairs = 8,
                           .amplitude = 1.14F,
                           .spare_history = 3});
}

// No GPU has the shared memory to score the second on tensor cores.
TEST_P(Conformance, AttendWithTheWidestIndexers) {
  for (const int heads : {4, 16}) check_attention(twin(), {{2, 1, 256, true, kEpsilon, {heads, 256, 16, 4}}, 32});
}

TEST_P(Conformance, AttendManySequences) {
  check_attention(twin(), {{6, 2, 64, true, kEpsilon}, 16, crowded_schedule()});
  check_attention(twin(), {kTinySparse, 8, crowded_schedule()});
}

TEST_P(Conformance, AttendOddStrides) {
  check_attention(twin(), {.shape = kTinySparse, .rotated_pairs = 8, .skewed = true});
}

TEST_P(Conformance, AttendAcrossTheBudget) {
  check_attention(twin(), {kTinySparse, 8, {{{{0, 19}}}}});
  check_attention(twin(), {kTinySparse, 8, {{{{0, 20}}}}});
  Schedule token_by_token{{{{0, 14}}}};
  token_by_token.steps.insert(token_by_token.steps.end(), 11, {{0, 1}});
  check_attention(twin(), {kTinySparse, 8, token_by_token});
  check_attention(twin(), {kRealTp4, 32, after(2046, {{{{0, 3}}, {{0, 1}}, {{0, 1}}, {{0, 1}}, {{0, 1}}}})});
  check_attention(twin(), {kRealTp4, 32, after(2045, {{{{0, 12}}}})});
}

TEST_P(Conformance, AttendFarBelowMaxLength) {
  check_attention(twin(), {kTinySparse, 8, with_max_length(varied_schedule(), 40000)});
  check_attention(twin(), {{4, 2, 64, false, kEpsilon}, 32, with_max_length(varied_schedule(), 40000)});
  check_attention(twin(), {kRealTp1, 32, with_max_length(short_schedule(), 262144)});
}

TEST_P(Conformance, AttendGivesTiesToTheLowerBlock) {
  for (const Ties ties : {Ties::kZeroQueries, Ties::kRepeatedKeys}) {
    check_attention(twin(),
                    {.shape = kTinySparse, .rotated_pairs = 8, .schedule = after(301, short_schedule()), .ties = ties});
    check_attention(twin(), {.shape = {2, 1, 32, true, kEpsilon, kRealTp1.indexer},
                             .rotated_pairs = 8,
                             .schedule = after(9001, short_schedule()),
                             .ties = ties});
  }
}

TEST_P(Conformance, AttendRealShapesInALongContext) {
  check_attention(twin(), {kRealTp1, 32, after(8187, {{{{0, 1}}, {{1, 2}, {0, 9}}}})});
  check_attention(twin(), {kRealTp4, 32, after(8150, {{{{0, 1}}, {{0, 3}}, {{0, 37}}}})});
}

TEST_P(Conformance, AttendDenselyInALongContext) {
  check_attention(twin(), {{8, 2, 128, false, kEpsilon}, 64, after(5001, short_schedule())});
}

TEST_P(Conformance, AttendSparselyInAVeryLongContext) {
  check_attention(twin(), {{2, 1, 8, true, kEpsilon, {4, 16, 64, 4}}, 4, after(262000, {{{{0, 1}}, {{0, 9}}}})});
}

// Enough rows that a GPU shares tiles of keys among them.
TEST_P(Conformance, AttendToLongChunks) {
  const Schedule chunks{{{{0, 300}}, {{1, 1}, {0, 131}, {2, 170}}}};
  check_attention(twin(), {{12, 12, 8, false, kEpsilon}, 4, chunks});
  check_attention(
      twin(),
      {.shape = {24, 8, 24, true, kEpsilon, {1, 8, 150, 3}}, .rotated_pairs = 4, .schedule = chunks, .skewed = true});
  const Schedule short_texts{{{{0, 70}, {1, 90}, {2, 75}, {3, 65}}}};
  for (const KvEncoding encoding : {KvEncoding::kF16, KvEncoding::kInt8}) {
    check_attention(twin(), {.shape = {12, 6, 256, true, kEpsilon, {4, 32, 64, 4}},
                             .rotated_pairs = 16,
                             .schedule = short_texts,
                             .encoding = encoding});
    check_attention(
        twin(),
        {.shape = {12, 6, 104, false, kEpsilon}, .rotated_pairs = 32, .schedule = short_texts, .encoding = encoding});
  }
}

// Enough tokens that the tiles go round Hopper's ring several times, for both of its widths.
TEST_P(Conformance, AttendToChunksInALongContext) {
  const Schedule chunk = after(400, {{{{0, 251}}}});
  check_attention(twin(), {{16, 8, 128, false, kEpsilon}, 64, chunk});
  check_attention(twin(), {{16, 8, 256, true, kEpsilon, {4, 32, 512, 4}}, 16, chunk});
  if (const std::vector<std::string> kernels = twin().tested().kernels_run(); !kernels.empty()) {
    EXPECT_EQ(std::ranges::count(kernels, "attention"), 0) << "the rows gathered their own tokens";
  }
}

TEST_P(Conformance, AttendWithAnInt8Cache) {
  for (AttentionCase test : std::vector<AttentionCase>{{kTinySparse, 8},
                                                       {{4, 2, 128, false, kEpsilon}, 64},
                                                       {{5, 5, 8, true, kEpsilon}, 1},
                                                       {{6, 2, 104, true, kEpsilon, {1, 24, 9, 3}}, 5},
                                                       {kRealTp1, 32, after(2500, {{{{0, 1}}, {{1, 2}, {0, 9}}}})}}) {
    test.encoding = KvEncoding::kInt8;
    check_attention(twin(), test);
  }
}

TEST_P(Conformance, AttendReplaysOnNewBatches) {
  check_attention(twin(), {.shape = kTinySparse, .rotated_pairs = 8, .schedule = replay_schedule(), .replayed = true});
}

TEST(ReferenceAttention, KeepsTheBestBlocksAndTheTail) {
  constexpr IndexerShape kIndexer{.heads = 1, .dim = 8, .budget = 4, .ratio = 2};
  EXPECT_EQ(reference::competing_blocks(kIndexer, 4), 0);
  EXPECT_EQ(reference::competing_blocks(kIndexer, 5), 3);
  EXPECT_EQ(reference::select_tokens(kIndexer, 4, {}), (std::vector{0, 1, 2, 3, 4}));
  EXPECT_EQ(reference::select_tokens(kIndexer, 8, std::array{0.0F, 1.0F, 1.0F, 2.0F}), (std::vector{2, 3, 6, 7, 8}));
  EXPECT_EQ(reference::select_tokens(kIndexer, 7, std::array{0.0F, 0.0F, 0.0F, 0.0F}), (std::vector{0, 1, 2, 3}));
}

}  // namespace
}  // namespace volley
