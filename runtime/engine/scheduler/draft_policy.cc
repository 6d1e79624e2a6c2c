#include "runtime/engine/scheduler/draft_policy.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "runtime/engine/scheduler/common_length.h"

namespace volley {
namespace {

// The measured acceptance decays towards this prior, so a request that has stopped drafting tries again now and then.
constexpr double kPriorAcceptance = 0.8;
constexpr double kPriorWeight = 3;
constexpr double kKeptEachRound = 0.96;
// A try that fails costs up to two thirds of a token, so they must be rare.
constexpr double kKeptWithoutDrafts = 0.978;

struct Choice {
  int count = 0;
  double speed = 0;  // a request's tokens a second
};

// `chances` has, for each guess, its chance of being right if those before it are.
Choice best_count(std::span<const double> chances, const DraftLoad& load, bool from_head) {
  Choice best{0, 1 / load.costs.seconds({load.sequences, load.sequences})};
  double reached = 1;
  double tokens = 1;
  for (int count = 1; count <= std::ssize(chances); ++count) {
    reached *= chances[count - 1];
    tokens += reached;
    const double speed =
        tokens / load.costs.seconds({load.sequences, load.sequences * (count + 1), from_head ? count : 0});
    if (speed > best.speed) best = {count, speed};
  }
  return best;
}

}  // namespace

void DraftPolicy::record(std::span<const int32_t> generated, std::vector<int32_t> drafted) {
  // Drafts after the first wrong one say nothing about the acceptance rate, so they do not count as tried.
  const size_t right = common_length(generated, drafted_);
  const double kept = drafted_.empty() ? kKeptWithoutDrafts : kKeptEachRound;
  tried_ = tried_ * kept + static_cast<double>(std::min({right + 1, generated.size(), drafted_.size()}));
  accepted_ = accepted_ * kept + static_cast<double>(right);
  drafted_ = std::move(drafted);
}

std::vector<double> DraftPolicy::chances_of_drafts(int count) const {
  std::vector<double> chances(count, (accepted_ + kPriorAcceptance * kPriorWeight) / (tried_ + kPriorWeight));
  return chances;
}

std::vector<int32_t> DraftPolicy::choose_guesses(std::span<const int32_t> tokens, int most_drafted, int most_copied,
                                                 const DraftLoad& load) {
  std::vector<int32_t> drafts(drafted_.begin(), drafted_.begin() + std::min(drafted(), most_drafted));
  copy_goes_on_ = false;
  if (most_copied == 0) return drafts;

  Lookup::Copy copy = lookup_.copy_after(tokens, most_copied);
  const std::vector<double> of_drafts = chances_of_drafts(static_cast<int>(drafts.size()));
  const int agreed = common_length(drafts, copy.tokens);
  for (int index = 0; index < agreed; ++index) copy.chances[index] = std::max(copy.chances[index], of_drafts[index]);
  // The head's drafts are made already, so only their rows count.
  const Choice copied = best_count(copy.chances, load, false);
  if (copied.count <= agreed || copied.speed <= best_count(of_drafts, load, false).speed) return drafts;

  const auto chances = std::span(copy.chances).first(copied.count);
  copy_goes_on_ = std::reduce(chances.begin(), chances.end(), 1.0, std::multiplies()) > 0.5 && copied.count > drafted();
  copy.tokens.resize(copied.count);
  return std::move(copy.tokens);
}

int DraftPolicy::choose_drafts(int most, const DraftLoad& load) const {
  if (copy_goes_on_) return 0;
  // A request that runs alone finds out its acceptance, if any could pay.
  const bool explores = tried_ == 0 && load.sequences == 1;
  const int likely = best_count(chances_of_drafts(most), load, true).count;
  return likely == 0 && explores ? best_count(std::vector(most, 1.0), load, true).count : likely;
}

}  // namespace volley
