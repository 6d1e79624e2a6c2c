// A hyper-connection read of a single row and four streams, in two kernels. A thread dequantizes all its weights into
// registers first, while earlier kernels still run (launch.cuh).

#include "kernels/cuda/common/decoders.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/one_row.cuh"
#include "kernels/cuda/hyper/residual.cuh"

namespace volley::cuda {
namespace {

constexpr int kStreams = FusedReadScratch::kMaxStreams;
constexpr int kMostThreads = 192;
constexpr int kHeldChunks = 10;
// Register limits. On Hopper they let a block of each kernel share an SM with one of linear_streamed.cu.
#if __CUDA_ARCH__ == 900
constexpr int kDownRegisters = 120;
constexpr int kUpRegisters = 112;
#else
constexpr int kDownRegisters = 168;
constexpr int kUpRegisters = 168;
#endif
constexpr uint32_t kHalfOnes = 0x3C003C00U;

// The pending write in a form that needs no branches. An absent update or gain points at the residual instead, and the
// value that is read there has no effect.
struct PlainWrite {
  const float* update;
  const float* gains;
  bool has_gains;
  float usual_gain;

  explicit PlainWrite(const ResidualRead& op)
      : update(op.pending.update.empty() ? op.residual.data : op.pending.update.data),
        gains(op.pending.gains.empty() ? op.residual.data : op.pending.gains.data),
        has_gains(!op.pending.update.empty() && !op.pending.gains.empty()),
        usual_gain(op.pending.update.empty() ? 0 : 1) {}
};

struct Read {
  ResidualShape shape;
  float* residual;
  const float* norm;
  PlainWrite write;
  float* partial;
  float* inverse_rms;
  float* out;
  float* gains;
  int injected;  // the rows of `inject`
};

// A matrix, with what its addresses need worked out on the host.
struct HeldMatrix {
  const uint4* codes;
  const float* scales;
  int rows;
  MatrixEncoding encoding;
  uint32_t row_loads;
  uint32_t row_scales;
  RowGroupLayout row_group;
  GroupOfChunk group_of;
  uint32_t ones = kHalfOnes;

  explicit HeldMatrix(const Matrix& matrix)
      : codes(reinterpret_cast<const uint4*>(matrix.codes)),
        scales(matrix.scales),
        rows(matrix.rows),
        encoding(matrix.format.encoding),
        row_loads(matrix.row_bytes() / sizeof(uint4)),
        row_scales(matrix.scales_per_row()),
        row_group(matrix.format.row_group(matrix.cols)),
        group_of(matrix.format.group) {}
};

// Fetches a chunk of Q8_0 as int8 with an FP32 scale, which decodes to the same weights.
__device__ __forceinline__ Int8Decoder::Raw fetch_from_row_group(const HeldMatrix& matrix, uint32_t row,
                                                                 uint32_t chunk) {
  constexpr uint32_t kSigns = 0x80808080U;
  const std::byte* row_group =
      reinterpret_cast<const std::byte*>(matrix.codes) + row / kRowGroupSize * matrix.row_group.bytes;
  const uint4 codes =
      load_weights(reinterpret_cast<const uint4*>(row_group) + (kRowGroupSize * chunk + row % kRowGroupSize));
  const auto* scales = reinterpret_cast<const uint32_t*>(row_group + matrix.row_group.scales);
  const __half2 pair =
      as_half2(load_weights(scales + (kRowGroupSize * matrix.group_of(chunk) + row % kRowGroupSize) / 2));
  return {{codes.x ^ kSigns, codes.y ^ kSigns, codes.z ^ kSigns, codes.w ^ kSigns},
          row % 2 == 0 ? __low2float(pair) : __high2float(pair)};
}

// One chunk of each of some matrix rows. Unless it is kGeneral, they are in FP16 or int8.
template <bool kGeneral>
class HeldWeights {
 public:
  template <class RowOf>
  __device__ __forceinline__ HeldWeights(const HeldMatrix& matrix, uint32_t chunk, RowOf row_of) {
    if (matrix.encoding == MatrixEncoding::kInt8) {
      hold_bytes([&](int i) -> Int8Decoder::Raw {
        return {load_streaming(matrix.codes + (row_of(i) * matrix.row_loads + chunk)),
                load_weights(matrix.scales + (row_of(i) * matrix.row_scales + matrix.group_of(chunk)))};
      });
      return;
    }
    if (kGeneral && matrix.encoding == MatrixEncoding::kPacked) {
      hold_bytes([&](int i) { return fetch_from_row_group(matrix, row_of(i), chunk); });
      return;
    }
    if (kGeneral && matrix.encoding == MatrixEncoding::kF32) {
      // Only `inject`, which has a row for each stream.
      const auto* values = reinterpret_cast<const float4*>(matrix.codes) + 4 * chunk;
#pragma unroll
      for (int i = 0; i < kHeldChunks; ++i)
        chunks_[i] = i < kStreams ? F32Decoder::fetch_at(values + row_of(i) * matrix.row_loads) : Chunk{};
      return;
    }
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      const uint4* halves = matrix.codes + (row_of(i) * matrix.row_loads + 2 * chunk);
      chunks_[i] = F16Decoder::decode({load_weights(halves), load_weights(halves + 1)});
    }
    // Multiplying by one makes the compiler move each pair into its MMA operand register now, and not after the wait.
#pragma unroll
    for (Chunk& held : chunks_) {
#pragma unroll
      for (uint32_t& pair : held.pairs) pair = as_bits(__hmul2(as_half2(pair), as_half2(matrix.ones)));
    }
  }

