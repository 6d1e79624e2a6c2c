#pragma once

#include <chrono>
#include <vector>

namespace volley {

// In a step that runs as two halves: when one of them computed, or when its rows travelled and were mixed.
struct HalfSpan {
  std::chrono::system_clock::time_point begin;
  std::chrono::system_clock::time_point end;
  int half = 0;
  bool transfers = false;
};

// When one rank worked on one step. It uses the wall clock, since only that can be compared between hosts.
struct StepSpan {
  std::chrono::system_clock::time_point begin;
  std::chrono::system_clock::time_point end;
  int rows = 0;
  int sequences = 0;
  int first_position = 0;  // of its longest segment
  std::vector<HalfSpan> parts;
};

}  // namespace volley
