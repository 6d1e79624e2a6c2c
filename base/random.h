#pragma once

#include <cstdint>

namespace volley {

inline constexpr uint64_t kGoldenGamma = 0x9E3779B97F4A7C15ULL;

// The SplitMix64 finaliser.
constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Element `counter` of the random stream `key`: no state, so any element can be drawn in any order on any device.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) { return mix_bits(key + kGoldenGamma * (counter + 1)); }

// Uniform in the open interval (0, 1).
constexpr float unit_interval(uint64_t bits) { return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F; }

}  // namespace volley