  // The shares of the block's i-th chunks follow those of the chunks before.
  __device__ __forceinline__ void multiply(const Chunk& x, float* shares) const {
    const int runs = blockDim.x / kShareLanes;
    float* own = shares + threadIdx.x / kShareLanes;
    float2 sums[kHeldChunks / 2];
#pragma unroll
    for (int i = 0; i < kHeldChunks; i += 2) sums[i / 2] = multiply_chunks(chunks_[i], chunks_[i + 1], x);
    if (!gets_shares()) return;
#pragma unroll
    for (int i = 0; i < kHeldChunks; i += 2) own[i * runs] = sums[i / 2].x, own[(i + 1) * runs] = sums[i / 2].y;
  }

 private:
  template <class Fetch>
  __device__ __forceinline__ void hold_bytes(Fetch fetch) {
    Int8Decoder::Raw raw[kHeldChunks];
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) raw[i] = fetch(i);
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) chunks_[i] = Int8Decoder::decode(raw[i]);
  }

  Chunk chunks_[kHeldChunks];
};

// A block is (kHeldChunks rows of `down`, or `inject`; stream), with a thread for each chunk of the stream.
template <bool kGeneral>
__global__ void __maxnreg__(kDownRegisters)
    down_kernel(const Link link, const Read op, const HeldMatrix down, const HeldMatrix injection) {
  constexpr int kVecs = kChunkWeights / 4;
  // First the norm's weights, then their products with the stream. A gap after each chunk spreads them over the banks.
  __shared__ float4 weighted[kMostThreads * (kVecs + 1)];
  __shared__ float4 shares[kHeldChunks * kMostThreads / kShareLanes / 4];
  __shared__ float4 squares[2];
  const Turn turn(link);
  const int stream = blockIdx.y;
  const int first_col = stream * op.shape.hidden;
  const bool inject = blockIdx.x * kHeldChunks >= op.shape.low_rank;
  const HeldMatrix matrix = inject ? injection : down;
  const int first_row = inject ? 0 : blockIdx.x * kHeldChunks;
  const int rows = min(kHeldChunks, matrix.rows - first_row);
  const auto place = [&](int i) -> float4& {
    return weighted[threadIdx.x + threadIdx.x / kVecs + i * (blockDim.x + blockDim.x / kVecs)];
  };
  const auto own_vecs = [&](const float* row) {
    return made_early(reinterpret_cast<const float4*>(row) + threadIdx.x);
  };
  float4 values[kVecs];
  const float4* norm = own_vecs(op.norm + first_col);
#pragma unroll
  for (int i = 0; i < kVecs; ++i) values[i] = __ldg(norm + i * blockDim.x);
  const HeldWeights<kGeneral> weights(matrix, stream * blockDim.x + threadIdx.x,
                                      [&](int i) { return first_row + min(i, rows - 1); });
#pragma unroll
  for (int i = 0; i < kVecs; ++i) place(i) = values[i];
  if (threadIdx.x >= blockDim.x / kWarp && threadIdx.x < 8) reinterpret_cast<float*>(squares)[threadIdx.x] = 0;
  const float4* residual = own_vecs(op.residual + first_col);
  const float4* update = own_vecs(op.write.update);
  const float* gain_at = made_early(op.write.gains + stream);
  float* partial = made_early(op.partial + (inject ? op.shape.low_rank : first_row) * kStreams + stream);
  turn.await();

  float4 updates[kVecs];
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    values[i] = residual[i * blockDim.x];
    updates[i] = update[i * blockDim.x];
  }
  const float gain = op.write.has_gains ? *gain_at : op.write.usual_gain;
  float own = 0;
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const float4 x{written(values[i].x, gain, updates[i].x), written(values[i].y, gain, updates[i].y),
                   written(values[i].z, gain, updates[i].z), written(values[i].w, gain, updates[i].w)};
    own += (x.x * x.x + x.y * x.y) + (x.z * x.z + x.w * x.w);
    float4& both = place(i);
    both = {both.x * x.x, both.y * x.y, both.z * x.z, both.w * x.w};
  }
  own = warp_sum(own);
  if (lane_index() == 0) reinterpret_cast<float*>(squares)[warp_index()] = own;
  __syncthreads();

  const float4 low = squares[0];
  const float4 high = squares[1];
  const float scale = inverse_rms(sum_of_four(low) + (high.x + high.y), op.shape);
  Chunk x;
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const float4 four = weighted[threadIdx.x * (kVecs + 1) + i];
    x.pairs[2 * i] = pack_operands(four.x * scale, four.y * scale);
    x.pairs[2 * i + 1] = pack_operands(four.z * scale, four.w * scale);
  }
  weights.multiply(x, &shares[0].x);
  if (blockIdx.x == 0 && threadIdx.x == 0) op.inverse_rms[stream] = scale;
  __syncthreads();
  sum_shares(
      blockDim.x, rows, blockDim.x / kShareLanes / 4, [&](int vec) { return sum_of_four(shares[vec]); },
      [&](int row, float sum) { partial[row * kStreams] = sum; });
}

