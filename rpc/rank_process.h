#pragma once

#include <string>

namespace volley {

struct RankProcess {
  std::string host;
  int pid = 0;
};

}  // namespace volley
