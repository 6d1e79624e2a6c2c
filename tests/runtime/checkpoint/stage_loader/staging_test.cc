#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/checkpoint/stage_loader.h"

namespace volley {
namespace {

constexpr int kCols = 4096;
constexpr MatrixFormat kFormat{MatrixEncoding::kF16};

// Rows of zeros that lie in one file in their order. It notes each read, and the thread's buffers that it came with.
class NotingReader final : public CheckpointReader {
 public:
  Extent locate_rows(const TensorSpec&, Range rows) const override {
    return {"file", static_cast<uint64_t>(rows.first), static_cast<size_t>(rows.count)};
  }
  void read_rows(const TensorSpec&, Range rows, ReadBuffers& buffers, const RowSink& sink) const override {
    buffers.row.resize(kCols);
    for (int row = 0; row < rows.count; ++row) sink(row, buffers.row);
    const std::scoped_lock lock(mutex_);
    reads[&buffers].push_back(rows);
  }
  Extent locate_expert(const ExpertLoad&, int) const override { return {}; }
  void read_expert(const ExpertLoad&, int, ReadBuffers&, std::span<std::byte>) const override {}

  mutable std::map<const ReadBuffers*, std::vector<Range>> reads;

 private:
  mutable std::mutex mutex_;
};

TEST(StageLoader, ReadsForwardsInLargePiecesWithLittleHostMemory) {
  constexpr int kRows = 8192;
  const auto backend = make_reference_backend();
  std::vector<DeviceMemory> device;
  StageMemory memory;
  // The later part of the file is described first.
  for (const int first : {kRows, 0}) {
    Matrix target{kFormat, kRows, kCols};
    target.codes = device.emplace_back(backend->allocate(target.bytes())).bytes().data();
    memory.matrices.push_back({{.rows = {{first, kRows}}, .columns = {0, kCols}}, kFormat, target});
  }
  const NotingReader reader;
  load_weights(reader, LoadTargets(memory), *backend, /*threads=*/64, {});

  const auto bytes_of = [](Range rows) { return Matrix{kFormat, rows.count, kCols}.bytes(); };
  size_t read = 0;
  size_t staged = 0;
  for (const auto& [thread, reads] : reader.reads) {
    EXPECT_TRUE(std::ranges::is_sorted(reads, {}, &Range::first));
    EXPECT_GE(bytes_of(std::ranges::min(reads, {}, &Range::count)), kMiB);
    staged += bytes_of(std::ranges::max(reads, {}, &Range::count)) + kReadBytes;
    for (const Range rows : reads) read += bytes_of(rows);
  }
  EXPECT_EQ(read, 128 * kMiB);
  EXPECT_LT(staged, 64 * kMiB);
}

// One large piece would leave the staging budget room for only a few threads.
TEST(StageLoader, ReadsALargeTableOfFloatsInPieces) {
  constexpr int kRows = 650;
  const auto backend = make_reference_backend();
  DeviceMemory device = backend->allocate(sizeof(float) * kRows * kCols);
  const std::span<float> target(reinterpret_cast<float*>(device.bytes().data()), size_t{kRows} * kCols);
  StageMemory memory;
  // Each stored zero becomes a one.
  memory.vectors.push_back({{.kind = TensorClass::kCentredNorm, .rows = {{7, kRows}}, .columns = {0, kCols}}, target});
  const NotingReader reader;
  load_weights(reader, LoadTargets(memory), *backend, /*threads=*/1, {});
  backend->wait();

  int next = 7;
  for (const Range rows : reader.reads.begin()->second) {
    EXPECT_EQ(rows.first, next);
    EXPECT_LE(sizeof(float) * rows.count * kCols, kReadBytes);
    next = rows.end();
  }
  EXPECT_EQ(next, 7 + kRows);
  EXPECT_EQ(std::ranges::count(target, 1.0F), std::ssize(target));
}

}  // namespace
}  // namespace volley
