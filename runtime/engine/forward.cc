#include "runtime/engine/forward.h"

#include <algorithm>
#include <array>
#include <utility>

#include "parallel/activity.h"
#include "runtime/engine/batches.h"
#include "runtime/experts/expert_cache.h"

namespace volley {
namespace {

class ForwardPass {
 public:
  ForwardPass(const StageMemory& memory, Operators& ops, Communicator& communicator, ExpertCache* cache,
              const Batch& batch, Rows<float> residual)
      : memory_(memory),
        ops_(ops),
        communicator_(communicator),
        cache_(cache),
        batch_(batch),
        residual_(residual.first(batch.size())),
        x_(memory.activations.block_in.first(batch.size())),
        y_(memory.activations.block_out.first(batch.size())),
        gains_(memory.activations.gains[0].first(batch.size())),
        spare_gains_(memory.activations.gains[1].first(batch.size())) {}

  void run(int outputs, const LogitsObserver& observe) {
    if (memory_.embedding) {
      ops_.embed(batch_, *memory_.embedding, residual_);
      communicator_.all_reduce(residual_.flat());
      if (memory_.tower && !batch_.image_rows.empty()) embed_image(memory_.tower->output);
    } else {
      communicator_.receive_from_previous_stage(residual_.flat());
    }
    for (size_t index = 0; index < memory_.layers.size(); ++index) {
      upcoming_ = index + 1 < memory_.layers.size() ? mixer_inputs(memory_.layers[index + 1]) : MixerInputs{};
      run_layer(memory_.layers[index]);
    }
    if (!memory_.head) {
      finish_write();
      communicator_.send_to_next_stage(residual_.flat());
    } else if (outputs > 0 || memory_.draft) {
      read(memory_.head->read);
      if (memory_.draft) hand_over(*memory_.draft);
      choose_tokens(*memory_.head, outputs, observe);
    }
  }

  void run_layer(const Layer& layer) {
    layer_ = layer.index;
    for_each_op(layer, [this](const auto& op) { apply(op); });
  }

  void run_draft(const Head& head, const DraftHead& draft, DraftPass pass) {
    join_inputs(draft);
    if (pass == DraftPass::kFillCache) {
      layer_ = draft.layer.index;
      for_each_op_through_mixer(draft.layer, [this](const auto& op) { apply(op); });
      return;
    }
    run_layer(draft.layer);
    read(draft.read);
    if (memory_.residual.streams == 1) ops_.gather_rows(hidden(), head.output_rows.first(batch_.size()), residual_);
    guess_tokens(head, draft);
    ops_.advance_drafts(device_chains(memory_.activations, head, draft, batch_.size()), draft.guesses);
  }

 private:
  // What an MTP head continues from, after the last read: all the streams, or the only one once it is normalised.
  Rows<float> hidden() const { return memory_.residual.streams == 1 ? x_ : residual_; }

  void embed_image(Rows<const float> encoded) {
    for (int first = 0; first < residual_.cols; first += encoded.cols) {
      ops_.gather_rows(encoded, batch_.image_rows, residual_.columns(first, encoded.cols));
    }
  }

  // Gives the MTP head, for each token, the model's hidden state at the position before it.
  void hand_over(const DraftHead& draft) {
    ops_.gather_rows(hidden(), draft.from_step.first(batch_.size()), draft.hidden);
    ops_.gather_rows(draft.history_rows, draft.from_history.first(batch_.size()), draft.hidden);
    ops_.keep_history(batch_, hidden(), draft.history);
  }

  // stream = from_hidden * norm(stream) + from_embedding * norm(embedding)
  void join_inputs(const DraftHead& draft) {
    const auto [width, streams, low_rank, epsilon] = memory_.residual;
    const Rows<float> normed = memory_.activations.residual.first(batch_.size());
    ops_.embed(batch_, draft.embedding, y_);
    communicator_.all_reduce(y_.flat());
    ops_.norm_draft_inputs({width, epsilon, {residual_, draft.hidden_norm, normed}, {y_, draft.embedding_norm, x_}});
    const auto by_stream = [](Rows<float> rows, int count, int cols) {
      return Rows<float>{rows.data, rows.rows * count, cols, cols};
    };
    ops_.linear(by_stream(normed, streams, width),
                std::array{Gemm{draft.from_hidden, by_stream(residual_, streams, width)}});
    ops_.linear(x_, std::array{Gemm{draft.from_embedding, y_}});
    pending_ = {.update = y_};
  }

  void read(const ResidualReadWeights& weights) {
    std::swap(gains_, spare_gains_);
    ops_.read_residual({memory_.residual, weights, residual_, std::exchange(pending_, {}), x_, gains_});
  }

  void finish_write() {
    if (!pending_.update.empty()) ops_.write_residual(std::exchange(pending_, {}), residual_);
  }

  void apply(const NgramBlock& block) {
    note_operation("the n-gram embeddings", layer_);
    finish_write();
    ops_.inject_ngrams(batch_, {memory_.residual, block.shape, block.weights, block.embeddings.first(batch_.size()),
                                block.history, residual_});
  }

  void apply(const BlockStart& start) {
    note_operation(start.name, layer_);
    read(start.weights);
  }

  // The write to the residual is left to the next read, which fuses it.
  void apply(BlockEnd /*end*/) {
    communicator_.all_reduce(y_.flat());
    pending_ = {y_, gains_};
  }

