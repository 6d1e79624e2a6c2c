#include "kernels/gemv_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/bytes.h"

namespace volley {
namespace {

// The rest of an SM's memory stays L1, which the loads in flight need. Many rows gain more from wider windows.
size_t most_shared_bytes(int rows) { return (rows <= kMmaColumns ? 112 : 190) * kKiB; }
// The driver keeps this much for each block.
constexpr int kReservedBytes = 1 << 10;

const CompiledPacking* compiled_packing(WeightReader reader) {
  if (reader < WeightReader::kCompiled) return nullptr;
  return &kCompiledPackings.at(static_cast<size_t>(reader) - static_cast<size_t>(WeightReader::kCompiled));
}

int step_cols(WeightReader reader) {
  const CompiledPacking* compiled = compiled_packing(reader);
  return kRowLanes * kChunkWeights * (compiled == nullptr ? 1 : compiled->chunks());
}

bool uses_grid(const GemvMatrixShape& matrix) {
  const CompiledPacking* compiled = compiled_packing(matrix.reader);
  return compiled != nullptr && compiled->uses_grid();
}

// How many rows a block takes of each matrix, so that `blocks` blocks end together.
std::vector<int> deal_rows(std::span<const GemvMatrixShape> matrices, int blocks) {
  std::vector<int> shares(matrices.size(), 1);
  const auto rows_of = [&](size_t i) { return round_up(ceil_div(matrices[i].rows, shares[i]), kRowGroupSize); };
  // A single row group cannot be divided further.
  const auto load = [&](size_t i) { return rows_of(i) > kRowGroupSize ? rows_of(i) * matrices[i].row_bytes : 0; };
  for (auto dealt = std::ssize(matrices); dealt < blocks; ++dealt) {
    size_t heaviest = 0;
    for (size_t i = 1; i < matrices.size(); ++i) heaviest = load(i) > load(heaviest) ? i : heaviest;
    ++shares[heaviest];
  }
  for (size_t i = 0; i < matrices.size(); ++i) shares[i] = rows_of(i);
  return shares;
}

// What the search below knows of a launch's blocks.
struct BlockWork {
  int tiles = 0;      // the most that any has
  int step_cols = 0;  // the longest step of any reader
};

int batches_of(const GemvPlan& plan, const BlockWork& work) {
  return ceil_div(plan.slice_cols, kMostBatchSteps * work.step_cols);
}

// A rough time for one block, in cycles. A warp waits for each batch of its weights, and four warps issue at once.
double block_cycles(const GemvPlan& plan, const BlockWork& work, int rows) {
  constexpr double kLatency = 1200;
  constexpr double kIssuePerColumn = 1.3;
  constexpr double kIssuePerTile = 50;
  constexpr double kStagedPerCycle = 10;
  const double issue = ceil_div(work.tiles, plan.teams) * (kIssuePerColumn * plan.slice_cols + kIssuePerTile);
  const double waiting = ceil_div(work.tiles, plan.teams) * batches_of(plan, work) * kLatency + 1.5 * issue;
  const double staging = kLatency + rows * plan.parts * plan.slice_cols / kStagedPerCycle;
  const double busy = issue * ceil_div(plan.teams * plan.parts, 4);
  return plan.windows * (staging + std::hypot(waiting, busy)) + 10 * plan.parts;
}

}  // namespace

int input_stride(const Architecture& architecture, WeightReader reader, int cols) {
  const bool long_steps = step_cols(reader) > kRowLanes * kChunkWeights;
  return round_up(input_place(cols), 128) + (long_steps && !architecture.volta() ? 32 : 16);
}

WeightReader choose_reader(MatrixFormat format, int cols) {
  if (format.encoding == MatrixEncoding::kF16) return WeightReader::kF16;
  if (format.encoding == MatrixEncoding::kF32) return WeightReader::kF32;
  if (format.encoding == MatrixEncoding::kInt8) return WeightReader::kInt8;
  const Packing& packing = format.packing;
  const auto reads = [&](const CompiledPacking& compiled) {
    const Packing& own = compiled.packing;
    if (compiled.exact ? packing != own : packing.code != own.code || packing.factor != own.factor) return false;
    const int unit = std::gcd(std::gcd(cols, format.group), compiled.exact ? 0 : packing.factor_group);
    return compiled.chunks() == 1 || unit % (2 * kChunkWeights) == 0;
  };
  const auto* const found = std::ranges::find_if(kCompiledPackings, reads);
  if (found == kCompiledPackings.end()) return WeightReader::kAnyPacking;
  return static_cast<WeightReader>(static_cast<int>(WeightReader::kCompiled) + (found - kCompiledPackings.begin()));
}

GemvPlan plan_gemv(const Architecture& architecture, std::span<const GemvMatrixShape> matrices, int cols, int rows) {
  const auto bytes_of = [](const GemvMatrixShape& matrix) { return matrix.rows * matrix.row_bytes; };
  const GemvMatrixShape& largest = *std::ranges::max_element(matrices, {}, bytes_of);
  const int capacity = static_cast<int>(std::min(architecture.shared_bytes, most_shared_bytes(rows))) - kReservedBytes;
  const int most_warps = most_gemv_warps(architecture.volta(), rows);
  GemvPlan best;
  double least_cycles = std::numeric_limits<double>::infinity();
  // More blocks than fit at once have fewer tiles each, and so room for wider windows.
  for (int waves = 1;; waves += ceil_div(waves, 2)) {
    GemvPlan plan{.block_rows = deal_rows(matrices, waves * architecture.multiprocessors)};
    BlockWork work;
    for (size_t i = 0; i < matrices.size(); ++i) {
      work.tiles = std::max(work.tiles, matrices[i].slots * ceil_div(plan.block_rows[i], kGemvTile));
      work.step_cols = std::max(work.step_cols, step_cols(matrices[i].reader));
      if (uses_grid(matrices[i])) plan.input_offset = kGridBytes;
    }
    const int steps = ceil_div(cols, work.step_cols);
    for (plan.parts = 1; plan.parts <= std::min(most_warps, steps); ++plan.parts) {
      const int sums_bytes = plan.parts * work.tiles * rows * kGemvTile * static_cast<int>(sizeof(float));
      const int room = (capacity - plan.input_offset - sums_bytes) / rows - 160;
      const int most_steps = room / input_place(plan.parts * work.step_cols);
      if (most_steps <= 0) break;
      const int part_steps = ceil_div(steps, plan.parts);
      plan.windows = ceil_div(part_steps, most_steps);
      plan.slice_cols = ceil_div(part_steps, plan.windows) * work.step_cols;
      plan.teams = ceil_div(work.tiles, ceil_div(work.tiles, most_warps / plan.parts));
      plan.input_stride = input_stride(architecture, largest.reader, plan.parts * plan.slice_cols);
      plan.sums_offset = plan.input_offset + rows * plan.input_stride;
      plan.shared_bytes = plan.sums_offset + sums_bytes;
      const double cycles = waves * block_cycles(plan, work, rows);
      if (cycles < least_cycles) least_cycles = cycles, best = plan;
    }
    if (best.windows == 1 || work.tiles <= 2) break;
  }
  best.shared_percent =
      std::min(100, ceil_div(100 * (best.shared_bytes + kReservedBytes), static_cast<int>(architecture.shared_bytes)));
  return best;
}

}  // namespace volley
