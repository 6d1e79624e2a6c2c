#include "runtime/engine/scheduler/request.h"

#include <cmath>

#include "base/error.h"

namespace volley {

void check_sampling(const SamplingSettings& settings) {
  const auto require = [](const char* name, double value, bool valid, const char* range) {
    if (!valid || !std::isfinite(value)) throw BadInput("{} is {:g}, and must be {}", name, value, range);
  };
  require("the temperature", settings.temperature, settings.temperature >= 0, "0 or more");
  require("top-k", settings.top_k, settings.top_k >= 0, "0 or more");
  require("top-p", settings.top_p, settings.top_p > 0 && settings.top_p <= 1, "above 0 and at most 1");
  require("min-p", settings.min_p, settings.min_p >= 0 && settings.min_p <= 1, "from 0 to 1");
  require("the repetition penalty", settings.repetition_penalty, settings.repetition_penalty > 0, "above 0");
  require("the presence penalty", settings.presence_penalty, true, "finite");
  require("the frequency penalty", settings.frequency_penalty, true, "finite");
}

}  // namespace volley
