#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "model/settings.h"
#include "parallel/all_reduce.h"
#include "runtime/engine/parking/options.h"
#include "runtime/experts/cache_options.h"

namespace volley {

// A small input file that has been read already. It may have been a pipe, and other hosts need not have it.
struct TextFile {
  std::string name;  // for error messages
  std::string text;
};

// How random weights differ from what the model's config describes.
struct GeneratedWeights {
  std::optional<std::string> experts;  // their format
  std::optional<std::string> dense;    // the format of the other large matrices
  std::optional<int> shard;            // only one rank's part at this TP degree
};

// A part of a model that is published as a file of its own.
struct CompanionFile {
  bool wanted = false;  // whether to look for it beside the model, and to download it with the model
  std::string name;     // a path or a Hugging Face id, if the user gave one
  std::string path;     // on this host; empty if there is no such file
};

struct WeightsConfig {
  // A checkpoint on this host. For generated weights it may also be a config.json, or empty for the built-in shape.
  std::string path;
  std::optional<GeneratedWeights> generated;
  CompanionFile mtp_head;
  CompanionFile projector;  // the vision tower
  std::optional<Yarn> yarn;
};

enum class DeviceKind : uint8_t { kCpu, kCuda };

struct DeviceConfig {
  DeviceKind kind = DeviceKind::kCpu;
  std::vector<size_t> memory_limits;  // none, one for all ranks, or one for each
  std::vector<int> gpu_order;         // the GPU of each rank; if empty, a rank takes that of its rank on its host
  // A rank that sees only one GPU usually takes it, since a launcher may show each rank just its own. With this set it
  // fails instead if gpu_order names another, so that a supervisor learns of the lost GPU and plans without it.
  bool exact_gpus = false;
  std::vector<TextFile> device_files;  // additions to the planner's catalogue
  Seconds timeout = kDefaultTimeout;   // the longest wait for a GPU or another rank
  // A job that shares its hosts with other replicas takes only its part of their cores and RAM.
  int jobs_on_host = 1;
  std::vector<size_t> ram_limits;  // none, or for each rank that of its host
};

// What the planner is asked for.
struct PlanConfig {
  Settings settings;
  std::optional<TextFile>
      saved_plan;  // if there is one, it is run unchanged; `settings` are its own, but for the prefix RAM
};

// How a rank uses its host. None of it changes the plan, so it may differ between ranks.
struct HostConfig {
  std::optional<int> threads;  // unset: the rank's share of the cores
  CacheOptions cache;
};

// All that a rank needs to start its engine. It is resolved once for the whole job, and then sent to every rank.
struct EngineConfig {
  WeightsConfig weights;
  DeviceConfig devices;
  PlanConfig planning;
  HostConfig host;
  AllReduce all_reduce = AllReduce::kAuto;
  std::optional<bool> overlap;           // whether long steps run as two halves; unset: as the plan says
  std::optional<std::string> heat_file;  // on rank 0's host
  std::optional<PrefixStoreConfig> prefix_store;
};

}  // namespace volley
