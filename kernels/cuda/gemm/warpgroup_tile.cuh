// The main loop of Hopper's wgmma GEMM, for linear layers (linear_warpgroups.cu), experts
// (moe/experts_warpgroups.cu) and the mix of streams (hyper/residual_mix.cu).
//
// It is persistent and warp-specialized: a block stays on its SM and takes one tile after another. Two consumer
// warpgroups each dequantize the weights of 128 outputs into registers, so that one can multiply while the other
// decodes. A producer warpgroup copies the activations into a ring in shared memory, 64 inputs a step, and runs ahead
// into the next tile.
//
// The `Work` of a kernel has:
//   x, inputs, steps    interleaved Operands, padded to whole steps; the columns of the weights; the steps of a tile
//   kColdWeights        whether only this tile reads its weights, so that they are worth prefetching from DRAM
//   tile(index)         something with `first_step`, and `rows`, which is zero from the first index past the work
//   source(tile, row)   the row of x
//   note(tile, row)     32 bits that the producer passes on to store()
//   panel(tile, half)   a warpgroup's outputs, with empty(), begin(), fragment(output) and store(sums, notes, output)
//   dealt(output)       the first output of the fragment whose sums are stored at `output`
#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/rows.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operands.h"
#include "kernels/cuda/gemm/panel_sums.cuh"

namespace volley::cuda {

struct WarpgroupTile {
  static constexpr int kRows = SwizzledRows::kRows;
  static constexpr int kPanelOutputs = kWarpgroup / kWarp * kWarpOutputs;
  static constexpr int kPanels = 2;
  static constexpr int kOutputs = kPanels * kPanelOutputs;
  static constexpr int kThreads = (kPanels + 1) * kWarpgroup;
  static constexpr int kStages = 8;

  struct Ring {
    SwizzledRows stages[kStages];
    uint32_t notes[kStages][kRows];  // with a tile's last step
    CopyBarrier filled[kStages];
    CopyBarrier emptied[kStages];
  };

  static LaunchShape shape(const Architecture& architecture) {
    return {dim3(architecture.multiprocessors), dim3(kThreads), sizeof(Ring)};
  }

  // The number of rows in a tile with which the last wave of tiles ends soonest.
  static int choose_rows(const Architecture& architecture, int rows, int output_tiles) {
    // Decoding its weights takes a tile as long as about this many more rows.
    constexpr int kOverheadRows = 40;
    const auto time = [&](int height) {
      return ceil_div(int64_t{ceil_div(rows, height)} * output_tiles, architecture.multiprocessors) *
             (height + kOverheadRows);
    };
    int best = kRows;
    for (int height = best - PanelSums::kRowStep; height > 0; height -= PanelSums::kRowStep) {
      if (time(height) < time(best)) best = height;
    }
    return best;
  }

  // The ring stage and the barrier phase of a step. `turn` counts the steps of all of a block's tiles.
  __device__ static int stage(uint32_t turn) { return turn % kStages; }
  __device__ static int phase(uint32_t turn) { return turn / kStages % 2; }

