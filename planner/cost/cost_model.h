#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "model/memory/temporaries.h"
#include "planner/cost/layer_sums.h"
#include "planner/cost/misses.h"
#include "planner/cost/work.h"
#include "planner/hardware/hardware.h"

// The memory and time that any run of layers would take on any devices. The search asks this many times, so each layer
// is laid out once and a run's cost comes from running totals.
namespace volley {

// The first rank of a stage of all layers, with every expert resident.
StageShard whole_shard(const ModelSpec& model, const Settings& settings, int tp);

// The costs at one TP degree. They are those of a stage's first rank, which holds at least as much as the others. The
// model and the settings must outlive it.
class CostModel {
 public:
  CostModel(const ModelSpec& model, const Settings& settings, int tp);

  const StageShard& whole() const { return whole_; }
  int layer_count() const { return whole_.layers.count; }
  // Of all experts, which is the most that hosts could be asked to store.
  size_t expert_bytes() const;
  // The time that the residual takes from one stage to the next.
  StepTimes hop(const RankDevice& from, const RankDevice& to) const;

 private:
  friend class GroupCosts;

  // The layers that have one value of something. A model has few such kinds, however many layers it has.
  template <class T>
  struct Kind {
    T value;
    LayerSums layers;  // 1 for each of them
  };

  struct Pool {
    ExpertFormat format;
    size_t slot_bytes = 0;

    friend bool operator==(const Pool&, const Pool&) = default;
  };

  template <class T>
  static void add_to_kind(std::vector<Kind<T>>& kinds, int layer, const T& value);

  size_t bytes_without_slots(Range layers) const;
  // ModelSpec::moe_layers, in constant time.
  Range moe_layers(Range layers) const;
  // Includes the transit slots and their tables, if the stage is `cached`.
  size_t slot_bytes(Range moe_layers, int slots, bool cached) const;
  // The most slots that a cached stage can have in `bytes`, which must at least hold its transit slots.
  int slots_within(Range moe_layers, size_t bytes) const;

  const ModelSpec& model_;
  const Settings& settings_;
  StageShard whole_;
  // The first layer includes the embedding and the last the head.
  std::vector<ByCost> work_;
  LayerSums bytes_;  // without slots and temporaries
  std::vector<Kind<StageTemporaries>> temporaries_;
  LayerSums is_moe_;
  // These three have an entry for each MoE layer.
  LayerSums slot_bytes_;  // of one expert, as is the next
  LayerSums weight_bytes_;
  std::vector<Kind<Pool>> pools_;
  size_t common_bytes_ = 0;  // in every stage
  size_t whole_bytes_ = 0;   // less than the sum where the head is the embedding
};

struct StageCost {
  size_t need_bytes = 0;  // with every expert if that fits, or else with the fewest slots that it can have
  size_t capacity_bytes = 0;
  int slots = 0;
  size_t store_bytes = 0;   // each rank's experts in host RAM
  size_t disk_bytes = 0;    // or on its disk
  size_t arena_in_ram = 0;  // of each rank on the CPU
  double hit_rate = 1;
  std::optional<MissModel> misses;
  int halved_rows = std::numeric_limits<int>::max();  // as in Plan
  StepTimes times;

  bool fits() const { return need_bytes <= capacity_bytes; }
  double fullness() const;
};

// The cost model applied to the devices of one stage. `cost_model` must outlive it.
class GroupCosts {
 public:
  GroupCosts(const CostModel& cost_model, std::span<const RankDevice> devices);

  StageCost cost_of(Range layers) const;

 private:
  void add_misses(Range moe_layers, StageCost& cost) const;
  void overlap_halves(Range layers, Times& prefill) const;

  const CostModel& cost_model_;
  bool on_gpus_;
  size_t capacity_alone_;
  size_t capacity_;
  double pcie_bandwidth_;
  double share_in_ram_;  // of a store on disk
  double launch_seconds_;
  std::vector<ExpertRates> host_rates_;  // each rank's share, for each pool
  std::vector<StepTimes> before_;        // of the layers before each
  std::vector<double> second_halves_;    // likewise, what they would add to a prefill
  int halved_rows_ = std::numeric_limits<int>::max();
};

}  // namespace volley
