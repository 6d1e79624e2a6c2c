#include "model/memory/stage_memory.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "kernels/scratch/workspace.h"
#include "model/memory/expert_homes.h"
#include "model/memory/held_formats.h"
#include "model/memory/rank_shapes.h"
#include "model/memory/temporaries.h"
#include "model/memory/weight_carver.h"

namespace volley {
namespace {

// The hyper-connections before a block also compute the gains with which its output is written. Those before the head
// have no such matrix, and are never converted to int8.
enum class ReadFor : uint8_t { kBlock, kHead };

class StageBuilder {
 public:
  StageBuilder(const ModelSpec& model, const StageShard& shard, Arena& arena, StageMemory& memory)
      : model_(model),
        shard_(shard),
        shapes_(rank_shapes(model, shard.tp, shard.tp_rank)),
        hidden_(AxisCut::all(model.residual.hidden)),
        streams_(AxisCut::all(model.residual.streams * model.residual.hidden)),
        vocabulary_{model.vocabulary, {shapes_.vocabulary}},
        arena_(arena),
        memory_(memory),
        weights_(model, shard.weights, arena, memory) {}

  void build() {
    memory_.residual = model_.residual;
    memory_.rope_frequencies = arena_[LedgerItem::kTrunk].take<float>(model_.rope.frequencies.size());
    memory_.rope = {memory_.rope_frequencies, model_.rope.amplitude, model_.rope.row_pairs, model_.rope.column_pairs};
    fold_multipliers();
    homes_ = carve_expert_homes(model_, shard_, arena_, memory_);
    if (shard_.layers.contains(0)) memory_.embedding = embedding();
    for (int index = shard_.layers.first; index < shard_.layers.end(); ++index) memory_.layers.push_back(layer(index));
    if (shard_.layers.contains(static_cast<int>(model_.layers.size()) - 1)) {
      const Matrix output = memory_.head.emplace(head()).matrix;
      if (model_.draft && shard_.drafts > 0) memory_.draft = draft_head(*model_.draft, output);
    }
    if (model_.tower && shard_.image_tokens > 0 && shard_.layers.contains(0)) {
      memory_.tower = carve_tower(model_, *model_.tower, shard_, weights_, arena_);
    }
    const StageTemporaries temporaries = stage_temporaries(memory_, shard_);
    memory_.sharing = row_sharing();
    memory_.activations = activations(temporaries.mixer);
    memory_.workspace = arena_[LedgerItem::kScratch].take<std::byte>(temporaries.workspace);
  }

 private:
  // An axis of which every rank holds `length`.
  AxisCut split(int length) const { return {length * shard_.tp, {{length * shard_.tp_rank, length}}}; }

  // Blocks see the residual only through norms, so it is held divided by the embedding's multiplier, and their epsilon
  // shrinks to match. RoPE's amplitude scales both queries and keys. The last norm takes the logits' divisor.
  void fold_multipliers() {
    const Multipliers& multipliers = model_.multipliers;
    memory_.residual.epsilon /= multipliers.embedding * multipliers.embedding;
    if (model_.block_gain() != 1) memory_.block_gain = arena_[LedgerItem::kTrunk].take<float>(1);
    if (multipliers.attention) {
      const float usual = 1 / std::sqrt(static_cast<float>(model_.attention.head_dim));
      memory_.rope.amplitude *= std::sqrt(*multipliers.attention / usual);
    }
  }

  std::span<const float> norm(const std::string& name, int length, float factor = 1) {
    const TensorClass kind = model_.norms_centred_on_zero ? TensorClass::kCentredNorm : TensorClass::kNorm;
    return weights_.vector(name, kind, AxisCut::all(length), factor);
  }

  Matrix trunk(const std::string& name, const AxisCut& rows, const AxisCut& columns) {
    return weights_.matrix(name, TensorClass::kTrunk, rows, columns);
  }

  Matrix small_matrix(const std::string& name, const AxisCut& rows, const AxisCut& columns) {
    return weights_.matrix(name, TensorClass::kSmallMatrix, rows, columns);
  }

