// The families of expert kernels that moe.cu chooses among. Each finishes an MoE layer once `scratch` holds the
// router's logits and the shared expert's gate and up.
#pragma once

#include "kernels/cuda/common/queue.h"
#include "kernels/ops/expert_misses.h"
#include "kernels/ops/moe.h"
#include "kernels/scratch/moe.h"

namespace volley::cuda {

// Whether moe_ungrouped applies a shared expert's down matrix in `format`. If not, the caller first leaves that result
// in `op.out`.
constexpr bool fuses_shared_down(MatrixFormat format) {
  return format.encoding == MatrixEncoding::kF16 || format.encoding == MatrixEncoding::kInt8 ||
         (format.packed() && format.packing == kQ8ZeroPacking);
}

// The most bytes to prefetch: what stays in L2 on the smallest cards of a generation.
constexpr size_t prefetch_budget(const Architecture& architecture) {
  return architecture.code >= 89 ? 20 * kMiB : 3 * kMiB;
}

// Applies op.script to the router's logits.
void favour_scripted(const Queue& queue, const Moe& op, const MoeScratch& scratch);

// Counts the routes, and fetches each absent expert or gives it to the CPU. Returns `op` with a slot table of the
// experts that are then on the GPU.
Moe fetch_misses(const Queue& queue, const Moe& op, const MoeScratch& scratch);
// Follows the expert kernels, and adds the CPU's part to `op.out`.
void join_host(const Queue& queue, const Moe& op);

// An expert GEMV for each (row, route) pair, in two launches.
void moe_ungrouped(const Queue& queue, const Moe& op, const MoeScratch& scratch);

// The grouped GEMM. It reads scratch.operands and leaves the shared expert out. With `accumulate` it adds to `op.out`.
void moe_grouped(const Queue& queue, const Moe& op, const MoeScratch& scratch, bool accumulate);

// The small-M GEMM. If there is a shared expert, `op.out` must already hold its result.
void moe_small_m(const Queue& queue, const Moe& op, const MoeScratch& scratch);

// The end of moe_grouped and moe_small_m: adds up scratch.results.
void sum_routes(const Queue& queue, const Moe& op, const MoeScratch& scratch, bool accumulate);

// The start of moe_grouped: routes the rows, and fills scratch.order and scratch.batches. `most_pairs` is at least
// ExpertBatch::kMaxPairs, and a multiple of 16.
void group_pairs(const Queue& queue, const Moe& op, const MoeScratch& scratch, int most_pairs = ExpertBatch::kMaxPairs);
// group_pairs() and both grouped GEMMs, with Hopper's wgmma. It returns false, having launched nothing, where the mma
// kernels suit better.
bool multiply_by_warpgroups(const Queue& queue, const Moe& op, const MoeScratch& scratch);

// These replace the kernels above where choose_q2_kernel() says so. `free` is the workspace that follows `scratch`.
void moe_dp4a(const Queue& queue, const Moe& op, const MoeScratch& scratch);
void moe_qpn8(const Queue& queue, const Moe& op, const MoeScratch& scratch, Carver free);

}  // namespace volley::cuda
