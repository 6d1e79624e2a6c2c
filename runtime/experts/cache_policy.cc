#include "runtime/experts/cache_policy.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace volley {
namespace {

// The tokens that each rate averages over, and its part in the score, which estimates the chance of a use per token.
constexpr std::array<float, 3> kMemory{2, 32, 512};
constexpr std::array<float, 3> kBlend{0.2F, 0.45F, 0.35F};
constexpr int kLongRun = 2;

// A newcomer must beat its victim by a factor. An upload also takes PCIe time and idles the slot for a step, so it must
// lead by a share of the mean rate as well.
constexpr float kAtHandFactor = 1.25F;
constexpr float kUploadFactor = 1.35F;
constexpr float kUploadLead = 0.25F;
// So far ahead, an upload pays whatever the allowance is. That fills a cache that starts cold, or whose topics have
// changed, in tens of steps and not hundreds. Such uploads are at most a quarter of a step's misses.
constexpr float kSureFactor = 8;
constexpr float kSureLead = 0.5F;
constexpr int kMissesForASureUpload = 4;

// The rows of a small step are a speculative window or several requests, which age the rates less than a run of text.
constexpr int kRowsPerToken = 4;
// A long prompt says less about the output than its length suggests.
constexpr int kMostTokensPerStep = 64;
// Each step looks through this many layers for hot experts that it did not use.
constexpr int kSweptLayers = 2;

// The inflation must be reset early, since one step can multiply it by 2^64.
constexpr float kMostInflation = 0x1p32F;
constexpr float kNegligibleRate = 0x1p-40F;
constexpr float kProtected = std::numeric_limits<float>::infinity();

std::vector<int> slots_of_pools(const CacheShape& shape, std::span<const int> shares) {
  if (shares.size() != shape.pool_of_layer.size()) {
    throw Failure("the expert cache has {} layers, but was given {} shares", shape.pool_of_layer.size(), shares.size());
  }
  std::vector<int> slots;
  for (size_t layer = 0; layer < shares.size(); ++layer) {
    if (shares[layer] < 0 || shares[layer] > shape.experts) {
      throw Failure("layer {} has {} experts, but was given {} slots", layer, shape.experts, shares[layer]);
    }
    const size_t pool = shape.pool_of_layer[layer];
    slots.resize(std::max(slots.size(), pool + 1));
    slots[pool] += shares[layer];
  }
  return slots;
}

}  // namespace

CachePolicy::CachePolicy(CacheShape shape)
    : shape_(std::move(shape)),
      layers_(shape_.pool_of_layer.size()),
      free_slots_(slots_of_pools(shape_, shape_.slots_of_layer)),
      states_(layers_.size() * shape_.experts),
      uses_(states_.size()),
      rates_(states_.size()) {}

void CachePolicy::set_heat(std::span<const uint64_t> uses) {
  if (uses.size() != rates_.size()) {
    throw Failure("the expert cache has {} experts, but was given the heat of {}", rates_.size(), uses.size());
  }
  for (size_t first = 0; first < uses.size(); first += shape_.experts) {
    const auto layer = uses.subspan(first, shape_.experts);
    const double tokens = std::max(1.0, std::accumulate(layer.begin(), layer.end(), 0.0) / shape_.top_k);
    for (size_t index = first; index < first + layer.size(); ++index) {
      rates_[index][kLongRun] = static_cast<float>(static_cast<double>(uses[index]) / tokens) * inflation_[kLongRun];
    }
  }
}

std::vector<Admission> CachePolicy::warm_start() {
  std::vector<Admission> admissions;
  std::vector<int32_t> order(shape_.experts);
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    std::iota(order.begin(), order.end(), 0);
    const auto heat = [&](int32_t expert) { return rates_[index_of({layer, expert})][kLongRun]; };
    std::ranges::stable_sort(order, std::greater(), heat);
    int& free = free_slots_[shape_.pool_of_layer[layer]];
    for (const int32_t expert : order) {
      if (free == 0 || residents(layer) >= shape_.slots_of_layer[layer]) break;
      if (states_[index_of({layer, expert})] != State::kAbsent) continue;
      --free;
      add_resident({layer, expert});
      admissions.push_back({{layer, expert}});
    }
  }
  return admissions;
}

