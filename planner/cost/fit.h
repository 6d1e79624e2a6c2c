#pragma once

#include <span>

#include "planner/hardware/hardware.h"

namespace volley {

// The work of a step or of a prefill, and the time that it took.
struct Measurement {
  ByCost work;
  double seconds = 0;
};

// What the cost model says of `work`.
double predicted_seconds(const ByCost& work, const DeviceSpec& device);

// The constants, none negative, with which the cost model's relative errors on `device` are least. Those of work
// that no measurement has stay as they are.
ByCost fit_constants(const DeviceSpec& device, std::span<const Measurement> measurements);

}  // namespace volley
