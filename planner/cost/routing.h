#pragma once

#include <cstdint>

#include "kernels/ops/moe.h"

// How many of a layer's experts the rows of a step use, and how many of those a cache lacks.
namespace volley {

enum class Routing : uint8_t {
  kUsual,  // a text of which nothing is known
  kProse,  // this and the next follow the figures of docs/cache.md
  kCode,
  kEven,  // generated weights, whose neighbouring rows share no more experts than any others
};

// The rows of a step, divided evenly among its sequences.
struct StepRows {
  int sequences = 1;
  int rows = 1;
  bool prompts = false;  // new texts, of whose topics a cache knows nothing
};

// How many experts that many rows use, if routing is even.
double distinct_experts(const MoeShape& shape, double rows);
double used_experts(const MoeShape& shape, Routing routing, StepRows step);

// Of those, where the share `resident` is. With the usual routing, a lone request has that hit rate.
double absent_experts(const MoeShape& shape, Routing routing, double resident, double hit_rate, StepRows step);

}  // namespace volley
