#include <algorithm>
#include <cmath>

#include "tests/kernels/conformance.h"
#include "tests/kernels/sequences.h"

namespace volley {
namespace {

// Large enough to be missed.
constexpr float kEpsilon = 0.05F;

// Each stream has its own size, so that a shared norm shows.
Rows<float> make_residual(Twin& twin, const ResidualShape& shape, int rows) {
  const Rows<float> residual = twin.output("residual", rows, shape.streams * shape.hidden);
  for (int row = 0; row < rows; ++row) {
    for (int stream = 0; stream < shape.streams; ++stream) {
      twin.randomize(residual.row(row).subspan(stream * shape.hidden, shape.hidden), 0,
                     0.5F + (row + stream) % 3 * 0.4F);
    }
  }
  return residual;
}

std::vector<Axis> stream_axes(const ResidualShape& shape) {
  return {{"row"}, {"stream", shape.streams}, {"col", shape.hidden}};
}

enum class Pending : uint8_t { kWithGains, kPlain, kNone };

ResidualWrite make_write(Twin& twin, const ResidualShape& shape, int rows, Pending pending) {
  ResidualWrite write;
  if (pending != Pending::kNone) write.update = twin.input("update", rows, shape.hidden);
  if (pending == Pending::kWithGains) write.gains = twin.input("pending gains", rows, shape.streams);
  return write;
}

const char* describe(Pending pending) {
  return pending == Pending::kNone ? "no write" : pending == Pending::kPlain ? "plain write" : "write with gains";
}

TEST_P(Conformance, WriteResidual) {
  for (const ResidualShape& shape : {ResidualShape{2560, 4}, {128, 1}, {100, 3}, {9, 2}}) {
    twin().start_case(shape.hidden <= 100);
    for (const Pending pending : {Pending::kWithGains, Pending::kPlain, Pending::kNone}) {
      for (const int rows : {1, 3, 37}) {
        const Rows<float> residual = make_residual(twin(), shape, rows);
        const ResidualWrite write = make_write(twin(), shape, rows, pending);
        expect_agreement(
            twin(), text("write_residual, {} rows, {} x {}, {}", rows, shape.streams, shape.hidden, describe(pending)),
            0, {{"residual", {kSingleNoise}, stream_axes(shape)}},
            [=](const Twin::Side& on) { on->write_residual({on(write.update), on(write.gains)}, on(residual)); });
      }
    }
  }
}

// Each write needs the one before, and overwrites what that one read. Before Hopper a graph overlaps such kernels, in
// ways that depend on their grids and on what comes between them, and there are more than it has counters for.
TEST_P(Conformance, AGraphKeepsThousandsOfKernelsInOrder) {
  constexpr int kRows = 1500;
  constexpr int kWrites = 2600;
  twin().start_case();
  const std::array sides{twin().input("first", kRows, 32), twin().input("second", kRows, 32)};
  const Rows<float> copy = twin().output("copy", 1, 32);
  // With opposite signs the two turn about each other, and stay in range.
  const std::array gains{twin().parameter("ahead", kRows, 0.3F, 0), twin().parameter("back", kRows, -0.3F, 0)};
  const Tolerance tolerance{10 * kSingleNoise};
  expect_agreement(
      twin(), "a chain of writes", 0, {{"first", tolerance}, {"second", tolerance}, {"copy", tolerance}},
      [=](const Twin::Side& on) {
        for (int i = 0; i < kWrites; ++i) {
          const int pair = i / 2;
          const int rows = pair % 31 == 0 ? kRows : pair % 5 == 0 ? 300 : 1 + pair % 7;
          const Rows<float> gain{gains.at(i % 2).data(), rows, 1, 1};
          on->write_residual({on(sides.at(1 - i % 2).first(rows)), on(gain)}, on(sides.at(i % 2).first(rows)));
          if (i % 97 == 0)
            on->copy_bytes(std::as_bytes(on(sides[0].row(0))), std::as_writable_bytes(on(copy.row(0))).data());
        }
      });
}

struct ReadCase {
  ResidualShape shape;
  MatrixFormat format = kF16;
  std::vector<int> row_counts = kRowCounts;
  Pending pending = Pending::kWithGains;
  bool injects = true;
  bool skewed = false;
  bool replayed = false;
  std::optional<MatrixFormat> inject_format;  // if it is not `format`
};

ResidualReadWeights make_read_weights(Twin& twin, const ReadCase& test) {
  const ResidualShape& shape = test.shape;
  const int width = shape.streams * shape.hidden;
  const auto streams = static_cast<float>(shape.streams);
  ResidualReadWeights weights{twin.parameter("norm", width, 1, 0.3F)};
  if (shape.streams == 1) return weights;
  weights.down = twin.matrix("down", test.format, shape.low_rank, width, streams);
  weights.up = twin.matrix("up", test.format, width, shape.low_rank, 2);
  if (test.injects)
    weights.inject = twin.matrix("inject", test.inject_format.value_or(test.format), shape.streams, width, streams);
  return weights;
}

void check_read(Twin& twin, ReadCase test) {
  ResidualShape& shape = test.shape;
  shape.epsilon = kEpsilon;
  twin.start_case(test.skewed);
  if (test.replayed) twin.replay_first_run();
  const ResidualReadWeights weights = make_read_weights(twin, test);
  const std::vector<TwinOutput> outputs{
      {"residual", {kSingleNoise}, stream_axes(shape)},
      {"out", {twin.noise(shape.streams == 1 ? 0 : 2 * gemm_roundings(test.format))}},
      {"gains", {twin.noise(gemm_roundings(test.format)) / 2, 1}}};  // 2 sigmoid has slope 1/2
  for (const int rows : test.row_counts) {
    const Rows<float> residual = make_residual(twin, shape, rows);
    const ResidualWrite pending = make_write(twin, shape, rows, test.pending);
    const Rows<float> out = twin.output("out", rows, shape.hidden);
    const Rows<float> gains = weights.inject.empty() ? Rows<float>{} : twin.output("gains", rows, shape.streams);
    const std::string what =
        text("read_residual, {} rows, {} x {}, rank {} in {}, {}, inject {}", rows, shape.streams, shape.hidden,
             shape.low_rank, describe(test.format), describe(test.pending), test.injects);
    expect_agreement(twin, what, residual_read_scratch_bytes(shape, rows), outputs, [=](const Twin::Side& on) {
      on->read_residual({shape,
                         {on(weights.norm), on(weights.down), on(weights.up), on(weights.inject)},
                         on(residual),
                         {on(pending.update), on(pending.gains)},
                         on(out),
                         on(gains)});
    });
  }
}

TEST_P(Conformance, ReadOneStream) {
  for (const int hidden : {8, 100, 1024, 5120}) {
    check_read(twin(), {.shape = {hidden, 1}, .row_counts = {1, 3, 37}, .pending = Pending::kPlain});
    check_read(twin(), {.shape = {hidden, 1}, .row_counts = {1, 9}, .pending = Pending::kNone});
  }
}

TEST_P(Conformance, ReadHyperConnectionsEveryFormat) {
  for (const MatrixFormat format : kMatrixFormats) check_read(twin(), {{128, 4, 32}, format});
}

TEST_P(Conformance, ReadHyperConnectionsPackedFormats) {
  for (const MatrixFormat format : packed_formats()) check_read(twin(), {{144, 4, 48}, format, {1, 3, 33}});
}

TEST_P(Conformance, ReadHyperConnectionsOfOneRowAsGgufHoldsThem) {
  const MatrixFormat bytes = resident_format({StoredType::kQ8Zero}, 512);
  for (const ResidualShape& shape : {ResidualShape{512, 4, 192}, {2560, 4, 320}}) {
    for (const MatrixFormat format : {bytes, kF16}) {
      for (const MatrixFormat inject : {bytes, kF32})
        check_read(twin(), {.shape = shape, .format = format, .row_counts = {1}, .inject_format = inject});
    }
  }
}

// The inputs of `down` are split over many blocks, a few, or none.
TEST_P(Conformance, ReadHyperConnectionsOfManyRows) {
  for (const MatrixFormat format : {kF16, int8_per(64), resident_format({StoredType::kQ8Zero}, 512)})
    check_read(twin(),
               {.shape = {1024, 4, 320}, .format = format, .row_counts = {25, 50, 80, 130}, .inject_format = kF16});
  check_read(twin(), {.shape = {256, 4, 70}, .row_counts = {33, 2200}});
  check_read(twin(), {.shape = {1000, 3, 30}, .row_counts = {40}});
}

// Hopper multiplies by `down` with wgmma once two halves of the inputs fill it, and by an `inject` of its format too.
TEST_P(Conformance, ReadHyperConnectionsOfAWholeChunk) {
  for (const MatrixFormat inject : {kF16, int8_per(64)})
    check_read(twin(), {.shape = {64, 4, 260}, .format = int8_per(64), .row_counts = {3001}, .inject_format = inject});
}

TEST_P(Conformance, ReadHyperConnectionsOfTwoOrThreeOctetsOfRows) {
  for (const ResidualShape shape : {ResidualShape{2560, 4, 320}, {4096, 4, 64}, {96, 2, 16}})
    check_read(twin(), {.shape = shape, .format = int8_per(32), .row_counts = {9, 16, 17, 24}, .inject_format = kF16});
}

TEST_P(Conformance, ReadHyperConnectionsWithoutInjectOrWrite) {
  check_read(twin(), {.shape = {128, 4, 32}, .injects = false});
  check_read(twin(), {.shape = {128, 4, 32}, .pending = Pending::kNone});
  check_read(twin(), {.shape = {128, 4, 32}, .pending = Pending::kPlain});
}

TEST_P(Conformance, ReadHyperConnectionsAwkwardShapes) {
  check_read(twin(), {{96, 2, 16}, kF16});
  check_read(twin(), {{100, 3, 20}, int8_per(32)});
  check_read(twin(), {{40, 2, 33}, kF32});
  check_read(twin(), {{64, 8, 48}, int8_per(0)});
}

TEST_P(Conformance, ReadHyperConnectionsOfManyRowsOrColumns) {
  check_read(twin(), {{160, 4, 64}, int8_per(64), {2200}});
  check_read(twin(), {{2592, 2, 60}, kF16, {230}});
  check_read(twin(), {{669, 2, 20}, kF16, {33, 130}});
}

TEST_P(Conformance, ReadOddStrides) {
  check_read(twin(), {.shape = {128, 1}, .pending = Pending::kPlain, .skewed = true});
  check_read(twin(), {.shape = {128, 4, 32}, .skewed = true});
}

// These shapes have kernels of their own.
TEST_P(Conformance, ReadHyperConnectionsOfOneRow) {
  for (const ResidualShape& shape : {ResidualShape{512, 4, 192}, {1024, 4, 256}, {3072, 4, 384}}) {
    check_read(twin(), {shape, kF16, {1}, Pending::kPlain});
    check_read(twin(), {shape, int8_per(48), {1}});
    check_read(twin(), {shape, int8_per(0), {1}, Pending::kNone, false});
  }
}

TEST_P(Conformance, ReadHyperConnectionsRealShape) {
  check_read(twin(), {{2560, 4, 320}, kF16, {1, 5, 16}});
  check_read(twin(), {{2560, 4, 320}, int8_per(64), {1, 2, 8, 37}});
  check_read(twin(), {{2560, 4, 320}, int8_per(32), {1, 31, 33}, Pending::kNone, false});
  check_read(twin(), {.shape = {2560, 4, 320}, .format = int8_per(0), .row_counts = {1, 1, 1}, .replayed = true});
}

struct NgramCase {
  ResidualShape residual;
  int embedding;
  NgramShape shape;
  MatrixFormat format = kF16;
  Schedule schedule = varied_schedule();
  int spare_history = 0;
  bool skewed = false;
  bool replayed = false;
};

// Roughly the argument of a stream's gate.
double agreement(const NgramWeights& weights, const float* keys, const float* residual, Range stream) {
  double sum = 0;
  double key_squares = 0;
  double query_squares = 0;
  for (int i = stream.first; i < stream.end(); ++i) {
    sum += keys[i] * weights.key_norm[i] * residual[i] * weights.query_norm[i];
    key_squares += keys[i] * keys[i];
    query_squares += residual[i] * residual[i];
  }
  return sum * std::sqrt(stream.count / (key_squares * query_squares));
}

// The gate takes a square root, which near zero would magnify rounding without bound. Zero itself is exact.
void avoid_steep_gates(Twin& twin, const NgramInjection& op) {
  const int hidden = op.residual_shape.hidden;
  std::vector<float> storage(static_cast<size_t>(op.residual.rows) * op.residual.cols);
  const Rows<float> keys{storage.data(), op.residual.rows, op.residual.cols, op.residual.cols};
  twin.reference().linear(op.embeddings, std::array{Gemm{op.weights.key, keys}});
  for (int row = 0; row < keys.rows; ++row) {
    for (int first = 0; first < keys.cols; first += hidden) {
      while (std::abs(agreement(op.weights, keys[row], op.residual[row], {first, hidden})) < 0.2) {
        twin.randomize(op.residual.row(row).subspan(first, hidden));
      }
    }
  }
  if (keys.rows > 2) std::fill_n(op.residual[2], hidden, 0.0F);
}

void check_ngrams(Twin& twin, NgramCase test) {
  ResidualShape& shape = test.residual;
  shape.epsilon = kEpsilon;
  const int width = shape.streams * shape.hidden;
  twin.start_case(test.skewed);
  if (test.replayed) twin.replay_first_run();
  Sequences sequences(twin, test.schedule);
  NgramInjection op{
      shape,
      test.shape,
      {twin.matrix("key", test.format, width, test.embedding),
       twin.matrix("value", test.format, shape.hidden, test.embedding), twin.parameter("key norm", width, 1, 0.3F),
       twin.parameter("query norm", width, 1, 0.3F), twin.parameter("conv norm", width, 1, 0.3F),
       twin.parameter("conv", width * test.shape.taps, 0, 0.5F)}};
  const int length = (test.shape.taps - 1) * test.shape.dilation + 1 + test.spare_history;
  op.history = twin.history("history", sequences.slots(), length, width);
  const std::vector<TwinOutput> outputs{
      {"residual", {twin.noise(2 * kGemmRoundings)}, stream_axes(shape)},
      {"history", {twin.noise(2 * kGemmRoundings)}, {{"slot"}, {"entry", length}, {"channel", width}}}};
  while (sequences.advance()) {
    const Batch batch = sequences.batch();
    op.embeddings = twin.input("embeddings", batch.size(), test.embedding);
    op.residual = make_residual(twin, shape, batch.size());
    avoid_steep_gates(twin, op);
    const std::string what = text("inject_ngrams, {} x {} from {} in {}, {} taps {} apart, history {}; {}",
                                  shape.streams, shape.hidden, test.embedding, describe(test.format), test.shape.taps,
                                  test.shape.dilation, length, sequences.describe_step());
    expect_agreement(twin, what, ngram_scratch_bytes(shape, test.embedding, batch.size()), outputs,
                     [=](const Twin::Side& on) {
                       const NgramWeights& all = op.weights;
                       on->inject_ngrams(on(batch), {op.residual_shape,
                                                     op.shape,
                                                     {on(all.key), on(all.value), on(all.key_norm), on(all.query_norm),
                                                      on(all.conv_norm), on(all.conv)},
                                                     on(op.embeddings),
                                                     on(op.history),
                                                     on(op.residual)});
                     });
  }
}

TEST_P(Conformance, InjectNgrams) {
  check_ngrams(twin(), {{128, 4}, 128, {4, 3}});
  check_ngrams(twin(),
               {.residual = {40, 3}, .embedding = 100, .shape = {3, 2}, .format = int8_per(32), .spare_history = 4});
  check_ngrams(twin(), {{100, 2}, 40, {1, 3}, kF32, short_schedule()});
}

TEST_P(Conformance, InjectNgramsOddStrides) {
  check_ngrams(twin(), {.residual = {64, 2}, .embedding = 48, .shape = {4, 3}, .skewed = true});
}

TEST_P(Conformance, InjectNgramsRealShape) {
  check_ngrams(twin(), {{2560, 4}, 2560, {4, 3}, int8_per(64), {{{{0, 10}}, {{0, 1}}}}});
}

TEST_P(Conformance, InjectNgramsReplaysOnNewBatches) {
  check_ngrams(
      twin(), {.residual = {64, 2}, .embedding = 48, .shape = {4, 3}, .schedule = replay_schedule(), .replayed = true});
}

}  // namespace
}  // namespace volley
