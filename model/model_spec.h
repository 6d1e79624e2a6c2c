#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/rows.h"
#include "kernels/formats/stored.h"
#include "kernels/operators.h"
#include "model/tower_spec.h"

namespace volley {

enum class MixerKind : uint8_t { kDeltaNet, kAttention };
enum class FeedForwardKind : uint8_t { kDense, kMoe };

struct LayerSpec {
  MixerKind mixer = MixerKind::kAttention;
  FeedForwardKind feed_forward = FeedForwardKind::kDense;
  int ngram_index = -1;  // its place among the PLE layers, if it is one
  ExpertFormat experts;  // as stored; only an MoE layer uses it
};

struct NgramSpec {
  int ngram_size = 0;  // 0 in a model without PLE
  int heads_per_ngram = 0;
  int embedding = 0;  // the values of all heads together
  int taps = 0;
  int64_t vocabulary_base = 0;
  int rows_divisor = 0;
  int table_parts = 0;
  uint64_t seed = 0;
  int32_t reset_token = 0;
  std::optional<size_t> stored_bytes;  // of one layer's table, where a checkpoint's headers say

  constexpr int heads() const { return (ngram_size - 1) * heads_per_ngram; }
};

struct RopeSpec {
  std::vector<float> frequencies;
  float amplitude = 1;
  double theta = 0;
  bool scaled = false;  // the frequencies are not just the powers of theta
  int row_pairs = 11;   // this and the next matter only in images: see Rope
  int column_pairs = 10;
};

// Constants that some families put into the forward pass. No operator knows them: lay_out_stage folds them into others.
struct Multipliers {
  float embedding = 1;
  float block_output = 1;
  std::optional<float> attention;  // of the scores, in place of 1 / sqrt(head_dim)
  float logits_divisor = 1;
};

// Which of DeltaNet's input matrices a checkpoint holds in one tensor, whose rows are then grouped by key head.
struct FusedDeltaInputs {
  bool qkvz = false;
  bool ba = false;
};

// The tokens among which an MTP head chooses, if they are at most half of the vocabulary. A tokenizer gives its common
// tokens the first ids, and its special tokens the last.
struct ShortVocabulary {
  int common = 40960;
  int special = 512;
  int own = 4096;  // each rank's room for the special tokens and those of requests, in whole row groups
};

// The MTP head: one attention layer that guesses the token after the next. It counts as the layer after the last.
struct DraftSpec {
  LayerSpec layer;
  bool joined_inputs = false;  // one matrix takes the embedding and the hidden state, side by side
  ShortVocabulary vocabulary;
};

// A whole model, before sharding. Families differ only in the values here.
struct ModelSpec {
  std::string family;  // its name in model/family.cc
  int vocabulary = 0;
  int max_context = 0;
  bool tied_head = false;
  bool norms_centred_on_zero = false;  // stored as w, acting as 1 + w
  bool query_key_norms = false;
  bool attention_biases = false;  // of the queries, keys and values
  Multipliers multipliers;
  ResidualShape residual;
  DeltaNetShape delta_net;
  AttentionShape attention;
  RopeSpec rope;
  NgramSpec ngram;
  MoeShape moe;                // of the MoE layers; no experts if there are none
  int feed_forward_width = 0;  // of the dense layers; 0 if there are none
  std::vector<LayerSpec> layers;
  std::optional<DraftSpec> draft;
  std::string draft_problem;  // why the head that a checkpoint seems to have cannot be used
  std::optional<TowerSpec> tower;
  std::string tower_problem;  // the same for its vision tower
  std::vector<int32_t> stop_tokens;

  // These, and each layer's expert format, follow the config until a checkpoint's headers say otherwise.
  std::string prefix;                            // "model." or "model.language_model."
  MatrixEncoding native = MatrixEncoding::kF16;  // how unquantized matrices are held: BF16 becomes F16
  std::map<std::string, StoredFormat> stored;    // by TensorSpec::name: the matrices that are not native
  FusedDeltaInputs fused_delta_inputs;
  int shard_of = 1;  // the tensor ranks of which these shapes are one: see shard_as_model

  // A rank holds the residual divided by the embedding's multiplier, so this is what it multiplies a block's output by.
  float block_gain() const { return multipliers.block_output / multipliers.embedding; }
  int draft_index() const { return static_cast<int>(layers.size()); }
  // Expert slots, use counts and heat profiles have a row for each MoE layer, and none for a dense one. These give the
  // rows of a run of layers, and how many the model has without its MTP head.
  Range moe_layers(Range run) const;
  int moe_layer_count() const { return moe_layers({0, draft_index()}).count; }
  // draft_index() gives the MTP head's layer.
  const LayerSpec& layer(int index) const { return draft && index == draft_index() ? draft->layer : layers.at(index); }
  LayerSpec& layer(int index) { return draft && index == draft_index() ? draft->layer : layers.at(index); }
};

// The MTP head that the model's family would have, if any.
std::optional<DraftSpec> family_draft(const ModelSpec& model);

// Gives every layer, including the MTP head's, the experts of `--experts NAME`. BadInput lists the names.
void set_expert_format(ModelSpec& model, std::string_view name);

// Reads a config.json. BadInput names the file and the field, also for anything that would be run wrongly if ignored.
ModelSpec read_model_spec(const std::filesystem::path& config);
// The same from its text, which errors call `name`.
ModelSpec parse_model_spec(std::string_view config, const std::string& name);

}  // namespace volley
