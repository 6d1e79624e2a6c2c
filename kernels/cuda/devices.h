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

}  // namespace volley::cuda
