// The vision tower's attention, as in FlashAttention-2. A warp keeps 16 or 32 queries of one head and their sums in
// registers, while its block passes the keys and values through shared memory, a tile at a time.

#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/squares.cuh"

namespace volley::cuda {
namespace {

constexpr int kQueries = 128;
constexpr int kKeys = kQueries / 2;
constexpr int kChunk = 8;      // halves in a 16-byte load
constexpr int kUsualDim = 80;  // the published heads of 72, in whole squares

// A thread's share of a tile of kQueries rows: first the block's queries, and then kKeys keys above their values.
// Rows past the end and columns past the head's width are zeros.
template <int kDim, int kThreads>
struct Staged {
  static constexpr int kPitch = kDim + kSkew;
  static constexpr int kRowChunks = kDim / kChunk;
  static constexpr int kLoads = kQueries * kRowChunks / kThreads;
  uint4 chunks[kLoads];

  __device__ static int row(int j) { return (threadIdx.x + j * kThreads) / kRowChunks; }
  __device__ static int column(int j) { return (threadIdx.x + j * kThreads) % kRowChunks * kChunk; }

  __device__ void load(int j, const PatchHeads& heads, const Half* all, int patch, int end) {
    const bool exists = patch < end && column(j) < heads.dim;
    chunks[j] = exists ? *reinterpret_cast<const uint4*>(all + heads.offset(blockIdx.y, patch) + column(j)) : uint4{};
  }

  __device__ void fetch_queries(const PatchHeads& heads, int first, int end) {
#pragma unroll
    for (int j = 0; j < kLoads; ++j) load(j, heads, heads.queries, first + row(j), end);
  }

  __device__ void fetch_keys(const PatchHeads& heads, int first) {
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      load(j, heads, row(j) < kKeys ? heads.keys : heads.values, first + row(j) % kKeys, heads.grid.patches());
    }
  }

  // Waits until the block has finished with the tile before, and until it can read this one.
  __device__ void store(Half* tile) const {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kLoads; ++j) *reinterpret_cast<uint4*>(tile + row(j) * kPitch + column(j)) = chunks[j];
    __syncthreads();
  }
};

// The online softmax of a square of queries, in base 2, and their sums of values. The totals cover only the lane's own
// columns.
template <int kDimSquares>
struct Attending {
  LeftSquare queries[kDimSquares];
  SquareSums sums[kDimSquares];
  float highest[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};

  // Turns scores into weights. They are relative to an earlier maximum while none is far above it, which saves
  // rescaling the sums for nearly every tile.
  template <int kCount>
  __device__ __forceinline__ void weigh(SquareSums (&scores)[kCount], float scale) {
    constexpr float kMostExcess = 8;
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount * SquareSums::kValues; ++i) {
      top[SquareSums::side(i)] =
          fmaxf(top[SquareSums::side(i)], scores[i / SquareSums::kValues].values[i % SquareSums::kValues]);
    }
    if (__any_sync(kAllLanes, fmaxf(top[0] * scale - highest[0], top[1] * scale - highest[1]) > kMostExcess)) {
      float rescale[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float raised = fmaxf(highest[side], SquareSums::row_max(top[side]) * scale);
        rescale[side] = power_of_two(highest[side] - raised);
        highest[side] = raised;
        totals[side] *= rescale[side];
      }
#pragma unroll
      for (SquareSums& square : sums) {
#pragma unroll
        for (int i = 0; i < SquareSums::kValues; ++i) square.values[i] *= rescale[SquareSums::side(i)];
      }
    }
#pragma unroll
    for (SquareSums& square : scores) {
#pragma unroll
      for (int i = 0; i < SquareSums::kValues; ++i) {
        square.values[i] = power_of_two(fmaf(square.values[i], scale, -highest[SquareSums::side(i)]));
        totals[SquareSums::side(i)] += square.values[i];
      }
    }
  }
};

