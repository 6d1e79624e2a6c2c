// A hyper-connection read for a few rows, in three short kernels. hyper_norm applies the pending write and the
// norm, hyper_down the `down` and `inject` matrices, and hyper_up applies `up` and mixes the streams. The last two hold
// their weights in registers as FP16 before their input is there.

#include <algorithm>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemv/held_tile.cuh"
#include "kernels/cuda/hyper/residual.cuh"

namespace volley::cuda {
namespace {

constexpr int kMaxStreams = FusedReadScratch::kMaxStreams;
constexpr int kMostWarps = 16;
// The kernels take the rows in kOctets groups of eight.
constexpr int kOctetSums = kMmaColumns * kGemvTile;

struct Down {
  static constexpr int kSteps = 4;
  static constexpr int kSliceCols = kSteps * kHeldStepCols;
  // The inputs of further octets take further registers.
  static constexpr int most_warps(int octets) { return octets == 1 ? kMostWarps : 12; }

  Weights matrices[2];  // down and inject
  int down_tiles;
  int hidden;
  Rows<const Half> normalized;
  Rows<float> partial;
};

// Grid: (a tile of `down`, or `inject`; stream). A warp takes a slice of the stream.
template <int kOctets>
__global__ void __launch_bounds__(Down::most_warps(kOctets) * kWarp, 1)
    hyper_down(const Link link, const __grid_constant__ Down op) {
  __shared__ __align__(16) float sums[kMostWarps][kOctets * kOctetSums];
  const Turn turn(link);
  const bool inject = blockIdx.x >= op.down_tiles;
  const Weights& weights = op.matrices[inject ? 1 : 0];
  const int first_output = inject ? 0 : blockIdx.x * kGemvTile;
  const int first_col = blockIdx.y * op.hidden + warp_index() * Down::kSliceCols;
  const int end_col = (blockIdx.y + 1) * op.hidden;
  const int rows = op.normalized.rows;
  const HeldTile<Down::kSteps> tile(weights, first_output, kRowGroupSize, first_col, end_col);
  const int own_col = first_col + TileSums::slab() * kChunkWeights;
  turn.await();

#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int row = octet * kMmaColumns + TileSums::pair();
    const int left = row < rows ? end_col - own_col : 0;
    const auto* x = reinterpret_cast<const uint4*>(op.normalized[row] + own_col);
    uint4 inputs[2 * Down::kSteps];
#pragma unroll
    for (int i = 0; i < 2 * Down::kSteps; ++i)
      inputs[i] = i / 2 * kHeldStepCols < left ? x[i / 2 * (kHeldStepCols / 8) + i % 2] : uint4{};
    tile.multiply(inputs, rows - octet * kMmaColumns, sums[warp_index()] + octet * kOctetSums);
  }
  __syncthreads();

#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < rows * kGemvTile; i += blockDim.x) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kMostWarps; ++part) sum += part * kWarp < blockDim.x ? sums[part][i] : 0;
    const int output = first_output + i % kGemvTile;
    if (output >= weights.matrix.rows) continue;
    op.partial[i / kGemvTile][((inject ? op.matrices[0].matrix.rows : 0) + output) * kMaxStreams + blockIdx.y] = sum;
  }
}

struct Up {
  static constexpr int kSteps = 3;
  static constexpr int kSliceCols = kSteps * kHeldStepCols;

  Weights weights;
  ResidualShape shape;
  const float* norm;
  Rows<const float> residual, inverse_rms, partial;
  Rows<float> out, gains;  // the second is empty without `inject`
  int tiles;               // of a block
  int parts;               // the warps that share a tile's columns
  int input_stride;
  float share;  // of a stream in a mean
  Divisor by_tiles;
  Pieces pieces;
};

// One column of down * n, or of inject * n, from the streams' parts.
__device__ float sum_streams(float4 parts, int streams) {
  return (parts.x + parts.y) + ((streams > 2 ? parts.z : 0) + (streams > 3 ? parts.w : 0));
}

// Four columns of one stream of one row, which a thread mixes.
struct OwnColumns {
  int row, stream, tile, col;

  __device__ explicit OwnColumns(const Up& op) {
    stream = threadIdx.x % kMaxStreams;
    row = op.by_tiles(threadIdx.x / kMaxStreams);
    tile = threadIdx.x / kMaxStreams - row * op.tiles;
    col = (blockIdx.x * op.tiles + tile) * kRowGroupSize;
  }
};

