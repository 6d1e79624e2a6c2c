#pragma once

#include <limits>

#include "planner/cost/costs.h"
#include "planner/hardware/hardware.h"

namespace volley {

// What speculation adds to a step, as fractions of the time of a step of one row.
struct DraftCosts {
  double second_row = 0;  // once, on top of `row`: a step of one row has faster kernels of its own
  double row = 0;         // of each further row
  double draft = 0;       // of one pass through the MTP head
  int most_rows = std::numeric_limits<int>::max();  // the largest step for which these costs hold

  double of_step(int rows, int drafts) const {
    return 1 + (rows > 1 ? second_row : 0) + (rows - 1) * row + drafts * draft;
  }
};

// `decode` is the predicted time of a token.
DraftCosts draft_costs(const DeviceSpec& device, const Times& decode);

}  // namespace volley
