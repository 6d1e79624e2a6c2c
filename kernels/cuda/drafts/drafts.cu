// The small kernels around the passes of an MTP head. Those that write the next pass's Batch neither start early nor
// release the next kernel, because kernels read the Batch before their wait.

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 512;

// Grid: (row, the hidden state's streams and then the embedding's).
__global__ void __launch_bounds__(kThreads) norm_streams(const __grid_constant__ DraftNorms op, int hidden_streams) {
  enter_kernel();
  const int stream = blockIdx.y;
  const StreamNorm& norm = stream < hidden_streams ? op.hidden : op.embedding;
  const int first = (stream < hidden_streams ? stream : stream - hidden_streams) * op.width;
  const float* in = norm.in[blockIdx.x] + first;
  float* out = norm.out[blockIdx.x] + first;
  float squares = 0;
#pragma unroll 5
  for (int col = threadIdx.x; col < op.width; col += kThreads) squares += in[col] * in[col];
  const float scale = rsqrtf(block_sum(squares) / op.width + op.epsilon);
#pragma unroll 5
  for (int col = threadIdx.x; col < op.width; col += kThreads) out[col] = in[col] * scale * norm.weights[first + col];
}

// Grid: (chain, columns of the hidden state).
__global__ void __launch_bounds__(kThreads) start_chains(const DraftStart op) {
  const int index = blockIdx.x;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  const int accepted = op.accepted(index);
  if (col < op.hidden.cols) op.hidden[index][col] = op.hidden_of(index, accepted)[col];
  if (col == 0) op.start(index, accepted);
  __threadfence();
}

__global__ void advance_chains(const DraftChains pass, const Sample* guesses) {
  const int index = blockIdx.x * kWarp + threadIdx.x;
  if (index < static_cast<int>(pass.chains.size())) pass.advance(index, guesses[index]);
  __threadfence();
}

}  // namespace

void norm_draft_inputs(const Queue& queue, const DraftNorms& op) {
  const dim3 grid(op.hidden.in.rows, (op.hidden.in.cols + op.embedding.in.cols) / op.width);
  launch<norm_streams>(queue, "norm_draft_inputs", {grid, kThreads}, op, op.hidden.in.cols / op.width);
}

void start_drafts(const Queue& queue, const DraftStart& op) {
  const dim3 grid(op.pass.chains.size(), ceil_div(op.hidden.cols, kThreads));
  launch<start_chains>(queue, "start_drafts", {.grid = grid, .block = kThreads, .starts_early = false}, op);
}

void advance_drafts(const Queue& queue, const DraftChains& pass, std::span<const Sample> guesses) {
  const dim3 grid(ceil_div(static_cast<int>(pass.chains.size()), kWarp));
  launch<advance_chains>(queue, "advance_drafts", {.grid = grid, .block = kWarp, .starts_early = false}, pass,
                         guesses.data());
}

}  // namespace volley::cuda
