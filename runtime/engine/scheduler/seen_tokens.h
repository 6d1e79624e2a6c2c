#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/ops/sampling.h"

namespace volley {

// What the penalties need to know of a sequence; nothing if there are none.
class SeenTokens {
 public:
  SeenTokens(const SamplingSettings& settings, std::span<const int32_t> prompt);

  void add_generated(int32_t token);
  std::span<const SeenToken> all() const { return tokens_; }

 private:
  bool needed_;
  std::vector<SeenToken> tokens_;
};

}  // namespace volley
