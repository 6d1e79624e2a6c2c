#include <array>
#include <span>

#include "kernels/cuda/experts.h"
#include "kernels/cuda/ops.h"

namespace volley::cuda {

void mix_experts(const Queue& queue, const Mixture& op, Carver scratch) {
  const MixtureShape& shape = op.shape;
  if (shape.top_k < 1 || shape.top_k > MixtureShape::kMaxTopK || shape.top_k > shape.experts ||
      shape.experts > MixtureShape::kMaxExperts) {
    throw BadInput("a mixture chooses 1 to {} of at most {} experts, not {} of {}", MixtureShape::kMaxTopK,
                   MixtureShape::kMaxExperts, shape.top_k, shape.experts);
  }
  if (op.x.rows == 0) return;
  const MixtureScratch buffers = carve_mixture(shape, op.x.rows, scratch);
  const MixtureWeights& weights = op.weights;
  const bool shared = shape.shared_width > 0;
  const std::array<Product, 4> all{{{weights.router, buffers.logits},
                                    {weights.shared.gate, buffers.shared_gate},
                                    {weights.shared.up, buffers.shared_up},
                                    {weights.shared_gate, buffers.shared_logit}}};
  const auto products = std::span(all).first(shared ? all.size() : 1);
  const bool grouped = op.x.rows > kMaxUngroupedRows;
  if (grouped) {
    round_operands(queue, op.x, buffers.operands);
    for (const Product& product : products) {
      project_tiled(queue, {.x = buffers.operands, .weights = product.weights, .out = product.out});
    }
  } else {
    project(queue, op.x, products, scratch);
  }
  if (shared && (grouped || !fuses_shared_down(weights.shared.down.format))) {
    project_gated(queue,
                  {.gate = buffers.shared_gate,
                   .up = buffers.shared_up,
                   .down = weights.shared.down,
                   .gate_logit = buffers.shared_logit,
                   .out = op.out},
                  scratch);
  }
  const Q2Kernel q2 = choose_q2_kernel(queue.architecture, weights.pool.layout, shape.top_k, op.x.rows);
  if (q2 == Q2Kernel::kDp4a) return mix_dp4a(queue, op, buffers);
  if (q2 == Q2Kernel::kQpn8) return mix_qpn8(queue, op, buffers, scratch);
  grouped ? mix_grouped(queue, op, buffers) : mix_ungrouped(queue, op, buffers);
}

}  // namespace volley::cuda
