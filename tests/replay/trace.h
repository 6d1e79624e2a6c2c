#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/experts/generated_routes.h"

namespace volley {

// The experts that a model chose for a run of tokens.
struct Trace {
  int experts = 0;
  int layers = 0;
  int top_k = 0;
  std::vector<int16_t> routes;  // [tokens, layers, top_k]

  int tokens() const { return static_cast<int>(routes.size()) / (layers * top_k); }
  std::span<const int16_t> of(int token, int layer) const {
    return std::span(routes).subspan((static_cast<size_t>(token) * layers + layer) * top_k, top_k);
  }
  Trace part(int first, int count) const;
  void append(const Trace& more);
  std::vector<uint64_t> uses() const;  // [layers, experts]
};

// A cache starts from the heat of `history`. The first half of `trace` is text of the same kind, the second is not.
struct Workload {
  Trace history;
  Trace trace;
};

// With the real model's 10 of 512 experts.
Trace generated_trace(int tokens, int layers, Locality locality, uint64_t seed);
// Prose, then code, of `tokens` each.
Workload generated_workload(int tokens, int layers);
// From a file of tests/data/record_routes.py.
Workload recorded_workload(const std::string& file);

}  // namespace volley
