// The small kernels around the passes of an MTP head. Those that write the next pass's Batch neither start early nor
// release the next kernel, because kernels read the Batch before their wait.

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kSpreadThreads = 1024;
constexpr int kSpreadTokens = 2 * kSpreadThreads;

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

// A block owns a run of tokens and looks through all the groups for them, so the fill needs no launch of its own.
// Grid: (tokens, row).
__global__ void __launch_bounds__(kSpreadThreads) spread_groups(const LogitSpread op) {
  __shared__ int columns[kSpreadTokens];  // of each token in `in`, or -1
  enter_kernel();
  const int first_token = blockIdx.x * kSpreadTokens;
  for (int at = threadIdx.x; at < kSpreadTokens; at += kSpreadThreads) columns[at] = -1;
  __syncthreads();
  const int groups = static_cast<int>(op.first_tokens.size());
#pragma unroll 4
  for (int group = threadIdx.x; group < groups; group += kSpreadThreads) {
    const int32_t first = op.first_tokens[group];
#pragma unroll
    for (int i = 0; i < kRowGroupSize; ++i) {
      const int at = first + i - first_token;
      if (first != kNoToken && at >= 0 && at < kSpreadTokens) columns[at] = group * kRowGroupSize + i;
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < kSpreadTokens && first_token + at < op.out.cols; at += kSpreadThreads) {
    op.out[blockIdx.y][first_token + at] = columns[at] < 0 ? -INFINITY : op.in[blockIdx.y][columns[at]];
  }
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

void spread_logits(const Queue& queue, const LogitSpread& op) {
  const dim3 grid(ceil_div(op.out.cols, kSpreadTokens), op.in.rows);
  launch<spread_groups>(queue, "spread_logits", {grid, kSpreadThreads}, op);
}

}  // namespace volley::cuda
