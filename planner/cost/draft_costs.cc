#include "planner/cost/draft_costs.h"

#include "kernels/gemv_shape.h"

namespace volley {
namespace {

// docs/speculation.md has the measurements behind these. A step of more than kFewRows can use neither the decode
// kernels nor the CUDA graphs.
constexpr DraftCosts kSinceHopper{.second_row = 0.39, .row = 0.2, .draft = 0.06, .most_rows = kFewRows};
constexpr DraftCosts kBeforeHopper{.second_row = 0.19, .row = 0.15, .draft = 0.04, .most_rows = kFewRows};
constexpr DraftCosts kCpu{.row = 0.35, .draft = 0.1};
// Neighbouring tokens share few of their absent experts.
constexpr double kMissesOfAFurtherRow = 0.8;

}  // namespace

DraftCosts draft_costs(const DeviceSpec& device, const Times& decode) {
  DraftCosts costs = !device.gpu() ? kCpu : device.compute_capability >= 90 ? kSinceHopper : kBeforeHopper;
  const double misses = decode[Part::kMisses] / decode.total();
  costs.second_row *= 1 - misses;
  costs.row = (1 - misses) * costs.row + misses * kMissesOfAFurtherRow;
  costs.draft *= 1 - misses;
  return costs;
}

}  // namespace volley
