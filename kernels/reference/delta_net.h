#pragma once

#include <span>

#include "kernels/ops/delta_net.h"

namespace volley::reference {

// What one token does to one value head's matrix S:
//   S *= decay;  S += key (beta (value - S' key))';  out = S' query
struct DeltaStep {
  std::span<const float> query;  // [key_dim], as is the key
  std::span<const float> key;
  std::span<const float> value;  // [value_dim], as is `out`
  std::span<float> out;
  float decay;
  float beta;
};

DeltaStep delta_step(const DeltaNet& op, Rows<const float> mixed, int row, int head);

}  // namespace volley::reference
