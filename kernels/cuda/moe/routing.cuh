// Top-k routing with softmax weights, as device functions, so that an expert kernel can route without another launch.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/ops/awq_m1.h"
#include "kernels/ops/moe.h"
#include "kernels/scratch/moe.h"

// One warp routes one row. Logits are compared as integer keys, so even NaNs give distinct, valid experts.
namespace volley::cuda {

class Router {
 public:
  Router(const Moe& op, const MoeScratch& scratch)
      : shape_(op.shape),
        logits_(scratch.logits),
        map_{op.weights.slots, op.weights.pool.slots},
        counters_(op.counters),
        slots_(scratch.slots.data()),
        weights_(scratch.route_weights.data()) {}

  constexpr int top_k() const { return shape_.top_k; }
  constexpr const SlotMap& map() const { return map_; }

  // Gives lane r the expert of route r, for the first `routes` routes, and other lanes -1. A lane keeps the best key
  // of its own run of experts; for each route the whole warp searches the winning run.
  __device__ int choose(int row, int routes) const {
    const float* logits = logits_[row];
    const int lane = lane_index();
    const int run = ceil_div(shape_.experts, kWarp);
    uint32_t best = best_key(logits, lane * run, run);
    uint32_t taken = 0;  // bit i: expert `lane` of run i
    int expert = -1;
#pragma unroll 1
    for (int route = 0; route < routes; ++route) {
      const uint32_t top = greatest_key(best);
      const int owner = first_lane_where(best == top);
      const int own = owner * run + lane;
      const bool open = lane < run && own < shape_.experts && (taken >> owner & 1) == 0;
      const uint32_t key = open ? ordered_key(logits[own]) : kNoKey;
      const int winner = first_lane_where(key == top);
      if (lane == route) expert = owner * run + winner;
      if (lane == winner) taken |= 1U << owner;
      const uint32_t next = greatest_key(lane == winner ? kNoKey : key);
      if (lane == owner) best = next;
    }
    return expert;
  }

  // A block of kTogether threads or more, with a thread for each expert, finds a late route sooner than one warp does.
  static constexpr int kTogether = 512;
  __device__ bool can_find_together() const { return blockDim.x >= kTogether && shape_.experts <= kTogether; }

  // For a whole block. The thread of the route's expert stores its slot, which others see after a barrier.
  __device__ void find_together(int row, int route, int& slot) const {
    constexpr int kWarps = kTogether / kWarp;
    __shared__ uint4 keys[kTogether / 4];
    __shared__ uint4 tops[kWarps / 4];
    const int expert = threadIdx.x;
    const bool exists = expert < shape_.experts;
    const uint32_t key = exists ? ordered_key(logits_[row][expert]) : kNoKey;
    const int own_slot = map_.slot(exists ? expert : -1);
    const uint32_t top = greatest_key(key);
    if (expert < kTogether) {
      reinterpret_cast<uint32_t*>(keys)[expert] = key;
      if (lane_index() == 0) reinterpret_cast<uint32_t*>(tops)[warp_index()] = top;
    }
    __syncthreads();

    // Counting the warps that have a better key rules out all but a few experts. Their own warps rank those.
    int better_warps = 0;
#pragma unroll
    for (const uint4 four : tops) better_warps += (four.x > key) + (four.y > key) + (four.z > key) + (four.w > key);
#pragma unroll 1
    for (uint32_t open = __ballot_sync(kAllLanes, exists && better_warps <= route); open != 0; open &= open - 1) {
      const int lane = __ffs(open) - 1;
      const int candidate = expert - lane_index() + lane;
      const uint32_t bar = reinterpret_cast<const uint32_t*>(keys)[candidate];
      int rank = 0;
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const int other = i * kWarp + lane_index();
        rank += reinterpret_cast<const uint32_t*>(keys)[other] > bar - (other < candidate ? 1 : 0);
      }
      if (sum_of_lanes(rank) == route && lane_index() == lane) slot = own_slot;
    }
  }

  // Writes the slots and weights of all routes, as choose() gave them, and counts them. Once for each row.
  __device__ void record(int row, int expert) const {
    store_routes(row, expert);
    count_route(expert);
  }
  // The same, for a kernel that reads the routes before this one ends. The counters are seldom in L2, so the fence
  // does not wait for them.
  __device__ void publish(int row, int expert) const {
    store_routes(row, expert);
    __threadfence();
    __syncwarp();
    count_route(expert);
  }

 private:
  static_assert(MoeShape::kMaxExperts <= 32 * kWarp && MoeShape::kMaxTopK <= kWarp);
  static constexpr uint32_t kNoKey = 0;  // below every logit's

  __device__ void store_routes(int row, int expert) const {
    const float* logits = logits_[row];
    const float logit = expert >= 0 ? logits[expert] : 0;
    const float greatest = __shfl_sync(kAllLanes, logit, 0);
    const float share = expert >= 0 ? expf(logit - greatest) : 0;
    float total = shape_.renormalize ? share : 0;
    if (!shape_.renormalize) {
#pragma unroll 1
      for (int other = lane_index(); other < shape_.experts; other += kWarp) total += expf(logits[other] - greatest);
    }
    total = warp_sum(total);
    if (expert < 0) return;
    const int pair = row * shape_.top_k + lane_index();
    slots_[pair] = map_.slot(expert);
    weights_[pair] = share / total;
  }

  __device__ void count_route(int expert) const {
    const auto count = [](uint64_t* counter) { atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1); };
    if (expert < 0) return;
    if (counters_.misses != nullptr && !map_.table.empty() && map_.table.data()[expert] == kAbsentExpert) {
      count(counters_.misses);
    }
    if (!counters_.uses.empty()) count(counters_.uses.data() + expert);
  }

  __device__ static int first_lane_where(bool holds) { return __ffs(__ballot_sync(kAllLanes, holds)) - 1; }

  __device__ static uint32_t greatest_key(uint32_t key) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(kAllLanes, key);
#else
#pragma unroll
    for (int offset = kWarp / 2; offset > 0; offset /= 2) key = max(key, __shfl_xor_sync(kAllLanes, key, offset));
    return key;
#endif
  }

  __device__ static int sum_of_lanes(int value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(kAllLanes, value);
#else
#pragma unroll
    for (int offset = kWarp / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(kAllLanes, value, offset);
    return value;
#endif
  }

  __device__ uint32_t best_key(const float* logits, int first, int count) const {
    constexpr int kAtOnce = 16;
    uint32_t best = kNoKey;
    if (shape_.experts % (kWarp * kAtOnce) != 0) {
#pragma unroll 4
      for (int i = first; i < min(first + count, shape_.experts); ++i) best = max(best, ordered_key(logits[i]));
      return best;
    }
#pragma unroll 1
    for (int start = first; start < first + count; start += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; i += 4) {
        const float4 four = *reinterpret_cast<const float4*>(logits + start + i);
        best = max(best,
                   max(max(ordered_key(four.x), ordered_key(four.y)), max(ordered_key(four.z), ordered_key(four.w))));
      }
    }
    return best;
  }

  MoeShape shape_;
  Rows<const float> logits_;
  SlotMap map_;
  ExpertCounters counters_;
  int32_t* slots_;
  float* weights_;
};

}  // namespace volley::cuda
