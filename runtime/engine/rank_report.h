#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace volley {

struct RankReport {
  std::string device;
  size_t planned_bytes = 0;
  size_t allocated_bytes = 0;
  int expert_slots = 0;
  uint64_t expert_hits = 0;
  uint64_t expert_misses = 0;
  uint64_t expert_uploads = 0;        // after loading
  uint64_t expert_placement = 0;      // the version in force
  std::vector<int> expert_residents;  // of each of the stage's layers
  std::vector<uint64_t> expert_uses;  // [the stage's layers, experts]
  std::vector<std::string> kernels;
  int decode_launches = 0;  // in a step of one row
};

}  // namespace volley
