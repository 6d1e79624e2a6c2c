#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/ops/mixture.h"
#include "kernels/scratch/mixture.h"

// The two ways to finish a mixture once the router's logits and the shared expert's first products are in `scratch`.
namespace volley::cuda {

// Whether mix_ungrouped applies a shared expert's down matrix in `format`. If not, `op.out` holds that result already.
constexpr bool fuses_shared_down(MatrixFormat format) {
  return format.encoding == MatrixEncoding::kF16 || format.encoding == MatrixEncoding::kInt8;
}

// Two launches.
void mix_ungrouped(const Queue& queue, const Mixture& op, const MixtureScratch& scratch);

// Reads scratch.operands. If there is a shared expert, `op.out` holds its result already.
void mix_grouped(const Queue& queue, const Mixture& op, const MixtureScratch& scratch);

}  // namespace volley::cuda
