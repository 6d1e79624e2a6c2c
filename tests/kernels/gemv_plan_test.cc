#include "kernels/gemv_plan.h"

#include <gtest/gtest.h>

#include "kernels/formats/stored.h"
#include "kernels/gemv_shape.h"
#include "tests/kernels/conformance.h"

namespace volley {
namespace {

constexpr Architecture kRtx3090{86, 82, 99 << 10};

GemvMatrixShape shape_of(MatrixFormat format, int rows, int cols, int slots = 1) {
  return {choose_reader(format, cols), rows, format.row_bytes(cols) * slots, slots};
}

void check_plan(const Architecture& card, const std::vector<GemvMatrixShape>& matrices, int cols, int rows) {
  SCOPED_TRACE(testing::Message() << "sm_" << card.code << ", " << rows << " rows, " << matrices[0].rows << " x "
                                  << cols);
  const GemvPlan plan = plan_gemv(card, matrices, cols, rows);
  ASSERT_EQ(plan.block_rows.size(), matrices.size());
  EXPECT_GE(plan.teams, 1);
  EXPECT_LE(plan.teams * plan.parts, most_gemv_warps(card.volta(), rows));
  EXPECT_GE(plan.windows * plan.parts * plan.slice_cols, cols);
  EXPECT_GE(plan.input_stride, input_place(plan.parts * plan.slice_cols));
  EXPECT_GE(plan.sums_offset, plan.input_offset + rows * plan.input_stride);
  EXPECT_LE(plan.shared_bytes, card.shared_bytes);
  for (size_t i = 0; i < matrices.size(); ++i) {
    EXPECT_EQ(plan.block_rows[i] % kRowGroupSize, 0);
    const int sums = plan.parts * matrices[i].slots * round_up(plan.block_rows[i], kGemvTile) * rows;
    EXPECT_LE(plan.sums_offset + sums * sizeof(float), plan.shared_bytes);
  }
}

TEST(GemvPlan, FitsEveryCard) {
  for (const Architecture& card : {kV100, kT4, kRtx3090, kH100}) {
    for (const MatrixFormat format : {kF16, int8_per(64), resident_format({StoredType::kIq2S}, 256)}) {
      for (const int cols : {256, 2560, 28672}) {
        for (const int rows : {1, 5, 8, 9, kFewRows}) {
          check_plan(card, {shape_of(format, 1, cols)}, cols, rows);
          check_plan(card, {shape_of(format, 248320, cols)}, cols, rows);
          check_plan(card, {shape_of(format, 17408, cols, 2)}, cols, rows);
          check_plan(card, {shape_of(format, 10240, cols), shape_of(kF32, 48, cols)}, cols, rows);
        }
      }
    }
  }
}

TEST(GemvPlan, GivesEveryMultiprocessorWork) {
  for (const Architecture& card : {kV100, kT4, kH100}) {
    const std::vector matrices{shape_of(int8_per(64), 2560, 6144)};
    const int blocks = ceil_div(2560, plan_gemv(card, matrices, 6144, 1).block_rows[0]);
    EXPECT_GE(blocks, 0.9 * card.multiprocessors) << card.code;
  }
}

TEST(GemvPlan, HasACompiledReaderForEveryTypeInWholeBlocks) {
  const std::vector<MatrixFormat> formats = packed_formats();
  const auto is_whole = [](MatrixFormat format) { return format.group % (2 * kChunkWeights) == 0; };
  ASSERT_GE(std::ranges::count_if(formats, is_whole), 25);
  for (const MatrixFormat format : formats) {
    if (!is_whole(format)) continue;
    EXPECT_GE(choose_reader(format, 768), WeightReader::kCompiled) << describe(format);
  }
  EXPECT_EQ(choose_reader(resident_format({StoredType::kQ4K}, 768), 48), WeightReader::kAnyPacking);
}

}  // namespace
}  // namespace volley
