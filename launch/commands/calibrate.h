#pragma once

#include "launch/cli/options.h"

namespace volley {

// bench --calibrate: times generated models on one device, fits the planner's constants and writes a device file.
void calibrate(const Options& options, const std::string& device_file);
// The same for the host's rates alone.
void calibrate_host(const Options& options, const std::string& device_file);

}  // namespace volley
