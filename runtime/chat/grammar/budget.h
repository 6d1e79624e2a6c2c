#pragma once

#include <cstddef>

#include "base/error.h"

namespace volley::grammar {

// A few lines of schema can expand to any size, so all work on one is counted.
class Budget {
 public:
  static constexpr size_t kSteps = 5'000'000;

  void spend(size_t steps) {
    spent_ += steps;
    if (spent_ > kSteps) throw BadInput("the schema expands past the limit of {} steps", kSteps);
  }

 private:
  size_t spent_ = 0;
};

}  // namespace volley::grammar
