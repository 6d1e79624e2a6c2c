// Plans a launch of the streamed GEMV (linear_streamed.cu) on the host: its blocks, threads and shared memory.

#include "kernels/cuda/gemm/stream_plan.h"

#include <algorithm>

#include "base/half.h"

namespace volley::cuda {
namespace {

constexpr int kWarpChunks = 32;
constexpr int kUsualThreads = 384;
constexpr int kMostThreads = 512;
// The shared memory that a block leaves for blocks of other kernels on the same SM.
constexpr int kSpareSharedBytes = 28 * kKiB;

bool can_stream(const Matrix& matrix) {
  const MatrixFormat format = matrix.format;
  return !matrix.empty() && is_lean(format) &&
         (format.encoding != MatrixEncoding::kInt8 || format.group % kShareWeights == 0);
}

// Gives every block about the same bytes of weights, and as few as keep the blocks within one for each SM.
void deal_rows(std::span<const Matrix> matrices, int multiprocessors, StreamPlan& plan) {
  size_t total = 0;
  for (const Matrix& matrix : matrices) total += matrix.code_bytes();
  size_t block_bytes = total / multiprocessors;
  do {
    plan.blocks = 0;
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Matrix& matrix = matrices[i];
      const int rows = std::clamp(static_cast<int>(block_bytes / matrix.row_bytes()), 1, matrix.rows);
      plan.parts[i] = {.first_block = plan.blocks, .block_rows = rows};
      plan.blocks += ceil_div(matrix.rows, rows);
    }
    block_bytes += matrices.front().cols;
  } while (plan.blocks > multiprocessors);
  for (size_t i = matrices.size(); i < kMaxGemms; ++i) plan.parts[i].first_block = plan.blocks;
}

}  // namespace

std::optional<StreamPlan> plan_stream(const Architecture& architecture, std::span<const Matrix> matrices) {
  if (!architecture.dependent_launch() || architecture.multiprocessors < kMaxGemms || matrices.empty() ||
      matrices.size() > kMaxGemms || !std::ranges::all_of(matrices, can_stream)) {
    return std::nullopt;
  }
  const int cols = matrices.front().cols;
  StreamPlan plan{.chunks = cols / kChunkWeights};
  if (cols % (kWarpChunks * kChunkWeights) != 0 || plan.chunks > kMostThreads) return std::nullopt;
  plan.teams = std::max(kUsualThreads / plan.chunks, 1);
  plan.threads = plan.teams * plan.chunks;
  deal_rows(matrices, architecture.multiprocessors, plan);

  int share_rows = 0;
  int scale_rows = 0;
  int steps = kStagesInFlight;
  for (size_t i = 0; i < matrices.size(); ++i) {
    StreamPlan::Part& part = plan.parts[i];
    part.stage_rows = plan.teams * team_rows(matrices[i].format.encoding);
    share_rows = std::max(share_rows, round_up(part.block_rows, part.stage_rows));
    if (matrices[i].scales_per_row() > 0) scale_rows = std::max(scale_rows, part.block_rows);
    steps = std::max(steps, ceil_div(part.block_rows, part.stage_rows));
  }
  const int row_bytes = cols / kShareWeights * static_cast<int>(sizeof(float));
  plan.scales_offset = cols * static_cast<int>(sizeof(Half)) + share_rows * row_bytes;
  plan.ring_offset = round_up(plan.scales_offset + scale_rows * row_bytes, 128);
  const int room = static_cast<int>(architecture.shared_bytes) - kSpareSharedBytes - plan.ring_offset;
  plan.stage_bytes = kStageThreadBytes * plan.threads;
  plan.stages = std::min({room / plan.stage_bytes, kMostStages, steps});
  if (plan.stages < kStagesInFlight) return std::nullopt;
  return plan;
}

}  // namespace volley::cuda