  float* state(size_t floats_per_slot) {
    const std::span<float> all = arena_[LedgerItem::kRecurrentState].take<float>(floats_per_slot * shard_.state_slots);
    memory_.state.push_back({std::as_writable_bytes(all).data(), floats_per_slot * sizeof(float)});
    return all.data();
  }

  // A ring of a sequence's latest positions. It also has room for the drafts of a round, so that rejecting them all
  // leaves the `look_back` positions before them intact.
  History history(int look_back, int width) {
    const int length = look_back + 1 + shard_.guesses();
    return {state(static_cast<size_t>(length) * width), length, width};
  }

  void note_paged(void* base, size_t bytes_per_page) {
    if (bytes_per_page > 0) memory_.paged.push_back({static_cast<std::byte*>(base), bytes_per_page});
  }

  Half* paged(int entries_per_page, int width) {
    const size_t per_page = static_cast<size_t>(entries_per_page) * width;
    Half* all = arena_[LedgerItem::kKvCache].take<Half>(shard_.kv_pages * per_page).data();
    note_paged(all, per_page * sizeof(Half));
    return all;
  }

  KvVectors kv_vectors(const AttentionShape& shape) {
    const KvFormat format = held_kv_format(shard_.weights, shape.head_dim);
    const size_t per_page = static_cast<size_t>(shape.kv_heads) * kPageTokens;
    const KvVectors vectors = carve_kv_vectors(format, shard_.kv_pages * per_page, arena_[LedgerItem::kKvCache]);
    note_paged(vectors.elements, per_page * format.element_bytes());
    note_paged(vectors.scales, per_page * format.scales() * sizeof(Half));
    return vectors;
  }

  Embedding embedding() {
    weights_.enter(-1, model_.prefix);
    return {
        weights_.matrix("embed_tokens.weight", TensorClass::kEmbedding, vocabulary_, hidden_, LedgerItem::kEmbedding),
        shapes_.vocabulary.first};
  }

  Layer layer(int index) {
    const LayerSpec& spec = model_.layer(index);
    const bool drafts = index == model_.draft_index();
    weights_.enter(index, drafts ? "mtp.layers.0." : model_.prefix + "layers." + std::to_string(index) + ".");
    Layer result{.index = index};
    if (spec.ngram_index >= 0) result.ngram = ngram();
    result.mixer_read = read("input_layernorm.", "attn_hyper_connection.", ReadFor::kBlock);
    if (spec.mixer == MixerKind::kDeltaNet) {
      result.mixer = delta_net();
    } else {
      // The MTP head's layer starts one position before the drafts under review and then runs past them to make new
      // ones, so its index keys need room for a second round.
      result.mixer = attention(drafts ? shard_.drafts : 0);
    }
    result.feed_forward_read = read("post_attention_layernorm.", "mlp_hyper_connection.", ReadFor::kBlock);
    if (spec.feed_forward == FeedForwardKind::kMoe) {
      const ExpertHome home = drafts ? carve_draft_home(model_, shard_, arena_) : homes_[memory_.experts.size()];
      result.feed_forward = moe(index, home);
    } else {
      result.feed_forward = feed_forward("mlp.", shapes_.feed_forward_width);
    }
    return result;
  }

  // The weights are those of the module `plain` in a model with one residual stream, and of `hyper` otherwise.
  ResidualReadWeights read(const std::string& plain, const std::string& hyper, ReadFor reader) {
    if (model_.residual.streams == 1) {
      const float factor = reader == ReadFor::kHead ? 1 / model_.multipliers.logits_divisor : 1;
      return {.norm = norm(plain + "weight", hidden_.whole, factor)};
    }
    constexpr LedgerItem kItem = LedgerItem::kHyperConnections;
    const TensorClass kind = reader == ReadFor::kBlock ? TensorClass::kHyperConnection : TensorClass::kSmallMatrix;
    const AxisCut low_rank = AxisCut::all(model_.residual.low_rank);
    ResidualReadWeights result{
        .norm = norm(hyper + "hc_norm.weight", streams_.whole),
        .down = weights_.matrix(hyper + "input_mix_weight_down.weight", kind, low_rank, streams_, kItem),
        .up = weights_.matrix(hyper + "input_mix_weight_up.weight", kind, streams_, low_rank, kItem)};
    if (reader == ReadFor::kBlock) {
      result.inject = weights_.matrix(hyper + "block_inject_weight.weight", TensorClass::kSmallMatrix,
                                      AxisCut::all(model_.residual.streams), streams_, kItem);
    }
    return result;
  }

