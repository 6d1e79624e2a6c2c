#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/quads.cuh"

// One warp multiplies one row of activations by a strip of 32 outputs, on tensor cores and without shared memory.
// In each step a lane decodes one of four slabs of inputs for one of eight quads. The weights are the A operand, and
// the activations are repeated across the columns of B.
namespace volley::cuda {

// Each quadpair takes one slab. Two outputs share their sums: one meets the activations in the even columns of B and
// zeros in the odd ones, the other the reverse.
struct VoltaStrip {
  float sums[kQuad / 2][8] = {};

  __device__ static int quad() { return Quadpair::position(lane_index()); }
  __device__ static int slab() { return Quadpair::index(lane_index()); }
  // The lane that has the same slab for another quad.
  __device__ static int peer(int quad) { return quad % 4 + 4 * slab() + 16 * (quad / 4); }

  __device__ void add(const QuadChunk& weights, int pair, uint2 x) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const uint2 b = quad() % 2 == i / 2 ? x : uint2{};
      mma_m8n8k4(sums[i % 2], weights.outputs[i].pairs[pair], weights.outputs[i].pairs[pair + 1], b.x, b.y);
    }
  }
  __device__ float total(int i) const {
    float sum = lane_index() & 2 ? sums[i % 2][2 + i / 2] : sums[i % 2][i / 2];
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    return sum + __shfl_xor_sync(kAllLanes, sum, 8);
  }
};

// The instruction itself sums over the four slabs.
struct TuringStrip {
  float sums[kQuad / 2][4] = {};

  __device__ static int quad() { return lane_index() / kLanesPerQuad; }
  __device__ static int slab() { return lane_index() % kLanesPerQuad; }
  __device__ static int peer(int quad) { return kLanesPerQuad * quad + slab(); }

  __device__ void add(const QuadChunk& weights, int pair, uint2 x) {
#pragma unroll
    for (int i = 0; i < kQuad / 2; ++i) {
      const Chunk& even = weights.outputs[2 * i];
      const Chunk& odd = weights.outputs[2 * i + 1];
      mma_m16n8k16(sums[i], even.pairs[pair], odd.pairs[pair], even.pairs[pair + 1], odd.pairs[pair + 1], x.x, x.y);
    }
  }
  __device__ float total(int i) const { return sums[i / 2][i % 2 * 2]; }
};

using Strip = std::conditional_t<kVoltaCode, VoltaStrip, TuringStrip>;

// For a value that all lanes hold already. It tells the compiler that branches on it do not split the warp; otherwise
// it guards every shuffle, and spills the weights that it decodes ahead of the guards.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

constexpr int strip_steps(int inputs, int chunks_per_slab) {
  return ceil_div(inputs, kLanesPerQuad * chunks_per_slab * kChunkWeights);
}

// Stores in `sums` the 32 products over steps `part`, `part + parts` and so on. `weights` starts at output
// kQuad * Strip::quad() of the strip. await_x() is called once the first weights are on their way.
template <class Quad, class Row, class Await>
__device__ __forceinline__ void multiply_strip(const Quad& weights, const Row& x, int inputs, int part, int parts,
                                               float* sums, Await await_x) {
  constexpr int kSlab = Quad::kChunks * kChunkWeights;
  const int slabs = ceil_div(inputs, kSlab);
  // Past the end, zeros meet a repeat of the last weights.
  const auto fetch = [&](int first_slab) {
    return weights.fetch(min(first_slab + Strip::slab(), slabs - 1) * Quad::kChunks);
  };

  Strip strip;
  int first_slab = part * kLanesPerQuad;
  typename Quad::Raw raw = fetch(first_slab);
  await_x();
#pragma unroll 1
  while (true) {
    // The lanes of a slab fetch four of its activations each.
    const typename Row::Raw raw_x = x.fetch((first_slab + Strip::slab()) * kSlab + 4 * Strip::quad() % kSlab);
#pragma unroll
    for (int chunk = 0; chunk < Quad::kChunks; ++chunk) {
      const QuadChunk decoded = weights.decode(raw, chunk);
      const uint2 own = Row::pack(raw_x);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int peer = Strip::peer(4 * chunk + i);
        strip.add(decoded, 2 * i, {__shfl_sync(kAllLanes, own.x, peer), __shfl_sync(kAllLanes, own.y, peer)});
      }
    }
    first_slab += parts * kLanesPerQuad;
    if (first_slab >= slabs) break;
    raw = fetch(first_slab);
  }
  const float4 totals{strip.total(0), strip.total(1), strip.total(2), strip.total(3)};
  if (Strip::slab() == 0) reinterpret_cast<float4*>(sums)[Strip::quad()] = totals;
}

}  // namespace volley::cuda
