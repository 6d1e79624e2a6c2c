#include "planner/plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "planner/defaults.h"
#include "planner/layer_split.h"
#include "planner/precisions.h"
#include "planner/temporaries.h"

namespace volley {
namespace {

constexpr int kMaxChunk = 1 << 15;
constexpr int kMaxSequences = 1024;
constexpr int kMaxSavedStates = 4096;
// Below these, saving memory is not worth suggesting.
constexpr int kSmallestUsefulChunk = 32;
constexpr int kSmallestUsefulContext = 512;

int layer_count(const ModelSpec& model) { return static_cast<int>(model.layers.size()); }

int context_of(const ModelSpec& model, const Settings& settings) {
  return settings.context.value_or(std::min(model.max_context, kDefaultContext));
}

int chunk_of(const ModelSpec& model, const Settings& settings) {
  return settings.chunk.value_or(std::min(kDefaultChunk, context_of(model, settings)));
}

// The first rank of a stage of all layers.
StageShard whole_shard(const ModelSpec& model, const Settings& settings, int tp) {
  const int context = context_of(model, settings);
  return {.layers = {0, layer_count(model)},
          .tp = tp,
          .limits = {std::max(chunk_of(model, settings), settings.sequences), settings.sequences, context},
          .state_slots = settings.sequences + settings.saved_states,
          .kv_pages = settings.sequences * ceil_div(context, kPageTokens),
          .weights = settings.weights};
}

Ledger count_bytes(const ModelSpec& model, const StageShard& shard) {
  Arena arena;
  lay_out_stage(model, shard, arena);
  return arena.carved();
}

// The layout is the one place that knows what can be sharded, so it is simply tried.
std::optional<std::string> why_not_tp(const ModelSpec& model, const WeightSettings& weights, int tp) {
  try {
    count_bytes(model, whole_shard(model, {.weights = weights}, tp));
    return std::nullopt;
  } catch (const BadInput& error) {
    return error.what();
  }
}

void check_range(std::string_view name, std::optional<int> value, int low, int high, std::string_view reason = "") {
  if (value && (*value < low || *value > high)) {
    throw BadInput("{} must be from {} to {}{}, but is {}", name, low, high, reason, *value);
  }
}

bool stays_inside_hosts(int tp, std::span<const RankDevice> devices) {
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    if (devices[rank].host != devices[rank / tp * tp].host) return false;
  }
  return true;
}

// Those of the `valid` degrees that can use exactly these devices, the preferred first.
std::vector<int> candidate_degrees(const ModelSpec& model, const Settings& settings, std::span<const int> valid,
                                   std::span<const RankDevice> devices) {
  const int count = static_cast<int>(devices.size());
  std::vector<int> inside_hosts;
  std::vector<int> across_hosts;
  for (const int tp : valid) {
    const int pp = count / tp;
    if (count % tp != 0 || pp < 1 || pp > layer_count(model)) continue;
    if (settings.tp.value_or(tp) != tp || settings.pp.value_or(pp) != pp) continue;
    std::vector<int>& degrees = stays_inside_hosts(tp, devices) ? inside_hosts : across_hosts;
    degrees.insert(degrees.begin(), tp);
  }
  return inside_hosts.empty() ? across_hosts : inside_hosts;
}

// By the bytes of each stage's first rank, which holds at least as much as the others, on its smallest device.
std::vector<Range> balanced_stages(const ModelSpec& model, StageShard shard, std::span<const RankDevice> devices) {
  std::vector<size_t> capacities;
  for (size_t first = 0; first < devices.size(); first += shard.tp) {
    const auto stage = devices.subspan(first, shard.tp);
    capacities.push_back(std::ranges::min_element(stage, {}, &RankDevice::capacity_bytes)->capacity_bytes);
  }
  const auto measure = [&](Range layers) {
    shard.layers = layers;
    const StageTemporaries temporaries = stage_temporaries(model, shard);
    return LayerBytes{count_bytes(model, shard).total() - temporaries.mixer - temporaries.workspace, temporaries};
  };
  const size_t common = measure({}).own;
  std::vector<LayerBytes> layers;
  for (int layer = 0; layer < layer_count(model); ++layer) {
    layers.push_back(measure({layer, 1}));
    layers.back().own -= common;
  }
  return split_layers(layers, common, capacities);
}

// Whether it fits or not.
Plan place(const ModelSpec& model, const Settings& settings, int tp, std::span<const RankDevice> devices) {
  StageShard shard = whole_shard(model, settings, tp);
  const std::vector<Range> stages = balanced_stages(model, shard, devices);
  Plan plan{.tp = tp, .pp = static_cast<int>(stages.size())};
  for (int rank = 0; rank < plan.tp * plan.pp; ++rank) {
    shard.layers = stages[rank / tp];
    shard.tp_rank = rank % tp;
    Arena arena;
    int slots = 0;
    for (const ExpertPool& pool : lay_out_stage(model, shard, arena).pools) slots += pool.slots;
    plan.ranks.push_back({devices[rank], rank / tp, shard, arena.carved(), slots});
  }
  return plan;
}

double rank_fullness(const RankPlan& rank) { return fullness(rank.ledger.total(), rank.device.capacity_bytes); }

const RankPlan& fullest_rank(const Plan& plan) { return *std::ranges::max_element(plan.ranks, {}, rank_fullness); }

bool fits(const Plan& plan) { return rank_fullness(fullest_rank(plan)) <= 1; }

// With the first of `degrees` that fits, or else the one that comes nearest.
Plan best_plan(const ModelSpec& model, const Settings& settings, std::span<const int> degrees,
               std::span<const RankDevice> devices) {
  Plan best = place(model, settings, degrees.front(), devices);
  for (const int tp : degrees.subspan(1)) {
    if (fits(best)) break;
    Plan plan = place(model, settings, tp, devices);
    if (rank_fullness(fullest_rank(plan)) < rank_fullness(fullest_rank(best))) best = std::move(plan);
  }
  return best;
}

// Halves the chunk and then the context, from `settings`, until the model fits.
std::optional<Settings> shrink_to_fit(const ModelSpec& model, Settings settings, int tp,
                                      std::span<const RankDevice> devices) {
  while (!fits(place(model, settings, tp, devices))) {
    if (chunk_of(model, settings) >= 2 * kSmallestUsefulChunk) {
      settings.chunk = chunk_of(model, settings) / 2;
    } else if (context_of(model, settings) >= 2 * kSmallestUsefulContext) {
      settings.context = context_of(model, settings) / 2;
    } else {
      return std::nullopt;
    }
  }
  return settings;
}

// Only settings that were tried are suggested, the lossless ones first.
std::string way_forward(const ModelSpec& model, const Settings& asked, int tp, std::span<const RankDevice> devices) {
  std::optional<Settings> found = shrink_to_fit(model, asked, tp, devices);
  Settings quantized = asked;
  quantized.weights.trunk = Precision::kInt8;
  if (!found && !why_not_tp(model, quantized.weights, tp)) found = shrink_to_fit(model, quantized, tp, devices);
  if (!found) return "Smaller settings are not enough: use more or larger devices, or a smaller checkpoint.";

  std::string flags;
  if (found->weights.trunk != asked.weights.trunk) flags += " --trunk int8";
  if (found->chunk != asked.chunk) flags += fmt::format(" --chunk {}", chunk_of(model, *found));
  if (found->context != asked.context) flags += fmt::format(" --context {}", context_of(model, *found));
  return "It fits with" + flags;
}

std::string largest_items(const Ledger& ledger) {
  constexpr size_t kShown = 3;
  std::array<size_t, kLedgerItems> items{};
  std::iota(items.begin(), items.end(), 0);
  std::ranges::partial_sort(items, items.begin() + kShown, std::greater(),
                            [&](size_t item) { return ledger.bytes[item]; });
  std::vector<std::string> shown;
  for (const size_t item : std::span(items).first(kShown)) {
    shown.push_back(fmt::format("{} {}", item_name(static_cast<LedgerItem>(item)), format_bytes(ledger.bytes[item])));
  }
  return fmt::to_string(fmt::join(shown, ", "));
}

std::string shortfall(const Plan& plan) {
  const RankPlan& rank = fullest_rank(plan);
  const size_t need = rank.ledger.total();
  const size_t capacity = rank.device.capacity_bytes;
  return fmt::format(
      "rank {} ({} on {}) needs {} for layers {} to {} and has {}, which is {} short. Largest items: {}.",
      &rank - plan.ranks.data(), rank.device.name, rank.device.host, format_bytes(need), rank.shard.layers.first,
      rank.shard.layers.end() - 1, format_bytes(capacity), format_bytes(need - capacity), largest_items(rank.ledger));
}

}  // namespace