  NgramBlock ngram() {
    const NgramSpec& spec = model_.ngram;
    const AxisCut embedded = AxisCut::all(spec.embedding);
    return {.shape = {.taps = spec.taps, .dilation = spec.ngram_size},
            .weights = {.key = small_matrix("ple.key_proj.weight", streams_, embedded),
                        .value = small_matrix("ple.value_proj.weight", hidden_, embedded),
                        .key_norm = norm("ple.norm_key.weight", streams_.whole),
                        .query_norm = norm("ple.norm_query.weight", streams_.whole),
                        .conv_norm = norm("ple.norm_conv.weight", streams_.whole),
                        .conv = weights_.convolution("ple.conv1d.weight", streams_, spec.taps)},
            .history = history((spec.taps - 1) * spec.ngram_size, streams_.whole),
            .embeddings = arena_[LedgerItem::kActivations].take_rows<float>(shard_.limits.rows, spec.embedding)};
  }

  // The rank's heads of the queries, of the keys and of the values.
  AxisCut delta_net_channels() const {
    const DeltaNetShape& shape = shapes_.delta_net;
    AxisCut channels;
    for (const int width : {shape.key_width(), shape.key_width(), shape.value_width()}) {
      channels.held.push_back({channels.whole + width * shard_.tp_rank, width});
      channels.whole += width * shard_.tp;
    }
    return channels;
  }

  // The rank's rows of a fused tensor in which each key head has runs of these `lengths`: the `wanted` runs, each for
  // all of the rank's key heads in turn.
  AxisCut runs_of_key_heads(const std::vector<int>& lengths, Range wanted) const {
    const int heads = shapes_.delta_net.key_heads;
    const auto start_of = [&](int run) { return std::accumulate(lengths.begin(), lengths.begin() + run, 0); };
    const int head_rows = start_of(static_cast<int>(lengths.size()));
    AxisCut rows{head_rows * heads * shard_.tp};
    for (int run = wanted.first; run < wanted.end(); ++run) {
      for (int head = heads * shard_.tp_rank; head < heads * (shard_.tp_rank + 1); ++head) {
        rows.held.push_back({head * head_rows + start_of(run), lengths[run]});
      }
    }
    return rows;
  }

  DeltaNetBlock delta_net() {
    const DeltaNetShape& shape = shapes_.delta_net;
    const AxisCut channels = delta_net_channels();
    const AxisCut values = split(shape.value_width());
    const AxisCut heads = split(shape.value_heads);
    const int group = shape.value_heads / shape.key_heads;
    const auto wide_input = [&](const std::string& name, const AxisCut& rows, Range runs) {
      if (!model_.fused_delta_inputs.qkvz) return trunk(name, rows, hidden_);
      const std::vector lengths{shape.key_dim, shape.key_dim, group * shape.value_dim, group * shape.value_dim};
      return trunk("linear_attn.in_proj_qkvz.weight", runs_of_key_heads(lengths, runs), hidden_);
    };
    const auto gate_input = [&](const std::string& name, int run) {
      if (!model_.fused_delta_inputs.ba) return small_matrix(name, heads, hidden_);
      return small_matrix("linear_attn.in_proj_ba.weight", runs_of_key_heads({group, group}, {run, 1}), hidden_);
    };
    return {.shape = shape,
            .qkv = wide_input("linear_attn.in_proj_qkv.weight", channels, {0, 3}),
            .z = wide_input("linear_attn.in_proj_z.weight", values, {3, 1}),
            .a = gate_input("linear_attn.in_proj_a.weight", 1),
            .b = gate_input("linear_attn.in_proj_b.weight", 0),
            .out = trunk("linear_attn.out_proj.weight", hidden_, values),
            .parameters = {.conv = weights_.convolution("linear_attn.conv1d.weight", channels, shape.taps),
                           .a_log = weights_.vector("linear_attn.A_log", TensorClass::kDecayLog, heads),
                           .dt_bias = weights_.vector("linear_attn.dt_bias", TensorClass::kBias, heads),
                           .norm = weights_.vector("linear_attn.norm.weight", TensorClass::kNorm,
                                                   AxisCut::all(shape.value_dim))},
            .state = {.matrices = state(shape.state_size()),
                      .conv = history(shape.taps - 1, shape.channels()),
                      .gates = shard_.guesses() > 0 ? history(0, 2 * shape.value_heads) : History{}}};
  }

