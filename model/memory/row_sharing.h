#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "base/bytes.h"
#include "base/half.h"
#include "base/rows.h"
#include "kernels/gemv_shape.h"
#include "kernels/ops/batch.h"

// In a step of many rows the tensor ranks divide the rows of the residual. A block's output is then reduced to each
// row's owner, which alone applies the hyper-connections, and the next block's input is gathered from the owners. Both
// travel in 16 bits.
namespace volley {

// With fewer rows, two collectives for one cost more than the bytes and the arithmetic that they save.
inline constexpr int kFewestSharedRows = 64;

constexpr bool shares_rows(int ranks, int rows) { return ranks > 1 && rows >= kFewestSharedRows; }

// Whether the ranks divide the sampling of that many rows. For fewer, the further exchanges cost more than they save.
constexpr bool shares_samples(int ranks, int rows) { return ranks > 1 && rows > kFewRows; }

// The rows that a rank owns. The last ranks may have fewer than the first, or none.
constexpr Range row_share(int rows, int ranks, int rank) {
  const int each = ceil_div(rows, ranks);
  return {each * rank, std::clamp(rows - each * rank, 0, each)};
}

// The first of the two halves that a step can be cut into, so that one computes while the other's rows travel.
constexpr int first_half_rows(int rows, int ranks) { return round_up(ceil_div(rows, 2), ranks); }

struct RowSharing {
  int ranks = 1;
  int rank = 0;

  // The rest is empty unless the largest step shares its rows.
  Rows<Half> outgoing;  // [limits.rows, rounded up to a multiple of `ranks`; hidden], as is the next
  Rows<Half> incoming;
  std::span<std::byte> workspace;    // of the reads that run beside the other half's blocks
  std::span<BatchRow> half_rows;     // [limits.rows]
  std::span<Segment> half_segments;  // [limits.sequences + 1]
};

}  // namespace volley
