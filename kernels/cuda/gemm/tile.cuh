// The main loop of the tiled GEMM on mma.sync, for linear layers, hyper-connections and experts. A warp owns 32 outputs
// for all rows of its tile, and dequantizes their weights straight into operand registers. The activations pass through
// shared memory. A stage is one or more steps of 64 inputs, and is fetched while the one before is multiplied.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/half.h"
#include "base/rows.h"
#include "kernels/architecture.h"
#include "kernels/cuda/common/queue.h"
#include "kernels/cuda/gemm/warp_tile.cuh"

namespace volley::cuda {

struct TileChoices {
  int rows;
  int team_warps = 4;  // they share the staged rows, and have different outputs
  int teams = 1;       // they take turns at the stages (split-K)
  int steps = 1;       // of a stage. With few rows memory sets the pace, and more bytes must be in flight.
  int registers = 0;   // for a stage's weights. If they need more, each step's are fetched during the one before.
  bool alone = false;  // it holds all rows of its GEMM, which saves registers
};

template <TileChoices kChoices>
struct TileShape {
  static constexpr int kRows = kChoices.rows;
  static constexpr int kTeamWarps = kChoices.team_warps;
  static constexpr int kTeams = kChoices.teams;
  static constexpr int kSteps = kChoices.steps;
  static constexpr bool kAlone = kChoices.alone;
  static constexpr int kOutputs = kTeamWarps * kWarpOutputs;
  static constexpr int kTeamThreads = kTeamWarps * kWarp;
  static constexpr int kThreads = kTeams * kTeamThreads;
  static constexpr int kTurnSteps = kTeams * kSteps;
  // An SM's four schedulers each have two warps of such a team. One multiplies while the other dequantizes.
  static constexpr bool kStaggered = kTeamWarps == 8;
  // Such large tiles are nearly all full. They repeat their last row, since tests for absent ones would take registers
  // and make the MMAs wait for each other.
  static constexpr bool kSkipsRows = !kStaggered;
  static constexpr int kBuffers = kSteps == 1 ? 2 : 1;
  static_assert(!kStaggered || kTurnSteps == 1);
  static constexpr int kStepRoom = kRows * kOctetPitch;
  static constexpr int kBufferRoom = kSteps * kStepRoom;
  static constexpr int kRowRoom = kTeams * kBuffers * kBufferRoom;
  static constexpr int kTeamSums = kRows * kOutputs / kFragmentOutputs;

  template <class Fragment>
  static constexpr int kHeldSteps =
      std::bit_floor<unsigned>(std::clamp(kChoices.registers / Fragment::kRegisters, 1, kSteps));

  static constexpr size_t shared_bytes(const Architecture& architecture) {
    const int staged = kRowRoom + (architecture.volta() ? kThreads * kOctetPitch : 0);
    return std::max(staged, (kTeams - 1) * kTeamSums) * sizeof(uint4);
  }
  // Whether every card that runs Volta's code, or else the later code, has that much.
  static constexpr bool fits(bool volta) {
    constexpr Architecture kSmallest[] = {kT4, kV100};
    return shared_bytes(kSmallest[volta]) <= kSmallest[volta].least_shared_bytes();
  }
  static LaunchShape launch_shape(const Architecture& architecture, dim3 grid) {
    return {grid, dim3(kThreads), shared_bytes(architecture)};
  }

