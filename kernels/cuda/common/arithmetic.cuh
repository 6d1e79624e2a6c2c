// Device helpers that all kernels share: activations, warp and block reductions, rounding to FP16, and loads of weights
// with cache hints.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "base/half.h"
#include "base/rows.h"

namespace volley::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline int warp_index() { return threadIdx.x / kWarp; }

// Returns a value that all lanes already hold, and so tells the compiler that branches on it do not diverge. Otherwise
// it guards every MMA, and spills the weights that it decodes ahead of the guards.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Divides with a multiplication. The product of the two numbers must be below 2^31.
class Divisor {
 public:
  constexpr explicit Divisor(int by = 1) : factor_((1U << 31) / by + 1) {}
  __device__ int operator()(int value) const { return __umulhi(2 * value, factor_); }

 private:
  uint32_t factor_;
};

__device__ inline float sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + __expf(fminf(-x, 80.0F))) + (x != x ? x : 0.0F);
}
__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 operator*(float a, float4 b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }
__device__ inline float4 four_at(const float* values) { return *reinterpret_cast<const float4*>(values); }

// Stores up to `room` values, or all four at once if `target` is `aligned` for that.
__device__ inline void store_four(float* target, float4 four, int room, bool aligned) {
  if (aligned) {
    *reinterpret_cast<float4*>(target) = four;
    return;
  }
  const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < room) target[i] = values[i];
  }
}

// Sums over aligned groups of kLanes lanes; every lane gets the same bits.
template <int kLanes = kWarp>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int offset = kLanes / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

template <int kLanes = kWarp>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int offset = kLanes / 2; offset > 0; offset /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, offset));
  return value;
}

// The sum of the values of the lanes up to the calling one.
template <class T>
__device__ inline T inclusive_warp_sum(T value) {
#pragma unroll
  for (int offset = 1; offset < kWarp; offset *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, offset);
    if (lane_index() >= offset) value += earlier;
  }
  return value;
}

// Sums over a one-dimensional block of whole warps, all of whose threads must call it.
__device__ inline float block_sum(float value) {
  __shared__ float partial[kWarp];
  value = warp_sum(value);
  __syncthreads();
  if (lane_index() == 0) partial[warp_index()] = value;
  __syncthreads();
  return warp_sum(lane_index() < blockDim.x / kWarp ? partial[lane_index()] : 0.0F);
}

// True in the one block of `blocks` that arrives last; it then sees, through __ldcg, what the others wrote before.
__device__ inline bool arrives_last(int* ticket, int blocks) {
  __threadfence();
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    last = atomicInc(reinterpret_cast<unsigned*>(ticket), blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Whether `values` is aligned for float4 loads and stores.
__host__ __device__ inline bool holds_fours(const float* values) {
  return reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0;
}

// Whether the rows are whole aligned float4s.
inline bool holds_pieces(Rows<const float> rows) {
  return holds_fours(rows.data) && (rows.stride | rows.cols) % 4 == 0;
}

// Orders floats as unsigned integers do, with -0 equal to 0.
__device__ inline uint32_t ordered_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits ^ (bits >> 31 ? 0xFFFFFFFFU : 0x80000000U);
}

__device__ inline uint32_t as_bits(__half2 pair) { return reinterpret_cast<const uint32_t&>(pair); }
__device__ inline __half2 as_half2(uint32_t bits) { return reinterpret_cast<const __half2&>(bits); }

// Rounds two weights, which were checked at load. It saturates for the sake of 128 times an int8 scale, which can lie
// up to 1% past FP16's range.
__device__ inline uint32_t pack_weights(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto saturate = [](float x) { return fabsf(x) > kHalfMax ? copysignf(kHalfMax, x) : x; };
  return as_bits(__floats2half2_rn(saturate(low), saturate(high)));
#endif
}

// Rounds two activations to tensor-core operands. One that is past FP16's range becomes NaN (as infinity times zero),
// which reaches the logits and fails its request. An infinity could vanish on the way, in a sigmoid or a softmax.
__device__ inline uint32_t pack_operands(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return as_bits(__hfma2(pair, as_half2(0), pair));
}

// `target` is aligned to 8 bytes.
__device__ inline void store_halves(Half* target, float4 values) {
  *reinterpret_cast<uint2*>(target) = {pack_operands(values.x, values.y), pack_operands(values.z, values.w)};
}

// An L2 evict-first policy for weights, which are read only once a step. Without it they would evict the kernels' code
// and small arrays.
__device__ inline uint64_t read_once_policy() {
  uint64_t policy = 0;
#if __CUDA_ARCH__ >= 800
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#endif
  return policy;
}

// Loads weights without allocating in L1.
__device__ inline uint4 load_streaming(const void* address) {
  uint4 value;
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
#elif __CUDA_ARCH__ >= 750
  asm volatile("ld.global.cs.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
#else
  asm volatile("ld.global.cs.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
#endif
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address), "l"(read_once_policy()));
  return value;
}

// Loads weights through L1, for loads that share a 32-byte sector.
template <class T>
__device__ inline T load_weights(const T* address) {
#if __CUDA_ARCH__ >= 800
  T value;
  auto* words = reinterpret_cast<uint32_t*>(&value);
  if constexpr (sizeof(T) == 16) {
    asm("ld.global.nc.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "l"(address), "l"(read_once_policy()));
  } else if constexpr (sizeof(T) == 8) {
    asm("ld.global.nc.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
        : "=r"(words[0]), "=r"(words[1])
        : "l"(address), "l"(read_once_policy()));
  } else {
    static_assert(sizeof(T) == 4);
    asm("ld.global.nc.L2::cache_hint.u32 %0, [%1], %2;" : "=r"(words[0]) : "l"(address), "l"(read_once_policy()));
  }
  return value;
#else
  T value;
  auto* words = reinterpret_cast<uint32_t*>(&value);
  if constexpr (sizeof(T) == 16) {
    asm("ld.global.cs.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "l"(address));
  } else if constexpr (sizeof(T) == 8) {
    asm("ld.global.cs.nc.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(address));
  } else {
    asm("ld.global.cs.nc.u32 %0, [%1];" : "=r"(words[0]) : "l"(address));
  }
  return value;
#endif
}

// The same for two bytes, which fill a register.
__device__ inline uint32_t load_short_weights(const void* address) {
  uint32_t value;
#if __CUDA_ARCH__ >= 800
  asm("ld.global.nc.L2::cache_hint.u16 %0, [%1], %2;" : "=r"(value) : "l"(address), "l"(read_once_policy()));
#else
  asm("ld.global.nc.u16 %0, [%1];" : "=r"(value) : "l"(address));
#endif
  return value;
}

// Safe on any memory at any time, before await_earlier_kernels() too.
__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace volley::cuda
