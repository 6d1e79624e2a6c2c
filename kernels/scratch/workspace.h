#pragma once

#include <cstddef>

#include "kernels/operators.h"

// The temporaries that each operator needs on a GPU, for any step within the limits. Each figure comes from running
// the operator's own layout, in this folder, on a counting Carver. Operators run one at a time and share the memory.
namespace volley {

size_t linear_scratch_bytes(int cols, int rows);
size_t feed_forward_scratch_bytes(int hidden, int width, int rows);
size_t residual_read_scratch_bytes(const ResidualShape& shape, int rows);
size_t ngram_scratch_bytes(const ResidualShape& shape, int embedding, int rows);
size_t delta_net_scratch_bytes(const DeltaNetShape& shape, const StepLimits& limits);
size_t attention_scratch_bytes(const AttentionShape& shape, const StepLimits& limits);
size_t moe_scratch_bytes(const MoeShape& shape, int rows);
// Replaces moe_scratch_bytes() where the experts have a QPN8 copy.
size_t qpn8_scratch_bytes(const MoeShape& shape, int rows);
size_t sampling_scratch_bytes(int vocabulary, int requests);

// Atomic counters at the start of a workspace, from which a thread block learns that it is the last to arrive.
inline constexpr int kTickets = 4096;

// The size of a workspace, given the most scratch that any one operator needs.
constexpr size_t workspace_bytes(size_t scratch_bytes) { return kTickets * sizeof(int) + scratch_bytes; }

}  // namespace volley
