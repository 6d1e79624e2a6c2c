#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace volley {

// The share of routes that find their expert resident, when the share `resident` of the experts is. `curve` is from
// hit_curve(); an empty one stands for the rates that are published for Qwen3.8-Flash-Next.
double hit_rate(std::span<const double> curve, double resident);

// From the uses of [layers, experts]: entry n is the share that went to the n hottest experts of each layer.
std::vector<double> hit_curve(std::span<const uint64_t> uses, int experts);

}  // namespace volley
