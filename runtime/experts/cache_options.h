#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/experts/generated_routes.h"

namespace volley {

enum class MissWay : uint8_t { kAuto, kPcie, kHost };

// The choices of an expert cache that change no byte of a plan.
struct CacheOptions {
  MissWay misses = MissWay::kAuto;
  std::string instructions;  // as for make_cpu_backend
  // Unlike /tmp, it is not usually kept in RAM.
  std::string store_folder = "/var/tmp";
  std::vector<uint64_t> heat;        // earlier uses of the model's [layers, experts], if any are known
  std::optional<Locality> locality;  // steers a benchmark's routers
  bool steers_only_cached = false;   // if so, resident experts are left to the routers
};

}  // namespace volley