  AttentionBlock attention(int lead) {
    const AttentionShape& shape = shapes_.attention;
    const AxisCut kv{model_.attention.kv_width(), {{shapes_.first_kv_head * shape.head_dim, shape.kv_width()}}};
    AttentionBlock block{.shape = shape,
                         .query = trunk("self_attn.q_proj.weight", split(shape.query_width()), hidden_),
                         .key = trunk("self_attn.k_proj.weight", kv, hidden_),
                         .value = trunk("self_attn.v_proj.weight", kv, hidden_),
                         .out = trunk("self_attn.o_proj.weight", hidden_, split(shape.out_width())),
                         .cache = {.keys = kv_vectors(shape), .values = kv_vectors(shape)}};
    if (model_.attention_biases) {
      block.biases = {weights_.vector("self_attn.q_proj.bias", TensorClass::kLinearBias, split(shape.query_width())),
                      weights_.vector("self_attn.k_proj.bias", TensorClass::kLinearBias, kv),
                      weights_.vector("self_attn.v_proj.bias", TensorClass::kLinearBias, kv)};
    }
    if (model_.query_key_norms) {
      block.parameters.query_norm = norm("self_attn.q_norm.weight", shape.head_dim);
      block.parameters.key_norm = norm("self_attn.k_norm.weight", shape.head_dim);
    }
    if (shape.indexer.heads > 0) add_indexer(block, lead);
    return block;
  }

  void add_indexer(AttentionBlock& block, int lead) {
    const IndexerShape& shape = block.shape.indexer;
    block.index = trunk("self_attn.indexer.index_qk_proj.weight", AxisCut::all(shape.projection_width()), hidden_);
    block.parameters.index_query_norm = norm("self_attn.indexer.q_layernorm.weight", shape.dim);
    block.parameters.index_key_norm = norm("self_attn.indexer.k_layernorm.weight", shape.dim);
    block.cache.block_keys = paged(shape.blocks_per_page(), shape.dim);
    block.cache.index_keys = history(shape.ratio - 1 + lead, shape.dim);
  }

  FeedForwardWeights feed_forward(const std::string& module, int width) {
    const AxisCut channels = split(width);
    return {.gate = trunk(module + "gate_proj.weight", channels, hidden_),
            .up = trunk(module + "up_proj.weight", channels, hidden_),
            .down = trunk(module + "down_proj.weight", hidden_, channels)};
  }

  MoeBlock moe(int index, const ExpertHome& home) {
    const MoeShape& shape = shapes_.moe;
    Carver& tables = arena_[LedgerItem::kExpertTables];
    MoeBlock block{
        .index = model_.moe_layers({index, 0}).first,
        .shape = shape,
        .weights = {.router = trunk("mlp.gate.weight", AxisCut::all(shape.experts), hidden_),
                    .pool = home.pool,
                    .slots = home.table},
        .counters = {.uses = tables.take<uint64_t>(shape.experts), .misses = tables.take<uint64_t>(1).data()}};
    if (shape.shared_width > 0) {
      block.weights.shared = feed_forward("mlp.shared_expert.", shape.shared_width);
      block.weights.shared_gate = small_matrix("mlp.shared_expert_gate.weight", AxisCut::all(1), hidden_);
    }
    memory_.experts.push_back({.layer = index,
                               .prefix = weights_.prefix() + "mlp.experts.",
                               .channels = split(shape.width).held.front(),
                               .pool = block.weights.pool,
                               .pool_slots = home.slots,
                               .slots = block.weights.slots});
    return block;
  }

