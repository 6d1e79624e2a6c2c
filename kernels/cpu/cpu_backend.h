#pragma once

#include <vector>

#include "kernels/cpu/multiplier.h"
#include "kernels/cpu/one_row_experts.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/host_experts.h"
#include "kernels/reference/reference_backend.h"

namespace volley::cpu {

// The reference back end with its heavy steps vectorised and threaded. The number of threads changes no bit.
class CpuBackend final : public ReferenceBackend, public HostExperts {
 public:
  CpuBackend(const Simd& simd, int threads) : simd_(simd), pool_(threads), multiplier_(simd, pool_) {}

  DeviceMemory allocate(size_t bytes) override;
  std::string name() const override;

  void linear(Rows<const float> x, std::span<const Gemm> gemms) override;
  void feed_forward(Rows<const float> x, const FeedForwardWeights& weights, Rows<float> out) override;
  void write_residual(const ResidualWrite& write, Rows<float> residual) override;
  void read_residual(const ResidualRead& op) override;
  void attend(const Batch& batch, const Attention& op) override;
  void sample(const Sampling& op) override;
  void attend_patches(const PatchAttention& op) override;

  void sum(const ExpertPool& pool, Rows<const float> x, Rows<const Route> routes, Rows<float> out) override {
    sum_routed_experts({.weights = {.pool = pool}, .x = x, .out = out}, routes);
  }
  void keep_awake(bool awake) override { pool_.keep_awake(awake); }
  int threads() const override { return pool_.threads(); }
  void use_threads(int threads) override { pool_.use_threads(threads); }

 private:
  // What an element that goes through an exponential costs, in ThreadPool's unit.
  static constexpr int64_t kElementWork = 16;

  // The routes of one expert, as rows of the temporaries.
  struct ExpertRun {
    int slot;
    Range rows;
  };

  void for_each(int count, const std::function<void(int)>& body) override;
  void sum_routed_experts(const Moe& op, Rows<const Route> routes) override;
  void apply_delta_rule(const DeltaNet& op, const Segment& segment, int head, Rows<const float> mixed,
                        Rows<float> state) override;
  void convolve_part(const Batch& batch, const reference::Convolution& op, int part) override;

  // For light work on each element.
  template <class T>
  void for_each_row(Rows<T> rows, const std::function<void(int)>& body) {
    pool_.run(rows.rows, kElementWork * rows.rows * rows.cols, body);
  }
  // out = silu(gate) . up; `gate` is overwritten, and `out` may be `up`.
  void apply_swiglu(std::span<float> gate, const float* up, float* out) const;
  void mix_normed_streams(const ResidualRead& op, Rows<const float> normed);

  void group_routes(std::span<const Route> routes);
  void multiply_experts(const ExpertPool& pool, bool down, Rows<const float> x, Rows<float> out);

  void select_tokens(const Batch& batch, const Attention& op, Rows<const float> index_queries);

  const Simd& simd_;
  ThreadPool pool_;
  Multiplier multiplier_;
  OneRowExperts one_row_{simd_, pool_};
  Scratch first_, second_, third_;  // no operator that holds one calls another that takes one

  std::vector<int> sorted_routes_;  // those with a resident expert, by slot
  std::vector<int> route_rows_;     // where each route is in sorted_routes_, or just past its end
  std::vector<ExpertRun> expert_runs_;
  std::vector<std::vector<int>> selections_;  // the positions that each row sees; empty for all of them
};

}  // namespace volley::cpu
