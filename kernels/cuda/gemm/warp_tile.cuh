// One warp's part of the tiled GEMM (tile.cuh): the sums of 32 outputs for all rows of its tile. take() gives it the
// weights of a step of 64 inputs, and multiply() the rows of that step in shared memory. for_each(visit) calls
// visit(row, output, sums) with each weight fragment's four sums for each row, which `visit` may change.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/common/operands.h"
#include "kernels/cuda/gemm/weight_fragments.cuh"

namespace volley::cuda {

// Shared memory is counted in octets of eight FP16 values. One of padding keeps rows on different banks.
inline constexpr int kStepOctets = kStepInputs / 8;
static_assert(kStepInputs == kLanesPerFragment * kChunkWeights);
inline constexpr int kOctetPitch = kStepOctets + 1;

template <class Visitor>
__device__ __forceinline__ void visit_sums(Visitor& visit, int row, int output, float& x, float& y, float& z,
                                           float& w) {
  float4 sums{x, y, z, w};
  visit(row, output, sums);
  x = sums.x, y = sums.y, z = sums.z, w = sums.w;
}

// On Volta the quadpairs take different rows and all need the same weights, so the weights too pass through shared
// memory.
template <int kRows>
class VoltaWarpTile {
 public:
  __device__ explicit VoltaWarpTile(uint4* spare) : weights_(spare + warp_index() * kWarpOutputs * kOctetPitch) {}

  // Output i of fragment f goes to row 8i + f of shared memory.
  __device__ void take(const FragmentChunk& weights) {
    uint4* own = weights_ + lane_index() / kLanesPerFragment * kOctetPitch + lane_index() % kLanesPerFragment * 2;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) {
      const auto& pairs = weights.outputs[i].pairs;
      own[8 * i * kOctetPitch] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      own[8 * i * kOctetPitch + 1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
    __syncwarp();
  }

  template <bool kSkipsRows>
  __device__ __forceinline__ void multiply(const uint4* x, int rows) {
#pragma unroll 1
    for (int octet = 0; octet < kStepOctets; ++octet) {
      uint4 a[kFragmentOutputs];
#pragma unroll
      for (int i = 0; i < kFragmentOutputs; ++i)
        a[i] = weights_[(8 * i + Quadpair::position(lane_index())) * kOctetPitch + octet];
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        if (kSkipsRows && m_tile * kWarp >= rows) break;
        const uint4 b = x[(m_tile * kWarp + lane_index()) * kOctetPitch + octet];
#pragma unroll
        for (int i = 0; i < kFragmentOutputs; ++i) mma_m8n8k4(sums_[m_tile][i], a[i].x, a[i].y, b.x, b.y);
#pragma unroll
        for (int i = 0; i < kFragmentOutputs; ++i) mma_m8n8k4(sums_[m_tile][i], a[i].z, a[i].w, b.z, b.w);
      }
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) {
    const int lane = lane_index();
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      auto& sums = sums_[m_tile];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // A row's number in its M tile is that of the lane which supplied it.
        const int column = Quadpair::sum_column(lane, i);
        visit_sums(visit, m_tile * kWarp + column % 4 + 4 * Quadpair::index(lane) + 16 * (column / 4),
                   kFragmentOutputs * Quadpair::sum_row(lane, i), sums[0][i], sums[1][i], sums[2][i], sums[3][i]);
      }
    }
  }

 private:
  static constexpr int kMTiles = kRows / kWarp;

  uint4* weights_;
  float sums_[kMTiles][kFragmentOutputs][8] = {};
};

// An MMA may take its inputs in any order, so a lane reads those of its own chunk and needs no ldmatrix.
template <int kRows>
class TuringWarpTile {
 public:
  __device__ explicit TuringWarpTile(uint4* /*spare*/) {}

  __device__ void take(const FragmentChunk& weights) { weights_ = weights; }

  template <bool kSkipsRows>
  __device__ __forceinline__ void multiply(const uint4* x, int rows) {
    const uint4* own = x + lane_index() / kLanesPerFragment * kOctetPitch + lane_index() % kLanesPerFragment * 2;
    constexpr int kTogether = kSkipsRows ? 2 : 4;
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; m_tile += kTogether) {
      if (kSkipsRows && m_tile * 8 >= rows) break;
      multiply_m_tiles<kTogether>(own, m_tile);
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) {
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      auto& sums = sums_[m_tile];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        visit_sums(visit, m_tile * 8 + lane_index() % kLanesPerFragment * 2 + i,
                   lane_index() / kLanesPerFragment * kFragmentOutputs, sums[0][i], sums[0][i + 2], sums[1][i],
                   sums[1][i + 2]);
      }
    }
  }

 private:
  static constexpr int kMTiles = kRows / 8;

  template <int kTogether>
  __device__ __forceinline__ void multiply_m_tiles(const uint4* own, int m_tile) {
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      uint4 x[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) x[i] = own[(m_tile + i) * 8 * kOctetPitch + octet];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) add(m_tile + i, 4 * octet, x[i].x, x[i].y);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) add(m_tile + i, 4 * octet + 2, x[i].z, x[i].w);
    }
  }

  __device__ __forceinline__ void add(int m_tile, int pair, uint32_t b0, uint32_t b1) {
#pragma unroll
    for (int i = 0; i < kFragmentOutputs / 2; ++i) {
      const auto& even = weights_.outputs[2 * i].pairs;
      const auto& odd = weights_.outputs[2 * i + 1].pairs;
      mma_m16n8k16(sums_[m_tile][i], even[pair], odd[pair], even[pair + 1], odd[pair + 1], b0, b1);
    }
  }

  FragmentChunk weights_;
  float sums_[kMTiles][kFragmentOutputs / 2][4] = {};
};

template <int kRows>
using WarpTile = std::conditional_t<kVoltaCode, VoltaWarpTile<kRows>, TuringWarpTile<kRows>>;

}  // namespace volley::cuda