  void enter_head_matrix() { weights_.enter(-1, model_.tied_head ? model_.prefix + "embed_tokens." : "lm_head."); }

  Matrix head_matrix() {
    const std::optional<Embedding>& embedded = memory_.embedding;
    enter_head_matrix();
    const MatrixFormat format = weights_.format("weight", TensorClass::kTrunk, hidden_.whole);
    if (model_.tied_head && embedded && embedded->table.format == format) return embedded->table;
    return trunk("weight", vocabulary_, hidden_);
  }

  Head head() {
    const StepLimits& limits = shard_.limits;
    const int logit_rows = shard_.logit_rows();
    const int shard_rows = ceil_div(model_.vocabulary, shard_.tp);
    const size_t distinct_tokens = most_seen_tokens(limits.context, model_.vocabulary);
    Carver& buffers = arena_[LedgerItem::kActivations];
    weights_.enter(-1, model_.prefix);
    return {.read = read("norm.", "hyper_connection_mixer.", ReadFor::kHead),
            .matrix = head_matrix(),
            .vocabulary = model_.vocabulary,
            .first_token = shard_rows * shard_.tp_rank,
            .ranks = shard_.tp,
            .rank = shard_.tp_rank,
            .inputs = buffers.take_rows<float>(logit_rows, hidden_.whole),
            .logits = buffers.take_rows<float>(logit_rows, shard_rows * shard_.tp),
            .output_rows = buffers.take<int32_t>(limits.rows),
            .requests = buffers.take<SampleRequest>(limits.rows),
            .samples = buffers.take<Sample>(limits.rows + shard_.drafts * limits.sequences),
            .ranked = buffers.take<RankedSample>(limits.rows),
            .seen = buffers.take<SeenToken>(shard_.decode_rows() * distinct_tokens),
            .masks = buffers.take<uint32_t>(static_cast<size_t>(shard_.decode_rows()) * mask_words(model_.vocabulary))};
  }

  // The common tokens lie in the first ranks' shards, so under TP each rank loads an equal share of them again.
  std::optional<ShortHead> short_head(const ShortVocabulary& tokens, const Matrix& output) {
    const int common = round_up(ceil_div(tokens.common, shard_.tp), kRowGroupSize);
    const int columns = common + tokens.own;
    if (2 * columns * shard_.tp > model_.vocabulary) return std::nullopt;
    const AxisCut share{model_.vocabulary, {{common * shard_.tp_rank, common}}};
    Carver& buffers = arena_[LedgerItem::kActivations];
    enter_head_matrix();
    return ShortHead{
        .common = shard_.tp == 1 ? output.slice(0, common) : trunk("weight", share, hidden_),
        .own = carve_matrix(output.format, tokens.own, output.cols, arena_[LedgerItem::kTrunk],
                            arena_[LedgerItem::kScaleTables]),
        .special_tokens = tokens.special,
        .first_column = columns * shard_.tp_rank,
        .logits = buffers.take_rows<float>(std::min(shard_.logit_rows(), shard_.limits.sequences), columns * shard_.tp),
        .first_tokens = buffers.take<int32_t>(columns * shard_.tp / kRowGroupSize),
        .sources = buffers.take<int32_t>(tokens.own / kRowGroupSize)};
  }