  // Where the calling thread's fragment starts in its panel.
  __device__ static int fragment_output() { return threadIdx.x % kWarpgroup / kLanesPerFragment * kFragmentOutputs; }
  // Past the last input the last weights are read again, and multiplied by zeros.
  __device__ static int chunk(int step, int inputs) {
    return min(step * kLanesPerFragment + lane_index() % kLanesPerFragment, ceil_div(inputs, kChunkWeights) - 1);
  }
};

// Returns `address`, which `lane` has too. After a shuffle ptxas keeps it in a register, where it would otherwise
// recompute it for every use.
__device__ inline uint32_t kept(uint32_t address, int lane) { return __shfl_sync(kAllLanes, address, lane); }

// The producer. A warp copies four of every 16 rows, with eight lanes to each. Rows past the tile's end repeat its last
// or keep what the stage held, which only affects sums that are never stored.
template <class Work>
__device__ __forceinline__ void carry_rows(const Work& work, WarpgroupTile::Ring& ring) {
  using Tile = WarpgroupTile;
  constexpr int kShare = Tile::kRows / 16;
  const int steps = work.steps;
  const int first_row = threadIdx.x % kWarpgroup / 8;
  const int octet = lane_index() % 8;
  // The eight lanes look up one row each.
  const int own_row = first_row + 16 * octet;
  const uint32_t own_octet = kept(shared_address(ring.stages[0].octet(first_row, octet)), lane_index());
  uint32_t turn = 0;
#pragma unroll 1
  for (int index = blockIdx.x;; index += gridDim.x) {
    const auto tile = work.tile(index);
    if (tile.rows == 0) break;
    const uint32_t own_start =
        work.source(tile, min(own_row, tile.rows - 1)) * static_cast<uint32_t>(work.x.stride / 8);
    const uint32_t note = work.note(tile, min(own_row, tile.rows - 1));
    uint32_t starts[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) starts[i] = __shfl_sync(kAllLanes, own_start, i, 8);
    using Fragment = decltype(work.panel(tile, 0).fragment(0));
    const Fragment fragments[] = {work.panel(tile, 0).fragment(Tile::fragment_output()),
                                  work.panel(tile, 1).fragment(Tile::fragment_output())};
    const uint4* x = reinterpret_cast<const uint4*>(work.x.data) + (8 * tile.first_step + octet);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn, x += 8) {
      if constexpr (Work::kColdWeights) {
#pragma unroll
        for (const Fragment& fragment : fragments) fragment.prefetch(Tile::chunk(tile.first_step + step, work.inputs));
      }
      const int stage = Tile::stage(turn);
      ring.emptied[stage].await(Tile::phase(turn) ^ 1);
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        if (16 * i < tile.rows)
          start_copy(x + starts[i], own_octet + stage * sizeof(SwizzledRows) + 16 * i * sizeof(Half) * kStepInputs);
      }
      if (step + 1 == steps) ring.notes[stage][own_row] = note;
      ring.filled[stage].arrive_after_own_copies();
    }
  }
  await_own_copies();
}

template <class Work>
__device__ __forceinline__ void multiply_panels(const Work& work, WarpgroupTile::Ring& ring, int half) {
  using Tile = WarpgroupTile;
  const int steps = work.steps;
  uint32_t turn = 0;
#pragma unroll 1
  for (int index = blockIdx.x;; index += gridDim.x) {
    const auto tile = work.tile(index);
    if (tile.rows == 0) return;
    const auto panel = work.panel(tile, half);
    if (panel.empty()) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++turn) {
        ring.filled[Tile::stage(turn)].await(Tile::phase(turn));
        ring.emptied[Tile::stage(turn)].arrive();
      }
      continue;
    }
    const auto fragment = panel.fragment(Work::dealt(Tile::fragment_output()));
    auto raw = fragment.fetch(Tile::chunk(tile.first_step, work.inputs));
    panel.begin();
    PanelSums sums;
#pragma unroll 1
    for (int step = 1;; ++step) {
      const FragmentChunk weights = fragment.decode(raw, 0);
      raw = fragment.fetch(Tile::chunk(tile.first_step + step, work.inputs));
      const int stage = Tile::stage(turn);
      ring.filled[stage].await(Tile::phase(turn++));
      fence_before_copies();
      sums.add(weights, ring.stages[stage], tile.rows);
      if (step == steps) break;
      ring.emptied[stage].arrive();
    }
    panel.store(sums, ring.notes[Tile::stage(turn - 1)], Tile::fragment_output());
    ring.emptied[Tile::stage(turn - 1)].arrive();
  }
}

// For a whole block of WarpgroupTile::shape(), after await_earlier_kernels().
template <class Work>
__device__ __forceinline__ void multiply_warpgroup_tiles(const Work& work) {
  using Tile = WarpgroupTile;
  extern __shared__ __align__(SwizzledRows::kAlignment) uint4 ring_memory[];
  if (!kWarpgroupCode) return __trap();
  auto& ring = *static_cast<Tile::Ring*>(__cvta_shared_to_generic(kept(shared_address(ring_memory), 0)));
  if (threadIdx.x < Tile::kStages) {
    ring.filled[threadIdx.x].start(kWarpgroup);
    ring.emptied[threadIdx.x].start(Tile::kPanels * kWarpgroup);
  }
  __syncthreads();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == Tile::kPanels) {
    give_up_registers<56>();
    carry_rows(work, ring);
  } else {
    take_registers<224>();
    multiply_panels(work, ring, warpgroup);
  }
}

}  // namespace volley::cuda
