// The stages of the attention operator, in the order in which they run: prepare, then for sparse attention the
// indexer's scores and top-k, then softmax attention.
#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/scratch/attention.h"

namespace volley::cuda {

inline constexpr int kMaskBits = 32;
inline constexpr int kMaxMaskedTokens = 1 << 16;

// The argument of every stage and of its kernels.
struct AttentionStep {
  Batch batch;
  Attention op;
  AttentionScratch scratch;
  bool shares_tiles = false;  // scratch.visible then holds masks: a bit for each token up to the row's own
  int ranked_blocks = 0;      // rows with up to this many competing blocks take rank.cu, others select.cu

  // Where the token at `position` is cached: page * kPageTokens + place in the page.
  __device__ int cache_slot(int segment, unsigned position) const {
    return __ldg(batch.pages[segment] + position / kPageTokens) * kPageTokens + position % kPageTokens;
  }

  // The row of a slot in the key or value cache, seen as rows of head_dim.
  __device__ int cache_row(unsigned slot, int kv_head) const {
    return (slot / kPageTokens * op.shape.kv_heads + kv_head) * kPageTokens + slot % kPageTokens;
  }

  __device__ Half* block_key(int segment, int block) const {
    const IndexerShape& indexer = op.shape.indexer;
    const int last = (block + 1) * indexer.ratio - 1;
    const int64_t page = __ldg(batch.pages[segment] + last / kPageTokens);
    return op.cache.block_keys + (page * indexer.blocks_per_page() + last % kPageTokens / indexer.ratio) * indexer.dim;
  }
};

__device__ inline const float* gate_logits(const Attention& op, int row, int head) {
  return op.query[row] + (2 * head + 1) * op.shape.head_dim;
}

// A grid is sized for the longest context, so most of its blocks may have no work. They exit at once, to make room for
// later kernels. One block that waits is enough to keep the kernels in order.
__device__ inline void leave_idle_block(const Turn& turn) {
  if (blockIdx.x == 0) turn.await();
}

// exp2f() without its care for subnormal results.
__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Normalises and rotates; fills the cache, scratch.queries and scratch.index_queries.
void prepare_attention(const Queue& queue, const AttentionStep& step);

// Fills scratch.scores, from its first row on, for those of `rows` whose blocks compete.
void score_blocks(const Queue& queue, const AttentionStep& step, Range rows);

// These two fill scratch.visible from those scores, each for its rows.
void rank_blocks(const Queue& queue, const AttentionStep& step, Range rows);
void select_tokens(const Queue& queue, const AttentionStep& step, Range rows);

int most_ranked_blocks(const Architecture& architecture, int rows);

// The last stage where many rows see much the same tokens.
bool sharing_tiles_pays(const Architecture& architecture, const AttentionStep& step);
void attend_sharing_tiles(const Queue& queue, const AttentionStep& step);

}  // namespace volley::cuda
