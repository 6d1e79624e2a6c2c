#pragma once

#include <cstdint>

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/gemv_shape.h"

// The parts of a kernel that multiplies a matrix by a few rows; kernels/gemv_shape.h has the plan.
namespace volley::cuda {

inline constexpr int kGemvThreads = kGemvWarps * kWarp;

// One warp's result: [input row][matrix row of the tile].
using TileSums = float[kGemvRows][kGemvTileRows];

// The input rows as FP16 in dynamic shared memory, padded with zeros to whole steps.
class SharedOperands {
 public:
  __device__ SharedOperands(int rows, int cols) : rows_(rows), stride_(gemv_operand_stride(cols)) {}

  __device__ int rows() const { return rows_; }
  __device__ int padded_cols() const { return stride_ - 8; }
  __device__ void store(int row, int col, float4 values) const {
    *reinterpret_cast<uint2*>(at(row, col)) = {pack_operands(values.x, values.y), pack_operands(values.z, values.w)};
  }
  __device__ const uint4* chunk(int row, int index) const {
    return reinterpret_cast<const uint4*>(at(row, index * kChunkWeights));
  }

 private:
  __device__ Half* at(int row, int col) const {
    extern __shared__ uint4 operand_memory[];
    return reinterpret_cast<Half*>(operand_memory) + row * stride_ + col;
  }

  int rows_;
  int stride_;
};

// Columns col .. col + 3 of a row of `cols`, with zeros past its end.
__device__ inline float4 load_four(const float* row, int col, int cols) {
  if (col + 4 <= cols && reinterpret_cast<uintptr_t>(row) % sizeof(float4) == 0) {
    return *reinterpret_cast<const float4*>(row + col);
  }
  const auto at = [&](int i) { return col + i < cols ? row[col + i] : 0.0F; };
  return {at(0), at(1), at(2), at(3)};
}

// The part of a tile that one warp multiplies.
struct TileSlice {
  int first_row;    // rows past the matrix repeat its last
  int first_chunk;  // the matrix column, in chunks, that meets operand column 0
  int chunks;
  Range steps;

  // Part `part` of `parts` of `cols` columns from `first_col`.
  __device__ TileSlice(int row, int first_col, int cols, int part, int parts)
      : first_row(row), first_chunk(first_col / kChunkWeights), chunks(ceil_div(cols, kChunkWeights)) {
    const int each = ceil_div(gemv_steps(cols), parts);
    steps = {part * each, min(each, gemv_steps(cols) - part * each)};
  }
};

// Starts to fetch its weights when it is made, which may be before earlier kernels have finished.
template <class Decoder, int kRegisters>
class TileStream {
 public:
  __device__ TileStream(const Matrix& matrix, const TileSlice& slice)
      : decoder_(matrix, min(slice.first_row + lane_row(), matrix.rows - 1)), slice_(slice), next_chunk_(chunk_of(0)) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i < slice_.steps.count) pending_[i] = fetch_next();
    }
  }

  __device__ void multiply(const SharedOperands& operands, TileSums& out) {
    Accumulator sums;
    const bool has_input = lane_row() < operands.rows();
    for (int first = 0; first < slice_.steps.count; first += kDepth) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int step = first + i;
        if (step >= slice_.steps.count) break;
        const Chunk weights = decoder_.decode(pending_[i]);
        if (step + kDepth < slice_.steps.count) pending_[i] = fetch_next();
        // A lane without an input row feeds sums that nobody reads.
        const uint4* x = operands.chunk(has_input ? lane_row() : 0, chunk_of(step));
        sums.add(x[0], x[1], weights);
      }
    }
    sums.store(out);
  }

 private:
  static constexpr int kDepth = kRegisters / Decoder::kFetchRegisters;

  // A lane holds one chunk of one matrix row, and the same chunk of the input row with the same number. The order of
  // the k within a product is free as long as both operands agree.
  __device__ static int lane_row() { return kVoltaCode ? Quadpair::position(lane_index()) : lane_index() / 4; }
  __device__ static int lane_chunk() { return kVoltaCode ? Quadpair::index(lane_index()) : lane_index() % 4; }

  struct VoltaAccumulator {
    float sums[8] = {};

    __device__ void add(uint4 low, uint4 high, const Chunk& w) {
      mma_m8n8k4(sums, low.x, low.y, w.pairs[0], w.pairs[1]);
      mma_m8n8k4(sums, low.z, low.w, w.pairs[2], w.pairs[3]);
      mma_m8n8k4(sums, high.x, high.y, w.pairs[4], w.pairs[5]);
      mma_m8n8k4(sums, high.z, high.w, w.pairs[6], w.pairs[7]);
    }
    __device__ void store(TileSums& out) const {
      const int lane = lane_index();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float sum = sums[i] + __shfl_xor_sync(kAllLanes, sums[i], 4);
        sum += __shfl_xor_sync(kAllLanes, sum, 8);
        if (Quadpair::index(lane) == 0) out[Quadpair::sum_row(lane, i)][Quadpair::sum_column(lane, i)] = sum;
      }
    }
  };

  // Rows 8 to 15 of the A operand would be idle. They take the next four k instead, so that a 16-byte load of the
  // input is an operand as it lies: `first` is right in its upper rows and `second` in its lower.
  struct TuringAccumulator {
    float first[4] = {};
    float second[4] = {};

    __device__ void add(uint4 low, uint4 high, const Chunk& w) {
      mma_m16n8k16(first, low.x, low.y, low.z, low.w, w.pairs[0], w.pairs[2]);
      mma_m16n8k16(second, low.x, low.y, low.z, low.w, w.pairs[1], w.pairs[3]);
      mma_m16n8k16(first, high.x, high.y, high.z, high.w, w.pairs[4], w.pairs[6]);
      mma_m16n8k16(second, high.x, high.y, high.z, high.w, w.pairs[5], w.pairs[7]);
    }
    __device__ void store(TileSums& out) const {
      out[lane_row()][2 * lane_chunk()] = first[0] + second[2];
      out[lane_row()][2 * lane_chunk() + 1] = first[1] + second[3];
    }
  };

  using Accumulator = std::conditional_t<kVoltaCode, VoltaAccumulator, TuringAccumulator>;

  __device__ int chunk_of(int step) const { return (slice_.steps.first + step) * kGemvStepChunks + lane_chunk(); }
  // Past the end of the slice the operands are zero, so any finite weights will do.
  __device__ typename Decoder::Raw fetch_next() {
    const int chunk = slice_.first_chunk + min(next_chunk_, slice_.chunks - 1);
    next_chunk_ += kGemvStepChunks;
    // Hides the progression, for which the compiler would keep a pair of addresses for each fetch in flight.
    asm volatile("" : "+r"(next_chunk_));
    return decoder_.fetch(chunk);
  }

  Decoder decoder_;
  TileSlice slice_;
  int next_chunk_;
  typename Decoder::Raw pending_[kDepth];
};

// Fetches a tile's first weights, lets `stage` wait for earlier kernels and fill the operands, and multiplies. All
// warps of the block call it, with matrices of one format; on return all their sums are visible.
template <int kRegisters, class Stage>
__device__ __forceinline__ void multiply_tile(const Matrix& matrix, const TileSlice& slice,
                                              const SharedOperands& operands, TileSums& out, Stage&& stage) {
  with_decoder(matrix.format, [&](auto tag) {
    TileStream<typename decltype(tag)::Type, kRegisters> stream(matrix, slice);
    stage();
    __syncthreads();
    stream.multiply(operands, out);
  });
  __syncthreads();
}

}  // namespace volley::cuda
