// The expert GEMV: one warp multiplies one row of activations by a tile of 32 outputs, on tensor cores. The MoE kernels
// for a few rows use it (moe/experts_ungrouped.cu), and small_m.cuh extends it to eight rows.
// In each step a lane decodes one of four slabs of inputs for one of eight weight fragments. The weights are the A
// operand, and the activations are repeated across the columns of B.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/gemm/weight_fragments.cuh"

namespace volley::cuda {

// On Volta each quadpair takes one slab. Two outputs share an accumulator, to save registers: one is multiplied by the
// activations in the even columns of B and by zeros in the odd ones, and the other the reverse.
struct VoltaExpertGemv {
  float sums[kFragmentOutputs / 2][8] = {};

  __device__ static int fragment() { return Quadpair::position(lane_index()); }
  __device__ static int slab() { return Quadpair::index(lane_index()); }

  __device__ void add(const FragmentChunk& weights, int pair, uint2 x) {
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) {
      const uint2 b = fragment() % 2 == i / 2 ? x : uint2{};
      mma_m8n8k4(sums[i % 2], weights.outputs[i].pairs[pair], weights.outputs[i].pairs[pair + 1], b.x, b.y);
    }
  }
  __device__ float total(int i) const {
    float sum = lane_index() & 2 ? sums[i % 2][2 + i / 2] : sums[i % 2][i / 2];
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    return sum + __shfl_xor_sync(kAllLanes, sum, 8);
  }
};

// From Turing on, the MMA itself sums over the four slabs.
struct TuringExpertGemv {
  float sums[kFragmentOutputs / 2][4] = {};

  __device__ static int fragment() { return lane_index() / kLanesPerFragment; }
  __device__ static int slab() { return lane_index() % kLanesPerFragment; }

  __device__ void add(const FragmentChunk& weights, int pair, uint2 x) {
#pragma unroll
    for (int i = 0; i < kFragmentOutputs / 2; ++i) {
      const Chunk& even = weights.outputs[2 * i];
      const Chunk& odd = weights.outputs[2 * i + 1];
      mma_m16n8k16(sums[i], even.pairs[pair], odd.pairs[pair], even.pairs[pair + 1], odd.pairs[pair + 1], x.x, x.y);
    }
  }
  __device__ float total(int i) const { return sums[i / 2][i % 2 * 2]; }
};

using ExpertGemv = std::conditional_t<kVoltaCode, VoltaExpertGemv, TuringExpertGemv>;

constexpr int expert_gemv_steps(int inputs, int chunks_per_slab) {
  return ceil_div(inputs, kLanesPerFragment * chunks_per_slab * kChunkWeights);
}

// A warp's own shared memory, for a stretch of its activations as FP16.
struct alignas(16) GemvWindow {
  static constexpr int kMostLoads = 5;
  template <class Row>
  static constexpr int kLoadsOf = std::min<int>(kMostLoads, 5 * sizeof(float4) / sizeof(typename Row::Raw));
  template <class Row>
  static constexpr int kInputsOf = 4 * kWarp * kLoadsOf<Row>;

  uint2 fours[kMostLoads * kWarp];

  // Stages the row from input `first` on. What lies past input `end` becomes zero or is never read.
  template <class Row>
  __device__ __forceinline__ void fill(const Row& x, int first, int end) {
    constexpr int kLoads = kLoadsOf<Row>;
    const int own = first + 4 * lane_index();
    __syncwarp();
    if (x.whole()) {
      typename Row::Raw raw[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (own + 4 * kWarp * i < min(end, x.size)) raw[i] = x.fetch_whole(own + 4 * kWarp * i);
      }
      __syncwarp();  // keeps the loads in flight together
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + 4 * kWarp * i < end) fours[i * kWarp + lane_index()] = Row::pack(raw[i]);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kLoads; ++i) fours[i * kWarp + lane_index()] = Row::pack(x.fetch(own + 4 * kWarp * i));
    }
    __syncwarp();
  }
};

// Split-K: the consecutive steps that one of a tile's warps takes.
struct GemvPart {
  int index;
  int steps;  // of each part
};

// Stores in `sums` the tile's 32 outputs, summed over one part of the inputs. `weights` starts at output
// kFragmentOutputs * ExpertGemv::fragment() of the tile. await_x() is called once the first weight loads are in flight.
template <class Fragment, class Row, class Await>
__device__ __forceinline__ void expert_gemv(const Fragment& weights, const Row& x, GemvPart part, GemvWindow& window,
                                            float* sums, Await await_x) {
  constexpr int kSlab = Fragment::kChunks * kChunkWeights;
  constexpr int kStepInputs = kLanesPerFragment * kSlab;
  // Weights that take few registers are fetched a step ahead.
  constexpr bool kAhead = sizeof(typename Fragment::Raw) <= 20 * sizeof(uint32_t);
  const uint32_t last_slab = static_cast<uint32_t>(x.size - 1) / kSlab;
  // Past the last input the last weights are read again, and multiplied by zeros.
  const auto fetch = [&](uint32_t step) {
    return weights.fetch(min(step * kLanesPerFragment + ExpertGemv::slab(), last_slab) * Fragment::kChunks);
  };

  ExpertGemv accumulator;
  int step = part.index * part.steps;
  const int end = min(step + part.steps, static_cast<int>(last_slab / kLanesPerFragment) + 1);
  typename Fragment::Raw next = fetch(step);
  await_x();
#pragma unroll 1
  while (step < end) {
    window.fill(x, step * kStepInputs, end * kStepInputs);
    const uint4* inputs = reinterpret_cast<const uint4*>(window.fours) + ExpertGemv::slab() * (kSlab / 8);
    const int stop = min(end, step + GemvWindow::kInputsOf<Row> / kStepInputs);
#pragma unroll 1
    do {
      const typename Fragment::Raw raw = next;
      ++step;
      if (kAhead && step < end) next = fetch(step);
#pragma unroll
      for (int chunk = 0; chunk < Fragment::kChunks; ++chunk) {
        const FragmentChunk decoded = weights.decode(raw, chunk);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 eight = inputs[2 * chunk + half];
          accumulator.add(decoded, 4 * half, {eight.x, eight.y});
          accumulator.add(decoded, 4 * half + 2, {eight.z, eight.w});
        }
      }
      if (!kAhead && step < end) next = fetch(step);
      inputs += kStepInputs / 8;
    } while (step < stop);
  }
  const float4 totals{accumulator.total(0), accumulator.total(1), accumulator.total(2), accumulator.total(3)};
  if (ExpertGemv::slab() == 0) reinterpret_cast<float4*>(sums)[ExpertGemv::fragment()] = totals;
}

}  // namespace volley::cuda
