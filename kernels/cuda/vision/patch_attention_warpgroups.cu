// The vision tower's attention on wgmma. Four warpgroups share an SM, so that some multiply while others take the
// softmax.

#include "kernels/cuda/common/wgmma.cuh"
#include "kernels/cuda/vision/attending.cuh"

namespace volley::cuda {
namespace {

constexpr int kKeys = 64;
constexpr int kKeySquares = kKeys / kSquare;
constexpr int kDimSquares = kUsualDim / kSquare;
constexpr int kRowChunks = kUsualDim / kChunk;
constexpr int kStages = 2;
constexpr int kTeamWarps = kKeys / 8;  // they copy one tile
constexpr int kTeams = 2;              // all warps read every tile, so more of them take fewer bytes from L2
constexpr int kThreads = kTeams * kTeamWarps * kWarp;
constexpr int kTiles = kStages * kTeams;

// Keys or values in wgmma's core matrices of 8 patches by 8 columns, which it reads along either side.
struct CoreTile {
  uint4 chunks[kKeys / 8][kRowChunks][8];

  // The strides are in chunks: from one core matrix to the next along the sum, and across it.
  __device__ static uint64_t descriptor(const uint4* first, uint64_t along, uint64_t across) {
    return across << 32 | along << 16 | shared_address(first) % (1 << 18) / 16;
  }
  __device__ uint64_t as_keys(int dim_square) const { return descriptor(chunks[0][2 * dim_square], 8, 8 * kRowChunks); }
  __device__ uint64_t as_values(int key_square) const {
    return descriptor(chunks[2 * key_square][0], 8 * kRowChunks, 8);
  }
};

struct KeysAndValues {
  CoreTile tiles[2];

  // Past the last patch it repeats that one, which gets no weight. Columns past the head's width stay as they are.
  __device__ void start_copies(const PatchHeads& heads, int first) {
    const int key = warp_index() % kTeamWarps * 8 + lane_index() % 8;
    const int64_t offset = heads.offset(blockIdx.y, min(first + key, heads.grid.patches() - 1));
#pragma unroll
    for (int round = 0; round < ceil_div(kRowChunks, 4); ++round) {
      const int chunk = 4 * round + lane_index() / 8;
      if (chunk * kChunk >= heads.dim) break;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        start_copy(reinterpret_cast<const uint4*>((side == 0 ? heads.keys : heads.values) + offset) + chunk,
                   shared_address(&tiles[side].chunks[key / 8][chunk][key % 8]));
      }
    }
  }
};

__device__ LeftSquare load_queries(const PatchAttention& op, int square) {
  const PatchHeads& heads = op.source;
  LeftSquare queries;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = min(first_query() + SquareSums::row(2 * i), op.out.rows - 1);
    const int column = square * kSquare + SquareSums::column(2 * i);
    const Half* pair = heads.queries + heads.offset(blockIdx.y, op.first_patch + row) + column;
    queries.pairs[i] = column < heads.dim ? *reinterpret_cast<const uint32_t*>(pair) : 0;
  }
  return queries;
}

__global__ void __launch_bounds__(kThreads, 1) attend_in_warpgroups(const __grid_constant__ PatchAttention op) {
  if (!kWarpgroupCode) return __trap();
  extern __shared__ __align__(128) uint4 core_memory[];
  auto* stages = reinterpret_cast<KeysAndValues*>(core_memory);
  for (size_t i = threadIdx.x; i < kTiles * sizeof(KeysAndValues) / sizeof(uint4); i += kThreads) core_memory[i] = {};
  __syncthreads();
  enter_kernel();
  const int patches = op.source.grid.patches();
  const auto copy_stage = [&](int first_tile) {
    const int tile = first_tile + warp_index() / kTeamWarps;
    stages[tile % kTiles].start_copies(op.source, tile * kKeys);
  };
  copy_stage(0);
  Attending<kDimSquares> own(op.source.dim);
#pragma unroll
  for (int k = 0; k < kDimSquares; ++k) own.queries[k] = load_queries(op, k);

#pragma unroll 1
  for (int tile = 0; tile * kKeys < patches; ++tile) {
    if (tile % kTeams == 0) {
      await_own_copies();
      // The fence would wait for the next copies too, if they had started.
      fence_before_copies();
      __syncthreads();
      copy_stage(tile + kTeams);
    }
    const auto& [keys, values] = stages[tile % kTiles].tiles;

    SquareSums scores[kKeySquares];
    pin_all(scores);
    begin_wgmma();
#pragma unroll
    for (int k = 0; k < kDimSquares; ++k)
      start_wgmma</*kTransposed=*/false, kKeySquares>(scores, own.queries[k], keys.as_keys(k));
    await_wgmma();
    pin_all(scores);
    own.weigh(scores, patches - tile * kKeys);

    LeftSquare weights[kKeySquares];
    round_and_pin(scores, weights);
    pin_all(own.sums);
    begin_wgmma();
#pragma unroll
    for (int t = 0; t < kKeySquares; ++t)
      start_wgmma</*kTransposed=*/true, kDimSquares>(own.sums, weights[t], values.as_values(t));
    await_wgmma();
    pin_all(own.sums);
  }
  await_own_copies();
  own.store(op);
}

}  // namespace

void attend_patches_in_warpgroups(const Queue& queue, const PatchAttention& op) {
  launch<attend_in_warpgroups>(queue, "vision_attention",
                               {attention_grid(op, kThreads), kThreads, kTiles * sizeof(KeysAndValues)}, op);
}

}  // namespace volley::cuda
