// The vision tower's attention, as in FlashAttention-2. A warp keeps 16 queries of one head and their sums in
// registers, while its block passes the keys and values through shared memory, a tile at a time.

#include "kernels/cuda/vision/attending.cuh"

namespace volley::cuda {
namespace {

constexpr int kQueries = 128;
constexpr int kKeys = kQueries / 2;
constexpr int kThreads = kQueries / kSquare * kWarp;

// A thread's share of a tile of kQueries rows: first the block's queries, and then kKeys keys above their values.
// Rows past the end and columns past the head's width are zeros.
template <int kDim>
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

// For heads of up to kDim values. Grid: (queries, head).
template <int kDim>
__global__ void __launch_bounds__(kThreads, 1) attend_to_patches(const PatchAttention op) {
  constexpr int kPitch = Staged<kDim>::kPitch;
  constexpr int kDimSquares = kDim / kSquare;
  constexpr int kKeySquares = kKeys / kSquare;
  constexpr bool kFetchesAhead = kDim <= kUsualDim;  // wider heads leave no registers for the next tile
  __shared__ uint4 tile_memory[kQueries * kPitch / kChunk];
  Half* tile = reinterpret_cast<Half*>(tile_memory);
  enter_kernel();
  const PatchHeads& heads = op.source;
  const int patches = heads.grid.patches();

  Staged<kDim> staged;
  staged.fetch_queries(heads, op.first_patch + blockIdx.x * kQueries, op.first_patch + op.out.rows);
  staged.store(tile);
  Attending<kDimSquares> own(heads.dim);
#pragma unroll
  for (int k = 0; k < kDimSquares; ++k)
    own.queries[k] = LeftSquare::load(tile + (warp_index() * kPitch + k) * kSquare, kPitch);

  if (kFetchesAhead) staged.fetch_keys(heads, 0);
#pragma unroll 1
  for (int first = 0; first < patches; first += kKeys) {
    if (!kFetchesAhead) staged.fetch_keys(heads, first);
    staged.store(tile);
    if (kFetchesAhead) staged.fetch_keys(heads, first + kKeys);
    SquareSums scores[kKeySquares];
#pragma unroll
    for (int i = 0; i < kKeySquares * kDimSquares; ++i) {
      const int t = i % kKeySquares;
      const int k = i / kKeySquares;
      scores[t].add(own.queries[k], RightSquare<Stored::kColumnByK>(tile + (t * kPitch + k) * kSquare, kPitch));
    }
    own.weigh(scores, patches - first);
#pragma unroll
    for (int t = 0; t < kKeySquares; ++t) {
      const LeftSquare weights = scores[t].template rounded</*kInRange=*/true>();
#pragma unroll
      for (int k = 0; k < kDimSquares; ++k) {
        own.sums[k].add(weights,
                        RightSquare<Stored::kKByColumn>(tile + kKeys * kPitch + (t * kPitch + k) * kSquare, kPitch));
      }
    }
  }
  own.store(op);
}

template <int kDim>
void launch_attention(const Queue& queue, const PatchAttention& op) {
  launch<attend_to_patches<kDim>>(queue, "vision_attention", {attention_grid(op, kThreads), kThreads}, op);
}

}  // namespace

void attend_patches(const Queue& queue, const PatchAttention& op) {
  if (op.source.dim > kUsualDim) return launch_attention<PatchHeads::kMaxDim>(queue, op);
  queue.architecture.warpgroups ? attend_patches_in_warpgroups(queue, op) : launch_attention<kUsualDim>(queue, op);
}

}  // namespace volley::cuda
