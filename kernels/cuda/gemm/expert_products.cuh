// The arithmetic of the expert GEMV (expert_gemv.cuh). In each step a lane decodes one of four slabs of inputs for one
// of eight weight fragments. The weights are the A operand of the MMAs.
//
// A product multiplies the rows of a GemvWindow. Its stage() puts one there, add() takes a step of the window and its
// weights, and flush(visit) calls visit(row, four sums) for ExpertGemv::fragment() in one of its lanes, and starts
// again from zero.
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

// A warp's own shared memory, for a stretch of its activations as FP16.
template <int kRowCount = 1>
struct alignas(16) GemvWindow {
  static constexpr int kRows = kRowCount;
  static constexpr int kMostLoads = 5;
  template <class Row>
  static constexpr int kLoadsOf = std::min<int>(kMostLoads, 5 * sizeof(float4) / sizeof(typename Row::Raw));
  template <class Row>
  static constexpr int kInputsOf = 4 * kWarp * kLoadsOf<Row>;

  uint2 fours[kRows][kMostLoads * kWarp + 2];                // the spare ones put the next row in other banks
  float4 of_chunks[kMostLoads * 4 * kWarp / kChunkWeights];  // see LevelProduct

  // Stages a row from input `first` on, with zeros from input `end` on. visit(i, four) sees the lane's part of each
  // load.
  template <class Row, class Visitor>
  __device__ __forceinline__ void fill(int row, const Row& x, int first, int end, Visitor visit) {
    constexpr int kLoads = kLoadsOf<Row>;
    const int own = first + 4 * lane_index();
    const int left = min(end, x.size) - own;
    const auto keep = [&](int i, uint2 four) {
      fours[row][i * kWarp + lane_index()] = four;
      visit(i, four);
    };
    __syncwarp();
    if (x.whole()) {
      typename Row::Raw raw[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (4 * kWarp * i < left) raw[i] = x.fetch_whole(own + 4 * kWarp * i);
      }
      __syncwarp();  // keeps the loads in flight together
#pragma unroll
      for (int i = 0; i < kLoads; ++i) keep(i, Row::pack(raw[i]));
    } else {
#pragma unroll 1
      for (int i = 0; i < kLoads; ++i)
        keep(i, 4 * kWarp * i < left ? Row::pack(x.fetch(own + 4 * kWarp * i)) : uint2{});
    }
    __syncwarp();
  }

  // The calling lane's inputs of a step.
  template <int kChunks>
  __device__ const uint4* slab(int row, int step) const {
    return reinterpret_cast<const uint4*>(fours[row]) + (step * kLanesPerFragment + ExpertGemv::slab()) * 2 * kChunks;
  }
};

// Multiplies FP16 weights by one row, which is repeated across the columns of B.
template <class Fragment>
class WeightProduct {
 public:
  using Window = GemvWindow<1>;

  template <class Row>
  __device__ __forceinline__ static void stage(Window& window, int row, const Row& x, int first, int end) {
    window.fill(row, x, first, end, [](int /*i*/, uint2 /*four*/) {});
  }

  __device__ __forceinline__ void add(const Window& window, int step, const Fragment& weights,
                                      const typename Fragment::Raw& raw) {
    const uint4* inputs = window.slab<Fragment::kChunks>(0, step);
#pragma unroll
    for (int chunk = 0; chunk < Fragment::kChunks; ++chunk) {
      const FragmentChunk decoded = weights.decode(raw, chunk);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 eight = inputs[2 * chunk + half];
        sums_.add(decoded, 4 * half, {eight.x, eight.y});
        sums_.add(decoded, 4 * half + 2, {eight.z, eight.w});
      }
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void flush(Visitor visit) {
    const float4 totals{sums_.total(0), sums_.total(1), sums_.total(2), sums_.total(3)};
    if (ExpertGemv::slab() == 0) visit(0, totals);
    sums_ = {};
  }

 private:
  ExpertGemv sums_;
};

// The product below is for codes that are short, or take long to look up. The loads set the pace for the others, and
// for all on Volta.
template <class Fragment>
concept MultipliesLevels =
    !kVoltaCode && (Fragment::kKnown.code <= CodeType::kBits3 || Fragment::kKnown.code >= CodeType::kIq4);

// Multiplies levels by one or two rows, and scales the sums. That saves the two FP16 instructions for each pair of
// weights that would set the pace. The four slabs have different scales, so each gets two columns of B, and the others
// supply zeros there. Those are the columns of the sums that its own lanes hold.
template <MultipliesLevels Fragment, int kRows>
class LevelProduct {
  static constexpr Packing kKnown = Fragment::kKnown;
  static constexpr bool kHasOffset = kKnown.has_offset();
  template <int kPair>
  static constexpr uint32_t kBias = levels::bias(kKnown, kPair);
  static constexpr bool kBiased = kBias<0> != 0;
  static constexpr float kUnit = kKnown.code >= CodeType::kIq3S && !kBiased ? 1 / kBareUnit : 1;