// The threads cover this many rows of `up` at once.
constexpr int kUpTeams = 8;
constexpr int kUpRows = kUpTeams * kHeldChunks;
constexpr int kUpColumns = kUpRows / kStreams;

__device__ float mean_of_streams(float4 parts) { return sum_of_four(parts) / kStreams; }

// A block has every stream of kUpColumns columns. Its row r is stream r % kStreams of column r / kStreams.
template <bool kGeneral>
__global__ void __maxnreg__(kUpRegisters) up_kernel(const Link link, const Read op, const HeldMatrix up) {
  constexpr int kMostRowShares = kMostThreads / kUpTeams / kShareLanes;
  __shared__ __align__(16) uint32_t operands[kMostThreads];
  __shared__ float shares[kUpRows * kMostRowShares];
  const Turn turn(link);
  const int hidden = op.shape.hidden;
  const int chunks = blockDim.x / kUpTeams;
  const int team = threadIdx.x / chunks;
  const int chunk = threadIdx.x - team * chunks;
  const auto column_of = [&](uint32_t row) { return static_cast<int>(blockIdx.x * kUpColumns + row / kStreams); };
  const auto element_of = [&](uint32_t row) { return row % kStreams * hidden + min(column_of(row), hidden - 1); };
  const int stream = threadIdx.x % kStreams;
  const int column = column_of(threadIdx.x);
  const bool finishes = threadIdx.x < kUpRows && column < hidden;
  const float norm = op.norm[element_of(threadIdx.x)];
  const HeldWeights<kGeneral> weights(up, chunk, [&](int i) { return element_of(i * kUpTeams + team); });
  const float4* parts = made_early(reinterpret_cast<const float4*>(op.partial) + 2 * threadIdx.x);
  const float4* injected_at = made_early(reinterpret_cast<const float4*>(op.partial) + op.shape.low_rank + stream);
  const float* scale_at = made_early(op.inverse_rms + stream);
  float* residual = made_early(op.residual + element_of(threadIdx.x));
  const float* update_at = made_early(op.write.update + min(column, hidden - 1));
  const float* gain_at = made_early(op.write.gains + stream);
  float* out = made_early(op.out + column);
  const bool makes_gain = blockIdx.x == 0 && threadIdx.x < op.injected;
  turn.await();

  const float4 even = parts[0];
  const float4 odd = parts[1];
  const float scale = *scale_at;
  const float before = *residual;
  const float update = *update_at;
  const float gain = op.write.has_gains ? *gain_at : op.write.usual_gain;
  const float4 injected = makes_gain ? *injected_at : float4{};
  operands[threadIdx.x] = pack_operands(silu(mean_of_streams(even)), silu(mean_of_streams(odd)));
  const float value = written(before, gain, update);
  if (finishes) *residual = value;
  __syncthreads();

  weights.multiply(chunk_at(operands, chunk), shares);
  __syncthreads();

  const int row_shares = chunks / kShareLanes;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMostRowShares; ++i)
    sum += finishes && i < row_shares ? shares[threadIdx.x * row_shares + i] : 0.0F;
  const float mixed = warp_sum<kStreams>(sigmoid(sum) * (value * scale * norm));
  if (finishes && stream == 0) *out = mixed / kStreams;
  if (makes_gain) op.gains[threadIdx.x] = injection_gain(mean_of_streams(injected));
}

