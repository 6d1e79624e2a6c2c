#include "runtime/checkpoint/stage_loader.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace volley {
namespace {

constexpr int kRows = 1200;
constexpr int kCols = 8192;
constexpr StoredFormat kStored{StoredType::kQ5K};

// One matrix, which it hands over seven rows at a time.
class OneMatrix final : public CheckpointReader {
 public:
  OneMatrix() : blocks_(kRows * kCols / 256 * info(kStored.type).block_bytes) {
    generate_blocks(kStored.type, 1, 0.02F, blocks_);
  }

  StoredRows stored(Range rows) const {
    StoredRows result = contiguous_rows(kStored, kCols, blocks_);
    result.rows = rows;
    return result;
  }

  Extent locate_rows(const TensorSpec&, Range rows) const override {
    return {"file", static_cast<uint64_t>(rows.first), static_cast<size_t>(rows.count)};
  }
  void read_stored(const TensorSpec&, Range rows, ReadBuffers&, const StoredSink& sink) const override {
    for (int i = 0; i < rows.count; i += 7) sink(i, stored({rows.first + i, std::min(7, rows.count - i)}));
  }
  void read_rows(const TensorSpec&, Range, ReadBuffers&, const RowSink&) const override {
    ADD_FAILURE() << "a packed matrix was read as plain weights";
  }
  Extent locate_expert(const ExpertLoad&, int) const override { return {}; }
  void read_expert(const ExpertLoad&, int, ReadBuffers&, std::span<std::byte>) const override {}

 private:
  std::vector<std::byte> blocks_;
};

TEST(StageLoader, FillsBandsFromScatteredRowsInSeveralPieces) {
  const OneMatrix reader;
  const TensorSpec tensor{.rows = {{1190, 3}, {2, 1}, {10, 701}, {800, 390}}, .columns = {4000, 4000}};
  Matrix target{column_slice_format(resident_format(kStored, kCols), 4000), tensor.held_rows(), 4000};
  ASSERT_GT(target.bytes(), 3 * kMiB);
  const auto backend = make_reference_backend();
  const DeviceMemory memory = backend->allocate(target.bytes());
  target.codes = memory.bytes().data();
  size_t reported = 0;
  load_weights(reader, LoadTargets(StageMemory{.matrices = {{tensor, target.format, target}}}), *backend, 3,
               [&](std::string_view, size_t done, size_t) { reported = done; });
  EXPECT_EQ(reported, static_cast<size_t>(target.rows));

  std::vector<float> expected(kCols);
  std::vector<float> found(target.cols);
  int held = 0;
  for (const Range rows : tensor.rows) {
    for (int row = 0; row < rows.count; ++row) {
      decode_stored_row(reader.stored(rows), row, expected);
      unpack_row(target, held++, found);
      ASSERT_TRUE(std::equal(found.begin(), found.end(), expected.begin() + 4000)) << "row " << rows.first + row;
    }
  }
}

}  // namespace
}  // namespace volley