void CachePolicy::set_shares(std::span<const int> slots_of_layer) {
  if (slots_of_pools(shape_, slots_of_layer) != slots_of_pools(shape_, shape_.slots_of_layer)) {
    throw Failure("new shares of the expert cache must keep the slots of each pool");
  }
  std::ranges::copy(slots_of_layer, shape_.slots_of_layer.begin());
}

void CachePolicy::observe(int layer, std::span<const ExpertUse> uses, int step_rows) {
  if (!std::exchange(in_step_, true)) advance(step_rows);
  for (const ExpertUse& use : uses) {
    const size_t index = index_of({layer, use.expert});
    const float share = static_cast<float>(use.rows) / static_cast<float>(step_rows);
    for (size_t scale = 0; scale < kMemory.size(); ++scale) rates_[index][scale] += share * step_weights_[scale];
    uses_[index] += use.rows;
    if (states_[index] != State::kAbsent) continue;
    states_[index] = State::kCandidate;
    candidates_.push_back({{layer, use.expert}, use.at_hand});
  }
}

std::vector<Admission> CachePolicy::decide(int most_uploads) {
  in_step_ = false;
  int sure_uploads = most_uploads > 0 ? static_cast<int>(candidates_.size()) / kMissesForASureUpload : 0;
  score_residents();
  rank_candidates(most_uploads > 0);
  const auto sure_bar = [&](int layer) {
    const float victim = has_room(layer) ? 0 : layers_[layer].lowest_score;
    return kSureFactor * victim + kSureLead * mean_rate();
  };
  std::vector<Admission> admissions;
  for (const Candidate& candidate : candidates_) {
    const bool further = !candidate.at_hand && most_uploads <= 0;
    if (further && (sure_uploads == 0 || candidate.score <= sure_bar(candidate.id.layer))) continue;
    const std::optional<Admission> admission = admit(candidate);
    if (!admission) continue;
    admissions.push_back(*admission);
    if (!candidate.at_hand) --(further ? sure_uploads : most_uploads);
  }
  candidates_.clear();
  return admissions;
}

std::vector<int> CachePolicy::residents() const {
  std::vector<int> counts(layers_.size());
  std::ranges::transform(layers_, counts.begin(), [](const Layer& layer) { return layer.residents.size(); });
  return counts;
}

float CachePolicy::score(ExpertId id) const {
  const Rates& rates = rates_[index_of(id)];
  return rates[0] * score_weights_[0] + rates[1] * score_weights_[1] + rates[2] * score_weights_[2];
}

// Plain arithmetic only: a library's exp() may round differently on another host.
void CachePolicy::advance(int step_rows) {
  const int tokens = std::clamp((step_rows + kRowsPerToken - 1) / kRowsPerToken, 1, kMostTokensPerStep);
  for (size_t scale = 0; scale < kMemory.size(); ++scale) {
    float& inflation = inflation_[scale];
    if (inflation > kMostInflation) {
      const float deflation = 1 / inflation;
      const float least = kNegligibleRate * inflation;  // denormal numbers are slow
      for (Rates& rates : rates_) rates[scale] = rates[scale] < least ? 0 : rates[scale] * deflation;
      inflation = 1;
    }
    const float before = inflation;
    for (int token = 0; token < tokens; ++token) inflation /= 1 - 1 / kMemory[scale];
    step_weights_[scale] = inflation - before;
    score_weights_[scale] = kBlend[scale] / inflation;
  }
}

void CachePolicy::score_residents() {
  for (int index = 0; Layer& layer : layers_) {
    float lowest = kProtected;
    for (size_t place = 0; place < layer.residents.size(); ++place) {
      layer.scores[place] = score(ExpertId{index, layer.residents[place]});
      lowest = std::min(lowest, layer.scores[place]);
    }
    layer.lowest_score = lowest;
    ++index;
  }
}

