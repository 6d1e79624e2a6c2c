#pragma once

#include <cstdint>
#include <span>

#include "base/rows.h"
#include "kernels/ops/batch.h"

namespace volley {

enum class GateActivation : uint8_t { kSigmoid, kSilu };

struct DeltaNetShape {
  static constexpr int kMaxHeadDim = 256;

  int key_heads = 0;
  int value_heads = 0;  // head h uses key head h / (value_heads / key_heads)
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;
  GateActivation gate = GateActivation::kSigmoid;
  float epsilon = 0;

  constexpr int key_width() const { return key_heads * key_dim; }
  constexpr int value_width() const { return value_heads * value_dim; }
  constexpr int channels() const { return 2 * key_width() + value_width(); }
  constexpr int64_t state_size() const { return int64_t{value_width()} * key_dim; }
};

struct DeltaNetParameters {
  std::span<const float> conv;     // [channels, taps], oldest tap first
  std::span<const float> a_log;    // [value_heads]
  std::span<const float> dt_bias;  // [value_heads]
  std::span<const float> norm;     // [value_dim]
};

// The recurrent state cannot be rolled back when a draft is rejected. So a tentative segment leaves the matrices
// unchanged and saves its inputs in the histories, which must be long enough. A DeltaNetReplay later applies the rows
// that were accepted.
struct DeltaNetState {
  float* matrices = nullptr;  // [slot, value_heads, key_dim, value_dim]
  History conv;               // of `qkv`
  History gates;              // of `a` and then `b`, for tentative segments only
};

// Gated DeltaNet between its projections: convolution, delta rule and gated norm.
struct DeltaNet {
  DeltaNetShape shape;
  DeltaNetParameters parameters;
  DeltaNetState state;
  Rows<const float> qkv;  // [rows, channels]
  Rows<const float> z;    // [rows, value_width]
  Rows<const float> a;    // [rows, value_heads]
  Rows<const float> b;    // [rows, value_heads]
  Rows<float> out;        // [rows, value_width]
};

struct DeltaNetLayer {
  DeltaNetParameters parameters;
  DeltaNetState state;
};

// Applies the accepted rows of earlier tentative segments to the recurrent state of each layer.
struct DeltaNetReplay {
  DeltaNetShape shape;
  std::span<const DeltaNetLayer> layers;  // in host memory
  std::span<const Segment> segments;      // none is empty, and first_row means nothing
};

}  // namespace volley
