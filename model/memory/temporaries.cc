#include "model/memory/temporaries.h"

#include <algorithm>

#include "base/bytes.h"
#include "kernels/scratch/workspace.h"

namespace volley {
namespace {

// The workspace that each operator needs for the longest step.
struct ScratchBytes {
  const ResidualShape& residual;
  const StageShard& shard;
  int rows = shard.limits.rows;

  size_t of(const NgramBlock& block) const { return ngram_scratch_bytes(residual, block.weights.key.cols, rows); }
  size_t of(const BlockStart& /*start*/) const { return residual_read_scratch_bytes(residual, rows); }
  size_t of(const MixerInputs& /*inputs*/) const { return linear_scratch_bytes(residual.hidden, rows); }
  size_t of(const DeltaNetBlock& block) const { return delta_net_scratch_bytes(block.shape, shard.limits); }
  size_t of(const AttentionBlock& block) const { return attention_scratch_bytes(block.shape, shard.limits); }
  size_t of(const MixerOutput& output) const { return linear_scratch_bytes(output.matrix.cols, rows); }
  static size_t of(BlockEnd /*end*/) { return 0; }

  size_t of(const FeedForwardWeights& weights) const {
    return feed_forward_scratch_bytes(residual.hidden, weights.gate.rows, rows);
  }

  size_t of(const MoeBlock& block) const {
    return std::max(moe_scratch_bytes(block.shape, rows),
                    shard.weights.qpn8 ? qpn8_scratch_bytes(block.shape, rows) : 0);
  }
};

}  // namespace

StageTemporaries stage_temporaries(const StageMemory& memory, const StageShard& shard) {
  const int rows = shard.limits.rows;
  const ScratchBytes scratch_bytes{memory.residual, shard};
  size_t mixer = 0;
  size_t scratch = memory.tower ? memory.tower->scratch_bytes : 0;
  const auto add_layer = [&](const Layer& layer) {
    Carver counter;
    carve_mixer_buffers(mixer_inputs(layer), rows, counter);
    mixer = std::max(mixer, counter.used());
    for_each_op(layer, [&](const auto& op) { scratch = std::max(scratch, scratch_bytes.of(op)); });
  };
  std::ranges::for_each(memory.layers, add_layer);
  // The head's residual read and GEMM need no more than a layer's, which leaves its sampling.
  if (memory.head) scratch = std::max(scratch, sampling_scratch_bytes(memory.head->vocabulary, shard.logit_rows()));
  if (memory.draft) {
    add_layer(memory.draft->layer);
    scratch = std::max(scratch, linear_scratch_bytes(memory.residual.hidden, rows * memory.residual.streams));
  }
  return {mixer, round_up(workspace_bytes(scratch), Carver::kAlignment)};
}

}  // namespace volley
