#pragma once

#include <cstdint>
#include <vector>

namespace volley {

enum class Locality : uint8_t { kProse, kCode };

// Routes [tokens, layers, top_k], distinct within a token and layer, with the locality that is published for
// Qwen3.8-Flash-Next. Which experts are popular is the same for every seed, as it is for one model; the seed is the
// text.
std::vector<int16_t> generate_routes(int tokens, int layers, int experts, int top_k, Locality locality, uint64_t seed);

}  // namespace volley
