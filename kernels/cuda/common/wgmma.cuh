// Wrappers for Hopper's wgmma instructions, in which a warpgroup (four warps) multiplies weights in registers by
// activations in shared memory. Only sm_90a code has them.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/async_copy.cuh"
#include "kernels/cuda/common/squares.cuh"

namespace volley::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;

// These two set each thread's register count (setmaxnreg). What one warpgroup gives up, another of its block can take.
template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  if constexpr (kWarpgroupCode) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void take_registers() {
  if constexpr (kWarpgroupCode) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Rows of 64 FP16 values in shared memory, aligned to kAlignment. They have wgmma's 128-byte swizzle: octet (eight
// values) i of row r lies at place i ^ r % 8.
template <int kCount>
struct Swizzled {
  static constexpr int kRows = kCount;
  static constexpr int kAlignment = 1024;

  uint4 octets[kRows][8];

  __device__ uint4* octet(int row, int i) { return &octets[row][i ^ row % 8]; }
  // The wgmma descriptor of the first 16 values of each row. That of the next 16 is greater by two.
  __device__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | uint64_t{kAlignment / 16} << 32 | uint64_t{kAlignment / 16} << 16 |
           shared_address(this) % (1 << 18) / 16;
  }
};
using SwizzledRows = Swizzled<128>;

// An instruction names its sums one by one, and eight more for every 16 rows.
#define VOLLEY_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define VOLLEY_SUMS_32 VOLLEY_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define VOLLEY_SUMS_48 VOLLEY_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define VOLLEY_SUMS_64 VOLLEY_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define VOLLEY_SUMS_80 VOLLEY_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define VOLLEY_SUMS_96 VOLLEY_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define VOLLEY_SUMS_112 VOLLEY_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define VOLLEY_SUMS_128 VOLLEY_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define VOLLEY_FOUR(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define VOLLEY_SIXTEEN(i) VOLLEY_FOUR(i), VOLLEY_FOUR((i) + 1), VOLLEY_FOUR((i) + 2), VOLLEY_FOUR((i) + 3)
#define VOLLEY_WGMMA(n)                                                                      \
  if constexpr (kWarpgroupCode && kRows == (n))                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" VOLLEY_SUMS_##n    \
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"                                   \
               : VOLLEY_SIXTEEN(0), VOLLEY_SIXTEEN(4), VOLLEY_SIXTEEN(8), VOLLEY_SIXTEEN(12) \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(rows))

// Starts D(64 x kRows) += A(64 x 16) B, where B's columns are the first of some SwizzledRows. Each warp has 16 rows
// of A and D, laid out as for mma_m16n8k16, with d[i] for columns 8i to 8i + 7.
template <int kRows>
__device__ __forceinline__ void start_wgmma(float (&d)[SwizzledRows::kRows / 8][4], uint32_t a0, uint32_t a1,
                                            uint32_t a2, uint32_t a3, uint64_t rows) {
  VOLLEY_WGMMA(16);
  VOLLEY_WGMMA(32);
  VOLLEY_WGMMA(48);
  VOLLEY_WGMMA(64);
  VOLLEY_WGMMA(80);
  VOLLEY_WGMMA(96);
  VOLLEY_WGMMA(112);
  VOLLEY_WGMMA(128);
}

#define VOLLEY_SQUARE(i)                                                                                        \
  "+f"(d[i].values[0]), "+f"(d[i].values[1]), "+f"(d[i].values[2]), "+f"(d[i].values[3]), "+f"(d[i].values[4]), \
      "+f"(d[i].values[5]), "+f"(d[i].values[6]), "+f"(d[i].values[7])

// The same for four or five squares of sums, and for any descriptor. B is stored along its columns if kTransposed.
template <bool kTransposed, int kSquares>
__device__ __forceinline__ void start_wgmma(SquareSums* d, const LeftSquare& a, uint64_t b) {
  static_assert(kSquares == 4 || kSquares == 5);
  if constexpr (kWarpgroupCode && kSquares == 4) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" VOLLEY_SUMS_64
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : VOLLEY_SQUARE(0), VOLLEY_SQUARE(1), VOLLEY_SQUARE(2), VOLLEY_SQUARE(3)
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b), "n"(int{kTransposed}));
  } else if constexpr (kWarpgroupCode) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n80k16.f32.f16.f16 {" VOLLEY_SUMS_80
                 "}, {%40, %41, %42, %43}, %44, 1, 1, 1, %45;"
                 : VOLLEY_SQUARE(0), VOLLEY_SQUARE(1), VOLLEY_SQUARE(2), VOLLEY_SQUARE(3), VOLLEY_SQUARE(4)
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b), "n"(int{kTransposed}));
  }
}

// For four squares of sums, with A in shared memory too.
__device__ __forceinline__ void start_wgmma(SquareSums* d, uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" VOLLEY_SUMS_64 "}, %32, %33, 1, 1, 1, 0, 0;"
               : VOLLEY_SQUARE(0), VOLLEY_SQUARE(1), VOLLEY_SQUARE(2), VOLLEY_SQUARE(3)
               : "l"(a), "l"(b));
#endif
}

// These two enclose calls of start_wgmma(), whose registers nothing else may touch in between. They must be in the same
// iteration of a loop: ptxas does not see a wgmma that is still running from the last iteration, and reuses its
// weights' registers.
__device__ __forceinline__ void begin_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}
__device__ __forceinline__ void await_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#endif
}

// The compiler does not know that a wait changes the sums. This keeps their uses on one side of it.
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& operand) { asm volatile("" : "+r"(operand)::"memory"); }

template <int kCount>
__device__ __forceinline__ void pin_all(SquareSums (&squares)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount * SquareSums::kValues; ++i)
    pin(squares[i / SquareSums::kValues].values[i % SquareSums::kValues]);
}

// Makes the weights of a softmax the left operands of the next wgmma.
template <int kCount>
__device__ __forceinline__ void round_and_pin(const SquareSums (&weights)[kCount], LeftSquare (&operands)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    operands[i] = weights[i].template rounded</*kInRange=*/true>();
#pragma unroll
    for (uint32_t& pair : operands[i].pairs) pin(pair);
  }
}

}  // namespace volley::cuda
