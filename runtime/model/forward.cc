#include "runtime/model/forward.h"

#include <algorithm>
#include <array>
#include <utility>

namespace volley {
namespace {

class ForwardPass {
 public:
  ForwardPass(const StageMemory& memory, Operators& ops, Links& links, const Batch& batch)
      : memory_(memory),
        ops_(ops),
        links_(links),
        batch_(batch),
        residual_(memory.activations.residual.first(batch.size())),
        x_(memory.activations.block_in.first(batch.size())),
        y_(memory.activations.block_out.first(batch.size())),
        gains_(memory.activations.gains[0].first(batch.size())),
        spare_gains_(memory.activations.gains[1].first(batch.size())) {}

  void run(int outputs, const LogitsObserver& observe) {
    if (memory_.embedding) {
      ops_.embed(batch_, *memory_.embedding, residual_);
      links_.all_reduce(residual_.flat());
    } else {
      links_.receive_from_previous_stage(residual_.flat());
    }
    for (const Layer& layer : memory_.layers) {
      if (layer.ngram) inject(*layer.ngram);
      read(layer.mixer_read);
      std::visit([&](const auto& block) { apply(block); }, layer.mixer);
      reduce_and_write();
      read(layer.feed_forward_read);
      std::visit([&](const auto& block) { apply(block); }, layer.feed_forward);
      reduce_and_write();
    }
    if (!memory_.head) {
      finish_write();
      links_.send_to_next_stage(residual_.flat());
    } else if (outputs > 0) {
      read(memory_.head->read);
      choose_tokens(*memory_.head, outputs, observe);
    }
  }

 private:
  void read(const ResidualReadWeights& weights) {
    std::swap(gains_, spare_gains_);
    ops_.read_residual({memory_.residual, weights, residual_, std::exchange(pending_, {}), x_, gains_});
  }

  // The write itself is left to the next read.
  void reduce_and_write() {
    links_.all_reduce(y_.flat());
    pending_ = {y_, gains_};
  }

  void finish_write() {
    if (!pending_.update.empty()) ops_.write_residual(std::exchange(pending_, {}), residual_);
  }

  void inject(const NgramBlock& block) {
    finish_write();
    ops_.inject_ngrams(batch_, {memory_.residual, block.shape, block.weights, block.embeddings.first(batch_.size()),
                                block.history, residual_});
  }

  void apply(const DeltaNetBlock& block) {
    Carver free(memory_.activations.mixer);
    const auto [qkv, z, a, b, out] = carve_buffers(block.shape, batch_.size(), free);
    ops_.project(x_,
                 std::array{Product{block.qkv, qkv}, Product{block.z, z}, Product{block.a, a}, Product{block.b, b}});
    ops_.delta_net(batch_, {block.shape, block.parameters, block.state, qkv, z, a, b, out});
    ops_.project(out, std::array{Product{block.out, y_}});
  }

  void apply(const AttentionBlock& block) {
    Carver free(memory_.activations.mixer);
    const auto [query, key, value, index, out] = carve_buffers(block.shape, batch_.size(), free);
    const std::array<Product, 4> products{
        {{block.query, query}, {block.key, key}, {block.value, value}, {block.index, index}}};
    ops_.project(x_, std::span(products).first(block.index.empty() ? 3 : 4));
    ops_.attend(batch_, {block.shape, block.parameters, memory_.rope, block.cache, query, key, value, index, out});
    ops_.project(out, std::array{Product{block.out, y_}});
  }

  void apply(const FeedForwardWeights& weights) { ops_.feed_forward(x_, weights, y_); }

  void apply(const MixtureBlock& block) { ops_.mix_experts({block.shape, block.weights, block.counters, x_, y_}); }

  void choose_tokens(const Head& head, int outputs, const LogitsObserver& observe) {
    for (int first = 0; first < outputs; first += head.logits.rows) {
      const int count = std::min(head.logits.rows, outputs - first);
      const Rows<float> inputs = head.inputs.first(count);
      const Rows<float> logits = head.logits.first(count);
      ops_.gather_rows(x_, head.output_rows.subspan(first, count), inputs);
      ops_.project(inputs, std::array{Product{head.matrix, logits.columns(head.first_token, head.matrix.rows)}});
      links_.all_gather_columns(logits);
      ops_.sample({logits.columns(0, head.vocabulary), head.requests.subspan(first, count), head.seen,
                   head.samples.subspan(first, count), head.masks});
      if (observe) observe(first, logits.columns(0, head.vocabulary));
    }
  }

  const StageMemory& memory_;
  Operators& ops_;
  Links& links_;
  const Batch& batch_;
  Rows<float> residual_;
  Rows<float> x_;  // a block's input
  Rows<float> y_;  // a block's output
  Rows<float> gains_;
  Rows<float> spare_gains_;
  ResidualWrite pending_;
};

}  // namespace

void forward(const StageMemory& memory, Operators& ops, Links& links, const Batch& batch, int outputs,
             const LogitsObserver& observe) {
  ForwardPass(memory, ops, links, batch).run(outputs, observe);
}

}  // namespace volley
