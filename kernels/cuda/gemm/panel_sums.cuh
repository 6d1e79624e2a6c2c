// The accumulators of one warpgroup in Hopper's wgmma GEMM (warpgroup_tile.cuh): 128 outputs for up to 128 rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/rows.h"
#include "kernels/cuda/common/wgmma.cuh"
#include "kernels/cuda/gemm/weight_fragments.cuh"

namespace volley::cuda {

// Where a thread stores its four outputs in each row. A 32-bit stride makes the address one instruction.
template <class T>
class TileRows {
 public:
  __device__ TileRows(Rows<T> rows, int first_row, int64_t col)
      : first_(rows[first_row] + col), stride_(static_cast<uint32_t>(rows.stride * sizeof(T))) {}
  __device__ T* operator[](uint32_t row) const {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(first_) + uint64_t{row} * stride_);
  }

 private:
  T* first_;
  uint32_t stride_;
};

// A lane holds the four outputs of its weight fragment, for two of every eight rows.
class PanelSums {
 public:
  static constexpr int kRowStep = 16;  // a wgmma's time grows with its rows, in steps of this

  static constexpr int kOwnRows = SwizzledRows::kRows / kLanesPerFragment;

  // This lane's rows, in rising order, and their sums.
  __device__ static int own_row(int index) { return index / 2 * 8 + lane_index() % kLanesPerFragment * 2 + index % 2; }
  __device__ __forceinline__ float4 at(int index) const {
    const int m_tile = index / 2;
    const int i = index % 2;
    return {sums_[0][m_tile][i], sums_[0][m_tile][i + 2], sums_[1][m_tile][i], sums_[1][m_tile][i + 2]};
  }

  // `x` is one step of interleaved Operands.
  __device__ __forceinline__ void add(FragmentChunk weights, const SwizzledRows& x, int rows) {
    for (Chunk& output : weights.outputs) {
      for (uint32_t& pair : output.pairs) pin(pair);
    }
    add_some<kRowStep, SwizzledRows::kRows>(weights, x.descriptor(), rows);
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each(int rows, Visitor visit) const {
#pragma unroll
    for (int index = 0; index < kOwnRows; ++index) {
      if (index * kLanesPerFragment % kRowStep == 0 && index * kLanesPerFragment >= rows) break;
      if (const int row = own_row(index); row < rows) visit(row, at(index));
    }
  }

 private:
  static constexpr int kMTiles = SwizzledRows::kRows / 8;

  // Uses the narrowest wgmma, from kFewest to kMost rows, that covers `rows`.
  template <int kFewest, int kMost>
  __device__ __forceinline__ void add_some(const FragmentChunk& weights, uint64_t x, int rows) {
    constexpr int kMiddle = (kFewest + kMost - kRowStep) / 2;
    if constexpr (kFewest == kMost) {
      add_rows<kMost>(weights, x);
    } else if (rows <= kMiddle) {
      add_some<kFewest, kMiddle>(weights, x, rows);
    } else {
      add_some<kMiddle + kRowStep, kMost>(weights, x, rows);
    }
  }

  template <int kRows>
  __device__ __forceinline__ void add_rows(const FragmentChunk& weights, uint64_t x) {
    pin_all();
    begin_wgmma();
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; pair += 2) {
#pragma unroll
      for (int i = 0; i < kFragmentOutputs / 2; ++i) {
        const auto& even = weights.outputs[2 * i].pairs;
        const auto& odd = weights.outputs[2 * i + 1].pairs;
        start_wgmma<kRows>(sums_[i], even[pair], odd[pair], even[pair + 1], odd[pair + 1], x + pair);
      }
    }
    await_wgmma();
    pin_all();
  }

  __device__ __forceinline__ void pin_all() {
#pragma unroll
    for (int i = 0; i < 8 * kMTiles; ++i) pin(sums_[i / 4 / kMTiles][i / 4 % kMTiles][i % 4]);
  }

  float sums_[kFragmentOutputs / 2][kMTiles][4] = {};
};

}  // namespace volley::cuda
