#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/memory/ledger.h"
#include "model/memory/stage_memory.h"
#include "model/model_spec.h"
#include "model/settings.h"
#include "planner/cost/costs.h"
#include "planner/cost/misses.h"
#include "planner/cost/traffic.h"
#include "planner/hardware/hardware.h"

namespace volley {

struct PoolPlan {
  size_t slot_bytes = 0;
  int slots = 0;
  int transit_slots = 0;  // further ones, through which absent experts pass
};

// A rank's share of one KV page and of one state slot, and of a block of the RAM in which they are parked.
struct ParkedSizes {
  size_t page_bytes = 0;
  size_t state_bytes = 0;
  size_t block_bytes = 0;
};

struct ParkingPlan {
  int blocks = 0;        // on every rank; without any, nothing is parked
  int state_blocks = 0;  // that a state takes; a page takes one
  std::optional<size_t> asked_bytes;
};

struct RankPlan {
  RankDevice device;
  int stage = 0;
  StageShard shard;
  Ledger ledger;
  int expert_slots = 0;
  int experts = 0;  // of its layers, resident or not
  std::vector<PoolPlan> pools;
  size_t capacity_bytes = 0;
  size_t reserve_bytes = 0;
  double hit_rate = 1;
  std::optional<MissModel> misses;  // of its stage, if that has a cache
  double decode_seconds = 0;        // of its stage
  ParkedSizes parked;

  bool fits() const { return ledger.total() <= capacity_bytes; }
};

struct HostPlan {
  std::string name;
  std::optional<size_t> ram_bytes;
  size_t expert_store_bytes = 0;
  size_t disk_store_bytes = 0;  // mapped, so RAM only makes it faster
  size_t staging_bytes = 0;
  size_t arena_bytes = 0;      // of ranks on its CPU
  size_t ple_table_bytes = 0;  // read from its file as it is used, so RAM only makes it faster
  size_t parked_bytes = 0;

  size_t need_bytes() const { return expert_store_bytes + staging_bytes + arena_bytes + parked_bytes; }
  bool fits() const { return need_bytes() <= ram_bytes.value_or(need_bytes()); }
};

// For one request, without speculation.
struct Prediction {
  Times decode;                // of a token at the end of a full context
  double slowest_stage = 0;    // its part of that
  double prefill_seconds = 0;  // of a full context, which is the time to the first token
  Times prefill;               // summed over the stages, which overlap
};

struct Plan {
  int tp = 1;
  int pp = 1;
  std::vector<RankPlan> ranks;  // rank = stage * tp + tp_rank
  std::vector<HostPlan> hosts;
  Prediction predicted;
  // A step of this many rows or more runs as two halves, each of which computes while the other's rows travel.
  int halved_rows = std::numeric_limits<int>::max();
  TokenTraffic decode_traffic;
  TokenTraffic prefill_traffic;
  ParkingPlan parking;
  bool drafts_asked_for = false;  // then their number does not adapt
  bool store_on_disk = false;
  int slots_given_up = 0;     // by all ranks of a saved plan, for which there was less room than when it was made
  std::string head_left_out;  // why the planner chose to do without an MTP head that could run

  // The most in a round; with none the MTP head is not loaded.
  int drafts() const { return ranks.front().shard.drafts; }
  int lookup() const { return ranks.front().shard.lookup; }
  // The most of one image; with none the vision tower is not loaded.
  int image_tokens() const { return ranks.front().shard.image_tokens; }
  const StepLimits& limits() const { return ranks.front().shard.limits; }
  bool fits() const;
  bool all_experts_resident() const;
  double decode_tokens_per_second() const { return 1 / predicted.decode.total(); }
  double prefill_tokens_per_second() const { return limits().context / predicted.prefill_seconds; }
};

// The TP degrees that the model's shapes and formats allow, rising.
std::vector<int> valid_tp_degrees(const ModelSpec& model, const WeightSettings& weights);

// Checks the settings that need no hardware. BadInput says why one cannot be honoured and what would be valid.
void check_settings(const ModelSpec& model, const Settings& settings);

enum class DeviceChoice : uint8_t {
  kAllInOrder,  // a job whose ranks have started
  kBest,        // any of the devices, in any order
  kQuick,       // the same, from a few likely orders
};

// The plan with the best predicted speed or, if none fits, the one that comes nearest. BadInput as check_settings, or
// if the devices cannot form the tp x pp that is asked for. Unlike GPUs never share a stage.
Plan search_plan(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices,
                 DeviceChoice choice);

// The same, but DoesNotFit names the device, the need, the capacity, the largest items and a setting that fits.
Plan make_plan(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices,
               DeviceChoice choice = DeviceChoice::kAllInOrder);

struct StagePlacement {
  Range layers;
  std::optional<int> expert_slots;  // the most; there are fewer if the memory is short
};

// These stages on these devices, in order, whether they fit or not.
Plan place_stages(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices,
                  std::span<const StagePlacement> stages);

}  // namespace volley
