#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/ops/expert_misses.h"
#include "kernels/reference/routing.h"
#include "tests/kernels/conformance.h"

namespace volley {
namespace {

constexpr ExpertFormat kF16Experts{ExpertEncoding::kF16};
constexpr ExpertFormat kF32Experts{ExpertEncoding::kF32};
constexpr ExpertFormat awq(int group, int metadata_bytes) { return {ExpertEncoding::kAwq, group, metadata_bytes}; }

constexpr ExpertFormat packed(MatrixFormat gate_up, MatrixFormat down) {
  return {.encoding = ExpertEncoding::kPacked, .gate_up = gate_up, .down = down};
}

constexpr ExpertFormat q2_0(int down_group, bool qpn8) {
  ExpertFormat format =
      packed({MatrixEncoding::kPacked, 64, kQ2ZeroPacking}, {MatrixEncoding::kPacked, down_group, kQ2ZeroPacking});
  format.qpn8 = qpn8;
  return format;
}

constexpr MoeShape kTiny{128, 16, 4, 128, 128};

struct MoeCase {
  MoeShape shape;
  ExpertFormat experts;
  MatrixFormat trunk = kF16;
  std::vector<int> row_counts = kRowCounts;
  int slots = 0;             // fewer than the experts, which then share them; 0 for one each and some to spare
  int absent_every = 0;      // 1 for all
  int distinct_routers = 0;  // the router's rows repeat after this many
  bool skewed = false;
  bool replayed = false;
};

Moe make_layer(Twin& twin, const MoeCase& test) {
  const MoeShape& shape = test.shape;
  Moe op{shape};
  MoeWeights& weights = op.weights;
  weights.router = twin.matrix("router", test.trunk, shape.experts, shape.hidden);
  for (int expert = test.distinct_routers; test.distinct_routers > 0 && expert < shape.experts; ++expert) {
    const Matrix source = weights.router.slice(expert % test.distinct_routers, 1);
    std::copy_n(source.codes, source.code_bytes(), weights.router.slice(expert, 1).codes);
    std::copy_n(source.scales, source.scale_count(), weights.router.slice(expert, 1).scales);
  }
  if (shape.shared_width > 0) {
    weights.shared = twin.feed_forward_weights(test.trunk, shape.hidden, shape.shared_width);
    weights.shared_gate = twin.matrix("shared gate", test.trunk, 1, shape.hidden);
  }
  weights.pool = twin.pool({test.experts, shape.hidden, shape.width}, test.slots > 0 ? test.slots : shape.experts + 2);
  // Past 32 bits, and not zero, so that the totals must be added to.
  op.counters = {twin.array("uses", std::vector<uint64_t>(shape.experts, 0xFFFFFFFFU)),
                 twin.array<uint64_t>("misses", {0xFFFFFFFFU}).data()};
  return op;
}

std::span<int32_t> shuffle_slots(Twin& twin, const MoeCase& test, int pool_slots) {
  std::vector<int32_t> slots = twin.shuffled(std::max(pool_slots, test.shape.experts));
  slots.resize(test.shape.experts);
  for (int32_t& slot : slots)
    slot = test.absent_every > 0 && slot % test.absent_every == 0 ? kAbsentExpert : slot % pool_slots;
  return twin.array("slots", slots);
}

// Rows for which no rounding can change the choice of experts.
Rows<float> make_clear_inputs(Twin& twin, const Moe& op, int rows) {
  constexpr float kMargin = 0.01F;  // over ten deviations of the difference of two logits on a GPU
  const Rows<float> x = twin.input("x", rows, op.shape.hidden);
  std::vector<float> logits(op.shape.experts);
  const Gemm gemm{op.weights.router, {logits.data(), 1, op.shape.experts, op.shape.experts}};
  for (int row = 0; row < rows; ++row) {
    while (true) {
      twin.reference().linear(x.slice(row, 1), {&gemm, 1});
      if (has_clear_cut(logits, op.shape.top_k, kMargin)) break;
      twin.randomize(x.row(row));
    }
  }
  return x;
}

void check_step(Twin& twin, const MoeCase& test, const Moe& op, Tolerance counts = {}) {
  const MoeShape& shape = op.shape;
  const std::string what =
      text("fused_moe, {} rows of {}, top {} of {} of width {} in {}, shared {} in {}", op.x.rows, shape.hidden,
           shape.top_k, shape.experts, shape.width, describe(test.experts), shape.shared_width, describe(test.trunk));
  // The router's GEMM, an expert's three with the gate's counted twice, and up to five results kept in FP16.
  const int roundings =
      std::max({gemm_roundings(test.trunk), gemm_roundings(test.experts.gate_up), gemm_roundings(test.experts.down)});
  const Tolerance tolerance{twin.noise(5 * roundings + 5)};
  const auto scratch_bytes = test.experts.qpn8 ? qpn8_scratch_bytes : moe_scratch_bytes;
  expect_agreement(twin, what, scratch_bytes(shape, op.x.rows), {{"out", tolerance}, {"uses", counts}},
                   [=](const Twin::Side& on) {
                     const MoeWeights& all = op.weights;
                     on->fused_moe({op.shape,
                                    {on(all.router), on(all.shared), on(all.shared_gate), on(all.pool), on(all.slots)},
                                    {on(op.counters.uses), on(op.counters.misses)},
                                    on(op.x),
                                    on(op.out)});
                   });
}

void prepare_step(Twin& twin, const MoeCase& test, int rows, Moe& op) {
  op.weights.slots = shuffle_slots(twin, test, op.weights.pool.slots);
  op.x = make_clear_inputs(twin, op, rows);
  op.out = twin.output("out", rows, op.shape.hidden);
}

void check_moe(Twin& twin, const MoeCase& test) {
  twin.start_case(test.skewed);
  if (test.replayed) twin.replay_first_run();
  Moe op = make_layer(twin, test);
  for (const int rows : test.row_counts) {
    prepare_step(twin, test, rows, op);
    check_step(twin, test, op);
  }
}

TEST_P(Conformance, MoePlainExperts) {
  check_moe(twin(), {kTiny, kF16Experts});
  check_moe(twin(), {kTiny, kF32Experts, kF32});
}

TEST_P(Conformance, MoeAwqExperts) {
  check_moe(twin(), {kTiny, awq(32, 3), int8_per(64)});
  check_moe(twin(), {kTiny, awq(32, 4)});
  check_moe(twin(), {kTiny, awq(64, 3), int8_per(0)});
  check_moe(twin(), {{256, 8, 2, 128, 0}, awq(128, 4)});
}

// Each format serves as gate and up, as down, and as the router and shared expert.
TEST_P(Conformance, MoePackedExperts) {
  const std::vector<MatrixFormat> formats = packed_formats();
  const auto format = [&](size_t i) { return formats[i % formats.size()]; };
  for (size_t i = 0; i < formats.size(); ++i) {
    check_moe(twin(), {{336, 6, 3, 80, 48}, packed(format(i), format(i + 5)), format(i + 11), {1, 3, 9, 37}});
  }
  check_moe(twin(), {{16, 4, 2, 16, 16}, packed(formats[0], formats[1])});
  check_moe(twin(), {kTiny, awq(32, 3), formats[5], {1, 9}});
}

TEST_P(Conformance, MoePackedRealShapes) {
  for (const auto& [name, shards] : {std::pair{"q2_0", 4},
                                     {"nvfp4", 4},
                                     {"fp8", 4},
                                     {"q4_k", 1},
                                     {"iq3_s", 1},
                                     {"iq2_xs", 2},
                                     {"iq1_s", 4},
                                     {"mxfp4", 4}}) {
    const ExpertFormat whole = expert_format(named_expert_formats(name, 2560, 640), 2560, 640);
    const ExpertLayout layout = expert_shard_layout(whole, 2560, 640, shards);
    const std::vector<int> row_counts = shards == 1 ? std::vector{1} : std::vector{1, 9};
    check_moe(twin(), {{2560, 16, 10, layout.width, 160}, layout.format, int8_per(32), row_counts, 3});
  }
}

TEST_P(Conformance, MoeQ2Experts) {
  check_moe(twin(), {kTiny, q2_0(64, false), int8_per(64)});
  check_moe(twin(), {.shape = {64, 20, 16, 48, 40}, .experts = q2_0(16, true), .absent_every = 3, .skewed = true});
  check_moe(twin(), {{192, 6, 1, 160, 32, false}, q2_0(32, true), kF32, {1, 9, 257}});
  for (const int rows : {3, 37}) {
    check_moe(twin(), {.shape = kTiny, .experts = q2_0(64, true), .row_counts = {rows, rows}, .replayed = true});
  }
}

TEST_P(Conformance, MoeAwkwardShapes) {
  check_moe(twin(), {{100, 5, 5, 40, 33}, kF16Experts, int8_per(48)});
  check_moe(twin(), {{40, 33, 1, 100, 0}, kF32Experts});
  check_moe(twin(), {{96, 7, 3, 96, 8}, awq(96, 3)});
  check_moe(twin(), {{32, 20, 16, 32, 40}, awq(32, 3), kF32});
}

TEST_P(Conformance, MoeOddStrides) {
  check_moe(twin(), {.shape = kTiny, .experts = awq(32, 3), .skewed = true});
  check_moe(twin(), {.shape = {64, 8, 2, 32, 0}, .experts = kF16Experts, .skewed = true});
}

TEST_P(Conformance, MoeWithoutRenormalising) {
  check_moe(twin(), {{128, 16, 4, 32, 0, false}, awq(32, 3)});
  check_moe(twin(), {{64, 40, 8, 48, 0, false}, kF16Experts});
}

TEST_P(Conformance, MoeManySmallExperts) {
  check_moe(twin(), {{64, 512, 10, 32, 32}, awq(32, 3)});
  check_moe(twin(), {{64, 1024, 16, 16, 0}, kF16Experts, int8_per(32), {1, 8, 130}});
}

// A few rows' shared expert runs beside their routing, unless it is too wide or its rows are not whole fours.
TEST_P(Conformance, MoeSharedExpertsOfEveryWidth) {
  for (const int width : {4, 196, 1536, 1600, 30})
    check_moe(twin(), {{200, 8, 2, 32, width}, kF16Experts, int8_per(32), {3, 8, 9, 32, 100}});
  for (const StoredType type : {StoredType::kQ8Zero, StoredType::kQ4K})
    check_moe(twin(), {{256, 8, 2, 32, 512}, kF16Experts, resident_format({type}, 256), {5, 17}});
}

// Experts with a few rows each, a dozen or several dozen, in steps that several blocks route, or a kernel of its own.
TEST_P(Conformance, MoeMiddlingBatches) {
  const std::vector rows{33, 64, 127, 300, 900};
  check_moe(twin(), {.shape = {320, 128, 4, 96, 32}, .experts = awq(32, 3), .row_counts = rows, .absent_every = 5});
  check_moe(twin(), {.shape = {576, 128, 4, 80, 0}, .experts = q2_0(16, false), .row_counts = rows});
  check_moe(twin(), {.shape = {64, 100, 2, 32, 0}, .experts = kF16Experts, .row_counts = {100}});
}

// Experts with one or two rows have arithmetic of their own, and among many experts a warp takes several tiles.
TEST_P(Conformance, MoeFewRowsOfManyPackedExperts) {
  const std::vector<MatrixFormat> formats = packed_formats();
  for (size_t i = 0; i < formats.size(); ++i) {
    const ExpertFormat experts = packed(formats[i], formats[(i + 5) % formats.size()]);
    check_moe(twin(), {{208, 40, 3, 80, 0}, experts, kF16, {12}, 5});
  }
  for (const ExpertFormat experts :
       {q2_0(64, false), expert_format(named_expert_formats("iq2_xs", 2816, 128), 2816, 128), awq(32, 3)})
    check_moe(twin(), {{2816, 1024, 16, 128, 0}, experts, kF16, {34}, 5});
}

// Batches of every height, experts with several of them, and more tiles than a GPU has blocks.
TEST_P(Conformance, MoeManyRows) {
  check_moe(twin(), {{576, 4, 2, 160, 32}, awq(32, 3), kF16, {80, 128, 140, 170, 200, 230, 1001}});
  check_moe(twin(),
            {.shape = {320, 100, 8, 144, 0}, .experts = q2_0(16, false), .row_counts = {170, 400}, .absent_every = 7});
  check_moe(twin(), {{2304, 3, 1, 16, 128}, kF16Experts, int8_per(64), {260}});
}

TEST_P(Conformance, MoeManyRowsOfPackedExperts) {
  const std::vector<MatrixFormat> formats = packed_formats();
  for (size_t i = 0; i < formats.size(); ++i)
    check_moe(twin(), {{192, 3, 2, 80, 0}, packed(formats[i], formats[(i + 5) % formats.size()]), kF16, {130}});
}

TEST_P(Conformance, MoeAbsentExperts) {
  check_moe(twin(), {.shape = kTiny, .experts = awq(32, 3), .absent_every = 3});
  check_moe(twin(), {.shape = {64, 16, 4, 32, 0}, .experts = kF16Experts, .absent_every = 2});
  check_moe(twin(), {.shape = {64, 16, 4, 32, 0}, .experts = awq(32, 4), .absent_every = 1});
}

TEST_P(Conformance, MoeGivesTiesToTheLowerExpert) {
  check_moe(twin(), {.shape = {64, 512, 10, 32, 0}, .experts = awq(32, 3), .distinct_routers = 75});
  check_moe(twin(), {.shape = {64, 40, 3, 32, 0}, .experts = kF16Experts, .distinct_routers = 1});
  check_moe(twin(), {.shape = {64, 1000, 16, 16, 0}, .experts = kF16Experts, .distinct_routers = 2});
}

TEST_P(Conformance, MoeKeepsANanToItsRow) {
  for (const ExpertFormat format : {kF16Experts, awq(32, 3), q2_0(64, true)}) {
    twin().start_case();
    const MoeCase test{{128, 16, 4, 64, format == kF16Experts ? 0 : 64}, format};
    Moe op = make_layer(twin(), test);
    for (const int rows : {1, 3, 37}) {
      prepare_step(twin(), test, rows, op);
      std::fill_n(const_cast<float*>(op.x[rows / 2]), op.x.cols, kNan);
      // Where the row of NaNs goes is left open: a count, of about 2^32, may be off by up to top_k.
      check_step(twin(), test, op, {.rounding = op.shape.top_k * 0x1.01p-32});
    }
  }
}

TEST_P(Conformance, MoeRealShapeTp4) {
  constexpr MoeShape kShape{2560, 512, 10, 160, 160};
  check_moe(twin(), {kShape, awq(32, 3), int8_per(32), {1, 2, 8, 9, 37}, 13});
  check_moe(twin(), {kShape, awq(32, 4), kF16, {1, 16, 17}, 13});
  check_moe(twin(), {kShape, kF16Experts, kF16, {1, 9}, 5});
}

TEST_P(Conformance, MoeRealShapeTp1) {
  check_moe(twin(), {{2560, 512, 10, 640, 640}, awq(32, 3), int8_per(64), {1, 3, 9}, 7});
}

TEST_P(Conformance, MoeReplaysOnNewInputsAndSlots) {
  for (const int rows : {1, 3, 37}) {
    check_moe(
        twin(),
        {.shape = kTiny, .experts = awq(32, 3), .row_counts = {rows, rows, rows}, .absent_every = 5, .replayed = true});
  }
}

TEST(FetchedShare, LetsTheSlowerSideEndSoonest) {
  for (const MissCosts costs : {MissCosts{26, 23, 25}, {26, 23}, {110, 30, 25}, {26, 300, 25}, {26, 40, 400}}) {
    for (int experts = 1; experts <= 10; ++experts) {
      const auto end = [&](int fetched) {
        return std::max(costs.device + costs.pcie * static_cast<float>(fetched),
                        costs.host * static_cast<float>(experts - fetched));
      };
      const float chosen = end(fetched_share(costs, experts, experts));
      for (int fetched = 0; fetched <= experts; ++fetched)
        EXPECT_LE(chosen, end(fetched)) << fetched << " of " << experts << " at " << costs.pcie << ", " << costs.host;
    }
  }
}

TEST(ReferenceRouting, TakesTheBestFirstAndTiesToTheLowerExpert) {
  const std::array logits{0.0F, std::log(2.0F), 0.0F, std::log(5.0F), 0.0F};
  const std::array<int32_t, 5> slots{4, kAbsentExpert, 2, 1, 0};
  for (const bool renormalize : {true, false}) {
    std::array<Route, 3> routes{};
    reference::choose_routes({.experts = 5, .top_k = 3, .renormalize = renormalize}, logits, slots, routes);
    EXPECT_EQ((std::array{routes[0].expert, routes[1].expert, routes[2].expert}), (std::array{3, 1, 0}));
    EXPECT_EQ((std::array{routes[0].slot, routes[1].slot, routes[2].slot}), (std::array{1, kAbsentExpert, 4}));
    EXPECT_FLOAT_EQ(routes[0].weight, renormalize ? 5.0F / 8 : 5.0F / 10);
    EXPECT_FLOAT_EQ(routes[2].weight, renormalize ? 1.0F / 8 : 1.0F / 10);
  }
}

}  // namespace
}  // namespace volley
