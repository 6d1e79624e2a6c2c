#pragma once

#include <cstdint>

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/ops/awq_m1.h"
#include "kernels/ops/mixture.h"
#include "kernels/scratch/mixture.h"

// One warp routes one row. Logits are compared as integer keys, so even NaNs give distinct, valid experts.
namespace volley::cuda {

// Shared memory for one warp.
struct RoutingRoom {
  uint64_t candidates[MixtureShape::kMaxExperts];  // the key, then the inverted id: the greater is the better
  int count;
  int chosen[MixtureShape::kMaxTopK];
};

class Router {
 public:
  Router(const Mixture& op, const MixtureScratch& scratch)
      : shape_(op.shape),
        logits_(scratch.logits),
        map_{op.weights.slots, op.weights.pool.slots},
        counters_(op.counters),
        slots_(scratch.slots.data()),
        weights_(scratch.route_weights.data()) {}

  constexpr const SlotMap& map() const { return map_; }

  // Gives lane r the expert of route r, and lanes past the last route -1.
  __device__ int choose(int row, RoutingRoom& room) const {
    const float* logits = logits_[row];
    if (lane_index() == 0) room.count = 0;
    uint32_t best = 0;
    for_own_keys(logits, [&](int, uint32_t key) { best = max(best, key); });
    // At least top_k keys reach this bar, and seldom many more.
    const uint32_t bar = kth_greatest(best);
    uint32_t reached = 0;
    for_own_keys(logits, [&](int index, uint32_t key) { reached |= key >= bar ? 1U << index : 0; });
    __syncwarp();
    for (; reached != 0; reached &= reached - 1) {
      const uint32_t expert = (__ffs(reached) - 1) * kWarp + lane_index();
      room.candidates[atomicAdd(&room.count, 1)] = uint64_t{ordered_key(logits[expert])} << 32 | ~expert;
    }
    __syncwarp();
    rank_candidates(room);
    __syncwarp();
    return lane_index() < shape_.top_k ? room.chosen[lane_index()] : -1;
  }

  // Writes the slots and weights of the routes that choose() gave, and counts them. Once for each row.
  __device__ void record(int row, int expert) const {
    const float* logits = logits_[row];
    const float logit = expert >= 0 ? logits[expert] : 0;
    const float greatest = __shfl_sync(kAllLanes, logit, 0);
    const float share = expert >= 0 ? expf(logit - greatest) : 0;
    float total = shape_.renormalize ? share : 0;
    if (!shape_.renormalize) {
      for (int other = lane_index(); other < shape_.experts; other += kWarp) total += expf(logits[other] - greatest);
    }
    total = warp_sum(total);
    if (expert < 0) return;
    const int pair = row * shape_.top_k + lane_index();
    const int slot = map_.slot(expert);
    slots_[pair] = slot;
    weights_[pair] = share / total;
    if (!counters_.uses.empty()) count(counters_.uses.data() + expert);
    if (counters_.misses != nullptr && slot < 0 && map_.table.data()[expert] == kAbsentExpert) count(counters_.misses);
  }

 private:
  static_assert(MixtureShape::kMaxExperts <= 32 * kWarp && MixtureShape::kMaxTopK <= kWarp);

  __device__ static void count(uint64_t* counter) { atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1); }

  // A lane's expert number `index` is index * kWarp + lane. Past the last expert the key is 0, below every logit's.
  template <class Visitor>
  __device__ void for_own_keys(const float* logits, Visitor visit) const {
    constexpr int kAtOnce = 16;
#pragma unroll 1
    for (int first = 0; first * kWarp < shape_.experts; first += kAtOnce) {
      float values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) values[i] = logits[min((first + i) * kWarp + lane_index(), shape_.experts - 1)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        visit(first + i, (first + i) * kWarp + lane_index() < shape_.experts ? ordered_key(values[i]) : 0);
      }
    }
  }

  __device__ uint32_t kth_greatest(uint32_t key) const {
    int greater = 0;
#pragma unroll
    for (int lane = 0; lane < kWarp; ++lane) greater += __shfl_sync(kAllLanes, key, lane) > key;
    uint32_t least = greater < shape_.top_k ? key : UINT32_MAX;
#pragma unroll
    for (int offset = kWarp / 2; offset > 0; offset /= 2) least = min(least, __shfl_xor_sync(kAllLanes, least, offset));
    return least;
  }

  // Candidates are distinct, so their ranks do not depend on the order in which they were listed.
  __device__ void rank_candidates(RoutingRoom& room) const {
    constexpr int kAtOnce = 16;
    const int count = room.count;
    for (int own = lane_index(); own < count; own += kWarp) {
      const uint64_t candidate = room.candidates[own];
      int rank = 0;
      for (int first = 0; first < count && rank < shape_.top_k; first += kAtOnce) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) rank += first + i < count && room.candidates[first + i] > candidate;
      }
      if (rank < shape_.top_k) room.chosen[rank] = static_cast<int>(~static_cast<uint32_t>(candidate));
    }
  }

  MixtureShape shape_;
  Rows<const float> logits_;
  SlotMap map_;
  ExpertCounters counters_;
  int32_t* slots_;
  float* weights_;
};

}  // namespace volley::cuda
