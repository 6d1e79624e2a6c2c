// Packs rows for the way to other tensor ranks, and unpacks or adds those that have come: see kernels/ops/wire.h.

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 256;

__device__ float& scale_of(Rows<Half> wire, int row) { return *reinterpret_cast<float*>(scale_place(wire, row)); }

// A block for each row, which it reads a second time from the caches.
__global__ void __launch_bounds__(kThreads) pack_kernel(Rows<const float> rows, Rows<Half> wire) {
  __shared__ float tops[kThreads / kWarp];
  enter_kernel();
  const OperandRow<float> row{rows[blockIdx.x], rows.cols};
  float top = 0;
#pragma unroll 4
  for (int col = 4 * threadIdx.x; col < rows.cols; col += 4 * kThreads) {
    const float4 four = row.fetch(col);
    top = fmaxf(top, fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
  }
  top = warp_max(top);
  if (lane_index() == 0) tops[warp_index()] = top;
  __syncthreads();
  const float scale = wire_scale(warp_max(tops[lane_index() % (kThreads / kWarp)]));
  if (threadIdx.x == 0) scale_of(wire, blockIdx.x) = scale;
  const float factor = __frcp_rn(scale);
#pragma unroll 4
  for (int col = 4 * threadIdx.x; col < rows.cols; col += 4 * kThreads) {
    const float4 four = factor * row.fetch(col);
    *reinterpret_cast<uint2*>(wire[blockIdx.x] + col) = {as_bits(__floats2half2_rn(four.x, four.y)),
                                                         as_bits(__floats2half2_rn(four.z, four.w))};
  }
}

// Grid: (row, columns). Unless it `adds`, it starts from zero.
__global__ void __launch_bounds__(kThreads) add_kernel(WireSum op, bool adds) {
  enter_kernel();
  const int col = 4 * (blockIdx.y * kThreads + threadIdx.x);
  if (col >= op.rows.cols) return;
  const OperandRow<float> row{op.rows[blockIdx.x], op.rows.cols};
  float4 sums = adds ? row.fetch(col) : float4{};
#pragma unroll 4
  for (int part = 0, at = blockIdx.x; at < op.parts.rows; ++part, at += op.part_rows) {
    if (part == op.skipped) continue;
    const uint2 pairs = *reinterpret_cast<const uint2*>(op.parts[at] + col);
    const float2 low = __half22float2(as_half2(pairs.x));
    const float2 high = __half22float2(as_half2(pairs.y));
    sums = sums + scale_of(op.parts, at) * float4{low.x, low.y, high.x, high.y};
  }
  store_four(op.rows[blockIdx.x] + col, sums, op.rows.cols - col, row.whole());
}

void launch_sum(const Queue& queue, std::string_view name, const WireSum& op, bool adds) {
  launch<add_kernel>(queue, name, {dim3(op.rows.rows, ceil_div(op.rows.cols, 4 * kThreads)), kThreads}, op, adds);
}

}  // namespace

void pack_wire(const Queue& queue, Rows<const float> rows, Rows<Half> wire) {
  launch<pack_kernel>(queue, "wire_pack", {dim3(rows.rows), kThreads}, rows, wire);
}

void unpack_wire(const Queue& queue, Rows<Half> wire, Rows<float> rows) {
  launch_sum(queue, "wire_unpack", {wire.first(rows.rows), rows.rows, /*skipped=*/-1, rows}, false);
}

void add_wire(const Queue& queue, const WireSum& op) { launch_sum(queue, "wire_add", op, true); }

}  // namespace volley::cuda
