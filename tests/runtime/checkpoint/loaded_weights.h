#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "runtime/checkpoint/weight_source.h"

namespace volley {

// Whole tensors, by their names in an unquantized checkpoint whose experts are separate.
using Weights = std::map<std::string, std::vector<float>>;

// One rank's arena on the host, filled.
struct LoadedStage {
  LoadedStage(const WeightSource& source, const StageShard& shard, int threads = 1, const Progress& progress = {});

  std::unique_ptr<Backend> backend = make_reference_backend();
  DeviceMemory arena;
  StageMemory memory;
};

StageShard shard_of(Range layers, int tp = 1, int tp_rank = 0, const WeightSettings& settings = {});

// Loads every rank of one stage, and puts their slices together again. What no rank holds is NaN.
Weights load_all(const WeightSource& source, int tp = 1, const WeightSettings& settings = {}, int threads = 1);
Weights load_all(const std::filesystem::path& folder);

// The first name whose values differ, or that only one has; empty if there is none.
std::string first_difference(const Weights& one, const Weights& other);

}  // namespace volley
