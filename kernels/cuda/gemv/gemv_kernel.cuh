// The kernel of gemv.h. kernels/gemv_plan.h says how blocks and warps divide the work. It has the code of every format,
// so that matrices of different formats share a launch.
#pragma once

#include <climits>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemv/gemv.h"
#include "kernels/cuda/gemv/products.cuh"

namespace volley::cuda {

struct GemvMatrix {
  Weights weights;
  void* out = nullptr;  // FP16 if it is gated
  int out_stride = 0;
  int rows = 0;  // with the padding that is written
  int block_rows = 0;
  int first_block = INT_MAX;
};

struct Gemv {
  GemvMatrix matrices[kMaxGemms];
  GemvInput x;
  Rows<const float> gate_logit;
  bool gated;  // slot 0 is a gate and slot 1 its up matrix
  int cols;
  int teams, parts, slice_cols, window_cols;
  int input_offset, input_stride, sums_offset;
  Divisor by_parts{1};
  Divisor by_rows{1};
  Pieces pieces{1};  // of a window
};

// For one row, up to eight and more. They are compiled apart, because each takes long.
void launch_one_row_gemv(const Queue& queue, const LaunchShape& shape, const Gemv& op);
void launch_narrow_gemv(const Queue& queue, const LaunchShape& shape, const Gemv& op);
void launch_wide_gemv(const Queue& queue, const LaunchShape& shape, const Gemv& op);

// Brings a window of the input rows into shared memory as FP16, with zeros past their end.
template <class AnyProduct>
__device__ __forceinline__ void stage_window(const Gemv& op, int first_col) {
  constexpr int kInFlight = kVoltaCode ? 4 : 6;
  const GemvInput& x = op.x;
  const int valid = op.cols - first_col;
  const auto store = [&](int row, uint32_t col, auto pairs) {
    AnyProduct::store_inputs(op.input_offset + row * op.input_stride, col, op.window_cols, pairs);
  };
  const auto piece = [&](const auto* rows, int row, int col) {
    return col < valid
               ? *reinterpret_cast<const float4*>(rows + static_cast<uint32_t>(row * x.stride + first_col + col))
               : float4{};
  };
  const auto* floats = static_cast<const float*>(x.data);
  if (x.kind == GemvInput::Kind::kFloats) {
    op.pieces.visit<4, kInFlight>(
        x.rows, [&](int row, int col) { return piece(floats, row, col); },
        [&](int row, int col, float4 four) { store(row, col, OperandRow<float>::pack(four)); });
  } else if (x.kind == GemvInput::Kind::kHalves) {
    op.pieces.visit<8, kInFlight>(
        x.rows, [&](int row, int col) { return piece(static_cast<const Half*>(x.data), row, col); },
        [&](int row, int col, const float4& bits) { store(row, col, reinterpret_cast<const uint4&>(bits)); });
  } else {
    op.pieces.visit<4, 1>(
        x.rows, [&](int row, int col) { return GatedOperandRow::Raw{piece(floats, row, col), piece(x.up, row, col)}; },
        [&](int row, int col, const GatedOperandRow::Raw& raw) { store(row, col, GatedOperandRow::pack(raw)); });
  }
}

// A block's rows of its matrix.
struct BlockRows {
  const GemvMatrix& matrix;
  int first;
  int end;
  int slot_tiles;
  int tiles;

  __device__ static const GemvMatrix& matrix_of(const Gemv& op) {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxGemms; ++i) index += blockIdx.x >= op.matrices[i].first_block ? 1 : 0;
    return op.matrices[index];
  }

  __device__ explicit BlockRows(const Gemv& op) : matrix(matrix_of(op)) {
    first = (blockIdx.x - matrix.first_block) * matrix.block_rows;
    end = min(first + matrix.block_rows, matrix.rows);
    slot_tiles = ceil_div<uint32_t>(end - first, kGemvTile);
    tiles = op.gated ? 2 * slot_tiles : slot_tiles;
  }
};

