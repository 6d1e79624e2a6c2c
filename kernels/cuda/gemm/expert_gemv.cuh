// The expert GEMV: one warp multiplies one or two rows of activations by a tile of 32 outputs, on tensor cores. The MoE
// kernels for a few rows use it (moe/experts_ungrouped.cu, moe/experts_small_m.cu).
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/gemm/expert_products.cuh"

namespace volley::cuda {

constexpr int expert_gemv_steps(int inputs, int chunks_per_slab) {
  return ceil_div(inputs, kLanesPerFragment * chunks_per_slab * kChunkWeights);
}

// Split-K: the consecutive steps that one of a tile's warps takes.
struct GemvPart {
  int index;
  int steps;  // of each part
};

struct GemvPace {
  int group = 1;      // the steps whose weights are fetched together
  bool ahead = true;  // while those before are multiplied. Otherwise more warps fit an SM.
};

// Multiplies one part of the inputs of `rows` rows, x(0) and x(1), by `tiles` tiles in turn. `weights` is the lane's
// fragment, ExpertGemv::fragment(), of the first. await_x() is called once the first weights are in flight, and
// emit(tile, row, sums) in one of the lanes of each fragment.
template <class Product, GemvPace kPace, class Fragment, class RowAt, class Await, class Emit>
__device__ __forceinline__ void expert_gemv(Fragment weights, int tiles, RowAt x, int rows, GemvPart part,
                                            typename Product::Window& window, Await await_x, Emit emit) {
  using Window = typename Product::Window;
  using Raw = typename Fragment::Raw;
  constexpr int kGroup = kPace.group;
  constexpr int kSlab = Fragment::kChunks * kChunkWeights;
  constexpr int kStepInputs = kLanesPerFragment * kSlab;
  constexpr int kWindowSteps = Window::template kInputsOf<decltype(x(0))> / kStepInputs;
  static_assert(kWindowSteps % kGroup == 0);
  const uint32_t last_slab = static_cast<uint32_t>(x(0).size - 1) / kSlab;
  const int first = part.index * part.steps;
  const int end = min(first + part.steps, static_cast<int>(last_slab / kLanesPerFragment) + 1);
  Raw next[kGroup];
  // Past the last input the last weights are read again, and multiplied by zeros.
  const auto fetch = [&](uint32_t step) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      next[i] = weights.fetch(min((step + i) * kLanesPerFragment + ExpertGemv::slab(), last_slab) * Fragment::kChunks);
  };

  Product product;
  fetch(first);
  await_x();
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
#pragma unroll 1
    for (int step = first; step < end;) {
      const int filled = tile == 0 || end - first > kWindowSteps ? rows : 0;
#pragma unroll
      for (int row = 0; row < Window::kRows; ++row) {
        if (row < filled) Product::stage(window, row, x(row), step * kStepInputs, end * kStepInputs);
      }
      int in_window = 0;
      const int stop = min(end, step + kWindowSteps);
#pragma unroll 1
      do {
        Raw raw[kGroup];
#pragma unroll
        for (int i = 0; i < kGroup; ++i) raw[i] = next[i];
        step += kGroup;
        const auto fetch_next = [&] {
          const bool moves = step >= end && tile + 1 < tiles;
          if constexpr (MultipliesLevels<Fragment>) {
            if (moves) weights.next_tile();
          }
          if (moves || step < end) fetch(moves ? first : step);
        };
        if (kPace.ahead) fetch_next();
#pragma unroll
        for (int i = 0; i < kGroup; ++i) product.add(window, in_window + i, weights, raw[i]);
        if (!kPace.ahead) fetch_next();
        in_window += kGroup;
      } while (step < stop);
    }
    product.flush([&](int row, float4 sums) {
      if (row < rows) emit(tile, row, sums);
    });
  }
}

// The same for one row and one tile, whose 32 sums go to `sums`.
template <class Fragment, class Row, class Await>
__device__ __forceinline__ void expert_gemv(const Fragment& weights, const Row& x, GemvPart part, GemvWindow<>& window,
                                            float* sums, Await await_x) {
  constexpr GemvPace kPace{.ahead = sizeof(typename Fragment::Raw) <= 20 * sizeof(uint32_t)};
  const auto row = [&](int /*row*/) { return x; };
  const auto emit = [&](int /*tile*/, int /*row*/, float4 four) {
    reinterpret_cast<float4*>(sums)[ExpertGemv::fragment()] = four;
  };
  if constexpr (MultipliesLevels<Fragment>) {
    expert_gemv<LevelProduct<Fragment, 1>, kPace>(weights, 1, row, 1, part, window, await_x, emit);
  } else {
    expert_gemv<WeightProduct<Fragment>, kPace>(weights, 1, row, 1, part, window, await_x, emit);
  }
}

}  // namespace volley::cuda
