#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "parallel/world.h"
#include "planner/plan.h"
#include "runtime/experts/cache_options.h"
#include "runtime/experts/cache_policy.h"
#include "runtime/experts/expert_store.h"
#include "runtime/experts/expert_stream.h"
#include "runtime/experts/miss_worker.h"
#include "runtime/experts/slot_book.h"

namespace volley {

// These lag one step behind. Hits and misses count routes, that is, pairs of a row and an expert.
struct CacheCounts {
  uint64_t hits = 0;
  uint64_t misses = 0;
  uint64_t uploads = 0;  // admissions after the warm start
};

// Runs the MoE layers of a stage whose experts live on the host, and keeps the hot ones in the device's slots. It is
// for the thread that uses the back end. `memory` and `backend` must outlive it.
//
// A rank calls pin_expert_stores, loads into load_targets(), and then calls start_caches.
class ExpertCache {
 public:
  ExpertCache(const World& world, const Plan& plan, const StageMemory& memory, Backend& backend, int threads,
              const CacheOptions& options);
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  void pin_store(double share, int threads, const Progress& progress);
  LoadTargets load_targets() const { return LoadTargets(memory_, store_.layers()); }

  // After the load: times a miss over PCIe and on the CPU, for each pool.
  std::vector<MissCosts> measure_costs();
  // Takes the costs that its tensor group agrees on, and fills the slots unless the plan is cold.
  void start(std::span<const MissCosts> costs);

  // While the device is idle: learns from the step before, moves experts, and readies one pass over the layers.
  void begin_step(int rows);
  // In place of Operators::fused_moe. For up to kMaxMissRows rows it can be part of a CUDA graph.
  void mix(int moe_layer, Moe op);

  // These two are for use between steps.
  CachePolicy& policy() { return policy_; }
  const CacheCounts& counts() const { return counts_; }

 private:
  struct Arrival {
    ExpertId id;
    int32_t slot;
  };

  const MoeBlock& block(int layer) const { return *blocks_[layer]; }
  float time_fetch(int layer);
  bool host_may_help(int rows) const;
  std::vector<int32_t> absent_experts(int layer, bool only_used);

  void learn_from_mail();
  void learn_from_counters();
  void observe(int layer, std::span<ExpertUse> uses);
  int upload_allowance() const;
  void admit(std::span<const Admission> admissions);
  void make_resident(Arrival arrival);
  void land_uploads();

  const StageMemory& memory_;
  Backend& backend_;
  const Range layers_;  // among the model's MoE layers; the cache does not count dense ones
  const std::vector<const MoeBlock*> blocks_;
  const MoeShape shape_;
  const bool cold_;
  const MissWay misses_;
  const Seconds timeout_;
  CachePolicy policy_;
  ExpertStore store_;
  SlotBook book_;
  std::unique_ptr<UploadQueue> uploads_;
  ExpertStream stream_;
  MissWorker worker_;
  std::vector<MissPath> paths_;  // of each layer

  uint32_t step_ = 0;
  int rows_ = 0;                   // of that step
  std::vector<uint64_t> counted_;  // [layers, experts]: the device's counters before it
  std::vector<Arrival> arriving_;  // uploads that run beside it
  CacheCounts counts_;
};

// On all ranks together, once each has pinned its other buffers: the driver pins only so much for a host, and a store
// works without. `cache` is null where every expert is resident.
void pin_expert_stores(World& world, const Plan& plan, ExpertCache* cache, int threads, const Progress& progress);

// On all ranks together, after the load.
void start_caches(World& world, const Plan& plan, ExpertCache* cache);

}  // namespace volley
