#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/cost/step_costs.h"
#include "runtime/engine/scheduler/lookup.h"

namespace volley {

// The step that a request's drafts would lengthen. Each request chooses as if the others drafted as many.
struct DraftLoad {
  int sequences;
  const StepCosts& costs;
};

// Chooses a request's drafts, from the MTP head or copied from its context, for the most tokens a second. It goes by
// how its recent ones fared and reads no clock, so a run can be repeated.
class DraftPolicy {
 public:
  // Call it after each round, also one without drafts, with the tokens that it gave and the head's next drafts.
  void record(std::span<const int32_t> generated, std::vector<int32_t> drafted);
  int drafted() const { return static_cast<int>(drafted_.size()); }

  // The guesses to verify after `tokens`: up to `most_drafted` of the head's, or up to `most_copied` copied ones.
  std::vector<int32_t> choose_guesses(std::span<const int32_t> tokens, int most_drafted, int most_copied,
                                      const DraftLoad& load);
  // The drafts to ask of the head for the round after that, up to `most`.
  int choose_drafts(int most, const DraftLoad& load) const;

 private:
  std::vector<double> chances_of_drafts(int count) const;

  std::vector<int32_t> drafted_;
  double tried_ = 0;
  double accepted_ = 0;
  Lookup lookup_;
  bool copy_goes_on_ = false;  // probably, so the head's drafts would not be used
};

}  // namespace volley
