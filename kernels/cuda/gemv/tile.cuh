// A warp's part of a GEMV: tiles of 16 matrix rows times input rows that wait in shared memory as FP16. A step is one
// slab for each lane, and so 64 or 128 columns. Weights go straight into registers, a batch of steps at a time.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/gemv/readers.cuh"

namespace volley::cuda {

// The sums of a tile for eight input rows. A lane supplies matrix rows 2 * pair() and the next, and input row pair(),
// over the columns of slab(). An MMA may take its k in any order as long as both operands agree, so no values move
// between lanes. for_each(count, visit) calls visit(input row, pair, sums) once for each, in whichever lane has them.
struct TuringSums {
  float sums[4] = {};

  __device__ static int pair() { return lane_index() / kRowLanes; }
  __device__ static int slab() { return lane_index() % kRowLanes; }

  __device__ void add(const Chunk (&w)[2], int i, uint32_t x0, uint32_t x1) {
    mma_m16n8k16(sums, w[0].pairs[i], w[1].pairs[i], w[0].pairs[i + 1], w[1].pairs[i + 1], x0, x1);
  }
  template <class Visitor>
  __device__ void for_each(int count, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * slab() + i < count) visit(2 * slab() + i, pair(), float2{sums[i], sums[i + 2]});
    }
  }
};

// On Volta each quadpair takes one slab.
struct VoltaSums {
  float sums[2][8] = {};

  __device__ static int pair() { return Quadpair::position(lane_index()); }
  __device__ static int slab() { return Quadpair::index(lane_index()); }

  __device__ void add(const Chunk (&w)[2], int i, uint32_t x0, uint32_t x1) {
#pragma unroll
    for (int row = 0; row < 2; ++row) mma_m8n8k4(sums[row], w[row].pairs[i], w[row].pairs[i + 1], x0, x1);
  }
  template <class Visitor>
  __device__ void for_each(int count, Visitor visit) const {
    const auto total = [](float sum) {
      sum += __shfl_xor_sync(kAllLanes, sum, 4);
      return sum + __shfl_xor_sync(kAllLanes, sum, 8);
    };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (Quadpair::sum_column(0, i) >= count) continue;
      const float2 totals{total(sums[0][i]), total(sums[1][i])};
      const int column = Quadpair::sum_column(lane_index(), i);
      if (slab() == 0 && column < count) visit(column, Quadpair::sum_row(lane_index(), i), totals);
    }
  }
};

using TileSums = std::conditional_t<kVoltaCode, VoltaSums, TuringSums>;

// Multiplies the first or the second half of a chunk of each of a lane's two rows.
__device__ __forceinline__ void add_eight(TileSums& sums, const Chunk (&weights)[2], int half, uint4 inputs) {
  sums.add(weights, 4 * half, inputs.x, inputs.y);
  sums.add(weights, 4 * half + 2, inputs.z, inputs.w);
}

// The first of a lane's two rows, in a tile whose four row groups are `spacing` rows apart. Lanes past `end_row` repeat
// the last rows before it, which costs no further bytes.
__device__ inline int row_of_lane(int first_row, int end_row, int spacing = kRowGroupSize) {
  return min(first_row + TileSums::pair() / 2 * spacing + TileSums::pair() % 2 * 2, (end_row - 1) & ~1);
}

// kHalves is 2 for more than eight input rows.
template <class Reader, int kHalves, int kRegisters>
class TileProduct {
 public:
  static constexpr int kSteps = std::clamp(kRegisters / Reader::kRegisters, 1, kMostBatchSteps);
  static constexpr int kSlabCols = Reader::kChunks * kChunkWeights;
  static constexpr int kStepCols = kRowLanes * kSlabCols;
  static constexpr int kBatchCols = kSteps * kStepCols;

