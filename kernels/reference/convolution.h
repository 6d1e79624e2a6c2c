#pragma once

#include <span>

#include "base/rows.h"
#include "kernels/ops/batch.h"

namespace volley::reference {

// A causal convolution of each channel alone, then SiLU.
struct Convolution {
  // Enough to be worth a thread's while.
  static constexpr int kPartChannels = 512;

  std::span<const float> weights;  // [channels, taps], oldest tap first
  int taps = 0;
  int dilation = 1;
  History history;
  Rows<const float> in;
  Rows<float> out;

  int parts() const { return (in.cols + kPartChannels - 1) / kPartChannels; }
};

// One of the independent parts, for all segments. It leaves `in` in the history.
void convolve(const Batch& batch, const Convolution& op, int part);

}  // namespace volley::reference
