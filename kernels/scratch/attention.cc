#include "kernels/scratch/attention.h"

#include <algorithm>

#include "kernels/scratch/workspace.h"

namespace volley {
namespace {

constexpr size_t kMaxScores = (size_t{64} << 20) / sizeof(float);
// Splitting stops at about this many thread blocks, which fill any GPU.
constexpr int kMaxSplitBlocks = 320;

int most_visible_tokens(const IndexerShape& indexer, int max_length) {
  if (indexer.heads == 0) return max_length;
  return std::min(max_length, (indexer.budget / indexer.ratio + 1) * indexer.ratio - 1);
}

Rows<float> carve_scores(int rows, int blocks, Carver& carver) {
  const int stride = round_up(blocks, 4);
  const size_t count = std::min(static_cast<size_t>(rows) * stride, std::max<size_t>(kMaxScores, stride));
  return {carver.take<float>(count).data(), static_cast<int>(count / stride), blocks, stride};
}

}  // namespace

AttentionScratch carve_attention_scratch(const AttentionShape& shape, int rows, int max_length, Carver& carver) {
  const IndexerShape& indexer = shape.indexer;
  const int tokens = most_visible_tokens(indexer, max_length);
  AttentionScratch scratch{.queries = carver.take_rows<Half>(rows, shape.out_width())};
  if (const int blocks = competing_blocks(indexer, max_length); blocks > 0) {
    scratch.index_queries = carver.take_rows<float>(rows, indexer.heads * indexer.dim);
    scratch.scores = carve_scores(rows, blocks, carver);
    scratch.visible = carver.take_rows<int32_t>(rows, tokens);
  }
  if (const int splits = std::min(ceil_div(tokens, kTileTokens), kMaxAttentionSplits); splits > 1) {
    const int parts = std::min(rows * splits, kMaxSplitBlocks / head_tiles(shape));
    scratch.partial_sums = carver.take_rows<float>(parts, shape.out_width());
    scratch.parts = carver.take_rows<SoftmaxPart>(parts, shape.heads);
  }
  return scratch;
}

size_t attention_scratch_bytes(const AttentionShape& shape, const StepLimits& limits) {
  Carver counter;
  carve_attention_scratch(shape, limits.rows, limits.context, counter);
  return counter.used();
}

}  // namespace volley
