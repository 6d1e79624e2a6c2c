// A warp's part of a GEMV: tiles of 16 matrix rows times input rows that wait in shared memory as FP16. A step is one
// slab for each lane, and so 64 or 128 columns.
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

  __device__ void add(const Chunk (&w)[2], int i, int j, uint32_t x0, uint32_t x1) {
    mma_m16n8k16(sums, w[0].pairs[i], w[1].pairs[i], w[0].pairs[j], w[1].pairs[j], x0, x1);
  }
  // For a single input row. If only these lanes supply it, and the others zeros, own() is a lane's own products.
  __device__ static bool supplies_one_row() { return pair() == 2 * slab(); }
  __device__ float2 own() const { return {sums[0], sums[2]}; }
  __device__ static float over_slabs(float sum) { return warp_sum<kRowLanes>(sum); }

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

  __device__ void add(const Chunk (&w)[2], int i, int j, uint32_t x0, uint32_t x1) {
#pragma unroll
    for (int row = 0; row < 2; ++row) mma_m8n8k4(sums[row], w[row].pairs[i], w[row].pairs[j], x0, x1);
  }
  __device__ static bool supplies_one_row() { return true; }
  __device__ float2 own() const {
    return lane_index() & 2 ? float2{sums[0][2], sums[1][2]} : float2{sums[0][0], sums[1][0]};
  }
  __device__ static float over_slabs(float sum) {
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    return sum + __shfl_xor_sync(kAllLanes, sum, 8);
  }

  template <class Visitor>
  __device__ void for_each(int count, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (Quadpair::sum_column(0, i) >= count) continue;
      const float2 totals{over_slabs(sums[0][i]), over_slabs(sums[1][i])};
      const int column = Quadpair::sum_column(lane_index(), i);
      if (slab() == 0 && column < count) visit(column, Quadpair::sum_row(lane_index(), i), totals);
    }
  }
};

using TileSums = std::conditional_t<kVoltaCode, VoltaSums, TuringSums>;

// Multiplies the first or the second half of a chunk of each of a lane's two rows.
__device__ __forceinline__ void add_eight(TileSums& sums, const Chunk (&weights)[2], int half, uint4 inputs) {
  sums.add(weights, 4 * half, 4 * half + 1, inputs.x, inputs.y);
  sums.add(weights, 4 * half + 2, 4 * half + 3, inputs.z, inputs.w);
}

// The first of a lane's two rows, in a tile whose four row groups are `spacing` rows apart. Lanes past `end_row` repeat
// the last rows before it, which costs no further bytes.
__device__ inline int row_of_lane(int first_row, int end_row, int spacing = kRowGroupSize) {
  return min(first_row + TileSums::pair() / 2 * spacing + TileSums::pair() % 2 * 2, (end_row - 1) & ~1);
}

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
