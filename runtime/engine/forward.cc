#include "runtime/engine/forward.h"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>
#include <vector>

#include "parallel/activity.h"
#include "runtime/engine/head_pass.h"
#include "runtime/engine/residual_path.h"
#include "runtime/experts/expert_cache.h"

namespace volley {
namespace {

// The operators of the layers, on the rows of a step or of one of its halves.
class LayerPass {
 public:
  LayerPass(const StageMemory& memory, Operators& ops, ExpertCache* cache, const Batch& batch, int first_row,
            const ResidualPath& path)
      : memory_(memory), ops_(ops), cache_(cache), batch_(batch), first_row_(first_row), path_(path) {}

  ResidualPath& path() { return path_; }
  void enter_stage() { memory_.embedding ? path_.embed(batch_) : path_.receive(); }
  void enter_layer(const Layer& layer, const Layer* next) {
    layer_ = layer.index;
    upcoming_ = next != nullptr ? mixer_inputs(*next) : MixerInputs{};
  }

  // It needs ResidualPath::make_whole(), since it looks back over earlier rows.
  void apply(const NgramBlock& block) {
    note_operation("the n-gram embeddings", layer_);
    ops_.inject_ngrams(batch_, {memory_.residual, block.shape, block.weights,
                                block.embeddings.slice(first_row_, batch_.size()), block.history, path_.residual()});
  }

  void apply(const BlockStart& start) {
    note_operation(start.name, layer_);
    path_.read(start.weights);
  }

  void apply(BlockEnd /*end*/) { path_.write(); }

  void apply(const MixerInputs& inputs) {
    Carver free(memory_.activations.mixer);
    mixer_ = carve_mixer_buffers(inputs, batch_.size(), free);
    std::array<Gemm, kMaxGemms> gemms;
    for (size_t index = 0; index < gemms.size(); ++index) gemms[index] = {inputs.all[index], mixer_.operands[index]};
    ops_.linear(path_.input(), std::span(gemms).first(inputs.matrices().size()));
    for (size_t index = 0; index < inputs.biases.size(); ++index)
      add_bias(inputs.biases[index], mixer_.operands[index]);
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

  void apply(const MixerOutput& output) { ops_.linear(mixer_.result, std::array{Gemm{output.matrix, path_.output()}}); }

  void apply(const FeedForwardWeights& weights) { ops_.feed_forward(path_.input(), weights, path_.output()); }

  void apply(const MoeBlock& block) {
    const Moe op{.shape = block.shape,
                 .weights = block.weights,
                 .counters = block.counters,
                 .x = path_.input(),
                 .out = path_.output(),
                 .script = block.script,
                 .upcoming = upcoming_.matrices()};
    cache_ != nullptr ? cache_->mix(block.index, op) : ops_.fused_moe(op);
  }

 private:
  // The same sum as a write to the residual, with an update that is the same for every row.
  void add_bias(std::span<const float> bias, Rows<float> rows) {
    ops_.write_residual({.update = {bias.data(), rows.rows, rows.cols, /*stride=*/0}}, rows);
  }

  const StageMemory& memory_;
  Operators& ops_;
  ExpertCache* cache_;
  const Batch& batch_;
  int first_row_;
  ResidualPath path_;
  MixerBuffers mixer_;
  MixerInputs upcoming_;  // of the next layer, which an MoE kernel may prefetch
  int layer_ = -1;
};

// Gives each piece of work to a step's pass, or to those of its two halves. These take turns from one transfer to the
// next, and a half's transfers run beside the other's arithmetic.
class Passes {
 public:
  Passes(std::span<LayerPass> passes, Backend& backend, TracedCommunicator& trace, std::span<std::byte> workspace)
      : passes_(passes), backend_(backend), trace_(trace), workspace_(workspace) {}

  template <class Work>
  void compute(const Work& work) {
    passes_.size() == 1 ? work(passes_.front()) : void(waiting_.emplace_back(work));
  }

