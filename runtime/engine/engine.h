#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/progress.h"
#include "parallel/all_reduce.h"
#include "parallel/world.h"
#include "planner/cost/work.h"
#include "planner/plan.h"
#include "runtime/checkpoint/weight_source.h"
#include "runtime/diagnostics/rank/profile.h"
#include "runtime/diagnostics/rank/self_test.h"
#include "runtime/engine/distribution.h"
#include "runtime/engine/parking/options.h"
#include "runtime/engine/rank_report.h"
#include "runtime/engine/step.h"
#include "runtime/engine/step_runner.h"
#include "runtime/engine/step_span.h"
#include "runtime/experts/cache_options.h"
#include "runtime/experts/coordinator.h"

namespace volley {

class Stage;
struct EndedJob;
struct ParkingOrder;

// Ties a rank to the coordinator of the expert caches. Both are called between steps, and must not wait.
struct CoordinatorLink {
  std::function<void(CacheReport)> send_report;
  std::function<std::vector<Placement>()> take_placements;  // on rank 0
};

// One rank of a job. Rank 0 drives: it hands each step to every rank and gets the samples back from the last stage.
// All other ranks follow. `world` and `weights` must outlive it.
class Engine final : public StepRunner {
 public:
  // On all ranks together: loads the rank's stage, connects its peers and captures its CUDA graphs.
  Engine(World& world, Plan plan, std::unique_ptr<Backend> backend, const WeightSource& weights, int threads,
         const Progress& progress, const CacheOptions& cache_options = {}, AllReduce all_reduce = AllReduce::kAuto,
         const ParkingOptions& parking = {});
  ~Engine() override;

  void connect(CoordinatorLink link) { coordinator_ = std::move(link); }
  // The shape of each stage's expert cache, as planned.
  const std::vector<CacheShape>& cache_shapes() const { return cache_shapes_; }

  std::optional<Locality> steered() const;  // as Stage's

  // On the other ranks: runs what rank 0 sends until it calls stop().
  void follow();

  // The rest is for rank 0.
  void submit(const Step& step) override;
  StepResult collect() override;
  std::vector<Sample> run(const Step& step);
  int in_flight() const { return static_cast<int>(uncollected_.size()); }
  // The distributions of the steps that have set Step::describe since the last call.
  std::vector<Distribution> take_distributions();

  Parking* parking() const override { return parking_.get(); }

  std::vector<RankReport> reports();
  // How often each of the model's [layers, experts] has been used since the start.
  std::vector<uint64_t> expert_uses();
  // Checks each rank's weights on its device against host code.
  std::vector<SelfTestResult> self_test();
  // The time that a round would take if every rank did nothing but read its bytes, at its measured bandwidth.
  Seconds decode_floor(const DecodeLoad& load);
  // As Stage::profile, for a job of one rank with all its experts resident.
  std::vector<ClassProfile> profile(const Step& step, const DecodeLoad& load);
  // Times every step from now on. That is slower, since each rank must then wait for its device.
  void start_trace();
  // Ends the trace, and returns the steps of each stage's first rank.
  std::vector<std::vector<StepSpan>> take_trace();
  void stop();

  const Plan& plan() const override { return plan_; }
  const ModelSpec& model() const override { return weights_.model(); }
  // An empty sequence in `slot`, with the slot's own share of the KV pages.
  Sequence new_sequence(int slot = 0) const;

 private:
  int sampling_rank() const { return (plan_.pp - 1) * plan_.tp; }
  void broadcast(const Message& command);
  void send_placements();
  void enqueue(const Step& step);
  void start_parking(const ParkingOptions& options);
  std::vector<EndedJob> send(const ParkingOrder& order);
  std::vector<EndedJob> take_ended_jobs();

  World& world_;
  Plan plan_;
  const WeightSource& weights_;
  std::unique_ptr<Stage> stage_;
  std::vector<CacheShape> cache_shapes_;
  CoordinatorLink coordinator_;
  uint64_t steps_ = 0;
  std::deque<size_t> uncollected_;   // the number of samples that each step asked for
  std::deque<StepResult> finished_;  // if rank 0 samples: results taken off the device before collect()
  std::unique_ptr<Parking> parking_;
  std::optional<uint64_t> jobs_asked_at_;  // the steps before a kReport whose answers have not been received
};

}  // namespace volley