  __device__ static int team() { return kTeams == 1 ? 0 : warp_uniform(warp_index() / kTeamWarps); }
  // The warps may come from different places in the code.
  __device__ static void sync_team(int team) {
    asm volatile("barrier.sync %0, %1;" ::"r"(kTeams == 1 ? 0 : 1 + team), "n"(kTeamThreads) : "memory");
  }
  // Where the outputs of the calling warp, and of the calling thread's fragment, start in the tile.
  __device__ static int warp_output() { return warp_index() % kTeamWarps * kWarpOutputs; }
  __device__ static int fragment_output() {
    return warp_output() + lane_index() / kLanesPerFragment * kFragmentOutputs;
  }
};

// One block of this fills an SM.
using LargeTile = TileShape<TileChoices{.rows = 128, .team_warps = 8}>;

// Carries a thread's share of one stage of the rows from global to shared memory, with zeros past their end.
template <class Shape>
class RowCarrier {
 public:
  template <class RowAt>
  __device__ RowCarrier(const Operands& x, RowAt row_at, int rows)
      : x_(reinterpret_cast<const uint4*>(x.data)), rows_(rows), octets_(x.cols / 8), interleaved_(x.interleaved) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) starts_[i] = row_at(min(row(i), rows - 1)) * static_cast<uint32_t>(x.stride / 8);
  }

  __device__ __forceinline__ void fetch(int first_step) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int octet = (first_step + step) * kStepOctets + threadIdx.x % kStepOctets;
#pragma unroll
      for (int i = 0; i < kShare; ++i) held_[step][i] = exists(i) && octet < octets_ ? x_[starts_[i] + octet] : uint4{};
    }
  }

  // Rows past the tile's end are left as they are, which only affects sums that are never stored.
  __device__ __forceinline__ void store(uint4* buffer) const {
    const bool interleaved = kWarpgroupCode && !Shape::kAlone && interleaved_;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      if (!exists(i)) continue;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint4* target = buffer + step * Shape::kStepRoom + row(i) * kOctetPitch;
        interleaved ? store_in_order(target, held_[step][i]) : void(target[threadIdx.x % kStepOctets] = held_[step][i]);
      }
    }
  }

 private:
  static constexpr int kSteps = Shape::kSteps;
  static constexpr int kRowsAtOnce = Shape::kTeamThreads / kStepOctets;
  static constexpr int kShare = Shape::kRows / kRowsAtOnce;

  __device__ static int row(int i) { return threadIdx.x % Shape::kTeamThreads / kStepOctets + i * kRowsAtOnce; }

  __device__ bool exists(int i) const { return !Shape::kSkipsRows || row(i) < rows_; }

  __device__ static void store_in_order(uint4* row, uint4 octet) {
    uint32_t* pairs = reinterpret_cast<uint32_t*>(row) + threadIdx.x % kStepOctets;
    pairs[0] = octet.x;
    pairs[kChunkPairs] = octet.y;
    pairs[2 * kChunkPairs] = octet.z;
    pairs[3 * kChunkPairs] = octet.w;
  }

  const uint4* x_;
  int rows_;
  int octets_;
  bool interleaved_;
  uint32_t starts_[kShare];
  uint4 held_[kSteps][kShare];
};

// The inputs of a tile, which has `rows` rows of `x`.
struct TileInputs {
  const Operands& x;
  int rows;
  int cols;
  Range steps{0, ceil_div(cols, kStepInputs)};  // fewer where blocks split the inputs
};

// A block's sums. It needs Shape::shared_bytes of dynamic shared memory, and all its threads call multiply() and then
// add_teams().
template <class Shape>
class BlockTile {
 public:
  static_assert(Shape::fits(kVoltaCode));

  __device__ BlockTile() : warp_(memory() + Shape::kRowRoom), team_(Shape::team()) {}

  // `weights` starts at Shape::fragment_output(), and row r of the tile is x[row_at(r)]. await_x() is called once the
  // first weights are on their way. Weights are prefetched into L2 kAhead steps before they are fetched.
  template <int kAhead = 0, class Fragment, class RowAt, class Await>
  __device__ __forceinline__ void multiply(const Fragment& weights, const TileInputs& in, RowAt row_at, Await await_x) {
    static_assert(Fragment::kChunks == 1);
    constexpr int kHeld = Shape::template kHeldSteps<Fragment>;
    constexpr int kStride = Shape::kTurnSteps;
    // FP32 weights are rounded as they arrive, for which there are registers only between the MMAs.
    constexpr bool kLate = Fragment::kRegisters >= 64 && Shape::kSteps == 1;
    const int chunks = ceil_div(in.cols, kChunkWeights);
    const int end = in.steps.end();
    typename Fragment::Raw raw[kHeld];
    // Past the last input the last weights are read again, and multiplied by zeros or not at all.
    const auto chunk_of = [&](int step) {
      return min(step * kLanesPerFragment + lane_index() % kLanesPerFragment, chunks - 1);
    };
    const auto fetch = [&](int step) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) raw[i] = weights.fetch(chunk_of(step + i));
    };
    const auto prefetch = [&](int step) {
      if (kAhead > 0 && step < end) weights.prefetch(chunk_of(step));
    };
    const auto buffer_of = [&](int step) {
      return memory() + (team_ * Shape::kBuffers + step / kStride % Shape::kBuffers) * Shape::kBufferRoom;
    };

    int step = in.steps.first + team_ * Shape::kSteps;
    fetch(step);
    await_x();
    RowCarrier<Shape> carrier(in.x, row_at, in.rows);
    carrier.fetch(step);
