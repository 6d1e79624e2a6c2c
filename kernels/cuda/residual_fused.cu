#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/residual.cuh"

// The first kernel needs the whole residual in many blocks, so it applies the pending write only to its own copy. The
// second splits the residual among its blocks, and stores it.
namespace volley::cuda {
namespace {

// A warp's whole share of the real int8 matrices, five steps, is in registers before the kernel's input exists.
constexpr int kFetchRegisters = 25;
constexpr int kPasses = 3;
constexpr int kPassCols = 4 * kGemvThreads;

__device__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A thread's columns of one stream.
struct StreamPart {
  float4 values[kPasses];

  __device__ StreamPart(const float* row, int cols) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) values[i] = load_four(row, col(i), cols);
  }
  __device__ static int col(int pass) { return pass * kPassCols + 4 * threadIdx.x; }
};

// Leaves the stream's normalised values in `operands`, and returns its 1 / rms.
__device__ float stage_stream(const ResidualRead& op, int row, int stream, const StreamPart& norm,
                              const SharedOperands& operands) {
  __shared__ float squares[kGemvRows][kGemvWarps];
  const int hidden = op.shape.hidden;
  StreamPart part(op.residual[row] + stream * hidden, hidden);
  if (!op.pending.update.empty()) {
    const StreamPart update(op.pending.update[row], hidden);
    const float gain = gain_of(op.pending, row, stream);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const float4 x = part.values[i];
      const float4 y = update.values[i];
      part.values[i] = {written(x.x, gain, y.x), written(x.y, gain, y.y), written(x.z, gain, y.z),
                        written(x.w, gain, y.w)};
    }
  }
  float4 own{};
#pragma unroll
  for (int i = 0; i < kPasses; ++i) own = own + part.values[i] * part.values[i];
  const float warp_squares = warp_sum((own.x + own.y) + (own.z + own.w));
  if (lane_index() == 0) squares[row][warp_index()] = warp_squares;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kGemvWarps; ++warp) total += squares[row][warp];
  const float scale = inverse_rms(total, op.shape);
#pragma unroll
  for (int i = 0; i < kPasses; ++i) {
    const int col = StreamPart::col(i);
    if (col < operands.padded_cols()) operands.store(row, col, part.values[i] * scale * norm.values[i]);
  }
  return scale;
}

// A block multiplies one stream by one tile of `down`, or by `inject`.
__global__ void __launch_bounds__(kGemvThreads, 2)
    hyper_down(const __grid_constant__ ResidualRead op, const FusedReadScratch scratch) {
  __shared__ TileSums sums[kGemvWarps];
  release_next_kernel();
  const int stream = blockIdx.y;
  const int hidden = op.shape.hidden;
  const bool inject = blockIdx.x * kGemvTileRows >= op.shape.low_rank;
  const Matrix& matrix = inject ? op.weights.inject : op.weights.down;
  const int first_row = inject ? 0 : blockIdx.x * kGemvTileRows;
  const SharedOperands operands(op.residual.rows, hidden);
  const StreamPart norm(op.weights.norm.data() + stream * hidden, hidden);
  const TileSlice slice(first_row, stream * hidden, hidden, warp_index(), kGemvWarps);
  multiply_tile<kFetchRegisters>(matrix, slice, operands, sums[warp_index()], [&] {
    await_earlier_kernels();
    for (int row = 0; row < operands.rows(); ++row) {
      const float scale = stage_stream(op, row, stream, norm, operands);
      if (blockIdx.x == 0 && threadIdx.x == 0) scratch.inverse_rms[row][stream] = scale;
    }
  });

  const int row = threadIdx.x / kGemvTileRows;
  const int local = threadIdx.x % kGemvTileRows;
  if (row >= operands.rows() || first_row + local >= matrix.rows) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kGemvWarps; ++warp) sum += sums[warp][row][local];
  const int first_col = inject ? FusedReadScratch::inject_column(op.shape) : first_row;
  scratch.partial[row * op.shape.streams + stream][first_col + local] = sum;
}

// Four columns of down * n / streams, or of the inject product, from the streams' parts.
__device__ float4 sum_streams(const FusedReadScratch& scratch, int streams, int row, int col, int cols) {
  float4 parts[kGemvWarps];
#pragma unroll
  for (int stream = 0; stream < kGemvWarps; ++stream) {
    parts[stream] = stream < streams ? load_four(scratch.partial[row * streams + stream], col, cols) : float4{};
  }
  float4 sum{};
#pragma unroll
  for (int stream = 0; stream < kGemvWarps; ++stream) sum = sum + parts[stream];
  return sum;
}

