#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/formats/expert.h"
#include "kernels/formats/generated.h"
#include "kernels/formats/matrix.h"
#include "tests/support/errors.h"

namespace volley {
namespace {

using testing::HasSubstr;

std::vector<float> random_row(int cols, uint64_t key) {
  std::vector<float> row(cols);
  for (int col = 0; col < cols; ++col) row[col] = generated_weight(key, col, 0.01F * (1 + col / 16 % 5));
  return row;
}

template <class T>
T read_at(const std::vector<std::byte>& bytes, size_t offset) {
  T value;
  std::memcpy(&value, &bytes.at(offset), sizeof(T));
  return value;
}

// The second row of a matrix whose memory starts out dirty.
struct PackedRow {
  std::vector<std::byte> codes;
  std::vector<float> scales;
  std::vector<float> weights;

  PackedRow(const std::vector<float>& row, MatrixFormat whole, MatrixFormat format, Range columns) {
    Matrix matrix{format, 2, columns.count};
    codes.assign(matrix.code_bytes(), std::byte{0xAA});
    scales.assign(matrix.scale_count(), -1);
    matrix.codes = codes.data();
    matrix.scales = scales.data();
    pack_row(row, whole, columns, matrix, 1);
    weights.resize(columns.count);
    unpack_row(matrix, 1, weights);
  }
  PackedRow(const std::vector<float>& row, MatrixFormat format)
      : PackedRow(row, format, format, {0, static_cast<int>(row.size())}) {}
};

TEST(MatrixFormat, HalvesAreRoundedAndPadded) {
  const PackedRow packed({1, -2, 65504, 1 + 0x1p-11F, 0x1p-24F}, {MatrixEncoding::kF16});
  ASSERT_EQ(packed.codes.size(), 64U);
  EXPECT_EQ(read_at<uint16_t>(packed.codes, 30), 0xAAAA);
  EXPECT_EQ((read_at<std::array<uint16_t, 16>>(packed.codes, 32)),
            (std::array<uint16_t, 16>{0x3C00, 0xC000, 0x7BFF, 0x3C00, 1}));
  EXPECT_EQ(packed.weights, (std::vector<float>{1, -2, 65504, 1, 0x1p-24F}));
}

TEST(MatrixFormat, SinglesAreKept) {
  const std::vector<float> row = random_row(21, 1);
  const PackedRow packed(row, {MatrixEncoding::kF32});
  EXPECT_EQ(packed.weights, row);
  EXPECT_EQ((read_at<std::array<float, 11>>(packed.codes, (32 + 21) * 4)), (std::array<float, 11>{}));
}

TEST(MatrixFormat, Int8HasAScaleForEachGroupAndAShortLastOne) {
  std::vector<float> row(35);
  row[0] = -254;
  row[1] = 2.9F;
  row[2] = 3.1F;
  row[15] = -3.1F;
  row[32] = 15.875F;
  row[34] = -0.125F;
  const PackedRow packed(row, int8_format(16));
  EXPECT_EQ(packed.scales, (std::vector<float>{-1, -1, -1, 2, 0, 0.125F}));
  std::array<int8_t, 48> codes{-127, 1, 2};
  codes[15] = -2;
  codes[32] = 127;
  codes[34] = -1;
  EXPECT_EQ((read_at<std::array<int8_t, 48>>(packed.codes, 48)), codes);
  EXPECT_EQ(packed.weights[15], -4);
  EXPECT_EQ(packed.weights[34], -0.125F);
  EXPECT_EQ(PackedRow(row, int8_format(0)).scales, (std::vector<float>{-1, 2}));
}

TEST(MatrixFormat, Int8IsWithinHalfAStep) {
  const std::vector<float> row = random_row(1001, 2);
  for (const int group : {0, 16, 48, 64, 2048}) {
    const PackedRow packed(row, int8_format(group));
    for (size_t col = 0; col < row.size(); ++col) {
      const float scale = packed.scales[packed.scales.size() / 2 + (group == 0 ? 0 : col / group)];
      ASSERT_NEAR(packed.weights[col], row[col], 0.5001 * scale) << "group " << group << ", column " << col;
    }
  }
  EXPECT_EQ(PackedRow({1e-44F, 0}, int8_format(0)).weights, (std::vector<float>{0, 0}));
}

TEST(MatrixFormat, SlicesHoldTheWeightsOfTheWholeRow) {
  const std::vector<float> row = random_row(640, 3);
  for (const MatrixFormat format : {MatrixFormat{MatrixEncoding::kF16},
                                    {MatrixEncoding::kF32},
                                    int8_format(0),
                                    int8_format(16),
                                    int8_format(48),
                                    int8_format(64),
                                    int8_format(256)}) {
    for (const int shards : {1, 2, 4, 5, 8, 40}) {
      const int cols = 640 / shards;
      std::vector<float> joined;
      for (int shard = 0; shard < shards; ++shard) {
        const PackedRow slice(row, format, column_slice_format(format, cols), {shard * cols, cols});
        joined.insert(joined.end(), slice.weights.begin(), slice.weights.end());
      }
      EXPECT_EQ(joined, PackedRow(row, format).weights) << describe(format) << " in " << shards;
    }
  }
  EXPECT_EQ(column_slice_format(int8_format(64), 320), int8_format(64));
  EXPECT_EQ(column_slice_format(int8_format(64), 160), int8_format(32));
}

TEST(MatrixFormat, RefusesWhatItCannotHold) {
  EXPECT_THAT(message_of<BadInput>([] { int8_format(24); }), HasSubstr("multiple of 16, not 24"));
  EXPECT_THROW(int8_format(-16), BadInput);
  EXPECT_THAT(message_of<BadInput>([] { column_slice_format(int8_format(64), 40); }), HasSubstr("not every 40"));
  for (const MatrixFormat format : {MatrixFormat{MatrixEncoding::kF16}, {MatrixEncoding::kF32}, int8_format(16)}) {
    const auto refusal = [&](int col, float weight) {
      std::vector<float> row(22);
      row[col] = weight;
      return message_of<BadInput>([&] { return PackedRow(row, format); });
    };
    EXPECT_THAT(refusal(3, -70000), HasSubstr("column 3 is -70000"));
    EXPECT_THAT(refusal(21, std::numeric_limits<float>::quiet_NaN()), HasSubstr("column 21 is nan"));
    EXPECT_THAT(refusal(0, std::numeric_limits<float>::infinity()), HasSubstr("column 0 is inf"));
  }
  EXPECT_THROW(PackedRow(random_row(128, 4), int8_format(64), int8_format(64), {32, 64}), Failure);
}

TEST(Formats, DescribeThemselves) {
  EXPECT_EQ(describe(MatrixFormat{MatrixEncoding::kF32}), "f32");
  EXPECT_EQ(describe(int8_format(64)), "int8 per 64");
  EXPECT_EQ(describe(int8_format(0)), "int8 per row");
  EXPECT_EQ(describe(ExpertFormat{}), "f16");
  EXPECT_EQ(describe(ExpertFormat{ExpertEncoding::kAwq, 32, 3}), "awq g32, 3-byte metadata");
}

// A matrix as an AWQ GEMM checkpoint stores it.
struct GemmMatrix {
  static constexpr std::array kShifts{0, 16, 4, 20, 8, 24, 12, 28};