#pragma unroll 1
    for (int i = 1; i <= kAhead; ++i) prefetch(step + i * kStride);
    // The later warps meet the others after their MMAs, not before. So they store the rows a step early.
    const int lead = Shape::kStaggered ? warp_uniform(warp_index() / 4) : 0;
    if (lead > 0) {
      carrier.store(buffer_of(step));
      carrier.fetch(step + 1);
      Shape::sync_team(team_);
    }
#pragma unroll 1
    for (; step < end; step += kStride) {
      // With two buffers one barrier is enough: this one's last readers have all passed the previous barrier.
      if (Shape::kBuffers == 1) Shape::sync_team(team_);
      carrier.store(buffer_of(step + lead));
      typename Fragment::Raw later[kHeld];
#pragma unroll
      for (int i = 0; i < Shape::kSteps; ++i) {
        if (i > 0 && step + i >= end) break;
        warp_.take(weights.decode(i % kHeld == 0 ? raw[0] : later[i % kHeld], 0));
        if (i % kHeld == 0) {
#pragma unroll
          for (int j = 1; j < kHeld; ++j) later[j] = raw[j];
          const bool last = i + kHeld == Shape::kSteps;
          if (const int next = step + (last ? kStride : i + kHeld); next < end) {
            if (last) carrier.fetch(next + lead);
            if (!kLate) fetch(next);
          }
        }
        if (i == 0) prefetch(step + (1 + kAhead) * kStride);
        if (i == 0 && lead == 0) Shape::sync_team(team_);
        warp_.template multiply<Shape::kSkipsRows>(buffer_of(step) + i * Shape::kStepRoom, in.rows);
      }
      if (kLate && step + kStride < end) fetch(step + kStride);
      if (lead > 0 && step + 1 < end) Shape::sync_team(team_);
    }
  }

  // The other teams hand their sums to the first. Returns whether the calling thread is in that one.
  __device__ __forceinline__ bool add_teams(int rows) {
    if constexpr (Shape::kTeams == 1) return true;
    float4* const own = reinterpret_cast<float4*>(memory()) + threadIdx.x % Shape::kTeamThreads;
    const auto for_parts = [&](int team, auto visit) {
      float4* part = own + (team - 1) * Shape::kTeamSums;
      warp_.for_each([&](int row, int /*output*/, float4& sums) {
        if (row < rows) visit(*part, sums);
        part += Shape::kTeamThreads;
      });
    };
    __syncthreads();
    if (team_ > 0) for_parts(team_, [](float4& part, float4 sums) { part = sums; });
    __syncthreads();
    if (team_ > 0) return false;
#pragma unroll
    for (int team = 1; team < Shape::kTeams; ++team)
      for_parts(team, [](float4 part, float4& sums) { sums = sums + part; });
    return true;
  }

  // As WarpTile's, but `output` counts from the block's first. It and the row may be past the end.
  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) {
    warp_.for_each([&](int row, int output, float4& sums) { visit(row, Shape::warp_output() + output, sums); });
  }

 private:
  __device__ static uint4* memory() {
    extern __shared__ uint4 tile_memory[];
    return tile_memory;
  }

  WarpTile<Shape::kRows> warp_;
  int team_;
};

}  // namespace volley::cuda
