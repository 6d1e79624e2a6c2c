#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

#include "base/rows.h"

namespace volley {

inline constexpr int kPageTokens = 64;

// The largest step that buffers are sized for.
struct StepLimits {
  int rows = 0;
  int sequences = 0;
  int context = 0;  // tokens in one sequence
};

struct BatchRow {
  int32_t token;
  int32_t position;
  int32_t segment;
};

// The rows of one sequence in a step: consecutive rows at consecutive positions. A sequence has at most one segment.
struct Segment {
  int32_t first_row;
  int32_t rows;            // 0 in the unused entries at the end
  int32_t first_position;  // at 0 the recurrent state counts as zero, whatever the slot holds
  int32_t slot;            // of the sequence's recurrent state
  int32_t tentative = 0;   // 1 if the rows are drafts that may be rejected: see DeltaNetState
};

// What a token's rotary position adds to its index in the sequence, along each of three axes. Only images cause one.
struct RotaryShift {
  int32_t time = 0;
  int32_t row = 0;
  int32_t column = 0;
};

struct RowShifts {
  RotaryShift own;
  RotaryShift block;  // that of the first token in the row's block of the indexer
};

// The input of one step, in the back end's memory. A CUDA graph replays the step with new contents, so a kernel launch
// may depend on the sizes here and never on the contents.
struct Batch {
  std::span<const BatchRow> rows;
  std::span<const Segment> segments;
  Rows<const int32_t> pages;          // [segment, position / kPageTokens] -> page of the KV pool
  int max_length = 0;                 // every position is below it
  std::span<const RowShifts> shifts;  // empty where no vision tower is loaded
  // The row of the tower's output that replaces each row's embedding, or -1. Empty if there is none to replace.
  std::span<const int32_t> image_rows;
  int most_segment_rows = std::numeric_limits<int>::max();  // where the host knows it

  constexpr int longest_segment() const { return std::min(size(), most_segment_rows); }
  constexpr int size() const { return static_cast<int>(rows.size()); }
  constexpr RowShifts shifts_of(int row) const { return shifts.empty() ? RowShifts{} : shifts[row]; }
};

// A ring buffer of each sequence's latest values, such as a convolution's inputs. It is indexed by position, so nothing
// is shifted, and positions before 0 read as zero. `length` is more than an operator looks back, and an operator leaves
// the last `length` positions of each segment in it.
struct History {
  float* data = nullptr;  // [slot, length, width]
  int length = 0;
  int width = 0;

  constexpr float* at(int slot, int position) const {
    return data + (int64_t{slot} * length + position % length) * width;
  }
};

}  // namespace volley