std::vector<int> valid_tp_degrees(const ModelSpec& model, const WeightSettings& weights) {
  std::vector<int> degrees;
  for (int tp = 1; tp <= std::max(model.attention.heads, model.delta_net.key_heads); ++tp) {
    if (!why_not_tp(model, weights, tp)) degrees.push_back(tp);
  }
  return degrees;
}

void check_settings(const ModelSpec& model, const Settings& settings) {
  check_range("--pp", settings.pp, 1, layer_count(model), ", the model's layers");
  check_range("--context", settings.context, 1, model.max_context, ", the model's limit");
  check_range("--chunk", settings.chunk, 1, kMaxChunk);
  check_range("the number of sequences", settings.sequences, 1, kMaxSequences);
  check_range("the number of saved states", settings.saved_states, 0, kMaxSavedStates);
  const WeightSettings& weights = settings.weights;
  check_range("--awq-metadata", weights.awq_metadata_bytes, 3, 4);
  check_range("--trunk-group", weights.trunk_group, 0, 1 << 20);
  if (weights.trunk_group % kChunkWeights != 0) {
    throw BadInput("--trunk-group must be 0 or a multiple of {}, but is {}", kChunkWeights, weights.trunk_group);
  }
  if (const auto reason = why_not_tp(model, weights, 1)) throw BadInput("this model cannot be run: {}", *reason);
  check_precisions(model, whole_shard(model, {.weights = weights}, 1));

  const int tp = settings.tp.value_or(1);
  if (const auto reason = tp < 1 ? "a stage needs a rank" : why_not_tp(model, weights, tp)) {
    throw BadInput("--tp {} does not suit this model: {}. Valid degrees: {}", tp, *reason,
                   fmt::to_string(fmt::join(valid_tp_degrees(model, weights), ", ")));
  }
}

