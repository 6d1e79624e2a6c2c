#pragma once

#include "base/carver.h"
#include "kernels/ops/delta_net.h"

namespace volley {

// What one token does to the state of one value head.
struct alignas(8) DeltaGates {
  float decay;
  float beta;
};

// The inputs of the scan over many rows. The values wait in the operator's output.
struct DeltaNetScratch {
  int key_pitch = 0;         // key_dim, padded with zeros to whole 16-byte loads
  Rows<float> queries_keys;  // [rows, (query or key, key head, key_pitch)], normalised
  Rows<DeltaGates> gates;    // [rows, value_heads]
};

DeltaNetScratch carve_delta_net_scratch(const DeltaNetShape& shape, int rows, Carver& carver);

}  // namespace volley