// A tile has four columns of every stream, so that a block can mix the streams of its columns.
template <int kOctets>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1) hyper_up(const Link link, const __grid_constant__ Up op) {
  __shared__ __align__(16) float sums[kMostWarps][kOctets * kOctetSums];
  const Turn turn(link);
  const ResidualShape& shape = op.shape;
  const int rows = op.out.rows;
  const int part = op.by_tiles(warp_index());
  const HeldTile<Up::kSteps> tile(op.weights, (blockIdx.x * op.tiles + warp_index() - part * op.tiles) * kRowGroupSize,
                                  shape.hidden, part * Up::kSliceCols, shape.low_rank);
  const OwnColumns own(op);
  const bool exists = own.row < rows && own.stream < shape.streams && own.col < shape.hidden;
  const bool makes_gain = exists && own.col == 0 && !op.gains.empty();
  const int own_at = own.stream * shape.hidden + own.col;
  const float4 norm = exists ? four_at(op.norm + own_at) : float4{};
  turn.await();

  const float4 value = exists ? four_at(op.residual[own.row] + own_at) : float4{};
  const float scale = exists ? op.inverse_rms[own.row][own.stream] : 0;
  const float4 injected =
      makes_gain ? four_at(op.partial[own.row] + kMaxStreams * (shape.low_rank + own.stream)) : float4{};
  const auto input = [&](int row, uint32_t col) {
    return shared_at<std::byte>(row * op.input_stride + input_place(col));
  };
  const float* partial = op.partial.data;
  const int stride = op.partial.stride;
  op.pieces.visit<1, kVoltaCode ? 2 : 8>(
      rows,
      [&](int row, int col) {
        return col < shape.low_rank ? four_at(partial + (row * stride + kMaxStreams * col)) : float4{};
      },
      [&](int row, int col, float4 parts) {
        *reinterpret_cast<uint16_t*>(input(row, col)) =
            pack_operands(silu(op.share * sum_streams(parts, shape.streams)), 0);
      });
  const float4 kept = normalized(value, scale, norm);
  if (makes_gain) op.gains[own.row][own.stream] = injection_gain(op.share * sum_streams(injected, shape.streams));
  __syncthreads();

#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const int first_row = octet * kMmaColumns;
    tile.multiply(first_row * op.input_stride, op.input_stride, rows - first_row, part * Up::kSliceCols, shape.low_rank,
                  sums[warp_index()] + octet * kOctetSums);
  }
  __syncthreads();

  float4 logits{};
#pragma unroll 1
  for (int i = 0; i < (exists ? op.parts : 0); ++i) {
    const float4 four = four_at(&sums[i * op.tiles + own.tile][own.row * kGemvTile + own.stream * kRowGroupSize]);
    logits = {logits.x + four.x, logits.y + four.y, logits.z + four.z, logits.w + four.w};
  }
  const auto mixed = [&](float logit, float n) { return op.share * warp_sum<kMaxStreams>(sigmoid(logit) * n); };
  const float4 out{mixed(logits.x, kept.x), mixed(logits.y, kept.y), mixed(logits.z, kept.z), mixed(logits.w, kept.w)};
  if (exists && own.stream == 0) *reinterpret_cast<float4*>(op.out[own.row] + own.col) = out;
}

LaunchShape shape_of(dim3 grid, int warps, size_t shared_bytes) {
  return {.grid = grid, .block = dim3(warps * kWarp), .shared_bytes = shared_bytes, .shared_percent = kBesideGemv};
}

template <int kOctets>
void launch_down(const Queue& queue, const ResidualRead& op, const FusedReadScratch& scratch) {
  const int down_tiles = ceil_div(op.shape.low_rank, kGemvTile);
  const Down down{{held_weights(op.weights.down), held_weights(op.weights.inject)},
                  down_tiles,
                  op.shape.hidden,
                  scratch.normalized,
                  scratch.partial};
  const dim3 grid(down_tiles + (op.weights.inject.empty() ? 0 : 1), op.shape.streams);
  launch<hyper_down<kOctets>>(queue, "hyper_down", shape_of(grid, ceil_div(op.shape.hidden, Down::kSliceCols), 0),
                              down);
}

template <int kOctets>
void launch_up(const Queue& queue, const ResidualRead& op, const FusedReadScratch& scratch) {
  const ResidualShape& shape = op.shape;
  // A thread mixes one stream of one row of a tile.
  const int parts = std::max(ceil_div(shape.low_rank, Up::kSliceCols), kOctets);
  const int tiles =
      std::min(ceil_div(shape.hidden / kRowGroupSize, queue.architecture.multiprocessors), kMostWarps / parts);
  const int cols = round_up(shape.low_rank, kHeldStepCols);
  const Up up{.weights = held_weights(op.weights.up),
              .shape = shape,
              .norm = op.weights.norm.data(),
              .residual = op.residual,
              .inverse_rms = scratch.inverse_rms,
              .partial = scratch.partial,
              .out = op.out,
              .gains = op.weights.inject.empty() ? Rows<float>{} : op.gains,
              .tiles = tiles,
              .parts = parts,
              .input_stride = input_stride(queue.architecture, WeightReader::kInt8, cols),
              .share = 1.0F / shape.streams,
              .by_tiles = Divisor(tiles),
              .pieces = Pieces(cols)};
  const dim3 grid(ceil_div(shape.hidden, tiles * kRowGroupSize));
  launch<hyper_up<kOctets>>(queue, "hyper_up", shape_of(grid, tiles * parts, op.out.rows * up.input_stride), up);
}

template <int kOctets>
void launch_both(const Queue& queue, const ResidualRead& op, const FusedReadScratch& scratch) {
  launch_down<kOctets>(queue, op, scratch);
  launch_up<kOctets>(queue, op, scratch);
}

}  // namespace

bool can_fuse_read(const ResidualRead& op) {
  const ResidualShape& shape = op.shape;
  const int octets = ceil_div(op.out.rows, kMmaColumns);
  return shape.streams <= kMaxStreams && shape.hidden % kChunkWeights == 0 &&
         shape.hidden <= Down::most_warps(octets) * Down::kSliceCols &&
         octets * shape.low_rank <= kMostWarps / 2 * Up::kSliceCols && op.residual.rows <= FusedReadScratch::kMaxRows &&
         holds_pieces(op) && holds_pieces(op.out);
}

void read_fused(const Queue& queue, const ResidualRead& op, Carver free) {
  const FusedReadScratch scratch(free, op.shape, op.residual.rows);
  normalize_streams(queue, op, scratch.normalized, scratch.inverse_rms);
  if (op.out.rows <= kMmaColumns) return launch_both<1>(queue, op, scratch);
  op.out.rows <= 2 * kMmaColumns ? launch_both<2>(queue, op, scratch) : launch_both<3>(queue, op, scratch);
}

}  // namespace volley::cuda
