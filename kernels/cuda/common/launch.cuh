// Launching kernels so that one starts while earlier ones still run, which hides the launch latency and lets it fetch
// its weights early. From Hopper on that is programmatic dependent launch (PDL). Older cards chain the kernels that
// take a Link and make a Turn (chains.h). Comments in these folders call await_earlier_kernels(), or Turn::await(),
// "the wait". Every kernel keeps three rules:
//  1. It calls release_next_kernel() first, and every thread with work calls await_earlier_kernels(); some block must.
//  2. Before that wait it writes nothing, and reads only what no kernel of this step writes before it: weights, the
//     Batch, and its own state from earlier steps. A step begins with a copy, which nothing overlaps.
//  3. It reads what kernels write without __ldg or __restrict__, which would let a load move above the wait.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "kernels/cuda/common/clock.cuh"
#include "kernels/cuda/common/queue.h"

namespace volley::cuda {

__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The loop runs once. It is there because in straight-line code ptxas would move the wait above the loads that are
// meant to precede it.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  uint32_t multiprocessor;
#pragma unroll 1
  do {
    asm volatile("mov.u32 %0, %%smid; griddepcontrol.wait;" : "=r"(multiprocessor)::"memory");
  } while (multiprocessor == ~0U);
#endif
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kOverlappingCode = false;
#else
inline constexpr bool kOverlappingCode = true;
#endif

// For __launch_bounds__. With PDL, a block that uses only half of an SM's registers can start beside a block of the
// kernel before it. Blackwell's code would spill within that half.
#if __CUDA_ARCH__ == 900
inline constexpr int kBlocksSideBySide = 2;
#else
inline constexpr int kBlocksSideBySide = 1;
#endif

// For a kernel with nothing to fetch early.
__device__ inline void enter_kernel() {
  release_next_kernel();
  await_earlier_kernels();
}

// Returns once `counter`, which is one of link.awaited, has counted all of that kernel's blocks.
__device__ inline void poll(const Link& link, const uint32_t& counter) {
  constexpr uint32_t kPollsPerLook = 1024;  // at the clock, which is slow to read
  uint32_t began = 0;
#pragma unroll 1
  for (uint32_t polls = 1;; ++polls) {
    uint32_t blocks;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(blocks) : "l"(&counter) : "memory");
    if (blocks == link.awaited_blocks) return;
    if (polls % kPollsPerLook != 0) continue;
    const uint32_t now = nanoseconds() >> 30;
    if (polls == kPollsPerLook) began = now;
    if (now - began > link.patience_seconds) __trap();
  }
}

// A block's turn among the kernels of a step: the functions above, for a kernel that older cards chain. All its threads
// make one, and they call each member together or not at all. No barrier may follow a thread's return.
class Turn {
 public:
  struct ReleasedLater {};

  __device__ explicit Turn(const Link& link) : link_(link) { release(); }
  __device__ Turn(const Link& link, ReleasedLater /*tag*/) : link_(link) {}
  Turn(const Turn&) = delete;
  __device__ ~Turn() {
    if (kOverlappingCode || link_.own == nullptr) return;
    meet();
    if (threadIdx.x == 0)
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&link_.own->finished) : "memory");
  }

  __device__ void release() const {
    release_next_kernel();
    if (!kOverlappingCode && link_.own != nullptr && threadIdx.x == 0) atomicAdd(&link_.own->released, 1);
  }
  // For a kernel that reads, before the wait, what the one before had stored and fenced when it released.
  __device__ void await_release() const { await_blocks(&Progress::released); }
  __device__ void await() const {
    await_earlier_kernels();
    await_blocks(&Progress::finished);
  }

 private:
  // The warps may come from different places in the code.
  __device__ static void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

  __device__ void await_blocks(uint32_t Progress::* counter) const {
    if (kOverlappingCode || link_.awaited == nullptr) return;
    if (threadIdx.x == 0) poll(link_, link_.awaited->*counter);
    meet();
  }

  const Link& link_;
};

namespace detail {

template <auto kKernel>
struct Registered {
  static inline const void* const address = kernel_registry().emplace_back(reinterpret_cast<const void*>(kKernel));
};

template <class... Parameters>
void launch(void (*)(Parameters...), const void* address, const Queue& queue, std::string_view name,
            const LaunchShape& shape, std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments..., nullptr};
  queue.launch(address, name, shape, pointers);
}

template <class... Parameters>
void launch(void (*)(Link, Parameters...), const void* address, const Queue& queue, std::string_view name,
            const LaunchShape& shape, std::type_identity_t<Parameters>... arguments) {
  Link link;
  void* pointers[] = {&link, &arguments..., nullptr};
  queue.launch(address, name, shape, pointers, &link);
}

}  // namespace detail

// An empty grid launches nothing. A kernel's Link is not among the arguments.
template <auto kKernel, class... Arguments>
void launch(const Queue& queue, std::string_view name, const LaunchShape& shape, const Arguments&... arguments) {
  detail::launch(kKernel, detail::Registered<kKernel>::address, queue, name, shape, arguments...);
}

}  // namespace volley::cuda
