#include "planner/cost/fit.h"

#include <algorithm>
#include <vector>

namespace volley {
namespace {

// Moving a constant by its starting value counts like an error of 1% in one measurement. That only decides between
// constants that the measurements cannot tell apart.
constexpr double kPull = 1e-4;
constexpr int kSweeps = 5000;

// No GEMM runs faster than the device's peak. Without this bound a fit may put their time down to reading weights, and
// then predict that the arithmetic of a long chunk is free.
// Nor are a plain model's weights, a state or the KV cache read faster than memory allows.
double least_constant(Cost cost, const DeviceSpec& device) {
  using enum Cost;
  if (cost == kPlainBytes || cost == kPlainBlockBytes || cost == kStateBytes || cost == kKvBytes)
    return device.gpu() ? 1 : 0;
  return cost == kPrefillDenseFlops || cost == kPrefillPlainFlops || cost == kPrefillExpertFlops ||
                 cost == kPrefillCpuFlops
             ? 1
             : 0;
}

}  // namespace

double predicted_seconds(const ByCost& work, const DeviceSpec& device) {
  double seconds = 0;
  for (const Cost cost : kAllCosts) seconds += device.seconds(cost, work[cost]);
  return seconds;
}

// Least squares by coordinate descent, in multiples of the starting values.
ByCost fit_constants(const DeviceSpec& device, std::span<const Measurement> measurements) {
  std::vector<ByCost> shares;  // of each measured time, at the starting values
  std::vector<double> errors;
  for (const Measurement& measured : measurements) {
    ByCost& share = shares.emplace_back();
    double& error = errors.emplace_back(-1);
    for (const Cost cost : kAllCosts) {
      if (!occurs_on(cost, device.gpu())) continue;
      share[cost] = measured.work[cost] * info(cost).start * device.unit_time(info(cost).unit) / measured.seconds;
      error += share[cost];
    }
  }
  ByCost multiples;
  multiples.values.fill(1);
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (const Cost cost : kAllCosts) {
      double slope = kPull * (multiples[cost] - 1);
      double curvature = kPull;
      for (size_t row = 0; row < shares.size(); ++row) {
        slope += shares[row][cost] * errors[row];
        curvature += shares[row][cost] * shares[row][cost];
      }
      const double step =
          std::max(-slope / curvature, least_constant(cost, device) / info(cost).start - multiples[cost]);
      multiples[cost] += step;
      for (size_t row = 0; row < shares.size(); ++row) errors[row] += step * shares[row][cost];
    }
  }
  const auto measured = [&](Cost cost) {
    return std::ranges::any_of(shares, [&](const ByCost& share) { return share[cost] > 0; });
  };
  ByCost constants = device.constants;
  for (const Cost cost : kAllCosts) {
    if (measured(cost)) constants[cost] = info(cost).start * multiples[cost];
  }
  if (!device.gpu()) share_among_families(constants, measured);
  return constants;
}

}  // namespace volley
