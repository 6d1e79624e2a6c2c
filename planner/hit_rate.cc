#include "planner/hit_rate.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace volley {

double hit_rate(std::span<const double> curve, double resident) {
  if (resident >= 1) return 1;
  // Smooth and concave, so that the search shares slots out evenly instead of following the scatter of the reports.
  if (curve.empty()) return 1 - (1 - resident) * std::exp(-2.9 * std::pow(resident, 0.6));
  const double place = resident * static_cast<double>(curve.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(curve[below], curve[below + 1], place - static_cast<double>(below));
}

std::vector<double> hit_curve(std::span<const uint64_t> uses, int experts) {
  std::vector<double> curve(experts + 1);
  for (; !uses.empty(); uses = uses.subspan(experts)) {
    std::vector<uint64_t> layer(uses.begin(), uses.begin() + experts);
    std::ranges::sort(layer, std::greater());
    for (int place = 0; place < experts; ++place) curve[place + 1] += static_cast<double>(layer[place]);
  }
  std::partial_sum(curve.begin(), curve.end(), curve.begin());
  const double total = curve.back();
  if (total == 0) throw BadInput("no expert was ever used");
  for (double& share : curve) share /= total;
  return curve;
}

}  // namespace volley
