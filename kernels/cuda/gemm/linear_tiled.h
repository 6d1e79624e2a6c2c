// The tiled GEMMs, for linear layers of many rows.
#pragma once

#include <span>

#include "base/carver.h"
#include "kernels/cuda/common/operands.h"
#include "kernels/cuda/common/queue.h"
#include "kernels/ops/dense.h"

namespace volley::cuda {

// out = weights * x * sigmoid(gate_logit)
struct TiledInput {
  Operands x;
  Rows<const float> gate_logit;  // empty for a factor of one
};

// Rounds `x` into `operands`, and pads it with zeros.
void round_operands(const Queue& queue, Rows<const float> x, const Operands& operands);

// Takes up to kMaxGemms GEMMs, and skips those with empty weights. `room` is for the sums of blocks that split the
// inputs: see split_sums_count().
void linear_tiled(const Queue& queue, const TiledInput& input, std::span<const Gemm> gemms, std::span<float> room = {});

// The outputs of some matrices side by side, each from a multiple of four on, as parts that are still to be added.
struct SplitSums {
  Rows<float> first;
  int splits = 1;  // the others follow the first
};
// For a caller whose next kernel can add the parts. `room` holds at least one.
SplitSums linear_split(const Queue& queue, const Operands& x, std::span<const Matrix> matrices, std::span<float> room);

// The three kernels that those two choose among.

// Whether the output is aligned so that every four values can be one 16-byte store.
bool stores_float4(const Gemm& gemm);
// The blocks that linear_streaming() launches for each split.
int streaming_blocks(int rows, std::span<const Gemm> gemms);
// The number of splits, up to `most`, with which it ends soonest.
int streaming_splits(const Architecture& architecture, int rows, std::span<const Gemm> gemms, int most);
// One launch for matrices of any formats. Split s stores its part `s * split_stride` values after the GEMMs' outputs.
void linear_streaming(const Queue& queue, const TiledInput& input, std::span<const Gemm> gemms, int splits = 1,
                      int64_t split_stride = 0);
// These two return false, having launched nothing, where they do not suit. Hopper's wgmma GEMM needs interleaved rows,
// GEMMs of one format for which stores_float4() holds, and splits of whole steps.
bool linear_large_tiles(const Queue& queue, const TiledInput& input, const Gemm& gemm);
bool linear_warpgroups(const Queue& queue, const TiledInput& input, std::span<const Gemm> gemms, int splits = 1,
                       int64_t split_stride = 0);
// The full tiles of that GEMM.
int warpgroup_tiles(int rows, int outputs);

}  // namespace volley::cuda
