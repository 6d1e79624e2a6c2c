// Turns GEMMs and their plan into a launch of the GEMV.

#include <vector>

#include "kernels/cuda/gemv/gemv_kernel.cuh"

namespace volley::cuda {
namespace {

GemvMatrix matrix_of(const Matrix& matrix, void* out, int64_t out_stride) {
  return {{matrix, choose_reader(matrix.format, matrix.cols)}, out, static_cast<int>(out_stride), matrix.rows};
}

// `op` has its input, and the first `count` matrices.
void plan_and_launch(const Queue& queue, Gemv op, int count) {
  const std::span matrices(op.matrices, count);
  const int slots = op.gated ? 2 : 1;
  std::vector<GemvMatrixShape> shapes;
  for (const auto& [weights, out, stride, rows, block_rows, first_block] : matrices) {
    shapes.push_back({weights.reader, rows, size_t{weights.row_bytes + weights.scale_row_bytes} * slots, slots});
  }
  op.cols = matrices.front().weights.matrix.cols;
  const GemvPlan plan = plan_gemv(queue.architecture, shapes, op.cols, op.x.rows);
  int blocks = 0;
  for (int i = 0; i < count; ++i) {
    GemvMatrix& matrix = matrices[i];
    matrix.block_rows = plan.block_rows[i];
    matrix.first_block = blocks;
    blocks += ceil_div(matrix.rows, matrix.block_rows);
  }
  op.teams = plan.teams;
  op.parts = plan.parts;
  op.slice_cols = plan.slice_cols;
  op.window_cols = plan.parts * plan.slice_cols;
  op.input_offset = plan.input_offset;
  op.input_stride = plan.input_stride;
  op.sums_offset = plan.sums_offset;
  op.by_parts = Divisor(plan.parts);
  op.by_rows = Divisor(op.x.rows);
  op.pieces = Pieces(op.window_cols / (op.x.kind == GemvInput::Kind::kHalves ? 8 : 4));
  const LaunchShape shape{.grid = dim3(blocks),
                          .block = dim3(plan.teams * plan.parts * kWarp),
                          .shared_bytes = static_cast<size_t>(plan.shared_bytes),
                          .shared_percent = std::max(kBesideGemv, plan.shared_percent)};
  if (op.x.rows == 1) return launch_one_row_gemv(queue, shape, op);
  op.x.rows <= kMmaColumns ? launch_narrow_gemv(queue, shape, op) : launch_wide_gemv(queue, shape, op);
}

int64_t bytes_between(const void* from, const void* to) {
  return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

}  // namespace

void gemv(const Queue& queue, const GemvInput& x, std::span<const Gemm> gemms, Rows<const float> gate_logit) {
  Gemv op{.x = x, .gate_logit = gate_logit};
  int count = 0;
  for (const auto& [weights, out] : gemms) {
    if (!weights.empty()) op.matrices[count++] = matrix_of(weights, out.data, out.stride);
  }
  if (count > 0) plan_and_launch(queue, op, count);
}

void gemv_swiglu(const Queue& queue, const GemvInput& x, const Matrix& gate, const Matrix& up, Rows<Half> out) {
  Gemv op{.matrices = {matrix_of(gate, out.data, out.stride)}, .x = x, .gated = true};
  GemvMatrix& both = op.matrices[0];
  both.rows = round_up(gate.rows, 8);
  both.weights.code_stride = bytes_between(gate.codes, up.codes);
  both.weights.scale_stride = bytes_between(gate.scales, up.scales);
  plan_and_launch(queue, op, 1);
}

}  // namespace volley::cuda
