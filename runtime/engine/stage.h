#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "parallel/communicator.h"
#include "planner/cost/work.h"
#include "planner/plan.h"
#include "runtime/checkpoint/weight_source.h"
#include "runtime/diagnostics/rank/profile.h"
#include "runtime/diagnostics/rank/self_test.h"
#include "runtime/engine/distribution.h"
#include "runtime/engine/drafter.h"
#include "runtime/engine/image_feed.h"
#include "runtime/engine/ngram_feed.h"
#include "runtime/engine/parking/rank_parking.h"
#include "runtime/engine/rank_report.h"
#include "runtime/engine/rollback.h"
#include "runtime/engine/step.h"
#include "runtime/engine/trace.h"
#include "runtime/experts/coordinator.h"
#include "runtime/experts/expert_cache.h"
#include "runtime/experts/scripted_routes.h"

namespace volley {

// One rank's part of the model, loaded and connected. Once it is made, nothing more is allocated on the device.
class Stage {
 public:
  Stage(World& world, const Plan& plan, std::unique_ptr<Backend> backend, const WeightSource& weights, int threads,
        const Progress& progress, const CacheOptions& cache_options, AllReduce all_reduce,
        const ParkingOptions& parking);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  // Waits for the step before, and may return while this one still runs.
  void enqueue(const Step& step);
  // On the last stage: waits for the results of the latest step.
  StepResult result(size_t count);
  std::vector<Distribution> take_distributions() { return std::exchange(distributions_, {}); }
  void wait() { backend_->wait(); }

  // Null if the plan parks nothing.
  RankParking* parking() const { return parking_.get(); }
  // As RankParking::perform.
  std::vector<EndedJob> perform(const ParkingOrder& order);

  // Whether routing follows a script, to have the locality of real text.
  std::optional<Locality> steered() const { return script_ ? std::optional(script_->locality()) : std::nullopt; }
  CacheShape cache_shape() const;
  CacheReport cache_report(int rank, uint64_t steps);
  // Ignores a placement that is for another stage, or no newer than the one in force.
  void place(const Placement& placement);

  RankReport report();
  SelfTestResult self_test() { return test_stage(memory_, *backend_); }
  Seconds decode_floor(const DecodeLoad& load);
  // Runs the rows of an earlier decode step many times. That spoils the state of their sequences.
  std::vector<ClassProfile> profile(const Step& step, const DecodeLoad& load);
  void start_trace() { communicator_->start(); }
  std::vector<StepSpan> take_trace() { return communicator_->take(); }

 private:
  void make_copies(const Step& step);
  void run_rows(const Step& step);
  Batch graph_batch(int rows, int max_length) const;
  bool suits_graph(const Step& step) const;
  Batch batch_of(const Step& step) const;
  void upload_inputs(const Step& step, size_t outputs);
  void describe_outputs(const Step& step, int first, Rows<float> logits);

  RankPlan plan_;
  int halved_rows_;
  std::unique_ptr<Backend> backend_;
  DeviceMemory device_memory_;
  Arena arena_;
  StageMemory memory_;
  std::optional<ScriptedRoutes> script_;
  ImageFeed images_;
  std::optional<NgramFeed> ngrams_;  // if the stage has a PLE layer
  std::unique_ptr<TracedCommunicator> communicator_;
  std::unique_ptr<ExpertCache> cache_;  // if the experts live on the host
  GraphBuckets decode_;                 // with an output for every row
  std::unique_ptr<Rollback> rollback_;
  std::unique_ptr<Drafter> drafter_;
  std::unique_ptr<RankParking> parking_;
  uint64_t placement_ = 0;
  std::vector<Distribution> distributions_;
  std::vector<int32_t> ranked_;  // the latest step's
};

}  // namespace volley
