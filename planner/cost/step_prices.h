#pragma once

#include <utility>
#include <vector>

#include "planner/cost/step_costs.h"

namespace volley {

// Requests of one size.
struct RequestShape {
  int prompt_tokens = 2000;
  int cached_tokens = 0;  // of those
  int answer_tokens = 500;
};

// What the price of a step depends on.
struct StepContents {
  int rows = 0;
  int prompt_rows = 0;  // of those
  int sequences = 0;
  int draft_passes = 0;
  int prompts = prompt_rows > 0 ? 1 : 0;  // of the sequences
};

// The predicted time of any step of a plan, while it serves requests of one shape.
class StepPrices {
 public:
  // `settings` are those that the plan was made from.
  StepPrices(const ModelSpec& model, const Settings& settings, const Plan& plan, const RequestShape& requests,
             Routing routing = Routing::kUsual);

  // Summed over the stages.
  double seconds(const StepContents& step) const;

 private:
  // Seconds by rows, with straight lines between its points.
  struct Curve {
    std::vector<std::pair<int, double>> points;  // rising

    double at(int rows) const;
  };

  StepCosts costs_;
  double sequence_;  // what a sequence that decodes adds to a chunk
  double attention_of_prompt_row_;
  Curve kernels_;  // of a chunk, without attention
  Curve transfers_;
};

// The seconds until `prompts` prompts of that many tokens, which arrive together, are all prefilled.
double prefill_seconds(const ModelSpec& model, const Plan& plan, int prompts, int tokens, Routing routing);

// The most rows of prompts that a step may take while streams are open, so that it is predicted to last well under
// `seconds`. It is never so few that prefill loses over half its speed, and is a whole chunk if the step would still
// take several times as long.
int paced_rows(const ModelSpec& model, const Plan& plan, double seconds);

}  // namespace volley
