// The fused MoE operator. It multiplies by the router and the shared expert, serves cache misses, and chooses the
// expert kernels by the number of rows:
//   Q2_0, 1 to 8                       q2_dp4a.cu
//   Q2_0 with QPN8 on Volta, 9 to 256  q2_qpn8.cu
//   1; from Hopper on, 2 as well       experts_ungrouped.cu
//   while experts have few rows each   experts_small_m.cu
//   more                               experts_grouped.cu, on Hopper with experts_warpgroups.cu

#include <array>
#include <span>

#include "kernels/cuda/gemm/linear_tiled.h"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/ops.h"
#include "kernels/gemv_shape.h"

namespace volley::cuda {

namespace {

// With fewer rows, the small-M path's extra launches cost more than sharing experts among rows saves.
int fewest_small_m_rows(const Architecture& architecture) { return architecture.dependent_launch() ? 3 : 2; }

// The small-M kernels read rows that are not interleaved.
Operands operands_for(const Queue& queue, const Moe& op, const MoeScratch& buffers) {
  return takes_small_m(op.shape, op.weights.pool.layout.format, op.x.rows)
             ? Operands{buffers.operands}
             : as_operands(queue.architecture, buffers.operands);
}

void multiply_pairs(const Queue& queue, const Moe& op, const MoeScratch& buffers, bool accumulate) {
  takes_small_m(op.shape, op.weights.pool.layout.format, op.x.rows) ? moe_small_m(queue, op, buffers)
                                                                    : moe_grouped(queue, op, buffers);
  sum_routes(queue, op, buffers, accumulate);
}

// Runs the experts, once `buffers` holds the router's logits and the shared expert's gate and up.
void finish_moe(const Queue& queue, const Moe& op, const MoeScratch& buffers, Carver scratch) {
  const MoeWeights& weights = op.weights;
  const int rows = op.x.rows;
  const Q2Kernel q2 = choose_q2_kernel(queue.architecture, weights.pool.layout, op.shape.top_k, rows);
  const bool ungrouped = q2 == Q2Kernel::kDp4a || rows < fewest_small_m_rows(queue.architecture);
  if (op.shape.shared_width > 0 &&
      !(ungrouped ? fuses_shared_down(weights.shared.down.format) : groups_with_shared_down(op))) {
    linear_gated(queue,
                 {.gate = buffers.shared_gate,
                  .up = buffers.shared_up,
                  .down = weights.shared.down,
                  .gate_logit = buffers.shared_logit,
                  .out = op.out},
                 scratch);
  }
  if (q2 == Q2Kernel::kDp4a) return moe_dp4a(queue, op, buffers);
  if (q2 == Q2Kernel::kQpn8) return moe_qpn8(queue, op, buffers, scratch);
  if (ungrouped) return moe_ungrouped(queue, op, buffers);
  multiply_pairs(queue, op, buffers, /*accumulate=*/op.shape.shared_width > 0);
}

}  // namespace

void fused_moe(const Queue& queue, const Moe& op, Carver scratch) {
  const MoeShape& shape = op.shape;
  if (shape.top_k < 1 || shape.top_k > MoeShape::kMaxTopK || shape.top_k > shape.experts ||
      shape.experts > MoeShape::kMaxExperts) {
    throw BadInput("an MoE layer chooses 1 to {} of at most {} experts, not {} of {}", MoeShape::kMaxTopK,
                   MoeShape::kMaxExperts, shape.top_k, shape.experts);
  }
  if (op.x.rows == 0) return;
  const MoeScratch buffers = carve_moe(shape, op.x.rows, scratch);
  const MoeWeights& weights = op.weights;
  const bool shared = shape.shared_width > 0;
  const std::array<Gemm, 4> all{{{weights.router, buffers.logits},
                                 {weights.shared.gate, buffers.shared_gate},
                                 {weights.shared.up, buffers.shared_up},
                                 {weights.shared_gate, buffers.shared_logit}}};
  const auto gemms = std::span(all).first(shared ? all.size() : 1);
  const int rows = op.x.rows;
  if (rows <= kFewRows) {
    linear(queue, op.x, gemms, scratch, op.upcoming);
  } else {
    const Operands operands = operands_for(queue, op, buffers);
    round_operands(queue, op.x, operands);
    linear_tiled(queue, {operands}, gemms, Carver(scratch).take<float>(split_sums_count(shape.hidden, rows)));
  }
  if (!op.script.tokens.empty()) favour_scripted(queue, op, buffers);
  if (op.misses == nullptr) return finish_moe(queue, op, buffers, scratch);
  if (rows > kMaxMissRows) throw Failure("an MoE layer handles the misses of {} rows, not of {}", kMaxMissRows, rows);
  finish_moe(queue, fetch_misses(queue, op, buffers), buffers, scratch);
  join_host(queue, op);
}

void add_experts(const Queue& queue, const Moe& op, Carver scratch) {
  if (op.x.rows <= kMaxMissRows) throw Failure("experts are added to over {} rows, not to {}", kMaxMissRows, op.x.rows);
  Moe part = op;
  part.counters = {};
  part.shape.shared_width = 0;
  multiply_pairs(queue, part, carve_moe(op.shape, op.x.rows, scratch), /*accumulate=*/true);
}

}  // namespace volley::cuda
