#include <algorithm>
#include <cmath>

#include "tests/kernels/conformance.h"

namespace volley {
namespace {

struct MatrixShape {
  MatrixFormat format;
  int rows;
};

std::vector<Matrix> make_matrices(Twin& twin, const std::vector<MatrixShape>& shapes, int cols) {
  std::vector<Matrix> matrices;
  matrices.reserve(shapes.size());
  for (const MatrixShape& shape : shapes) {
    matrices.push_back(twin.matrix(text("weights {}", matrices.size()), shape.format, shape.rows, cols));
  }
  return matrices;
}

void check_linear(Twin& twin, const std::vector<Matrix>& matrices, Rows<float> x, Tolerance tolerance) {
  std::string what = text("linear, {} rows of {} (stride {}):", x.rows, x.cols, x.stride);
  std::vector<Gemm> gemms;
  std::vector<TwinOutput> outputs;
  for (const Matrix& matrix : matrices) {
    what += text(" [{} in {}]", matrix.rows, describe(matrix.format));
    outputs.push_back({text("out {}", gemms.size()), tolerance});
    gemms.push_back({matrix, twin.output(outputs.back().name, x.rows, matrix.rows)});
  }
  expect_agreement(twin, what, linear_scratch_bytes(x.cols, x.rows), outputs, [=](const Twin::Side& on) {
    std::vector<Gemm> own = gemms;
    for (Gemm& gemm : own) gemm = {on(gemm.weights), on(gemm.out)};
    on->linear(on(x), own);
  });
}

// The outputs have deviation 1, which a short row need not show.
Tolerance gemm_tolerance(const Twin& twin, int roundings = kGemmRoundings) { return {twin.noise(roundings), 1}; }

void check_shapes(Twin& twin, const std::vector<MatrixShape>& shapes, int cols, const std::vector<int>& row_counts,
                  bool skewed = false) {
  twin.start_case(skewed);
  const std::vector<Matrix> matrices = make_matrices(twin, shapes, cols);
  int roundings = 0;
  for (const MatrixShape& shape : shapes) roundings = std::max(roundings, gemm_roundings(shape.format));
  for (const int rows : row_counts)
    check_linear(twin, matrices, twin.input("x", rows, cols), gemm_tolerance(twin, roundings));
}

TEST_P(Conformance, LinearEveryFormat) {
  for (const MatrixFormat format : kMatrixFormats) {
    check_shapes(twin(), {{format, 96}}, 256, kRowCounts);
    check_shapes(twin(), {{format, 150}}, 1200, {1, 8, 37});
  }
}

TEST_P(Conformance, LinearPackedFormats) {
  for (const MatrixFormat format : packed_formats()) {
    check_shapes(twin(), {{format, 70}}, 1200, {1, 8, 37});
    check_shapes(twin(), {{format, 1}, {kF16, 5}, {format, 35}}, 16, {2, 9});
    check_shapes(twin(), {{format, 33}}, 160, {3, 130}, true);
  }
}

// Rows of whole blocks, which the GEMV reads with the code that is compiled for their packing.
TEST_P(Conformance, LinearFewRowsOfWholeBlocks) {
  for (const MatrixFormat format : packed_formats()) check_shapes(twin(), {{format, 70}}, 768, {2, 5, 9, 16});
}

// The input passes through shared memory in several windows, and two blocks share a multiprocessor.
TEST_P(Conformance, LinearFewRowsOfLargeMatrices) {
  check_shapes(twin(), {{resident_format({StoredType::kQ6K}, 14336), 1030}}, 14336, {5, 16});
}

// Enough outputs for each of a GPU's larger tiles.
TEST_P(Conformance, LinearManyRowsAndOutputs) {
  std::vector<MatrixFormat> formats{kF16, kF32, int8_per(32)};
  for (const StoredType type : {StoredType::kMxfp4, StoredType::kMxfp8}) formats.push_back(resident_format({type}, 32));
  for (const int code_bytes : {2, 4, 8, 16}) {
    const std::vector<MatrixFormat> all = packed_formats();
    formats.push_back(
        *std::ranges::find(all, code_bytes, [](MatrixFormat format) { return format.packing.code_bytes(); }));
  }
  for (const MatrixFormat format : formats) {
    check_shapes(twin(), {{format, 6001}}, 272, {70, 100});
    check_shapes(twin(), {{format, 13100}}, 80, {70, 250});
  }
}

// Blocks that split the inputs, evenly or not, for tiles of every height and in one launch for several formats.
TEST_P(Conformance, LinearSplitsLongRows) {
  for (const MatrixFormat format : packed_formats()) check_shapes(twin(), {{format, 130}}, 1280, {17, 50, 81});
  check_shapes(twin(), {{int8_per(64), 257}, {kF16, 5}, {kF32, 36}}, 2600, {17, 32, 33, 64, 65, 96, 97, 130});
  check_shapes(twin(), {{kF16, 33}, {int8_per(48), 64}}, 1000, {20, 70}, true);
}

// On Hopper: more steps than the ring holds, several tiles to a block, and GEMMs that share tiles.
TEST_P(Conformance, LinearWavesOfTiles) {
  std::vector<MatrixFormat> formats{kF16, int8_per(48)};
  for (const StoredType type : {StoredType::kIq1M, StoredType::kMxfp4, StoredType::kMxfp8, StoredType::kIq3S,
                                StoredType::kQ4K, StoredType::kQ8Zero})
    formats.push_back(resident_format({type}, 256));
  for (const MatrixFormat format : formats) {
    check_shapes(twin(), {{format, 4}, {format, 1160}, {kF32, 8}, {format, 132}}, 704, {353});
    check_shapes(twin(), {{format, 17600}, {format, 35}}, 64, {129, 190});
  }
  check_shapes(twin(), {{kF16, 2300}}, 192, {2001});
  // Only its padding makes a row whole steps, as in a quarter of a vision tower.
  check_shapes(twin(), {{kF16, 2300}}, 180, {257});
}

TEST_P(Conformance, LinearAwkwardShapes) {
  for (const MatrixFormat format : kMatrixFormats) {
    check_shapes(twin(), {{format, 1}}, 100, {1, 3, 9, 17});
    check_shapes(twin(), {{format, 5}}, 8, {1, 8, 130});
    check_shapes(twin(), {{format, 33}}, 40, {2, 37});
    check_shapes(twin(), {{format, 33}}, 101, {1, 13, 17});
  }
}

TEST_P(Conformance, LinearOddStrides) {
  for (const int cols : {8, 100, 256}) {
    check_shapes(twin(), {{kF16, 33}, {int8_per(48), 64}, {kF32, 1}}, cols, kRowCounts, true);
  }
}

TEST_P(Conformance, LinearMixedFormats) {
  check_shapes(twin(), {{int8_per(64), 70}, {kF16, 5}, {kF32, 33}, {int8_per(0), 1}}, 200, kRowCounts);
  check_shapes(twin(), {{int8_per(16), 1}, {int8_per(32), 129}}, 640, kRowCounts);
}

// From Hopper on these stream through a ring, which the taller ones go round more than once.
TEST_P(Conformance, LinearOneRowOfWholeWarps) {
  for (const int cols : {512, 1536, 2560, 8192}) {
    check_shapes(twin(), {{int8_per(64), 1}}, cols, {1});
    check_shapes(twin(), {{int8_per(0), 133}, {kF16, 1}, {int8_per(192), 7}, {kF16, 301}}, cols, {1});
  }
  check_shapes(twin(), {{kF16, 9001}, {int8_per(128), 5003}}, 2560, {1});
  check_shapes(twin(), {{int8_per(64), 4999}}, 8192, {1});
}

TEST_P(Conformance, LinearOneRowOfWholeWarpsInEveryFormat) {
  const MatrixFormat bytes = resident_format({StoredType::kQ8Zero}, 512);
  for (const MatrixFormat format : packed_formats()) {
    check_shapes(twin(), {{format, 1}}, 512, {1});
    check_shapes(twin(), {{format, 1301}, {kF32, 70}, {bytes, 6}, {int8_per(64), 9}}, 1536, {1});
  }
  for (const StoredType type : {StoredType::kIq2Xs, StoredType::kIq3S, StoredType::kQ4K, StoredType::kQ8Zero}) {
    check_shapes(twin(), {{resident_format({type}, 2560), 21001}, {kF16, 48}}, 2560, {1});
    check_shapes(twin(), {{resident_format({type}, 6144), 2560}}, 6144, {1});
  }
  check_shapes(twin(), {{kF32, 3001}}, 2560, {1});
}

void check_real_linears(Twin& twin, MatrixFormat format, int tp, const std::vector<int>& row_counts) {
  check_shapes(twin, {{format, 10240 / tp}, {format, 6144 / tp}, {format, 48 / tp}, {format, 48 / tp}}, 2560,
               row_counts);
  check_shapes(twin, {{format, 2560}}, 6144 / tp, row_counts);
  const int kv_width = std::max(256, 512 / tp);
  check_shapes(twin, {{format, 12288 / tp}, {format, kv_width}, {format, kv_width}, {format, 640}}, 2560, row_counts);
}

TEST_P(Conformance, LinearRealShapesTp1) { check_real_linears(twin(), int8_per(64), 1, {1, 9, 17}); }

TEST_P(Conformance, LinearRealShapesTp4) {
  check_real_linears(twin(), kF16, 4, {1, 3, 16});
  check_real_linears(twin(), int8_per(64), 4, {1, 8, 37});
}

TEST_P(Conformance, LinearVeryTallAndVeryWideMatrices) {
  check_shapes(twin(), {{int8_per(64), 248320}}, 32, {1, 9});
  check_shapes(twin(), {{kF16, 40}, {int8_per(48), 9}}, 28672, {1, 8, 17});
}

TEST_P(Conformance, LinearSumsPastTheRangeOfFp16) {
  constexpr int kCols = 4096;
  for (const MatrixFormat format : {kF16, kF32, int8_per(64)}) {
    twin().start_case();
    const Matrix matrix = twin().matrix("weights", format, 40, kCols);
    if (format.encoding == MatrixEncoding::kInt8) {
      std::fill_n(matrix.codes, matrix.code_bytes(), std::byte{16});
      std::fill_n(matrix.scales, matrix.scale_count(), 1.0F);
    } else {
      const std::vector<float> sixteens(kCols, 16);
      for (int row = 0; row < matrix.rows; ++row) pack_row(sixteens, format, {0, kCols}, matrix, row);
    }
    for (const int rows : {1, 63, 64, 65}) {
      const Rows<float> x = twin().output("x", rows, kCols);
      std::fill_n(x.data, rows * kCols, 16.0F);
      check_linear(twin(), {matrix}, x, {});
      const std::span<const float> out = twin().result<float>("out 0");
      EXPECT_EQ(std::count(out.begin(), out.end(), 1048576.0F), rows * matrix.rows);
    }
  }
}

TEST_P(Conformance, LinearKeepsANanToItsRow) {
  const std::vector<Matrix> matrices = make_matrices(twin(), {{kF16, 33}, {int8_per(32), 20}}, 100);
  for (const int rows : {3, 37}) {
    const Rows<float> x = twin().input("x", rows, 100);
    x[1][0] = kNan;
    check_linear(twin(), matrices, x, gemm_tolerance(twin()));
  }
}

TEST_P(Conformance, LinearNeverClampsAnOutlier) {
  for (const MatrixFormat format : {kF16, int8_per(64)}) {
    const Matrix matrix = twin().matrix("weights", format, 256, 2560);
    for (const int rows : {1, 3, 12, 37, 130}) {
      const Rows<float> x = twin().input("x", rows, 2560);
      x[0][7] = -kHalfMax;
      check_linear(twin(), {matrix}, x, gemm_tolerance(twin()));

      x[0][7] = -7e4F;
      const Rows<float> out = twin().output("out", rows, matrix.rows);
      const std::string disagreement =
          twin().run(linear_scratch_bytes(x.cols, rows), {{"out", gemm_tolerance(twin())}},
                     [=](const Twin::Side& on) { on->linear(on(x), std::array{Gemm{on(matrix), on(out)}}); });
      if (disagreement.empty()) continue;
      // A back end that cannot give the right result gives NaN, in that row alone.
      const std::span<const float> got = twin().result<float>("out");
      const auto is_nan = [](float value) { return std::isnan(value); };
      EXPECT_TRUE(std::ranges::all_of(got.first(matrix.rows), is_nan)) << disagreement;
      EXPECT_TRUE(std::ranges::none_of(got.subspan(matrix.rows), is_nan)) << disagreement;
    }
  }
}

TEST_P(Conformance, LinearReplaysOnNewInputs) {
  for (const int rows : {1, 37}) {
    twin().start_case();
    twin().replay_first_run();
    const std::vector<Matrix> matrices = make_matrices(twin(), {{int8_per(64), 70}, {kF16, 5}}, 2560);
    for (int i = 0; i < 3; ++i) check_linear(twin(), matrices, twin().input("x", rows, 2560), gemm_tolerance(twin()));
  }
}

void check_feed_forward(Twin& twin, MatrixFormat format, int hidden, int width, const std::vector<int>& row_counts,
                        bool skewed = false) {
  twin.start_case(skewed);
  const FeedForwardWeights weights = twin.feed_forward_weights(format, hidden, width);
  for (const int rows : row_counts) {
    const Rows<float> x = twin.input("x", rows, hidden);
    const Rows<float> out = twin.output("out", rows, hidden);
    // Three GEMMs, of which SiLU about doubles the variance of one.
    expect_agreement(twin, text("feed_forward, {} rows, {} x {} in {}", rows, hidden, width, describe(format)),
                     feed_forward_scratch_bytes(hidden, width, rows),
                     {{"out", {twin.noise(4 * gemm_roundings(format)), 0.5}}},
                     [=](const Twin::Side& on) { on->feed_forward(on(x), on(weights), on(out)); });
  }
}

TEST_P(Conformance, FeedForward) {
  for (const MatrixFormat format : {kF16, kF32, int8_per(48)}) check_feed_forward(twin(), format, 128, 352, kRowCounts);
  check_feed_forward(twin(), int8_per(0), 40, 100, kRowCounts);
  check_feed_forward(twin(), kF16, 1024, 3584, {1, 9});
  check_feed_forward(twin(), int8_per(32), 2560, 160, {1, 8, 9});
}

TEST_P(Conformance, FeedForwardPackedFormats) {
  for (const MatrixFormat format : packed_formats()) check_feed_forward(twin(), format, 128, 352, {1, 9, 17});
}

TEST_P(Conformance, FeedForwardOfWholeBlocks) {
  for (const StoredType type : {StoredType::kQ4K, StoredType::kIq3S, StoredType::kQ8Zero}) {
    check_feed_forward(twin(), resident_format({type}, 256), 512, 1280, {1, 5, 16});
  }
}

TEST_P(Conformance, FeedForwardOddStrides) { check_feed_forward(twin(), kF16, 100, 33, kRowCounts, true); }

void check_embed(Twin& twin, MatrixFormat format, int hidden, int streams, bool skewed) {
  constexpr Range kShard{20, 30};
  twin.start_case(skewed);
  const Matrix table = twin.matrix("table", format, kShard.count, hidden);
  for (const int rows : kRowCounts) {
    std::vector<BatchRow> tokens{{kShard.end() - 1}, {kShard.end()}, {kShard.first}, {kShard.first - 1}};
    tokens.resize(rows);
    for (int row = 0; row < rows; ++row) tokens[row] = {row < 4 ? tokens[row].token : twin.random_below(70), row, 0};
    const Batch batch{
        twin.array("batch rows", tokens), twin.array<Segment>("batch segments", {{0, rows, 0, 0}}), {}, rows};
    const Rows<float> residual = twin.output("residual", rows, streams * hidden);
    expect_agreement(twin, text("embed, {} rows, {} x {} in {}", rows, streams, hidden, describe(format)), 0, {},
                     [=](const Twin::Side& on) { on->embed(on(batch), {on(table), kShard.first}, on(residual)); });
  }
}

TEST_P(Conformance, Embed) {
  check_embed(twin(), kF16, 2560, 4, false);
  check_embed(twin(), kF32, 128, 1, false);
  check_embed(twin(), kF16, 100, 3, true);
  check_embed(twin(), kF32, 9, 2, true);
}

TEST_P(Conformance, EmbedPackedFormatsExactly) {
  for (const MatrixFormat format : packed_formats()) check_embed(twin(), format, 272, 1, false);
}

TEST_P(Conformance, GatherRows) {
  for (const int cols : {10240, 5, 100}) {
    twin().start_case(cols < 1000);
    const Rows<float> in = twin().input("in", 37, cols);
    for (const std::vector<int32_t>& list : {std::vector<int32_t>{36}, {5, 0, 5, -1, 36, 1}, twin().shuffled(37)}) {
      const std::span<int32_t> indices = twin().array("indices", list);
      const Rows<float> out = twin().output("out", static_cast<int>(list.size()), cols);
      expect_agreement(twin(), text("gather_rows, {} rows of {}", list.size(), cols), 0, {},
                       [=](const Twin::Side& on) { on->gather_rows(on(in), on(indices), on(out)); });
    }
  }
}

TEST_P(Conformance, GenerateMatrices) {
  for (const MatrixFormat format : kMatrixFormats) {
    for (const int cols : {8, 100, 2560}) {
      twin().start_case();
      Matrix matrix{format, 33, cols};
      matrix.codes = twin().table<std::byte>("codes", matrix.rows, static_cast<int>(matrix.row_bytes())).data;
      matrix.scales = twin().table<float>("scales", matrix.rows, matrix.scales_per_row()).data;
      expect_agreement(twin(), text("generate, 33 x {} in {}", cols, describe(format)), 0, {},
                       [=](const Twin::Side& on) { on->generate(on(matrix), 7, 0.02F); });
    }
  }
}

TEST_P(Conformance, GeneratePackedMatricesAndExperts) {
  for (const MatrixFormat format : packed_formats()) {
    twin().start_case();
    Matrix matrix{format, 33, 272};
    matrix.codes = twin().table<std::byte>("codes", 1, static_cast<int>(matrix.code_bytes())).data;
    const ExpertLayout layout{{.encoding = ExpertEncoding::kPacked, .gate_up = format, .down = format}, 64, 48};
    const ExpertPool pool{layout, twin().table<std::byte>("slots", 3, static_cast<int>(layout.slot_bytes())).data, 3};
    expect_agreement(twin(), "generate, " + describe(format), 0, {}, [=](const Twin::Side& on) {
      on->generate(on(matrix), 7, 0.02F);
      on->generate(on(pool), 7, {0.02F, 0.1F});
    });
  }
}

TEST_P(Conformance, GenerateExperts) {
  for (const ExpertLayout& layout : {ExpertLayout{{ExpertEncoding::kF16}, 100, 40},
                                     {{ExpertEncoding::kF32}, 40, 9},
                                     {{ExpertEncoding::kAwq, 32, 3}, 2560, 160},
                                     {{ExpertEncoding::kAwq, 64, 4}, 128, 64}}) {
    const ExpertPool pool{layout, twin().table<std::byte>("slots", 3, static_cast<int>(layout.slot_bytes())).data, 3};
    expect_agreement(twin(), "generate, " + describe(layout.format), 0, {},
                     [=](const Twin::Side& on) { on->generate(on(pool), 7, {0.02F, 0.1F}); });
  }
}

TEST_P(Conformance, MovesBytesInOrder) {
  Backend& backend = twin().tested();
  const DeviceMemory memory = backend.allocate(1000);
  const std::span<std::byte> bytes = memory.bytes();
  ASSERT_EQ(bytes.size(), 1000U);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(bytes.data()) % Carver::kAlignment, 0U);
  std::vector<std::byte> source{std::byte{1}, std::byte{2}, std::byte{3}, std::byte{4}, std::byte{5}};
  backend.upload_bytes(source, &bytes[3]);
  source.assign(5, std::byte{9});
  backend.copy_bytes(bytes.subspan(3, 5), &bytes[8]);
  backend.zero_bytes(bytes.subspan(6, 3));
  std::vector<uint8_t> result(10);
  backend.download_bytes(&bytes[3], std::as_writable_bytes(std::span(result)));
  EXPECT_EQ(result, (std::vector<uint8_t>{1, 2, 3, 0, 0, 0, 2, 3, 4, 5}));
}

// A test of its own, because compute-sanitizer counts the failed cudaMalloc as an error.
TEST_P(Conformance, RefusesMoreMemoryThanThereIs) {
  EXPECT_THROW(twin().tested().allocate(size_t{1} << 60), DoesNotFit);
}

TEST_P(Conformance, AGraphRunsOnlyWhenReplayed) {
  Backend& backend = twin().tested();
  const DeviceMemory memory = backend.allocate(2 * Carver::kAlignment);
  const DeviceMemory workspace = backend.allocate(workspace_bytes(0));
  backend.use_workspace(workspace.bytes());
  Carver carver(memory.bytes());
  const Rows<float> update = carver.take_rows<float>(1, 2);
  const Rows<float> residual = carver.take_rows<float>(1, 2);
  backend.zero_bytes(memory.bytes());
  backend.upload<float>(std::array{1.0F, 2.0F}, update.data);
  backend.forget_kernels_run();

  const Graph graph = backend.capture([&] { backend.write_residual({update}, residual); });
  EXPECT_EQ(backend.download(residual.flat()), (std::vector<float>{0, 0}));
  EXPECT_TRUE(backend.kernels_run().empty());
  graph.replay();
  graph.replay();
  EXPECT_EQ(backend.download(residual.flat()), (std::vector<float>{2, 4}));
  EXPECT_EQ(backend.kernels_run().size(), 1U);
}

}  // namespace
}  // namespace volley