// For heads of up to kDim values. A warp takes kSquares of queries, and kKeySquares of keys at a time. Grid: (queries,
// head).
template <int kDim, int kSquares, int kKeySquares, int kBlocks>
__global__ void __launch_bounds__(kQueries / kSquare / kSquares * kWarp, kVoltaCode ? 1 : kBlocks)
    attend_to_patches(const PatchAttention op) {
  using Tile = Staged<kDim, kQueries / kSquare / kSquares * kWarp>;
  constexpr int kPitch = Tile::kPitch;
  constexpr int kDimSquares = kDim / kSquare;
  constexpr bool kFetchesAhead = kDim <= kUsualDim && kBlocks == 1;  // wider heads leave no registers for the next tile
  __shared__ uint4 tile_memory[kQueries * kPitch / kChunk];
  Half* tile = reinterpret_cast<Half*>(tile_memory);
  enter_kernel();
  const PatchHeads& heads = op.source;
  const int patches = heads.grid.patches();
  const float scale = std::numbers::log2e_v<float> * rsqrtf(heads.dim);
  const auto first_row = [](int square) { return (warp_index() * kSquares + square) * kSquare; };

  Tile staged;
  staged.fetch_queries(heads, op.first_patch + blockIdx.x * kQueries, op.first_patch + op.out.rows);
  staged.store(tile);
  Attending<kDimSquares> own[kSquares];
#pragma unroll
  for (int i = 0; i < kSquares * kDimSquares; ++i) {
    const int k = i % kDimSquares;
    own[i / kDimSquares].queries[k] =
        LeftSquare::load(tile + first_row(i / kDimSquares) * kPitch + k * kSquare, kPitch);
  }

  if (kFetchesAhead) staged.fetch_keys(heads, 0);
#pragma unroll 1
  for (int first = 0; first < patches; first += kKeySquares * kSquare) {
    if (first % kKeys == 0) {
      if (!kFetchesAhead) staged.fetch_keys(heads, first);
      staged.store(tile);
      if (kFetchesAhead) staged.fetch_keys(heads, first + kKeys);
    }
    const Half* keys = tile + first % kKeys * kPitch;
    SquareSums scores[kSquares][kKeySquares];
#pragma unroll
    for (int i = 0; i < kKeySquares * kDimSquares; ++i) {
      const int t = i % kKeySquares;
      const int k = i / kKeySquares;
      const RightSquare<Stored::kColumnByK> right(keys + (t * kPitch + k) * kSquare, kPitch);
#pragma unroll
      for (int q = 0; q < kSquares; ++q) scores[q][t].add(own[q].queries[k], right);
    }
    if (first + kKeySquares * kSquare > patches) {
#pragma unroll
      for (int i = 0; i < kSquares * kKeySquares * SquareSums::kValues; ++i) {
        const int t = i / SquareSums::kValues % kKeySquares;
        if (first + t * kSquare + SquareSums::column(i % SquareSums::kValues) >= patches)
          scores[i / SquareSums::kValues / kKeySquares][t].values[i % SquareSums::kValues] = -INFINITY;
      }
    }
#pragma unroll
    for (int q = 0; q < kSquares; ++q) own[q].weigh(scores[q], scale);

#pragma unroll
    for (int t = 0; t < kKeySquares; ++t) {
      LeftSquare weights[kSquares];
#pragma unroll
      for (int q = 0; q < kSquares; ++q) weights[q] = scores[q][t].template rounded</*kInRange=*/true>();
#pragma unroll
      for (int k = 0; k < kDimSquares; ++k) {
        const RightSquare<Stored::kKByColumn> right(keys + kKeys * kPitch + (t * kPitch + k) * kSquare, kPitch);
#pragma unroll
        for (int q = 0; q < kSquares; ++q) own[q].sums[k].add(weights[q], right);
      }
    }
  }

#pragma unroll
  for (int q = 0; q < kSquares; ++q) {
#pragma unroll
    for (float& total : own[q].totals) total = SquareSums::row_sum(total);
#pragma unroll
    for (int j = 0; j < kDimSquares * SquareSums::kValues; ++j) {
      const int k = j / SquareSums::kValues;
      const int i = j % SquareSums::kValues;
      const int row = blockIdx.x * kQueries + first_row(q) + SquareSums::row(i);
      const int column = k * kSquare + SquareSums::column(i);
      if (row >= op.out.rows || column >= heads.dim) continue;
      op.out[row][blockIdx.y * heads.dim + column] =
          __fdividef(own[q].sums[k].values[i], own[q].totals[SquareSums::side(i)]);
    }
  }
}

template <int kDim, int kSquares, int kKeySquares, int kBlocks>
void launch_attention(const Queue& queue, const PatchAttention& op) {
  const LaunchShape shape{dim3(ceil_div(op.out.rows, kQueries), op.source.heads),
                          kQueries / kSquare / kSquares * kWarp};
  launch<attend_to_patches<kDim, kSquares, kKeySquares, kBlocks>>(queue, "vision_attention", shape, op);
}

}  // namespace

void attend_patches(const Queue& queue, const PatchAttention& op) {
  if (op.source.dim > kUsualDim) return launch_attention<PatchHeads::kMaxDim, 1, 4, 1>(queue, op);
  launch_attention<kUsualDim, 1, 4, 1>(queue, op);
}

}  // namespace volley::cuda