  template <class Work>
  void transfer(const Work& work) {
    if (passes_.size() == 1) return work(passes_.front());
    for (int half = 0; half < 2; ++half) {
      catch_up(half);
      joins_.at(half) = backend_.run_beside(
          workspace_, [&] { trace_.note_part(half, /*transfers=*/true, [&] { work(passes_[half]); }); });
    }
    waiting_.clear();
  }

  void finish() {
    if (passes_.size() == 1) return;
    catch_up(0);
    catch_up(1);
  }

 private:
  void catch_up(int half) {
    if (const auto join = std::exchange(joins_.at(half), {})) join();
    trace_.note_part(half, /*transfers=*/false, [&] {
      for (const auto& work : waiting_) work(passes_[half]);
    });
  }

  std::span<LayerPass> passes_;
  Backend& backend_;
  TracedCommunicator& trace_;
  std::span<std::byte> workspace_;
  std::vector<std::function<void(LayerPass&)>> waiting_;
  std::array<std::function<void()>, 2> joins_;
};

void run_layer(Passes& passes, const Layer& layer, const Layer* next) {
  passes.compute([&layer, next](LayerPass& pass) { pass.enter_layer(layer, next); });
  if (layer.ngram) passes.transfer([](LayerPass& pass) { pass.path().make_whole(); });
  for_each_op(layer, [&]<class Op>(const Op& op) {
    const auto apply = [op](LayerPass& pass) { pass.apply(op); };
    std::is_same_v<Op, BlockStart> ? passes.transfer(apply) : passes.compute(apply);
  });
}

}  // namespace

void forward(const StageMemory& memory, Backend& backend, TracedCommunicator& communicator, ExpertCache* cache,
             const ForwardStep& step) {
  std::vector<LayerPass> parts;
  int first_row = 0;
  for (const Batch& batch : step.halves.empty() ? std::span(&step.batch, 1) : step.halves) {
    parts.emplace_back(memory, backend, cache, batch, first_row,
                       ResidualPath(memory, backend, communicator, memory.activations.residual,
                                    {first_row, batch.size()}, shares_rows(memory.sharing.ranks, step.batch.size())));
    first_row += batch.size();
  }
  Passes passes(parts, backend, communicator, memory.sharing.workspace);
  passes.compute([](LayerPass& pass) { pass.enter_stage(); });
  for (const Layer& layer : memory.layers)
    run_layer(passes, layer, &layer == &memory.layers.back() ? nullptr : &layer + 1);

  const bool has_results = memory.head && (step.outputs > 0 || memory.draft);
  passes.transfer([&](LayerPass& pass) {
    if (!memory.head) return pass.path().send();
    if (has_results) pass.path().read(memory.head->read);
    if (memory.draft && memory.residual.streams > 1) pass.path().make_whole();
  });
  passes.finish();
  if (!has_results) return;
  HeadPass head(memory, *memory.head, backend, communicator, step.batch);
  if (memory.draft) head.hand_over(*memory.draft);
  head.choose_tokens(step.outputs, step.observe);
}

void forward_draft(const StageMemory& memory, Operators& ops, Communicator& communicator, const Batch& batch,
                   DraftPass kind) {
  if (!memory.head || !memory.draft) throw Failure("this stage has no MTP head");
  const DraftHead& draft = *memory.draft;
  HeadPass head(memory, *memory.head, ops, communicator, batch);
  LayerPass pass(memory, ops, nullptr, batch, 0,
                 ResidualPath(memory, ops, communicator, draft.hidden, {0, batch.size()}, /*shared=*/false));
  head.join_inputs(draft);
  pass.path().write_whole();
  pass.enter_layer(draft.layer, nullptr);
  const auto apply = [&](const auto& op) { pass.apply(op); };
  if (kind == DraftPass::kFillCache) return for_each_op_through_mixer(draft.layer, apply);
  for_each_op(draft.layer, apply);
  pass.path().read(draft.read);
  head.guess_tokens(draft);
}

}  // namespace volley