 public:
  using Window = GemvWindow<kRows>;

  // Also leaves two numbers for each chunk and row: what takes the levels' bias away again, and the sum of the inputs.
  // Where no offset needs that, the first comes twice, which is how the MMAs start from it.
  template <class Row>
  __device__ __forceinline__ static void stage(Window& window, int row, const Row& x, int first, int end) {
    constexpr uint32_t kOnes = 0x3C003C00U;
    const bool sums = kHasOffset && ExpertGemv::fragment() == 1;
    const bool even = ExpertGemv::slab() % 2 == 0;
    const uint32_t b0 = sums ? kOnes : even ? kBias<0> : kBias<2>;
    const uint32_t b1 = sums ? kOnes : even ? kBias<1> : kBias<3>;
    window.fill(row, x, first, end, [&](int i, uint2 four) {
      if constexpr (kBiased) {
        // Four lanes have a chunk, which is a row of A.
        float both[4] = {};
        mma_m16n8k16(both, four.x, 0, four.y, 0, b0, b1);
        if (ExpertGemv::slab() != 0) return;
        float* own = &window.of_chunks[(i * kWarp + lane_index()) / kLanesPerFragment].x + row;
        // The assembler of CUDA 12.9 negates a negative constant of m16n8k8 wrongly, so the sign comes last.
        own[0] = -both[0];
        own[2] = kHasOffset ? both[1] : -both[1];
      }
    });
  }

  __device__ __forceinline__ void add(const Window& window, int step, const Fragment& weights,
                                      const typename Fragment::Raw& raw) {
    const auto row = static_cast<uint32_t>(ExpertGemv::fragment() - 2 * ExpertGemv::slab());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (row < kRows) x_[i] = window.template slab<1>(ExpertGemv::fragment() % kRows, step)[i];
    }
    const float4 four = kBiased ? window.of_chunks[step * kLanesPerFragment + ExpertGemv::slab()] : float4{};
    const float of_chunk[] = {four.x, four.y, four.z, four.w};
    TuringExpertGemv own;
#pragma unroll
    for (int i = 0; i < 2 * kFragmentOutputs; ++i) own.sums[i / 4][i % 4] = of_chunk[i % (kHasOffset ? 2 : 4)];
    const FragmentChunk levels = weights.levels(raw);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own.add(levels, 4 * half, {x_[half].x, x_[half].y});
      own.add(levels, 4 * half + 2, {x_[half].z, x_[half].w});
    }
    Affine maps[kFragmentOutputs];
    weights.maps(raw, maps);
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) {
#pragma unroll
      for (int j = 0; j < kRows; ++j) {
        float& total = totals_[j][i];
        total = fmaf(maps[i].slope, own.sums[i / 2][i % 2 * 2 + j], total);
        if (kHasOffset) total = fmaf(maps[i].offset, of_chunk[2 + j], total);
      }
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void flush(Visitor visit) {
    const int row = ExpertGemv::slab() % kRows;
    float sums[kFragmentOutputs];
#pragma unroll
    for (int i = 0; i < kFragmentOutputs; ++i) {
      const float first = totals_[0][i];
      const float last = totals_[kRows - 1][i];
      const float half = (row == 0 ? first : last) + __shfl_xor_sync(kAllLanes, row == 0 ? last : first, 1);
      sums[i] = kUnit * (half + __shfl_xor_sync(kAllLanes, half, 2));
      totals_[0][i] = totals_[kRows - 1][i] = 0;
    }
    if (ExpertGemv::slab() < kRows) visit(row, float4{sums[0], sums[1], sums[2], sums[3]});
  }

 private:
  uint4 x_[2] = {};
  float totals_[kRows][kFragmentOutputs] = {};
};

}  // namespace volley::cuda
