// Asynchronous copies from global to shared memory (cp.async, cp.async.bulk) and mbarriers, from Hopper on. They
// compile to nothing for older cards, which never launch the kernels that use them.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/arithmetic.cuh"

namespace volley::cuda {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An mbarrier, at which both threads and bulk copies can arrive. Its phases alternate between 0 and 1.
class CopyBarrier {
 public:
  __device__ void start(int arrivals) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(address()),
                 "r"(arrivals)
                 : "memory");
#endif
  }

  __device__ void arrive() {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
#endif
  }

  // The phase will also wait for the copies that this thread has started with start_copy().
  __device__ void arrive_after_own_copies() {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
#endif
    arrive();
  }

  // Counts as one arrival, once the weights are there. Both addresses and the size are multiples of 16.
  // The target is shared::cta because on sm_120 shared::cluster calls into the driver, which takes gigabytes for that.
  __device__ void copy(const void* weights, uint32_t bytes, void* target) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%2], [%3], %1, [%0], %4;" ::"r"(
            address()),
        "r"(bytes), "r"(shared_address(target)), "l"(weights), "l"(read_once_policy())
        : "memory");
#endif
  }

  __device__ bool has_passed(int phase) {
    uint32_t passed = 1;
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed)
                 : "r"(address()), "r"(phase)
                 : "memory");
#endif
    return passed != 0;
  }

  __device__ void await(int phase) {
#if __CUDA_ARCH__ >= 900
    uint32_t over = 0;
    while (over == 0) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(over)
                   : "r"(address()), "r"(phase)
                   : "memory");
    }
#endif
  }

 private:
  __device__ uint32_t address() const { return shared_address(&state_); }

  uint64_t state_;
};

// Orders later calls of CopyBarrier::copy() and start_wgmma() after the accesses to shared memory that this thread
// has waited for.
__device__ inline void fence_before_copies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Prefetches into L2 without the evict-first policy, so that the data stays until a later kernel reads it. The address
// and the size are multiples of 16.
__device__ inline void prefetch_bulk(const void* data, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
#endif
}

__device__ inline void start_copy(const float* scale, float* target) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 4, %2;" ::"r"(shared_address(target)), "l"(scale),
               "l"(read_once_policy())
               : "memory");
#endif
}

// `target` is a shared_address().
__device__ inline void start_copy(const uint4* operands, uint32_t target) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(operands) : "memory");
#endif
}

// Waits for the copies that this thread started with start_copy().
__device__ inline void await_own_copies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace volley::cuda
