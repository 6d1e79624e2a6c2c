#include "kernels/scratch/delta_net.h"

#include <algorithm>

#include "kernels/scratch/workspace.h"

namespace volley {

DeltaNetScratch carve_delta_net_scratch(const DeltaNetShape& shape, int rows, Carver& carver) {
  const int key_pitch = round_up(shape.key_dim, 4);
  return {.key_pitch = key_pitch,
          .queries_keys = carver.take_rows<float>(rows, 2 * shape.key_heads * key_pitch),
          .gates = carver.take_rows<DeltaGates>(rows, shape.value_heads)};
}

DeltaChunkScratch carve_delta_chunk_scratch(const DeltaNetShape& shape, int rows, Carver& carver) {
  return {.vectors = carver.take_rows<Half>(rows, shape.channels()),
          .mixers = carver.take_rows<Half>(rows, shape.value_heads * 2 * kDeltaChunkTokens),
          .decays = carver.take_rows<ChunkDecays>(rows, shape.value_heads)};
}

size_t delta_net_scratch_bytes(const DeltaNetShape& shape, const StepLimits& limits) {
  Carver scan;
  carve_delta_net_scratch(shape, limits.rows, scan);
  Carver chunks;
  carve_delta_chunk_scratch(shape, limits.rows, chunks);
  return std::max(scan.used(), chunks.used());
}

}  // namespace volley