// A warp multiplies the tile of `up` that gates eight columns of one stream; a block has every stream of its columns.
__global__ void __launch_bounds__(kGemvThreads, 2)
    hyper_up(const __grid_constant__ ResidualRead op, const FusedReadScratch scratch) {
  __shared__ TileSums sums[kGemvWarps];
  __shared__ TileSums normalized[kGemvWarps];
  release_next_kernel();
  const int streams = op.shape.streams;
  const int hidden = op.shape.hidden;
  const int block_tiles = kGemvWarps / streams;
  const auto first_col_of = [&](int warp) { return (blockIdx.x * block_tiles + warp / streams) * kGemvTileRows; };
  const SharedOperands operands(op.residual.rows, op.shape.low_rank);

  // The last two warps update the residual and the first makes the gains, while the others stage the operands.
  constexpr int kUpdaters = kGemvWarps * kGemvTileRows;
  const int updater = threadIdx.x - (kGemvThreads - kUpdaters);
  const int stager = threadIdx.x - kWarp;
  const int tile = updater / kGemvTileRows;
  const int col = first_col_of(tile) + updater % kGemvTileRows;
  const bool updates = updater >= 0 && tile < block_tiles * streams && col < hidden;
  const float norm = updates ? op.weights.norm[tile % streams * hidden + col] : 0;

  const TileSlice slice(warp_index() % streams * hidden + first_col_of(warp_index()), 0, op.shape.low_rank, 0, 1);
  multiply_tile<kFetchRegisters>(op.weights.up, slice, operands, sums[warp_index()], [&] {
    await_earlier_kernels();
    for (int row = 0; row < operands.rows(); ++row) {
      if (updates) {
        const int stream = tile % streams;
        const float scale = scratch.inverse_rms[row][stream];
        const float value = written(op.pending, op.residual, hidden, row, stream, col);
        op.residual[row][stream * hidden + col] = value;
        normalized[tile][row][updater % kGemvTileRows] = value * scale * norm;
      } else if (stager >= 0 && updater < 0) {
        for (int k = 4 * stager; k < operands.padded_cols(); k += 4 * (kGemvThreads - kUpdaters - kWarp)) {
          const float4 x = sum_streams(scratch, streams, row, k, op.shape.low_rank) * (1.0F / streams);
          operands.store(row, k, {silu(x.x), silu(x.y), silu(x.z), silu(x.w)});
        }
      } else if (blockIdx.x == 0 && threadIdx.x < op.weights.inject.rows) {
        const int at = FusedReadScratch::inject_column(op.shape) + threadIdx.x;
        op.gains[row][threadIdx.x] = injection_gain(sum_streams(scratch, streams, row, at, at + 1).x, streams);
      }
    }
  });

  const int first_warp = warp_index() * streams;
  const int local = lane_index() % kGemvTileRows;
  if (warp_index() >= block_tiles || first_col_of(first_warp) + local >= hidden) return;
  for (int row = lane_index() / kGemvTileRows; row < operands.rows(); row += kWarp / kGemvTileRows) {
    float sum = 0;
#pragma unroll 4
    for (int warp = first_warp; warp < first_warp + streams; ++warp) {
      sum += sigmoid(sums[warp][row][local]) * normalized[warp][row][local];
    }
    op.out[row][first_col_of(first_warp) + local] = sum / streams;
  }
}

}  // namespace

bool can_fuse_read(const Architecture& architecture, const ResidualShape& shape, int rows) {
  return shape.streams <= kGemvWarps && shape.hidden % kChunkWeights == 0 && shape.hidden <= kPasses * kPassCols &&
         gemv_fits(architecture, rows, std::max(shape.hidden, shape.low_rank));
}

void read_fused(const Queue& queue, const ResidualRead& op, Carver free) {
  const ResidualShape& shape = op.shape;
  const int rows = op.residual.rows;
  const FusedReadScratch scratch(free, shape, rows);
  const dim3 down_grid(ceil_div(shape.low_rank, kGemvTileRows) + (op.weights.inject.empty() ? 0 : 1), shape.streams);
  launch<hyper_down>(queue, "hyper_down", {down_grid, kGemvThreads, gemv_operand_bytes(rows, shape.hidden)}, op,
                     scratch);
  const dim3 up_grid(ceil_div(shape.hidden, kGemvWarps / shape.streams * kGemvTileRows));
  launch<hyper_up>(queue, "hyper_up", {up_grid, kGemvThreads, gemv_operand_bytes(rows, shape.low_rank)}, op, scratch);
}

}  // namespace volley::cuda