  // The inputs start at `offset`. Lanes past the last row repeat it, and feed sums that nobody reads.
  __device__ TileProduct(const Weights& weights, int offset, int stride, int rows)
      : weights_(weights), reader_(weights), rows_(rows) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      inputs_[half] = offset + min(TileSums::pair() + half * kMmaColumns, rows - 1) * stride +
                      input_place(TileSums::slab() * kSlabCols);
    }
  }

  __device__ __forceinline__ void move(bool second, int first_row, int end_row) {
    reader_.move(weights_, second, row_of_lane(first_row, end_row));
  }

  // Starts the loads of a batch. From `end_col` on a lane keeps its earlier weights, which are multiplied by zeros or
  // not at all. The loads are not a ring, because they share a scoreboard: waiting for the oldest waits for the newest.
  __device__ __forceinline__ void fetch(uint32_t first_col, int end_col) {
    const uint32_t slab = first_col / kSlabCols + TileSums::slab();
    const int left = end_col - static_cast<int>(slab * kSlabCols);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i * kStepCols < left) reader_.fetch(slab, i * kRowLanes, batch_[i]);
    }
  }

  // Multiplies the batch by the inputs from column `col` on, as far as `cols` of them go.
  __device__ __forceinline__ void multiply(uint32_t col, int cols) {
    const int place = col / 64 * input_place(64);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i > 0 && i * kStepCols >= cols) break;
#pragma unroll
      for (int chunk = 0; chunk < Reader::kChunks; ++chunk) {
        Chunk weights[2];
        reader_.decode(batch_[i], chunk, weights);
#pragma unroll
        for (int j = 0; j < 2 * kHalves; ++j) {
          const uint4 eight = shared_at<uint4>(inputs_[j % kHalves] + place +
                                               input_place(i * kStepCols + chunk * kChunkWeights))[j / kHalves];
          add_eight(sums_[j % kHalves], weights, j / kHalves, eight);
        }
      }
    }
  }

  // Stores the sums as [input row][16 outputs], and starts again from zero.
  __device__ __forceinline__ void flush(float* target, bool adds) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sums_[half].for_each(rows_ - half * kMmaColumns, [&](int column, int pair, float2 sums) {
        float2& kept = reinterpret_cast<float2*>(target + (half * kMmaColumns + column) * kGemvTile)[pair];
        kept = adds ? float2{kept.x + sums.x, kept.y + sums.y} : sums;
      });
      sums_[half] = {};
    }
  }

 private:
  const Weights& weights_;
  Reader reader_;
  int rows_;
  int inputs_[kHalves];
  typename Reader::Raw batch_[kSteps] = {};
  TileSums sums_[kHalves];
};

// The sum of `parts` values that are `stride` apart.
__device__ inline float sum_of_parts(const float* first, int parts, int stride) {
  float sum = 0;
#pragma unroll 4
  for (int part = 0; part < parts; ++part) sum += first[part * stride];
  return sum;
}

// Calls use(row, col, load(row, col)) for every kCols-th column of some rows, with several loads in flight. All threads
// of the block call it.
struct Pieces {
  int row_pieces;
  Divisor row_of;

  constexpr explicit Pieces(int each = 1) : row_pieces(each), row_of(each) {}

  template <int kCols, int kInFlight, class Load, class Use>
  __device__ __forceinline__ void visit(int rows, Load load, Use use) const {
    const int all = rows * row_pieces;
#pragma unroll 1
    for (int first = 0; first < all; first += kInFlight * blockDim.x) {
      decltype(load(0, 0)) loaded[kInFlight] = {};
      const auto each = [&](auto step) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (i % 2 == 0 && i > 0 && first + i * blockDim.x >= all) break;
          const int piece = first + i * blockDim.x + threadIdx.x;
          const int row = row_of(piece);
          if (piece < all) step(i, row, (piece - row * row_pieces) * kCols);
        }
      };
      each([&](int i, int row, int col) { loaded[i] = load(row, col); });
      each([&](int i, int row, int col) { use(row, col, loaded[i]); });
    }
  }
};

}  // namespace volley::cuda
