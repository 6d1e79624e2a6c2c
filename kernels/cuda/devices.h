#pragma once

#include <string>

#include "kernels/architecture.h"

namespace volley::cuda {

struct OpenDevice {
  int index = 0;
  std::string name;
  Architecture architecture;
};

// Makes the device current and loads every kernel onto it. BadInput if the build has no code for it.
OpenDevice open_device(int index);

// Of the current device.
bool runs_warpgroup_code();

}  // namespace volley::cuda
