#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/carver.h"
#include "base/half.h"
#include "kernels/formats/packings.h"
#include "kernels/ops/moe.h"
#include "kernels/ops/q2.h"

namespace volley {

// Up to this many rows, the kernels may read an expert separately for each (row, route) pair.
inline constexpr int kMaxUngroupedRows = 8;
// Up to this many, the small-M kernels multiply them whatever their routes.
inline constexpr int kMaxSmallMRows = 32;

// Whether the tiled kernels learn the packing of these short codes only as they run, which halves their speed.
constexpr bool slow_in_tiles(MatrixFormat format) {
  const Packing& packing = format.packing;
  return format.packed() && packing.code_bytes() < 16 && !packing.mx() && packing != kQ2ZeroPacking &&
         packing != kQ4KPacking;
}

// Tiles take over where an average expert has more pairs than a small batch would usually hold, or two if they are
// slow.
constexpr bool takes_small_m(const MoeShape& shape, const ExpertFormat& format, int rows) {
  const int most_pairs_each = slow_in_tiles(format.gate_up) ? 13 : 5;
  return rows <= kMaxSmallMRows || rows * shape.top_k <= most_pairs_each * shape.experts;
}

// One tile of the small-M or the grouped GEMM: some of the pairs of one expert, as a range of MoeScratch::order.
struct ExpertBatch {
  static constexpr int kSmallest = 8;  // the pairs that a batch of the small-M kernels can have

  // Each expert that is used has at most one batch that is not full.
  static constexpr int most(int pairs, int experts, int batch_pairs) {
    return (pairs + std::min(pairs, experts) * (batch_pairs - 1)) / batch_pairs;
  }

  int32_t slot;
  int32_t first;
  int32_t count;  // 0 in the unused batches, which come last
};

// Pair row * top_k + r is route r of a row.
struct MoeScratch {
  Rows<float> logits;
  Rows<float> shared_gate;
  Rows<float> shared_up;
  Rows<float> shared_logit;
  std::span<int32_t> slots;  // of each pair; negative for none
  std::span<float> route_weights;
  Rows<Half> intermediate;         // of each pair, padded with zeros; its stride is a multiple of 64
  Rows<QuantizedChunk> quantized;  // the same for the DP4A kernels; not for grouped rows

  // The rest is carved only for more than one row.
  Rows<Half> operands;
  Rows<Half> results;          // of each pair
  std::span<int32_t> experts;  // of each pair
  std::span<int32_t> order;    // the pairs, sorted by expert
  std::span<ExpertBatch> batches;
};

MoeScratch carve_moe(const MoeShape& shape, int rows, Carver& carver);

// The further scratch of the QPN8 kernels, carved after their MoeScratch.
struct Qpn8Scratch {
  Rows<QuantizedChunk> inputs;
  Rows<QuantizedChunk> intermediate;  // of each pair, as is the next
  Rows<float> results;
};

Qpn8Scratch carve_qpn8(const MoeShape& shape, int rows, Carver& carver);

}  // namespace volley
