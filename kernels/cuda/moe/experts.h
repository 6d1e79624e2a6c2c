// The families of expert kernels that moe.cu chooses among. Each finishes an MoE layer once `scratch` holds the
// router's logits and the shared expert's gate and up.
#pragma once

#include "kernels/cuda/common/light_formats.h"
#include "kernels/cuda/common/queue.h"
#include "kernels/ops/expert_misses.h"
#include "kernels/ops/moe.h"
#include "kernels/scratch/moe.h"

namespace volley::cuda {

// Whether moe_ungrouped applies a shared expert's down matrix in `format`. If not, the caller first leaves that result
// in `op.out`.
constexpr bool fuses_shared_down(MatrixFormat format) { return decodes_lightly(format); }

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

// The grouped and the small-M GEMM. They read scratch.operands and leave each pair's result in scratch.results.
void moe_grouped(const Queue& queue, const Moe& op, const MoeScratch& scratch);
void moe_small_m(const Queue& queue, const Moe& op, const MoeScratch& scratch);
// What follows them. With `accumulate` it adds to `op.out`.
void sum_routes(const Queue& queue, const Moe& op, const MoeScratch& scratch, bool accumulate);

// Their start: routes the rows, and returns `scratch` with its order and batches filled. `batch_pairs` is
// ExpertBatch::kSmallest or a multiple of 16. Up to kFewRows are also rounded into scratch.operands.
MoeScratch group_pairs(const Queue& queue, const Moe& op, MoeScratch scratch, int batch_pairs);
// Whether that also leaves the shared expert's result in `op.out`.
bool groups_with_shared_down(const Moe& op);
// group_pairs() and both grouped GEMMs, with Hopper's wgmma. It returns false, having launched nothing, where the mma
// kernels suit better.
bool multiply_by_warpgroups(const Queue& queue, const Moe& op, const MoeScratch& scratch);

// These replace the kernels above where choose_q2_kernel() says so. `free` is the workspace that follows `scratch`.
void moe_dp4a(const Queue& queue, const Moe& op, const MoeScratch& scratch);
void moe_qpn8(const Queue& queue, const Moe& op, const MoeScratch& scratch, Carver free);

}  // namespace volley::cuda
