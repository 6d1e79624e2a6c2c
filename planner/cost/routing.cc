#include "planner/cost/routing.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace volley {
namespace {

// Neighbouring tokens of a text share experts: w of them use as many as w to this power unrelated rows.
constexpr double kWindowPower = 0.71;

// The same, where unrelated rows too share the popular experts. This and what follows was fitted to CachePolicy on
// generated routes, whose misses it gives within about a fifth.
double power_of(Routing routing) { return routing == Routing::kProse ? 0.79 : 0.87; }

// The experts in equal groups, from the most popular on. Each has the share of all routes that goes to it.
constexpr int kGroups = 16;
constexpr std::array<double, kGroups> kPopularity = [] {
  constexpr double kSpread = 0.08;
  const auto up_to = [](double share) { return (1 + kSpread) * share / (kSpread + share); };
  std::array<double, kGroups> shares{};
  for (int group = 0; group < kGroups; ++group)
    shares[group] = up_to((group + 1.0) / kGroups) - up_to(1.0 * group / kGroups);
  return shares;
}();

// The share of the experts that `draws` routes for each reach, and `earlier` ones did not.
double share_reached(double draws, double earlier = 0) {
  double share = 0;
  for (const double popularity : kPopularity)
    share -= std::exp(-earlier * kGroups * popularity) * std::expm1(-draws * kGroups * popularity) / kGroups;
  return share;
}

// A cache holds what that many of the latest draws reached. Newton's method rises to it from below.
double draws_held(double resident) {
  double draws = resident;
  for (int turn = 0; turn < 8; ++turn) {
    double slope = 0;
    for (const double popularity : kPopularity) slope += popularity * std::exp(-draws * kGroups * popularity);
    draws += (resident - share_reached(draws)) / slope;
  }
  return draws;
}

}  // namespace

double distinct_experts(const MoeShape& shape, double rows) {
  if (shape.experts == 0) return 0;
  const double unused_by_a_row = 1 - static_cast<double>(shape.top_k) / shape.experts;
  return shape.experts * (1 - std::pow(unused_by_a_row, rows));
}

double used_experts(const MoeShape& shape, Routing routing, StepRows step) {
  if (routing == Routing::kEven || shape.experts == 0) return distinct_experts(shape, step.rows);
  const double window = static_cast<double>(step.rows) / step.sequences;
  if (routing == Routing::kUsual) return distinct_experts(shape, step.sequences * std::pow(window, kWindowPower));
  const double draws = step.sequences * std::pow(window, power_of(routing)) * shape.top_k / shape.experts;
  return std::max<double>(shape.experts * share_reached(draws), shape.top_k);
}

double absent_experts(const MoeShape& shape, Routing routing, double resident, double hit_rate, StepRows step) {
  if (resident >= 1) return 0;
  if (routing == Routing::kEven) return distinct_experts(shape, step.rows) * (1 - resident);
  const double alone = (1 - hit_rate) * shape.top_k;
  if (routing == Routing::kUsual && step.rows == 1) return alone;
  const double held = draws_held(resident);
  const double power = power_of(routing);
  // The longer a cache remembers a sequence, the fewer of its next routes are new.
  const auto draws_of = [&](StepRows rows) {
    const double each_token = static_cast<double>(rows.sequences) * shape.top_k / shape.experts;
    constexpr double kOfAPrompt = 0.78;
    if (rows.prompts) return kOfAPrompt * each_token * std::pow(static_cast<double>(rows.rows) / rows.sequences, power);
    const double known = std::pow(held / each_token, 1 / power);
    return each_token *
           (std::pow(known + static_cast<double>(rows.rows) / rows.sequences, power) - std::pow(known, power));
  };
  const auto absent = [&](double draws) { return shape.experts * share_reached(draws, held); };
  if (routing != Routing::kUsual || step.prompts) return absent(draws_of(step));
  const double of_one_row = draws_of({});
  const double factor = alone / absent(of_one_row);
  return alone * absent(factor * draws_of(step)) / std::max(absent(factor * of_one_row), 1e-30);
}

}  // namespace volley
