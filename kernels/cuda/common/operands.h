// The layout of a GEMM's FP16 activations in scratch memory.
#pragma once

#include "base/half.h"
#include "base/rows.h"
#include "kernels/architecture.h"
#include "kernels/scratch/dense.h"

namespace volley::cuda {

// The FP16 input of a GEMM of many rows. Rows are aligned to 16 bytes, and padded with zeros to whole chunks.
//
// A tensor core takes one pair of weights from each of the four lanes, and wgmma wants the matching inputs side by
// side. So `interleaved` rows have pair p of a step's chunk c as pair 4p + c of that step.
struct Operands : Rows<Half> {
  bool interleaved = false;

  constexpr int place(int col) const {
    return interleaved ? col - col % kStepInputs + 8 * (col % 16 / 2) + 2 * (col % kStepInputs / 16) + col % 2 : col;
  }
};

// Interleaves the rows if Hopper's wgmma kernel may multiply them.
constexpr Operands as_operands(const Architecture& architecture, Rows<Half> rows) {
  return {rows, architecture.warpgroups && rows.rows >= kFewestWarpgroupRows && rows.cols % kStepInputs == 0};
}

}  // namespace volley::cuda
