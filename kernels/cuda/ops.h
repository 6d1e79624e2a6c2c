// The operators of kernels/operators.h on a GPU. Each function chooses its kernels from the sizes, formats and
// architecture, and launches them on `queue`. `scratch` is the free part of the workspace.
#pragma once

#include "base/carver.h"
#include "kernels/cuda/common/queue.h"
#include "kernels/operators.h"

namespace volley::cuda {

void embed(const Queue& queue, const Batch& batch, const Embedding& embedding, Rows<float> residual);
void gather_rows(const Queue& queue, Rows<const float> in, std::span<const int32_t> indices, Rows<float> out);
void generate(const Queue& queue, const Matrix& matrix, uint64_t key, float deviation);
void generate(const Queue& queue, const ExpertPool& pool, uint64_t key, ExpertDeviations deviations);

void read_through(const Queue& queue, std::span<const std::byte> memory);

// Needs linear_scratch_bytes(x.cols, x.rows). `upcoming` names weights to prefetch, as Moe::upcoming does.
void linear(const Queue& queue, Rows<const float> x, std::span<const Gemm> gemms, Carver scratch,
            std::span<const Matrix> upcoming = {});
// The one-row GEMV from Hopper on. It returns false, having launched nothing, if it cannot take the card or the shapes.
bool linear_streamed(const Queue& queue, Rows<const float> x, std::span<const Gemm> gemms,
                     std::span<const Matrix> upcoming);

// The second half of a feed-forward block: out = sigmoid(gate_logit) * down * (silu(gate) . up).
struct GatedGemm {
  Rows<const float> gate;
  Rows<const float> up;
  Matrix down;
  Rows<const float> gate_logit;  // [rows, 1]; empty for a factor of one
  Rows<float> out;
};
// Needs linear_scratch_bytes(gate.cols, gate.rows). One launch for up to kFewRows.
void linear_gated(const Queue& queue, const GatedGemm& op, Carver scratch);
void feed_forward(const Queue& queue, Rows<const float> x, const FeedForwardWeights& weights, Rows<float> out,
                  Carver scratch);

// For up to kFewRows rounded rows, and weights for which decodes_lightly() holds.
void linear_small_m(const Queue& queue, Rows<const Half> x, std::span<const Gemm> gemms);

void write_residual(const Queue& queue, const ResidualWrite& write, Rows<float> residual);
void read_residual(const Queue& queue, const ResidualRead& op, Carver scratch);
void inject_ngrams(const Queue& queue, const Batch& batch, const NgramInjection& op, Carver scratch);
void delta_net(const Queue& queue, const Batch& batch, const DeltaNet& op, Carver scratch);
void replay_delta_net(const Queue& queue, const DeltaNetReplay& op);
void keep_history(const Queue& queue, const Batch& batch, Rows<const float> values, const History& history);
void attend(const Queue& queue, const Batch& batch, const Attention& op, Carver scratch);
void admit_experts(const Queue& queue, const ExpertPool& pool, Range slots);
void fused_moe(const Queue& queue, const Moe& op, Carver scratch);
void add_experts(const Queue& queue, const Moe& op, Carver scratch);
// The arrays must be on the current device.
void awq_m1(const Queue& queue, const AwqM1& op);
void sample(const Queue& queue, const Sampling& op, Carver scratch);

void pack_wire(const Queue& queue, Rows<const float> rows, Rows<Half> wire);
void unpack_wire(const Queue& queue, Rows<Half> wire, Rows<float> rows);
void add_wire(const Queue& queue, const WireSum& op);

void norm_draft_inputs(const Queue& queue, const DraftNorms& op);
void start_drafts(const Queue& queue, const DraftStart& op);
void advance_drafts(const Queue& queue, const DraftChains& pass, std::span<const Sample> guesses);
void spread_logits(const Queue& queue, const LogitSpread& op);

void prepare_patches(const Queue& queue, const PatchInputs& op);
void layer_norm(const Queue& queue, const LayerNorm& op);
void add_bias(const Queue& queue, Rows<float> x, std::span<const float> bias, Activation activation);
void store_patch_heads(const Queue& queue, const PatchProjection& op);
void attend_patches(const Queue& queue, const PatchAttention& op);

}  // namespace volley::cuda
