#include "planner/cost/speed_ranges.h"

#include <algorithm>

namespace volley {
namespace {

// What a predicted time may have to be multiplied by. docs/planning.md gives the basis of each.
struct Doubt {
  double least = 1;
  double most = 1;
};

constexpr Doubt kBorrowedDecode{0.9, 1.5};
constexpr Doubt kBorrowedPrefill{0.6, 1.8};
constexpr Doubt kGuessedCpu{0.5, 2};
constexpr Doubt kLinks{0.8, 2};
constexpr Doubt kMisses{0.8, 2.5};

SpeedRange range_around(double speed, const Times& times, Doubt kernels) {
  const double links = times[Part::kCollectives] + times[Part::kHops];
  const double misses = times[Part::kMisses];
  const auto speed_at = [&](double Doubt::* end) {
    return speed * times.total() /
           ((times.total() - links - misses) * kernels.*end + links * kLinks.*end + misses * kMisses.*end);
  };
  return {speed_at(&Doubt::most), speed_at(&Doubt::least)};
}

}  // namespace

std::optional<SpeedRanges> speed_ranges(const Plan& plan) {
  const bool measured = std::ranges::all_of(plan.ranks, [](const RankPlan& rank) { return rank.device.spec.measured; });
  if (measured && plan.ranks.size() == 1 && plan.all_experts_resident()) return std::nullopt;
  const auto of_kernels = [&](Doubt borrowed) {
    return measured ? Doubt() : plan.ranks.front().device.spec.gpu() ? borrowed : kGuessedCpu;
  };
  return SpeedRanges{
      range_around(plan.decode_tokens_per_second(), plan.predicted.decode, of_kernels(kBorrowedDecode)),
      range_around(plan.prefill_tokens_per_second(), plan.predicted.prefill, of_kernels(kBorrowedPrefill))};
}

}  // namespace volley
