// Sums of integer weights within a block, which give the same bits in any order, and a radix select over them.
#pragma once

#include "kernels/cuda/sampling/pieces.cuh"

namespace volley::cuda::sampling {

using Weight = LogitBins::Wide;

// Shared memory has native atomic adds only for 32 bits, so the halves are added apart, with the carry.
__device__ inline void add_in_shared(Weight& sum, Weight weight) {
  auto* halves = reinterpret_cast<uint32_t*>(&sum);
  const auto low = static_cast<uint32_t>(weight);
  const bool carry = atomicAdd(halves, low) > ~low;
  const uint32_t high = static_cast<uint32_t>(weight >> 32) + (carry ? 1 : 0);
  if (high != 0) atomicAdd(halves + 1, high);
}

// Replaces each value, in shared memory, by the sum up to and including it.
template <class T, int kCount>
__device__ void accumulate(T (&values)[kCount]) {
  static_assert(kCount % kChoiceThreads == 0);
  constexpr int kOwn = kCount / kChoiceThreads;
  __shared__ T warp_sums[kChoiceWarps];
  T* own = values + threadIdx.x * kOwn;
  __syncthreads();
  T sum = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) sum += own[i];
  T running = inclusive_warp_sum(sum);
  if (lane_index() == kWarp - 1) warp_sums[warp_index()] = running;
  __syncthreads();
  running -= sum;
  for (int warp = 0; warp < warp_index(); ++warp) running += warp_sums[warp];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) own[i] = running += own[i];
  __syncthreads();
}

inline constexpr int kDigits = 256;

struct Selection {
  uint32_t key;
  Weight still_needed;
};

// One warp finds the highest digit at which the weight from the top reaches what is needed; 0 if none does.
__device__ inline void descend(const Weight (&weights)[kDigits], int shift, Selection& selection) {
  constexpr int kLaneDigits = kDigits / kWarp;
  const int top_digit = kDigits - 1 - lane_index() * kLaneDigits;
  const Weight needed = selection.still_needed;
  Weight own = 0;
#pragma unroll
  for (int i = 0; i < kLaneDigits; ++i) own += weights[top_digit - i];
  Weight above = inclusive_warp_sum(own) - own;
  __syncwarp();
  if (above >= needed || above + own < needed) return;
  int digit = top_digit;
  for (; above + weights[digit] < needed; --digit) above += weights[digit];
  selection = {selection.key | (static_cast<uint32_t>(digit) << shift), needed - above};
}

// The highest key such that it and those above weigh `needed`. each(add) calls add(key, weight) for a thread's items.
template <class Each>
__device__ uint32_t select_threshold(Weight needed, const Each& each) {
  __shared__ Weight weights[kDigits];
  __shared__ Selection selection;
  __syncthreads();
  if (threadIdx.x == 0) selection = {0, needed};
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < kDigits) weights[threadIdx.x] = 0;
    __syncthreads();
    const uint32_t prefix = selection.key;
    each([&](uint32_t key, Weight weight) {
      if (((key ^ prefix) >> shift >> 8) == 0) add_in_shared(weights[(key >> shift) % kDigits], weight);
    });
    __syncthreads();
    if (warp_index() == 0) descend(weights, shift, selection);
    __syncthreads();
  }
  return selection.key;
}

}  // namespace volley::cuda::sampling