// Leaves the sums of each part in shared memory, as [part][tile][input row][16 outputs].
template <class Reader, int kRows>
__device__ __forceinline__ void multiply_rows(const Gemv& op, const BlockRows& rows, const Turn& turn) {
  const int warp = warp_uniform(warp_index());
  const int team = op.by_parts(warp);
  const int part = warp - team * op.parts;
  const int first_col = part * op.slice_cols;
  const int end_col = first_col + op.slice_cols;
  WeightBatch<Reader> batch(rows.matrix.weights);
  Product<Reader, kRows> product(op.input_offset, op.input_stride, op.x.rows);
  const auto move = [&](int tile) {
    const bool second = tile >= rows.slot_tiles;
    batch.move(second, rows.first + (second ? tile - rows.slot_tiles : tile) * kGemvTile,
               min(rows.end, rows.matrix.weights.matrix.rows));
  };
  const auto fetch = [&](int window, int col) { batch.fetch(window + col, min(window + end_col, op.cols)); };

  const bool works = team < rows.tiles;
  move(works ? team : 0);
  if (works) fetch(0, first_col);
  Reader::prepare();
  turn.await();
#pragma unroll 1
  for (int window = 0;; __syncthreads()) {
    stage_window<decltype(product)>(op, window);
    __syncthreads();
    const int next_window = window + op.window_cols;
    int col = first_col;
#pragma unroll 1
    for (int tile = team; tile < rows.tiles;) {
      // The copy waits for this batch, so that the next can be in flight while it is multiplied.
      const WeightBatch<Reader> held = batch;
      const int held_col = col;
      col += batch.kCols;
      const int finished = tile;
      if (col >= end_col) {
        col = first_col;
        tile += op.teams;
        move(tile < rows.tiles ? tile : team);
      }
      // After its last tile a warp fetches for the next window, if there is one.
      fetch(tile < rows.tiles ? window : next_window, col);
      held.multiply(product, held_col, end_col - held_col);
      if (tile != finished) {
        product.flush(shared_at<float>(op.sums_offset) + (part * rows.tiles + finished) * op.x.rows * kGemvTile,
                      window > 0);
      }
    }
    window = next_window;
    if (window >= op.cols) break;
  }
}

template <int kRows>
__global__ void __launch_bounds__(most_gemv_warps(kVoltaCode, kRows) * kWarp, 1)
    gemv_kernel(const Link link, const __grid_constant__ Gemv op) {
  const Turn turn(link);
  const BlockRows rows(op);
  with_reader(rows.matrix.weights.reader,
              [&]<class Reader>(std::type_identity<Reader>) { multiply_rows<Reader, kRows>(op, rows, turn); });
  __syncthreads();

  const GemvMatrix& matrix = rows.matrix;
  const int slot_sums = rows.slot_tiles * op.x.rows * kGemvTile;
  const int part_sums = rows.tiles * op.x.rows * kGemvTile;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < slot_sums; i += blockDim.x) {
    const int tile = op.by_rows(i / kGemvTile);
    const int row = i / kGemvTile - tile * op.x.rows;
    const int col = rows.first + tile * kGemvTile + i % kGemvTile;
    if (col >= rows.end) continue;
    const float logit = op.gate_logit.empty() ? 0 : op.gate_logit[row][0];
    const float* sums = shared_at<float>(op.sums_offset) + i;
    const float sum = sum_of_parts(sums, op.parts, part_sums);
    const uint32_t at = row * matrix.out_stride + col;
    if (op.gated) {
      const float value = silu(sum) * sum_of_parts(sums + slot_sums, op.parts, part_sums);
      static_cast<uint16_t*>(matrix.out)[at] = pack_operands(col < matrix.weights.matrix.rows ? value : 0, 0);
    } else {
      static_cast<float*>(matrix.out)[at] = op.gate_logit.empty() ? sum : sum * sigmoid(logit);
    }
  }
}

}  // namespace volley::cuda