template <bool kGeneral>
void launch_read(const Queue& queue, const ResidualRead& op, Carver free) {
  const ResidualShape& shape = op.shape;
  const FusedReadScratch scratch(free, shape, 1);
  const Read read{shape,          op.residual.data,     op.weights.norm.data(),
                  PlainWrite(op), scratch.partial.data, scratch.inverse_rms.data,
                  op.out.data,    op.gains.data,        op.weights.inject.rows};
  // A packed model multiplies with the GEMV of gemv/, and any other with the streamed one.
  const int carveout = kGeneral ? kBesideGemv : kBesideStreams;
  const dim3 down_grid(ceil_div(shape.low_rank, kHeldChunks) + (op.weights.inject.empty() ? 0 : 1), kStreams);
  launch<down_kernel<kGeneral>>(
      queue, "hyper_down_one_row",
      {.grid = down_grid, .block = dim3(shape.hidden / kChunkWeights), .shared_percent = carveout}, read,
      HeldMatrix(op.weights.down), HeldMatrix(op.weights.inject));
  const LaunchShape up{.grid = dim3(ceil_div(shape.hidden, kUpColumns)),
                       .block = dim3(kUpTeams * shape.low_rank / kChunkWeights),
                       .shared_percent = carveout};
  launch<up_kernel<kGeneral>>(queue, "hyper_up_one_row", up, read, HeldMatrix(op.weights.up));
}

}  // namespace

bool can_read_one_row(const ResidualRead& op) {
  const ResidualShape& shape = op.shape;
  const ResidualReadWeights& weights = op.weights;
  const int up_threads = kUpTeams * shape.low_rank / kChunkWeights;
  return op.residual.rows == 1 && shape.streams == kStreams && shape.hidden % (kWarp * kChunkWeights) == 0 &&
         shape.hidden <= kMostThreads * kChunkWeights && shape.low_rank % kShareWeights == 0 && up_threads >= kUpRows &&
         up_threads <= kMostThreads && decodes_lightly(weights.down.format) && decodes_lightly(weights.up.format) &&
         (decodes_lightly(weights.inject.format) || weights.inject.format.encoding == MatrixEncoding::kF32) &&
         holds_fours(op.residual.data) && holds_fours(op.pending.update.data) && holds_fours(weights.norm.data());
}

void read_one_row(const Queue& queue, const ResidualRead& op, Carver free) {
  const ResidualReadWeights& weights = op.weights;
  const bool lean = is_lean(weights.down.format) && is_lean(weights.up.format) && is_lean(weights.inject.format);
  lean ? launch_read<false>(queue, op, free) : launch_read<true>(queue, op, free);
}

}  // namespace volley::cuda
