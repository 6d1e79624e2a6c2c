#pragma once

#include <cstdint>
#include <span>

#include "kernels/formats/generated.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/awq_m1.h"
#include "kernels/ops/batch.h"
#include "kernels/ops/delta_net.h"
#include "kernels/ops/dense.h"
#include "kernels/ops/drafts.h"
#include "kernels/ops/moe.h"
#include "kernels/ops/residual.h"
#include "kernels/ops/sampling.h"
#include "kernels/ops/vision.h"
#include "kernels/ops/wire.h"
#include "kernels/reference/awq_m1.h"

namespace volley {

// The blocks of a model, on caller-owned buffers in the back end's memory. kernels/reference defines each of them.
// They run in the order of the calls, possibly after the call returns. Inputs and outputs do not overlap.
// Sums are FP32; a GPU rounds the operands of GEMMs to FP16, and one past that range becomes NaN.
class Operators {
 public:
  virtual ~Operators() = default;

  virtual void embed(const Batch& batch, const Embedding& embedding, Rows<float> residual) = 0;
  virtual void linear(Rows<const float> x, std::span<const Gemm> gemms) = 0;
  virtual void feed_forward(Rows<const float> x, const FeedForwardWeights& weights, Rows<float> out) = 0;
  virtual void write_residual(const ResidualWrite& write, Rows<float> residual) = 0;
  virtual void read_residual(const ResidualRead& op) = 0;
  virtual void inject_ngrams(const Batch& batch, const NgramInjection& op) = 0;
  virtual void delta_net(const Batch& batch, const DeltaNet& op) = 0;
  virtual void replay_delta_net(const DeltaNetReplay& op) = 0;
  virtual void attend(const Batch& batch, const Attention& op) = 0;
  virtual void fused_moe(const Moe& op) = 0;
  // Adds to op.out the routed experts that have a slot in op's table, for a step whose experts arrive in several
  // rounds. It must follow fused_moe() of the same rows with no other operator between, since it reuses those router
  // logits. The slots need no admit_experts(), and the counters do not change.
  virtual void add_experts(const Moe& op) = 0;
  // Rounds as its own contract says, and overflows to infinity. Back ends on the host use the reference's code.
  virtual void awq_m1(const AwqM1& op) { reference::awq_m1(op); }
  // Leaves the last positions of each segment in `history`.
  virtual void keep_history(const Batch& batch, Rows<const float> values, const History& history) = 0;
  // out[i] = in[indices[i]]; a negative index leaves its row as it is.
  virtual void gather_rows(Rows<const float> in, std::span<const int32_t> indices, Rows<float> out) = 0;
  virtual void sample(const Sampling& op) = 0;

  // `wire` has a wire_stride().
  virtual void pack_wire(Rows<const float> rows, Rows<Half> wire) = 0;
  virtual void unpack_wire(Rows<Half> wire, Rows<float> rows) = 0;
  virtual void add_wire(const WireSum& op) = 0;

  virtual void norm_draft_inputs(const DraftNorms& op) = 0;
  virtual void start_drafts(const DraftStart& op) = 0;
  // `guesses` are the samples of the pass that has just run.
  virtual void advance_drafts(const DraftChains& pass, std::span<const Sample> guesses) = 0;
  virtual void spread_logits(const LogitSpread& op) = 0;

  virtual void prepare_patches(const PatchInputs& op) = 0;
  virtual void layer_norm(const LayerNorm& op) = 0;
  // x = activation(x + bias)
  virtual void add_bias(Rows<float> x, std::span<const float> bias, Activation activation) = 0;
  virtual void store_patch_heads(const PatchProjection& op) = 0;
  virtual void attend_patches(const PatchAttention& op) = 0;

  // Completes slots whose first weight_bytes() were just filled, by making the QPN8 copy if the layout has one. Call it
  // before fused_moe() reads them.
  virtual void admit_experts(const ExpertPool& pool, Range slots) = 0;

  // Random weights in place, as kernels/formats/generated.h defines them.
  virtual void generate(const Matrix& matrix, uint64_t key, float deviation) = 0;
  virtual void generate(const ExpertPool& pool, uint64_t key, ExpertDeviations deviations) = 0;
};

}  // namespace volley
