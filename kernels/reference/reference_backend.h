#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"
#include "kernels/reference/convolution.h"
#include "kernels/reference/routing.h"

namespace volley {

// A scratch buffer that lives as long as its back end and only ever grows.
template <class T>
class Temporary {
 public:
  // Invalidates the rows that were taken before. Their contents survive only if the shape is the same.
  Rows<T> take(int rows, int cols) {
    const size_t count = static_cast<size_t>(rows) * cols;
    if (values_.size() < count) values_.resize(count);
    return {values_.data(), rows, cols, cols};
  }

 private:
  std::vector<T> values_;
};

// Defines every operator in plain code, on host memory; each has finished when it returns. A faster host back end
// overrides linear(), attend() and the protected steps, through which the other operators do their heavy work.
class ReferenceBackend : public Backend {
 public:
  DeviceMemory allocate(size_t bytes) override;
  DeviceMemory map_host(std::span<std::byte> memory) override;
  std::unique_ptr<UploadQueue> make_upload_queue() override;
  void use_workspace(std::span<std::byte> /*workspace*/) override {}
  void upload_bytes(std::span<const std::byte> source, std::byte* target) override;
  void upload_together(std::span<const Upload> uploads) override;
  void download_bytes(const std::byte* source, std::span<std::byte> target) override;
  void copy_bytes(std::span<const std::byte> source, std::byte* target) override;
  void zero_bytes(std::span<std::byte> target) override;
  void read_through(std::span<const std::byte> memory) override;
  void wait() override {}
  Graph capture(std::function<void()> work) override { return {std::move(work)}; }
  std::vector<std::string> kernels_run() const override { return {kernels_run_.begin(), kernels_run_.end()}; }
  void forget_kernels_run() override { kernels_run_.clear(); }
  std::string name() const override { return "reference"; }

  void embed(const Batch& batch, const Embedding& embedding, Rows<float> residual) override;
  void linear(Rows<const float> x, std::span<const Gemm> gemms) override;
  void feed_forward(Rows<const float> x, const FeedForwardWeights& weights, Rows<float> out) override;
  void write_residual(const ResidualWrite& write, Rows<float> residual) override;
  void read_residual(const ResidualRead& op) override;
  void inject_ngrams(const Batch& batch, const NgramInjection& op) override;
  void delta_net(const Batch& batch, const DeltaNet& op) override;
  void replay_delta_net(const DeltaNetReplay& op) override;
  void attend(const Batch& batch, const Attention& op) override;
  void fused_moe(const Moe& op) override;
  void add_experts(const Moe& op) override;
  void keep_history(const Batch& batch, Rows<const float> values, const History& history) override;
  void gather_rows(Rows<const float> in, std::span<const int32_t> indices, Rows<float> out) override;
  void sample(const Sampling& op) override;
  void pack_wire(Rows<const float> rows, Rows<Half> wire) override;
  void unpack_wire(Rows<Half> wire, Rows<float> rows) override;
  void add_wire(const WireSum& op) override;
  void norm_draft_inputs(const DraftNorms& op) override;
  void start_drafts(const DraftStart& op) override;
  void advance_drafts(const DraftChains& pass, std::span<const Sample> guesses) override;
  void spread_logits(const LogitSpread& op) override;
  void prepare_patches(const PatchInputs& op) override;
  void layer_norm(const LayerNorm& op) override;
  void add_bias(Rows<float> x, std::span<const float> bias, Activation activation) override;
  void store_patch_heads(const PatchProjection& op) override;
  void attend_patches(const PatchAttention& op) override;
  void admit_experts(const ExpertPool& pool, Range slots) override;
  void generate(const Matrix& matrix, uint64_t key, float deviation) override;
  void generate(const ExpertPool& pool, uint64_t key, ExpertDeviations deviations) override;

 protected:
  // Calls `body` for 0 to count - 1, in any order and on any threads. `body` does not throw or call the back end.
  virtual void for_each(int count, const std::function<void(int)>& body);

  // Sets op.out[r] to the sum, in their order, of routes[r] (op.shape.top_k of them).
  virtual void sum_routed_experts(const Moe& op, Rows<const Route> routes);

  // Carries one value head's `state` through the rows of a segment and writes that head of op.out, not yet normalised.
  // `mixed` is op.qkv after the convolution, with queries and keys normalised. Called within for_each().
  virtual void apply_delta_rule(const DeltaNet& op, const Segment& segment, int head, Rows<const float> mixed,
                                Rows<float> state);

  // One part of a convolution. Called within for_each().
  virtual void convolve_part(const Batch& batch, const reference::Convolution& op, int part) {
    reference::convolve(batch, op, part);
  }

  // For kernels_run(). Not within for_each().
  void note_kernel(std::string_view kernel);

 private:
  void mix_streams(const ResidualRead& op, Rows<const float> normed);
  Rows<Route> route(const Moe& op);
  void add_shared_expert(const Moe& op);

  std::set<std::string, std::less<>> kernels_run_;
  Temporary<float> gate_, up_;                       // feed_forward
  Temporary<float> normed_, low_rank_, stream_mix_;  // read_residual
  Temporary<float> ngram_keys_, ngram_values_, ngram_normed_, ngram_convolved_;
  Temporary<float> mixed_, replayed_;         // delta_net
  Temporary<float> queries_, index_queries_;  // attend
  Temporary<float> router_logits_, shared_logits_, shared_out_;
  Temporary<Route> routes_;
};

}  // namespace volley
