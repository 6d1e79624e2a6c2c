#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace volley::reference {

// Up to `count` of them, best first, ties to the lower id.
std::vector<int32_t> likeliest_tokens(std::span<const float> logits, int count);

}  // namespace volley::reference