  void apply(const MixerInputs& inputs) {
    Carver free(memory_.activations.mixer);
    mixer_ = carve_mixer_buffers(inputs, batch_.size(), free);
    std::array<Gemm, kMaxGemms> gemms;
    for (size_t index = 0; index < gemms.size(); ++index) gemms[index] = {inputs.all[index], mixer_.operands[index]};
    ops_.linear(x_, std::span(gemms).first(inputs.matrices().size()));
    for (size_t index = 0; index < inputs.biases.size(); ++index)
      add_bias(inputs.biases[index], mixer_.operands[index]);
  }

  // The same sum as a write to the residual, with an update that is the same for every row.
  void add_bias(std::span<const float> bias, Rows<float> rows) {
    ops_.write_residual({.update = {bias.data(), rows.rows, rows.cols, /*stride=*/0}}, rows);
  }

  void apply(const DeltaNetBlock& block) {
    const auto [qkv, z, a, b] = mixer_.operands;
    ops_.delta_net(batch_, {block.shape, block.parameters, block.state, qkv, z, a, b, mixer_.result});
  }

  void apply(const AttentionBlock& block) {
    const auto [query, key, value, index] = mixer_.operands;
    ops_.attend(batch_,
                {block.shape, block.parameters, memory_.rope, block.cache, query, key, value, index, mixer_.result});
  }

  void apply(const MixerOutput& output) { ops_.linear(mixer_.result, std::array{Gemm{output.matrix, y_}}); }

  void apply(const FeedForwardWeights& weights) { ops_.feed_forward(x_, weights, y_); }

  void apply(const MoeBlock& block) {
    const Moe op{.shape = block.shape,
                 .weights = block.weights,
                 .counters = block.counters,
                 .x = x_,
                 .out = y_,
                 .script = block.script,
                 .upcoming = upcoming_.matrices()};
    cache_ != nullptr ? cache_->mix(block.index, op) : ops_.fused_moe(op);
  }

  void make_logits(const Head& head, Rows<const float> inputs, Rows<float> logits) {
    ops_.linear(inputs, std::array{Gemm{head.matrix, logits.columns(head.first_token, head.matrix.rows)}});
    communicator_.all_gather_columns(logits);
  }

  // They are spread over the whole vocabulary, because noise, penalties and biases go by a token's id.
  void make_short_logits(const ShortHead& head, Rows<const float> inputs, Rows<float> logits) {
    const Rows<float> few = head.logits.first(inputs.rows);
    ops_.linear(inputs, std::array{Gemm{head.common, few.columns(head.first_column, head.common.rows)},
                                   Gemm{head.own, few.columns(head.first_column + head.common.rows, head.own.rows)}});
    communicator_.all_gather_columns(few);
    ops_.spread_logits({few, head.first_tokens, logits});
  }

  void guess_tokens(const Head& head, const DraftHead& draft) {
    for (int first = 0; first < batch_.size(); first += head.logits.rows) {
      note_operation("the drafts");
      const int count = std::min(head.logits.rows, batch_.size() - first);
      const Rows<float> logits = head.logits.first(count);
      if (draft.short_head) {
        make_short_logits(*draft.short_head, x_.slice(first, count), logits.columns(0, head.vocabulary));
      } else {
        make_logits(head, x_.slice(first, count), logits);
      }
      ops_.sample({logits.columns(0, head.vocabulary), draft.requests.subspan(first, count), head.seen,
                   draft.guesses.subspan(first, count), head.masks});
    }
  }

  void choose_tokens(const Head& head, int outputs, const LogitsObserver& observe) {
    for (int first = 0; first < outputs; first += head.logits.rows) {
      note_operation("the head");
      const int count = std::min(head.logits.rows, outputs - first);
      const Rows<float> inputs = head.inputs.first(count);
      const Rows<float> logits = head.logits.first(count);
      ops_.gather_rows(x_, head.output_rows.subspan(first, count), inputs);
      make_logits(head, inputs, logits);
      ops_.sample({logits.columns(0, head.vocabulary), head.requests.subspan(first, count), head.seen,
                   head.samples.subspan(first, count), head.masks, head.ranked.subspan(first, count)});
      if (observe) observe(first, logits.columns(0, head.vocabulary));
    }
  }

  const StageMemory& memory_;
  Operators& ops_;
  Communicator& communicator_;
  ExpertCache* cache_;
  const Batch& batch_;
  Rows<float> residual_;
  Rows<float> x_;  // a block's input
  Rows<float> y_;  // a block's output
  Rows<float> gains_;
  Rows<float> spare_gains_;
  ResidualWrite pending_;
  MixerBuffers mixer_;
  MixerInputs upcoming_;  // of the next layer, which an MoE kernel may prefetch
  int layer_ = -1;
};

}  // namespace

void forward(const StageMemory& memory, Operators& ops, Communicator& communicator, ExpertCache* cache,
             const Batch& batch, int outputs, const LogitsObserver& observe) {
  ForwardPass(memory, ops, communicator, cache, batch, memory.activations.residual).run(outputs, observe);
}

void forward_draft(const StageMemory& memory, Operators& ops, Communicator& communicator, const Batch& batch,
                   DraftPass pass) {
  if (!memory.head || !memory.draft) throw Failure("this stage has no MTP head");
  ForwardPass(memory, ops, communicator, nullptr, batch, memory.draft->hidden)
      .run_draft(*memory.head, *memory.draft, pass);
}

}  // namespace volley
