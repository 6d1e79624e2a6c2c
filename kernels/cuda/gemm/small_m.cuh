// The warp loop of the small-M GEMMs (linear_small_m.cu, moe/experts_small_m.cu): M tiles of up to eight input rows
// times 32 outputs. It is the GEMV of expert_gemv.cuh with a different row in each column of B. A lane supplies row
// ExpertGemv::fragment(), straight from global memory.
#pragma once

#include <array>
#include <type_traits>

#include "base/half.h"
#include "kernels/cuda/gemm/expert_gemv.cuh"

namespace volley::cuda {

inline constexpr int kMTileRows = 8;

template <class Fragment>
inline constexpr bool kHasShortCodes = false;
template <const Packing& kPacking>
inline constexpr bool kHasShortCodes<KnownFragment<kPacking>> = kPacking.code_bytes() < 16;

struct VoltaSmallM {
  float sums[kFragmentOutputs][8] = {};

  __device__ void add(const FragmentChunk& weights, int pair, uint32_t x0, uint32_t x1) {
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) {
      mma_m8n8k4(sums[i], weights.outputs[i].pairs[pair], weights.outputs[i].pairs[pair + 1], x0, x1);
    }
  }
  template <class Visitor>
  __device__ void for_each(Visitor visit) const {
    const auto total = [](float sum) {
      sum += __shfl_xor_sync(kAllLanes, sum, 4);
      return sum + __shfl_xor_sync(kAllLanes, sum, 8);
    };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 totals{total(sums[0][i]), total(sums[1][i]), total(sums[2][i]), total(sums[3][i])};
      if (VoltaExpertGemv::slab() == 0)
        visit(Quadpair::sum_column(lane_index(), i), Quadpair::sum_row(lane_index(), i), totals);
    }
  }
};

struct TuringSmallM : TuringExpertGemv {
  __device__ void add(const FragmentChunk& weights, int pair, uint32_t x0, uint32_t x1) {
    TuringExpertGemv::add(weights, pair, {x0, x1});
  }
  template <class Visitor>
  __device__ void for_each(Visitor visit) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      visit(2 * slab() + i, fragment(), float4{sums[0][i], sums[0][i + 2], sums[1][i], sums[1][i + 2]});
  }
};

// The accumulators of one M tile. for_each(visit) calls visit(row, fragment, its four sums) once for each row and
// weight fragment, in whichever lane holds them.
using SmallM = std::conditional_t<kVoltaCode, VoltaSmallM, TuringSmallM>;

// Multiplies over steps `part`, `part + parts` and so on (split-K). `weights` starts at output kFragmentOutputs *
// ExpertGemv::fragment() of the 32. await_x() is called once the first weight loads are in flight. It gives an array
// with the lane's row of each M tile, 16-byte aligned and padded with zeros to whole chunks, or null. emit(row,
// fragment, sums) is called once for each row and fragment.
template <class Fragment, class AwaitX, class Emit>
__device__ __forceinline__ void multiply_small_m(const Fragment& weights, AwaitX await_x, int inputs, int part,
                                                 int parts, Emit emit) {
  constexpr int kMTiles = std::tuple_size_v<decltype(await_x())>;
  // Short codes are fetched two steps at a time, so that as many bytes are in flight as with long ones.
  constexpr int kSteps = kHasShortCodes<Fragment> ? 2 : 1;
  constexpr int kChunks = Fragment::kChunks;
  const int slabs = ceil_div(inputs, kChunks * kChunkWeights);
  const int chunks = ceil_div(inputs, kChunkWeights);
  typename Fragment::Raw raw[kSteps];
  // Past the last input the last weights are read again, and multiplied by zeros.
  const auto fetch = [&](int first_slab) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      raw[step] = weights.fetch(min(first_slab + step * kLanesPerFragment + ExpertGemv::slab(), slabs - 1) * kChunks);
    }
  };

  SmallM m_tiles[kMTiles];
  int first_slab = part * kSteps * kLanesPerFragment;
  fetch(first_slab);
  const auto x = await_x();
#pragma unroll 1
  while (true) {
    uint4 operands[kSteps * kChunks][kMTiles][2];
#pragma unroll
    for (int i = 0; i < kSteps * kChunks; ++i) {
      const int at = (first_slab + i / kChunks * kLanesPerFragment + ExpertGemv::slab()) * kChunks + i % kChunks;
#pragma unroll
      for (int j = 0; j < 2 * kMTiles; ++j) {
        const auto* row = reinterpret_cast<const uint4*>(x[j / 2]);
        operands[i][j / 2][j % 2] = row != nullptr && at < chunks ? row[2 * at + j % 2] : uint4{};
      }
    }
#pragma unroll
    for (int i = 0; i < kSteps * kChunks; ++i) {
      const FragmentChunk decoded = weights.decode(raw[i / kChunks], i % kChunks);
#pragma unroll
      for (int j = 0; j < 2 * kMTiles; ++j) {
        const uint4 eight = operands[i][j % kMTiles][j / kMTiles];
        m_tiles[j % kMTiles].add(decoded, 4 * (j / kMTiles), eight.x, eight.y);
        m_tiles[j % kMTiles].add(decoded, 4 * (j / kMTiles) + 2, eight.z, eight.w);
      }
    }
    first_slab += parts * kSteps * kLanesPerFragment;
    if (first_slab >= slabs) break;
    fetch(first_slab);
  }
#pragma unroll
  for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
    m_tiles[m_tile].for_each(
        [&](int row, int fragment, float4 sums) { emit(m_tile * kMTileRows + row, fragment, sums); });
  }
}

}  // namespace volley::cuda