Plan make_plan(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices) {
  check_settings(model, settings);
  const std::vector<int> valid = valid_tp_degrees(model, settings.weights);
  const std::vector<int> degrees = candidate_degrees(model, settings, valid, devices);
  if (degrees.empty()) {
    const std::string tp =
        settings.tp ? fmt::format("--tp {}", *settings.tp) : fmt::format("tp one of {}", fmt::join(valid, ", "));
    const std::string pp =
        settings.pp ? fmt::format("--pp {}", *settings.pp) : fmt::format("pp from 1 to {}", layer_count(model));
    throw BadInput("there are {} ranks, but tp x pp cannot be that with {} and {}", devices.size(), tp, pp);
  }
  Plan plan = best_plan(model, settings, degrees, devices);
  if (!fits(plan)) {
    throw DoesNotFit("the model does not fit at --tp {} --pp {}: {} {}", plan.tp, plan.pp, shortfall(plan),
                     way_forward(model, settings, plan.tp, devices));
  }
  return plan;
}

int choose_rank_count(const ModelSpec& model, const Settings& settings, std::span<const RankDevice> devices) {
  check_settings(model, settings);
  const std::vector<int> valid = valid_tp_degrees(model, settings.weights);
  std::span<const RankDevice> most_usable = devices;
  for (size_t count = 1; count <= devices.size(); ++count) {
    const std::vector<int> degrees = candidate_degrees(model, settings, valid, devices.first(count));
    if (degrees.empty()) continue;
    most_usable = devices.first(count);
    if (fits(best_plan(model, settings, degrees, most_usable))) return static_cast<int>(count);
  }
  return static_cast<int>(make_plan(model, settings, most_usable).ranks.size());
}

}  // namespace volley