  int inputs;
  int outputs;
  int group;
  std::vector<uint32_t> qweight;
  std::vector<uint32_t> qzeros;
  std::vector<Half> scales;

  GemmMatrix(int k, int n, int group_inputs, uint64_t key)
      : inputs(k),
        outputs(n),
        group(group_inputs),
        qweight(k * n / 8),
        qzeros(k / group * n / 8),
        scales(k / group * n) {
    uint64_t draws = 0;
    for (uint32_t& word : qweight) word = static_cast<uint32_t>(random_bits(key, draws++));
    for (uint32_t& word : qzeros) word = static_cast<uint32_t>(random_bits(key, draws++));
    for (Half& scale : scales) scale = to_half(0.02F * unit_interval(random_bits(key, draws++)));
  }

  float weight(int k, int n) const {
    const double code = (qweight[(k * outputs + n) / 8] >> kShifts[n % 8]) & 15;
    const double zero = (qzeros[(k / group * outputs + n) / 8] >> kShifts[n % 8]) & 15;
    const double scale = to_float(scales[k / group * outputs + n]);
    return round_to_half(static_cast<float>(code * scale + round_to_half(static_cast<float>(-zero * scale))));
  }

  AwqGemmWindow window(Range k, Range n) const {
    const int first_group = k.first / group;
    const int groups = ceil_div(k.end(), group) - first_group;
    return {{&qweight[(k.first * outputs + n.first) / 8], k.count, n.count / 8, outputs / 8},
            {&qzeros[(first_group * outputs + n.first) / 8], groups, n.count / 8, outputs / 8},
            {&scales[first_group * outputs + n.first], groups, n.count, outputs},
            group,
            k.first % group};
  }
};

void expect_window_in_slot(const ExpertLayout& layout, const std::vector<std::byte>& slot, ExpertPart part,
                           const GemmMatrix& source, Range k, Range n) {
  std::vector<float> got(k.count);
  std::vector<float> want(k.count);
  for (int row = 0; row < n.count; ++row) {
    unpack_expert_row(layout, slot, part, row, got);
    for (int i = 0; i < k.count; ++i) want[i] = source.weight(k.first + i, n.first + row);
    ASSERT_EQ(got, want) << describe(layout.format) << ", width " << layout.width << ", part " << static_cast<int>(part)
                         << ", row " << n.first + row;
  }
}

TEST(ExpertFormat, AwqShardsHoldTheWeightsOfTheCheckpoint) {
  constexpr int kWidth = 384;
  for (const auto [hidden, group, metadata_bytes] : {std::array{96, 32, 3}, {64, 32, 4}, {128, 128, 3}, {64, 64, 4}}) {
    const GemmMatrix gate(hidden, kWidth, group, 1);
    const GemmMatrix up(hidden, kWidth, group, 2);
    const GemmMatrix down(kWidth, hidden, group, 3);
    for (const int shards : {1, 2, 3, 4}) {
      const ExpertLayout layout =
          expert_shard_layout({ExpertEncoding::kAwq, group, metadata_bytes}, hidden, kWidth, shards);
      for (int shard = 0; shard < shards; ++shard) {
        const Range all{0, hidden};
        const Range own{shard * layout.width, layout.width};
        std::vector<std::byte> slot(layout.slot_bytes());
        pack_awq_expert_part(layout, ExpertPart::kDown, down.window(own, all), slot);
        pack_awq_expert_part(layout, ExpertPart::kUp, up.window(all, own), slot);
        pack_awq_expert_part(layout, ExpertPart::kGate, gate.window(all, own), slot);
        expect_window_in_slot(layout, slot, ExpertPart::kGate, gate, all, own);
        expect_window_in_slot(layout, slot, ExpertPart::kUp, up, all, own);
        expect_window_in_slot(layout, slot, ExpertPart::kDown, down, own, all);
      }
    }
  }
}

TEST(ExpertFormat, AwqSlotsHaveTheDocumentedBytes) {
  GemmMatrix up(64, 32, 32, 1);
  // Output 17 has the codes 0 to 7 at inputs 40 to 47, with scale 0x224C and zero point 7.
  for (uint32_t i = 0; i < 8; ++i) up.qweight[(40 + i) * 4 + 2] = i << 16;
  up.qzeros[4 + 2] = 7U << 16;
  up.scales[32 + 17] = {0x224C};
  for (const int metadata_bytes : {3, 4}) {
    const ExpertLayout layout = expert_shard_layout({ExpertEncoding::kAwq, 32, metadata_bytes}, 64, 32, 1);
    std::vector<std::byte> slot(layout.slot_bytes());
    pack_awq_expert_part(layout, ExpertPart::kUp, up.window({0, 64}, {0, 32}), slot);
    // It is column 35: the fourth of the second tile.
    EXPECT_EQ(read_at<uint32_t>(slot, ((8 + 5) * 32 + 3) * 4), 0x75316420U);
    EXPECT_EQ(read_at<uint32_t>(slot, 3072 + (64 + 35) * metadata_bytes),
              metadata_bytes == 3 ? 0x07224CU : 0xAD82224CU);
    std::vector<float> weights(64);
    unpack_expert_row(layout, slot, ExpertPart::kUp, 17, weights);
    EXPECT_EQ(to_half(weights[47]).bits, 0x0200);
  }
  EXPECT_EQ(expert_shard_layout({ExpertEncoding::kAwq, 32, 3}, 2560, 640, 4).slot_bytes(), 729600U);
  EXPECT_EQ(expert_shard_layout({ExpertEncoding::kAwq, 32, 4}, 2560, 640, 4).slot_bytes(), 768000U);
}

TEST(ExpertFormat, PlainSlotsHoldGateThenUpThenDown) {
  const ExpertLayout layout = expert_shard_layout({ExpertEncoding::kF32}, 20, 6, 2);
  ASSERT_EQ(layout.slot_bytes(), (6 * 32 + 20 * 16) * 4U);
  std::vector<std::byte> slot(layout.slot_bytes());
  for (const auto& [part, cols, start] : {std::tuple{ExpertPart::kGate, 20, 2 * 32},
                                          {ExpertPart::kUp, 20, 5 * 32},
                                          {ExpertPart::kDown, 3, 6 * 32 + 2 * 16}}) {
    const std::vector<float> row = random_row(cols, start);
    const Matrix target = expert_rows(layout, part, slot.data()).matrix;
    pack_row(row, target.format, {0, cols}, target, 2);
    EXPECT_EQ(read_at<float>(slot, (start + 1) * 4), row[1]);
    std::vector<float> weights(cols);
    unpack_expert_row(layout, slot, part, 2, weights);
    EXPECT_EQ(weights, row);
  }
}

TEST(ExpertFormat, RefusesShapesThatItCannotTile) {
  const auto refusal = [](int group, int metadata_bytes, int hidden, int shards) {
    return message_of<BadInput>(
        [=] { expert_shard_layout({ExpertEncoding::kAwq, group, metadata_bytes}, hidden, 640, shards); });
  };
  EXPECT_THAT(refusal(32, 3, 2560, 3), HasSubstr("3 equal shards"));
  EXPECT_THAT(refusal(32, 3, 2560, 16), HasSubstr("640 over 16 ranks gives 40"));
  EXPECT_THAT(refusal(32, 3, 100, 1), HasSubstr("hidden size, 100"));
  EXPECT_THAT(refusal(16, 3, 2560, 1), HasSubstr("multiple of 32, not 16"));
  EXPECT_THAT(refusal(32, 5, 2560, 1), HasSubstr("3 or 4 bytes, not 5"));
}

TEST(ExpertFormat, RefusesScalesThatOverflow) {
  const ExpertLayout layout = expert_shard_layout({ExpertEncoding::kAwq, 32, 3}, 32, 32, 1);
  std::vector<std::byte> slot(layout.slot_bytes());
  GemmMatrix gate(32, 32, 32, 1);
  const auto pack = [&](float scale, uint32_t zeros) {
    gate.scales[9] = to_half(scale);
    gate.qzeros[1] = zeros;
    pack_awq_expert_part(layout, ExpertPart::kGate, gate.window({0, 32}, {0, 32}), slot);
  };
  EXPECT_NO_THROW(pack(5000, 0x77777777U));
  EXPECT_THAT(message_of<BadInput>([&] { pack(5000, 0); }), HasSubstr("output 9 is 5000"));
  EXPECT_THROW(pack(-5000, 0xFFFFFFFFU), BadInput);
  EXPECT_THROW(pack(std::numeric_limits<float>::quiet_NaN(), 0), BadInput);
  EXPECT_THROW(pack_awq_expert_part(layout, ExpertPart::kUp, gate.window({0, 32}, {0, 16}), slot), Failure);
}

}  // namespace
}  // namespace volley
