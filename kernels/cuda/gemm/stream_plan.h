// How the streamed GEMV (linear_streamed.cu) divides its work. Each SM takes an equal run of one matrix's rows, which
// pass through a ring of stages in its shared memory. A team of threads covers a row, with one thread for each chunk.
#pragma once

#include <optional>
#include <span>

#include "kernels/architecture.h"
#include "kernels/cuda/common/light_formats.h"
#include "kernels/ops/dense.h"

namespace volley::cuda {

inline constexpr int kMostStages = 16;
// More copies in flight would only queue, and delay the loads of the kernels that are still running.
inline constexpr int kStagesInFlight = 2;
// The bytes that a thread reads of each stage.
inline constexpr int kStageThreadBytes = 64;
// The columns of a row that one partial sum covers.
inline constexpr int kShareWeights = 4 * kChunkWeights;

// The rows that a team multiplies at once.
constexpr int team_rows(MatrixEncoding encoding) { return encoding == MatrixEncoding::kF16 ? 2 : 4; }

struct StreamPlan {
  struct Part {
    int first_block = 0;
    int block_rows = 0;
    int stage_rows = 0;
  };

  Part parts[kMaxGemms];  // those past the matrices start at `blocks`
  int blocks = 0;
  int chunks = 0;  // of a row
  int teams = 0;
  int threads = 0;  // of all teams
  // Shared memory has the operands, the partial sums, their scales and the ring.
  int scales_offset = 0;
  int ring_offset = 0;
  int stage_bytes = 0;
  int stages = 0;

  constexpr int ring_bytes() const { return stages * stage_bytes; }
};

// Nothing if the card, a format or the shape is unsuited. The matrices have the same columns.
std::optional<StreamPlan> plan_stream(const Architecture& architecture, std::span<const Matrix> matrices);

}  // namespace volley::cuda
