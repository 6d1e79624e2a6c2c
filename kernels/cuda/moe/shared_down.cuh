// The shared expert's down matrix for a few rows, as blocks that run beside the routing (pairs.cu).
#pragma once

#include <algorithm>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemv/held_tile.cuh"
#include "kernels/scratch/moe.h"

namespace volley::cuda {

// A block takes some tiles of outputs for eight rows at a time, and its warps share their inputs.
class SharedDown {
 public:
  static constexpr int kWarps = 16;

  static bool takes(const MoeShape& shape) {
    return shape.shared_width > 0 && shape.shared_width <= kWarps / 2 * kSliceCols && shape.shared_width % 4 == 0;
  }

  SharedDown() = default;
  // Other blocks of the launch keep `busy` SMs.
  SharedDown(const Architecture& architecture, const Moe& op, const MoeScratch& scratch, int busy)
      : weights_(held_weights(op.weights.shared.down)),
        gate_(scratch.shared_gate),
        up_(scratch.shared_up),
        logit_(scratch.shared_logit),
        out_(op.out),
        parts_(ceil_div(gate_.cols, kSliceCols)),
        tiles_(kWarps / parts_),
        row_blocks_(ceil_div(out_.cols, tiles_ * kGemvTile)),
        turns_(std::clamp((architecture.multiprocessors - busy) / row_blocks_, 1, ceil_div(out_.rows, kMmaColumns))),
        stride_(input_stride(architecture, WeightReader::kInt8, round_up(gate_.cols, kHeldStepCols))),
        pieces_(round_up(gate_.cols, kHeldStepCols) / 4) {}

  constexpr int blocks() const { return row_blocks_ * turns_; }
  constexpr size_t shared_bytes() const { return kMmaColumns * stride_ + kWarps * kWarpSums * sizeof(float); }

  __device__ __forceinline__ void run(int block, const Turn& turn) const {
    const int first_output = block % row_blocks_ * tiles_ * kGemvTile;
    const int part = warp_index() / tiles_;
    const HeldTile<kSteps> tile(weights_, first_output + warp_index() % tiles_ * kGemvTile, kRowGroupSize,
                                part * kSliceCols, gate_.cols);
    turn.await();
#pragma unroll 1
    for (int row = block / row_blocks_ * kMmaColumns; row < out_.rows; row += turns_ * kMmaColumns)
      multiply(tile, part, row, first_output);
  }

 private:
  static constexpr int kSteps = 3;
  static constexpr int kSliceCols = kSteps * kHeldStepCols;
  static constexpr int kWarpSums = kMmaColumns * kGemvTile;
  static constexpr int kRowThreads = kWarps * kWarp / kMmaColumns;

  __device__ __forceinline__ void multiply(const HeldTile<kSteps>& tile, int part, int first_row,
                                           int first_output) const {
    const int rows = min(out_.rows - first_row, kMmaColumns);
    float* sums = shared_at<float>(kMmaColumns * stride_);
    const int row = threadIdx.x / kRowThreads;
    const float logit = row < rows ? logit_[first_row + row][0] : 0;
    pieces_.visit<4, 2>(
        rows,
        [&](int own, int col) {
          return col < gate_.cols
                     ? GatedOperandRow::Raw{four_at(gate_[first_row + own] + col), four_at(up_[first_row + own] + col)}
                     : GatedOperandRow::Raw{};
        },
        [&](int own, int col, const GatedOperandRow::Raw& raw) {
          *shared_at<uint2>(own * stride_ + input_place(col)) = GatedOperandRow::pack(raw);
        });
    __syncthreads();
    tile.multiply(0, stride_, rows, part * kSliceCols, gate_.cols, sums + warp_index() * kWarpSums);
    __syncthreads();
#pragma unroll 1
    for (int output = threadIdx.x % kRowThreads; row < rows && output < tiles_ * kGemvTile; output += kRowThreads) {
      const float* first = sums + output / kGemvTile * kWarpSums + row * kGemvTile + output % kGemvTile;
      if (first_output + output < out_.cols)
        out_[first_row + row][first_output + output] = sigmoid(logit) * sum_of_parts(first, parts_, tiles_ * kWarpSums);
    }
  }

  Weights weights_;
  Rows<const float> gate_, up_, logit_;
  Rows<float> out_;
  int parts_ = 0;
  int tiles_ = 0;
  int row_blocks_ = 0;
  int turns_ = 0;  // the blocks that have the same outputs, and take turns at the rows
  int stride_ = 0;
  Pieces pieces_{1};
};

}  // namespace volley::cuda
