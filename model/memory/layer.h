#pragma once

#include <array>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "base/carver.h"
#include "kernels/operators.h"

// One layer on one rank: its blocks, and the operators that it runs. Shapes are the rank's own, after sharding.
namespace volley {

struct DeltaNetBlock {
  DeltaNetShape shape;
  Matrix qkv, z, a, b, out;
  DeltaNetParameters parameters;
  DeltaNetState state;
};

struct AttentionBlock {
  AttentionShape shape;
  Matrix query, key, value, index, out;        // `index` is empty without an indexer
  std::vector<std::span<const float>> biases;  // none, or those of the query, the key and the value
  AttentionParameters parameters;
  AttentionCache cache;
};

struct MoeBlock {
  int index = 0;  // among the model's MoE layers
  MoeShape shape;
  MoeWeights weights;
  ExpertCounters counters;
  RouteScript script;  // only in a benchmark
};

struct NgramBlock {
  NgramShape shape;
  NgramWeights weights;
  History history;
  Rows<float> embeddings;  // [limits.rows, embedding], looked up by the host for each step
};

struct Layer {
  int index = 0;
  std::optional<NgramBlock> ngram;
  ResidualReadWeights mixer_read;
  std::variant<DeltaNetBlock, AttentionBlock> mixer;
  ResidualReadWeights feed_forward_read;
  std::variant<FeedForwardWeights, MoeBlock> feed_forward;
};

// The linear layers that turn the block's input into a mixer's operands. They share that input, so they run together.
struct MixerInputs {
  std::array<Matrix, kMaxGemms> all;  // in the order of the mixer's operands; unused ones are empty, and come last
  int result_width = 0;               // of what the mixer makes of them
  std::span<const std::span<const float>> biases;  // of the first matrices

  std::span<const Matrix> matrices() const;
};

// The linear layer that turns a mixer's result into the block's output.
struct MixerOutput {
  Matrix matrix;
};

// Reads the residual into a block's input.
struct BlockStart {
  const ResidualReadWeights& weights;
  const char* name;  // of the block, for error messages
};

// Sums a block's output over the tensor ranks, and adds it to the residual.
struct BlockEnd {};

MixerInputs mixer_inputs(const Layer& layer);

// The start of for_each_op, which is all that a layer needs to fill its KV cache or recurrent state.
template <class Visit>
void for_each_op_through_mixer(const Layer& layer, const Visit& visit) {
  if (layer.ngram) visit(*layer.ngram);
  visit(BlockStart{layer.mixer_read, "the mixer"});
  visit(mixer_inputs(layer));
  std::visit(visit, layer.mixer);
}

// The one description of what a layer runs. The forward pass launches these operators, stage_temporaries sizes their
// scratch memory and the cost model counts their work. Each has an overload for every operator, so a new operator does
// not compile until all three handle it.
template <class Visit>
void for_each_op(const Layer& layer, const Visit& visit) {
  for_each_op_through_mixer(layer, visit);
  visit(MixerOutput{std::visit([](const auto& block) { return block.out; }, layer.mixer)});
  visit(BlockEnd{});
  visit(BlockStart{layer.feed_forward_read, "the feed-forward block"});
  std::visit(visit, layer.feed_forward);
  visit(BlockEnd{});
}

// A mixer's operands and its result, for one step.
struct MixerBuffers {
  std::array<Rows<float>, kMaxGemms> operands;  // one for each of MixerInputs::all
  Rows<float> result;
};

MixerBuffers carve_mixer_buffers(const MixerInputs& inputs, int rows, Carver& carver);

}  // namespace volley
