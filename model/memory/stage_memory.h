#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/gemv_shape.h"
#include "kernels/operators.h"
#include "model/memory/cache_memory.h"
#include "model/memory/layer.h"
#include "model/memory/ledger.h"
#include "model/memory/row_sharing.h"
#include "model/memory/tower_memory.h"
#include "model/model_spec.h"
#include "model/settings.h"
#include "model/tensor.h"

// Every buffer of one rank, as typed views into its arena. Shapes are the rank's own, after sharding.
namespace volley {

struct Head {
  ResidualReadWeights read;
  Matrix matrix;  // the rank's rows of the vocabulary; the embedding itself where they can be shared
  int vocabulary = 0;
  int first_token = 0;  // of those rows; ranks are ceil(vocabulary / tp) apart, and the last may have fewer
  int ranks = 1;        // that divide the vocabulary
  int rank = 0;
  Rows<float> inputs;              // [logit_rows(), hidden]
  Rows<float> logits;              // [as many, the vocabulary rounded up to a multiple of tp]
  std::span<int32_t> output_rows;  // [limits.rows], as is the next
  std::span<SampleRequest> requests;
  std::span<Sample> samples;  // [limits.rows + drafts * limits.sequences]: a step's, and then the MTP head's drafts
  std::span<RankedSample> ranked;  // [limits.rows]
  std::span<SeenToken> seen;       // [decode_rows() * most_seen_tokens()]
  std::span<uint32_t> masks;       // [decode_rows() * mask_words(vocabulary)]
};

// The rows of the output matrix that a pass of the MTP head reads: see ShortVocabulary.
struct ShortHead {
  Matrix common;  // the rank's equal share of the common tokens: a slice of Head::matrix, or under TP a copy
  Matrix own;     // copies of row groups of Head::matrix
  int special_tokens = 0;
  int first_column = 0;             // of the rank's logits: those of `common`, and then those of `own`
  Rows<float> logits;               // [min(logit_rows(), limits.sequences), the rows of both on all ranks]
  std::span<int32_t> first_tokens;  // of each row group of those columns
  std::span<int32_t> sources;       // [row groups of `own`]: where new ones are copied from
};

// The MTP head. It uses the Head's output matrix and logits.
struct DraftHead {
  Embedding embedding;                    // the first stage's, or a second copy
  std::span<const float> embedding_norm;  // [hidden]
  std::span<const float> hidden_norm;     // [streams * hidden]
  Matrix from_embedding;                  // [hidden, hidden], as is the next, which every stream goes through
  Matrix from_hidden;
  Layer layer;
  ResidualReadWeights read;
  std::optional<ShortHead> short_head;  // unless the vocabulary is small

  History history;                 // of the model's hidden states
  Rows<const float> history_rows;  // the same memory, all slots' entries
  Rows<float> hidden;              // [limits.rows, streams * hidden]: the input of a pass, and then its output
  std::span<int32_t> from_step;    // [limits.rows], as is the next: where each of those rows is taken from
  std::span<int32_t> from_history;
  std::span<DraftChain> chains;  // [limits.sequences], as are the next two, which are those of one pass
  std::span<SampleRequest> requests;
  std::span<Sample> guesses;
  Rows<RowShifts> shifts_ahead;  // [limits.sequences, the positions of a round]; empty without a vision tower
};

// Sized for limits.rows and shared by all layers.
struct Activations {
  std::span<BatchRow> rows;
  std::span<RowShifts> shifts;  // empty in a plan without a vision tower
  std::span<Segment> segments;  // [limits.sequences]
  Rows<int32_t> pages;          // [limits.sequences, pages of one context]
  Rows<float> residual;         // [rows, rounded up to a multiple of the tensor ranks; streams * hidden]
  Rows<float> block_in;         // [rows, hidden], as is the next
  Rows<float> block_out;
  std::array<Rows<float>, 2> gains;  // [rows, streams]; with one stream, empty or all the stage's block_gain
  std::span<std::byte> mixer;        // room for the MixerBuffers of any of the stage's layers
};

// What the loader or the generator must fill. Plain weights are encoded as `whole` before they are sliced.
struct MatrixLoad {
  TensorSpec tensor;
  MatrixFormat whole;
  Matrix target;
};

struct VectorLoad {
  TensorSpec tensor;
  std::span<float> target;
};

struct ExpertLoad {
  int layer = 0;
  std::string prefix;  // "model.layers.3.mlp.experts."
  Range channels;      // the rank's part of each expert's width
  ExpertPool pool;
  Range pool_slots;          // its share of the pool, which its experts fill in order unless they are cached
  std::span<int32_t> slots;  // its table
};

// A piece of every state slot, or of every KV page: number s lies at base + s * bytes.
struct StateRegion {
  std::byte* base = nullptr;
  size_t bytes = 0;
};

struct StageMemory {
  ResidualShape residual;
  std::optional<Embedding> embedding;  // on the first stage
  std::optional<TowerMemory> tower;    // there too, in a plan for images
  std::vector<Layer> layers;
  std::optional<Head> head;        // on the last stage
  std::optional<DraftHead> draft;  // on the last stage, in a plan with drafts
  Rope rope;
  std::span<float> rope_frequencies;  // the memory that `rope` reads, for the loader to fill
  std::span<float> block_gain;        // likewise for ModelSpec::block_gain(); empty if that is 1
  Activations activations;
  RowSharing sharing;
  std::span<std::byte> workspace;

  std::vector<ExpertPool> pools;     // one for each layout, with its transit slots; the MTP head has its own
  std::optional<CacheMemory> cache;  // if the experts live on the host
  std::vector<StateRegion> state;
  std::vector<StateRegion> paged;
  std::vector<MatrixLoad> matrices;
  std::vector<VectorLoad> vectors;
  std::vector<ExpertLoad> experts;
};

// The part of a model that one rank runs, and how much it must hold at once.
struct StageShard {
  Range layers;
  int tp = 1;
  int tp_rank = 0;
  StepLimits limits;
  int state_slots = 0;
  int kv_pages = 0;
  WeightSettings weights;
  std::optional<int> expert_slots;  // unset: one for every expert
  int drafts = 0;                   // the most in a round; without any there is no MTP head
  int lookup = 0;                   // the most that are copied from the context in their place
  bool cold = false;
  int image_tokens = 0;  // the most of one image; without any there is no vision tower

  // The most guesses that a sequence verifies in one step.
  int guesses() const { return std::max(drafts, lookup); }
  // The most rows of a step to which copied drafts are added.
  int lookup_rows() const { return std::min({limits.rows, limits.sequences * (lookup + 1), kFewRows}); }
  // The rows of a step in which every sequence verifies its drafts.
  int decode_rows() const { return std::max(std::min(limits.rows, limits.sequences * (drafts + 1)), lookup_rows()); }
  // Logits are made for this many rows at a time, and the head is read once for each such group.
  int logit_rows() const { return std::min(std::clamp(decode_rows(), kFewRows, 128), limits.rows); }
};

// The slots that an MoE layer starts with, if it is at `place` among the `layers` MoE layers of a stage.
constexpr int share_of_slots(int slots, int layers, int place) {
  return slots / layers + (place < slots % layers ? 1 : 0);
}

// The one description of a rank's memory: on a counting arena it gives the ledger, on a real one the buffers.
StageMemory lay_out_stage(const ModelSpec& model, const StageShard& shard, Arena& arena);

}  // namespace volley
