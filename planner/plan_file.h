#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "planner/plan.h"

namespace volley {

struct SavedRank {
  std::string host;
  std::string device;  // its kind
  int gpu = 0;
  size_t planned_bytes = 0;
};

// What a plan file says.
struct SavedPlan {
  std::string file;
  std::string family;
  std::string fingerprint;  // of the model's shapes and formats
  Settings settings;        // with nothing left to choose
  std::vector<StagePlacement> stages;
  std::vector<SavedRank> ranks;
};

std::string plan_file_text(const ModelSpec& model, const Plan& plan);

// These throw BadInput, which names the file and what differs.
SavedPlan parse_plan_file(std::string_view text, const std::string& file);
void check_saved_model(const SavedPlan& saved, const ModelSpec& model);
// The very same plan on a job's devices. DoesNotFit if one of them has too little free.
Plan restore_plan(const SavedPlan& saved, const ModelSpec& model, std::span<const RankDevice> devices);

// A heat profile counts how often each of [layers, experts] was used.
inline constexpr size_t kLargestHeatFile = 16 * kMiB;
std::string heat_file_text(std::span<const uint64_t> uses, int experts);
// BadInput if it is damaged, of another model, or has a layer that was never used.
std::vector<uint64_t> parse_heat_file(std::string_view text, const std::string& file, const ModelSpec& model);

}  // namespace volley