// Leaves the absent experts that might be admitted, the most useful first.
void CachePolicy::rank_candidates(bool may_upload) {
  const int layers = static_cast<int>(layers_.size());
  for (int swept = 0; may_upload && swept < std::min(kSweptLayers, layers); ++swept) {
    const int layer = std::exchange(next_swept_, (next_swept_ + 1) % layers);
    const float least = bar(layer, false);
    for (ExpertId id{layer, 0}; id.expert < shape_.experts; ++id.expert) {
      if (score(id) > least && states_[index_of(id)] == State::kAbsent) candidates_.push_back({id});
    }
  }
  for (Candidate& candidate : candidates_) {
    states_[index_of(candidate.id)] = State::kAbsent;
    candidate.score = score(candidate.id);
    candidate.lead = candidate.score - bar(candidate.id.layer, candidate.at_hand);
  }
  std::erase_if(candidates_, [](const Candidate& candidate) { return candidate.lead <= 0; });
  std::ranges::sort(candidates_, [](const Candidate& a, const Candidate& b) {
    return std::tie(b.lead, a.id.layer, a.id.expert) < std::tie(a.lead, b.id.layer, b.id.expert);
  });
}

bool CachePolicy::has_room(int layer) const {
  return free_slots_[shape_.pool_of_layer[layer]] > 0 || residents(layer) < shape_.slots_of_layer[layer];
}

// The score that a newcomer to the layer must exceed.
float CachePolicy::bar(int layer, bool at_hand) const {
  if (has_room(layer)) return 0;
  const float lowest = layers_[layer].lowest_score;
  return at_hand ? lowest * kAtHandFactor : lowest * kUploadFactor + kUploadLead * mean_rate();
}

std::optional<CachePolicy::Place> CachePolicy::coldest(int layer) const {
  const Layer& held = layers_[layer];
  if (held.lowest_score == kProtected) return std::nullopt;
  return Place{layer, static_cast<int>(std::ranges::find(held.scores, held.lowest_score) - held.scores.begin())};
}

std::optional<CachePolicy::Place> CachePolicy::coldest_above_share(int pool) const {
  int donor = -1;
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    if (shape_.pool_of_layer[layer] != pool || residents(layer) <= shape_.slots_of_layer[layer]) continue;
    if (donor < 0 || layers_[layer].lowest_score < layers_[donor].lowest_score) donor = layer;
  }
  return donor < 0 ? std::nullopt : coldest(donor);
}

// A free slot goes to any layer. After that a layer below its share takes from those above theirs.
std::optional<Admission> CachePolicy::admit(const Candidate& candidate) {
  const int layer = candidate.id.layer;
  const int pool = shape_.pool_of_layer[layer];
  if (candidate.score <= bar(layer, candidate.at_hand)) return std::nullopt;
  Admission admission{candidate.id};
  if (free_slots_[pool] > 0) {
    --free_slots_[pool];
  } else {
    const bool grows = residents(layer) < shape_.slots_of_layer[layer];
    const std::optional<Place> victim = grows ? coldest_above_share(pool) : coldest(layer);
    if (!victim) return std::nullopt;
    admission.victim = remove_resident(*victim);
  }
  add_resident(candidate.id);
  return admission;
}

void CachePolicy::add_resident(ExpertId id) {
  states_[index_of(id)] = State::kResident;
  layers_[id.layer].residents.push_back(id.expert);
  layers_[id.layer].scores.push_back(kProtected);
}

ExpertId CachePolicy::remove_resident(Place place) {
  Layer& layer = layers_[place.layer];
  const ExpertId id{place.layer, layer.residents[place.index]};
  states_[index_of(id)] = State::kAbsent;
  layer.residents[place.index] = layer.residents.back();
  layer.scores[place.index] = layer.scores.back();
  layer.residents.pop_back();
  layer.scores.pop_back();
  float lowest = kProtected;
  for (const float score : layer.scores) lowest = std::min(lowest, score);
  layer.lowest_score = lowest;
  return id;
}

}  // namespace volley