  DraftHead draft_head(const DraftSpec& spec, const Matrix& output) {
    const StepLimits& limits = shard_.limits;
    const int width = hidden_.whole;
    const auto input = [&](const std::string& name, int half) {
      if (spec.joined_inputs) return trunk("fc.weight", hidden_, {2 * width, {{half * width, width}}});
      return trunk(name, hidden_, hidden_);
    };
    DraftHead draft{.embedding = memory_.embedding ? *memory_.embedding : embedding(),
                    .layer = layer(model_.draft_index())};
    weights_.enter(model_.draft_index(), "mtp.");
    draft.embedding_norm = norm("pre_fc_norm_embedding.weight", width);
    draft.hidden_norm = norm("pre_fc_norm_hidden.weight", streams_.whole);
    draft.from_embedding = input("fc_embedding.weight", 0);
    draft.from_hidden = input("fc_hidden.weight", 1);
    draft.read = read("norm.", "hyper_connection_mixer.", ReadFor::kHead);
    draft.short_head = short_head(spec.vocabulary, output);
    draft.history = history(1, streams_.whole);
    draft.history_rows = {draft.history.data, shard_.state_slots * draft.history.length, streams_.whole,
                          streams_.whole};
    Carver& buffers = arena_[LedgerItem::kActivations];
    draft.hidden = buffers.take_rows<float>(limits.rows, streams_.whole);
    draft.from_step = buffers.take<int32_t>(limits.rows);
    draft.from_history = buffers.take<int32_t>(limits.rows);
    draft.chains = buffers.take<DraftChain>(limits.sequences);
    draft.requests = buffers.take<SampleRequest>(limits.sequences);
    draft.guesses = buffers.take<Sample>(limits.sequences);
    if (shard_.image_tokens > 0) {
      draft.shifts_ahead = buffers.take_rows<RowShifts>(limits.sequences, 1 + shard_.guesses() + shard_.drafts);
    }
    return draft;
  }

  RowSharing row_sharing() {
    const StepLimits& limits = shard_.limits;
    const int ranks = shard_.tp > 1 ? shard_.tp : model_.shard_of;
    if (!shares_rows(ranks, limits.rows)) return {ranks, shard_.tp_rank};
    Carver& buffers = arena_[LedgerItem::kActivations];
    const auto wire = [&] {
      return buffers.take_rows<Half>(round_up(limits.rows, ranks), wire_stride(hidden_.whole))
          .columns(0, hidden_.whole);
    };
    const size_t scratch = residual_read_scratch_bytes(model_.residual, first_half_rows(limits.rows, ranks) / ranks);
    return {.ranks = ranks,
            .rank = shard_.tp_rank,
            .outgoing = wire(),
            .incoming = wire(),
            .workspace = arena_[LedgerItem::kScratch].take<std::byte>(scratch),
            .half_rows = buffers.take<BatchRow>(limits.rows),
            .half_segments = buffers.take<Segment>(limits.sequences + 1)};
  }

  Activations activations(size_t mixer_bytes) {
    const StepLimits& limits = shard_.limits;
    Carver& buffers = arena_[LedgerItem::kActivations];
    Activations result{
        .rows = buffers.take<BatchRow>(limits.rows),
        .shifts = buffers.take<RowShifts>(shard_.image_tokens > 0 ? limits.rows : 0),
        .segments = buffers.take<Segment>(limits.sequences),
        .pages = buffers.take_rows<int32_t>(limits.sequences, ceil_div(limits.context, kPageTokens)),
        .residual = buffers.take_rows<float>(round_up(limits.rows, memory_.sharing.ranks), streams_.whole),
        .block_in = buffers.take_rows<float>(limits.rows, hidden_.whole),
        .block_out = buffers.take_rows<float>(limits.rows, hidden_.whole),
        .mixer = buffers.take<std::byte>(mixer_bytes)};
    if (model_.residual.streams > 1) {
      for (Rows<float>& gains : result.gains) gains = buffers.take_rows<float>(limits.rows, model_.residual.streams);
    } else if (!memory_.block_gain.empty()) {
      result.gains.fill({memory_.block_gain.data(), limits.rows, 1, /*stride=*/0});
    }
    return result;
  }

  const ModelSpec& model_;
  const StageShard& shard_;
  const RankShapes shapes_;
  const AxisCut hidden_;
  const AxisCut streams_;  // all of the residual
  const AxisCut vocabulary_;
  Arena& arena_;
  StageMemory& memory_;
  WeightCarver weights_;
  std::vector<ExpertHome> homes_;  // for each of the stage's MoE layers
};

}  // namespace

StageMemory lay_out_stage(const ModelSpec& model, const StageShard& shard, Arena& arena) {
  StageMemory memory;
  StageBuilder(model, shard, arena, memory).build();
  return memory;
}

}  // namespace volley
