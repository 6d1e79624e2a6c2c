#include "planner/cost/work.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kernels/ops/q2.h"
#include "kernels/scratch/dense.h"
#include "kernels/scratch/moe.h"

namespace volley {
namespace {

using enum Cost;

double weights_of(const Matrix& matrix) { return static_cast<double>(matrix.rows) * matrix.cols; }

// Weights of under 16 bits take arithmetic before they can be multiplied.
double to_unpack(double weights, double bytes) { return bytes < sizeof(Half) * weights ? weights : 0; }

double weights_in_blocks(const Matrix& matrix) { return matrix.format.packed() ? weights_of(matrix) : 0; }

// The planes of a packed matrix besides its codes and scales.
int further_planes(Packing packing) {
  return (packing.extra_bytes() > 0 ? 1 : 0) + (packing.factor_bytes() > 0 ? 1 : 0);
}

class WorkCounter {
 public:
  WorkCounter(const ResidualShape& residual, const StepLimits& limits, const DecodeLoad& load = {})
      : residual_(residual), limits_(limits), load_(load), tokens_(limits.context), chunks_(prefill_chunks(limits)) {}

  void count(const StageMemory& memory) {
    if (shares_rows(memory.sharing.ranks, chunk_rows(limits_))) owners_ = memory.sharing.ranks;
    if (memory.embedding) {
      launches(1, 1);
      small_bytes_ += memory.embedding->table.row_bytes() * load_.sequences;
    }
    // Their sizes come from their descriptions, since the spans of a counting arena are empty.
    for (const VectorLoad& load : memory.vectors) {
      if (memory.tower && load.tensor.name.starts_with(memory.tower->spec.prefix)) continue;
      small_bytes_ += sizeof(float) * load.tensor.held_rows() * load.tensor.columns.count;
    }
    for (const Layer& layer : memory.layers) for_each_op(layer, [this](const auto& op) { add(op); });
    if (memory.head) add(*memory.head);
  }

  // One pass of the MTP head. Its vectors are among the stage's.
  void count(const DraftHead& draft, Head head) {
    linear(std::array{draft.from_hidden});
    linear(std::array{draft.from_embedding});
    for_each_op(draft.layer, [this](const auto& op) { add(op); });
    head.read = draft.read;
    if (draft.short_head) head.matrix.rows = draft.short_head->common.rows + draft.short_head->own.rows;
    add(head);
    // The host does not wait for a pass.
    std::swap(work_[kStep], work_[kDraftPass]);
    std::swap(work_[kBatchStep], work_[kBatchDraftPass]);
  }

  const ByCost& work() const { return work_; }

  size_t decode_bytes() const {
    size_t bytes = small_bytes_;
    for (const Cost cost : kAllCosts) {
      if (for_one_row(cost) && info(cost).unit == Unit::kBytes) bytes += static_cast<size_t>(work_[cost]);
    }
    return bytes;
  }

 private:
  bool plain() const { return residual_.streams == 1; }

  void launches(int in_decode, int in_a_chunk) {
    work_[plain() ? kPlainLaunch : kLaunch] += in_decode;
    work_[plain() ? kFewPlainLaunch : kFewLaunch] += in_decode;
    work_[kNinthRowLaunch] += in_decode;
    work_[plain() ? kManyPlainLaunch : kManyLaunch] += in_a_chunk;
    work_[kPrefillLaunch] += in_a_chunk * chunks_;
  }

  // Packed weights may take longer to dequantize than to read, so their bytes have a constant of their own. The
  // hyper-connection kernels dequantize while they wait for memory, and need none.
  void read_in_decode(const Matrix& matrix, Cost bytes_cost) {
    const auto bytes = static_cast<double>(matrix.bytes());
    const double weights = weights_of(matrix);
    if (matrix.format.packed() && bytes_cost == kDenseBytes) {
      work_[plain() ? kPlainBlockBytes : kDenseBlockBytes] += bytes;
      work_[plain() ? kPlainBlocks : kDenseBlocks] += weights;
      work_[kDenseBlockPlanes] += further_planes(matrix.format.packing) * weights;
    } else {
      work_[plain() ? kPlainBytes : bytes_cost] += bytes;
      if (bytes_cost == kDenseBytes) work_[kDenseUnpack] += to_unpack(weights, bytes);
    }
  }

  void read_in_batch(const Matrix& matrix, Cost few_flops_cost) {
    for (const Cost cost : {kFewDenseBytes, kManyDenseBytes}) work_[cost] += static_cast<double>(matrix.bytes());
    for (const Cost cost : {kFewDenseBlocks, kManyDenseBlocks}) work_[cost] += weights_in_blocks(matrix);
    for (const Cost cost : {few_flops_cost, kManyDenseFlops, kFurtherDenseFlops}) work_[cost] += 2 * weights_of(matrix);
    if (matrix.format.packed()) work_[kFewBlockPlanes] += further_planes(matrix.format.packing) * weights_of(matrix);
    if (matrix.format.encoding == MatrixEncoding::kInt8) work_[kFewDenseUnpack] += weights_of(matrix);
    work_[kFewBlockFlops] += 2 * weights_in_blocks(matrix);
  }

  // Tiles have whole numbers of rows, and a chunk's first rows cost more, since they fill too few SMs.
  void multiply_in_prefill(const Matrix& matrix, double owners) {
    constexpr double kShortRows = 512;
    const double rows = tokens_ / chunks_ / owners;
    const bool streamed = rows < kFewestWarpgroupRows;
    const double tile = streamed ? kLargeTileRows / 4 : kLargeTileRows;
    const double padded = tile * std::ceil(rows / tile) * chunks_;
    work_[streamed  ? kPrefillStreamedFlops
          : plain() ? kPrefillPlainFlops
                    : kPrefillDenseFlops] += 2 * weights_of(matrix) * padded;
    if (!streamed) work_[kPrefillShortFlops] += 2 * weights_of(matrix) * std::min(rows, kShortRows) * chunks_;
    work_[kPrefillDenseBlocks] += 2 * weights_in_blocks(matrix) * rows * chunks_;
    work_[kPrefillCpuFlops] += 2 * weights_of(matrix) * rows * chunks_;
  }

  // A decode step reads the earlier positions and writes one.
  void add(const History& history) { small_bytes_ += sizeof(float) * history.length * history.width * load_.sequences; }

  // GEMMs that share their input, which decode runs in one launch.
  void linear(std::span<const Matrix> matrices, Cost bytes_cost = kDenseBytes) {
    launches(1, 1);
    if (std::ranges::any_of(matrices, &MatrixFormat::packed, &Matrix::format)) work_[kBlocksLaunch] += 1;
    for (const Matrix& matrix : matrices) {
      if (matrix.empty()) continue;
      const auto bytes = static_cast<double>(matrix.bytes());
      launches(0, 1);
      read_in_decode(matrix, bytes_cost);
      read_in_batch(matrix, bytes_cost == kHyperBytes ? kFewHyperFlops : kFewDenseFlops);
      work_[kPrefillDenseBytes] += bytes * chunks_;
      work_[kPrefillDenseUnpack] += weights_in_blocks(matrix) * chunks_;
      multiply_in_prefill(matrix, bytes_cost == kHyperBytes ? owners_ : 1);
    }
  }

  void add(const MixerInputs& inputs) {
    linear(inputs.matrices());
    const auto biases = static_cast<int>(inputs.biases.size());
    launches(biases, biases);
  }

  void add(const MixerOutput& output) { linear(std::array{output.matrix}); }
  // GroupCosts adds the time of the all-reduce, which depends on the links between the devices.
  static void add(BlockEnd /*end*/) {}

  void add(const BlockStart& start) {
    const ResidualReadWeights& read = start.weights;
    constexpr double kPasses = 6;
    // Over one stream, to pack and unpack the rows that travel.
    constexpr double kWirePasses = 4;
    const double passes = kPasses * residual_.streams / owners_ + (owners_ > 1 ? kWirePasses : 0);
    work_[kPrefillResidual] += passes * sizeof(float) * residual_.hidden * tokens_;
    work_[kBatchResidualBytes] += kPasses * sizeof(float) * residual_.streams * residual_.hidden;
    if (owners_ > 1) launches(0, 4);
    if (read.down.empty()) return launches(1, 1);
    linear(std::array{read.down, read.inject}, kHyperBytes);
    linear(std::array{read.up}, kHyperBytes);
  }

  void add(const NgramBlock& block) {
    linear(std::array{block.weights.key, block.weights.value});
    add(block.history);
    launches(4, 4);
    work_[kPrefillRow] += tokens_;
  }

  void add(const DeltaNetBlock& block) {
    add(block.state.conv);
    launches(1, 4);
    const auto state = static_cast<double>(block.shape.state_size());
    work_[kStateBytes] += 2 * sizeof(float) * state * load_.sequences;
    for (const Cost cost : {kBatchStateBytes, kGuessStateBytes, kWindowStateBytes, kPromptStateBytes})
      work_[cost] += 2 * sizeof(float) * state;
    work_[kPrefillScanRow] += tokens_;
    work_[kPrefillScanFlops] += 7 * state * tokens_;
  }

  void add(const AttentionBlock& block) {
    add(block.cache.index_keys);
    const AttentionShape& shape = block.shape;
    const IndexerShape& indexer = shape.indexer;
    const bool selects = indexer.heads > 0 && tokens_ > indexer.budget;
    const double visible = selects ? indexer.budget : tokens_;
    const auto vector_bytes = static_cast<double>(block.cache.keys.format.vector_bytes());
    launches(3, 2);
    const double kv_bytes = 2 * visible * shape.kv_heads * vector_bytes;
    work_[indexer.heads > 0 ? kKvBytes : kPlainKvBytes] += kv_bytes * load_.sequences;
    for (const Cost cost : {indexer.heads > 0 ? kBatchKvBytes : kBatchPlainKvBytes, kGuessKvBytes})
      work_[cost] += kv_bytes;
    work_[kPrefillUnselectedFlops] += 2 * visible * visible * shape.out_width();
    if (!selects) return;
    work_[kPrefillAttentionFlops] += 4 * visible * (tokens_ - visible) * shape.out_width();
    const double key_values = static_cast<double>(indexer.dim) / indexer.ratio;  // for each token
    launches(2, 2);
    work_[kIndexBytes] += sizeof(Half) * key_values * tokens_ * load_.sequences;
    work_[kBatchIndexBytes] += sizeof(Half) * key_values * tokens_;
    work_[kPrefillIndexFlops] += indexer.heads * key_values * (tokens_ * tokens_ - visible * visible);
  }

  void add(const FeedForwardWeights& weights) {
    linear(std::array{weights.gate, weights.up});
    linear(std::array{weights.down});
  }

  void add(const MoeBlock& block) {
    const MoeWeights& weights = block.weights;
    const ExpertLayout& layout = weights.pool.layout;
    linear(std::array{weights.router, weights.shared.gate, weights.shared.up, weights.shared_gate});
    linear(std::array{weights.shared.down});
    launches(1, 5);
    work_[kBatchRow] += 1;
    const double count = 3.0 * layout.hidden * layout.width;
    const auto bytes = static_cast<double>(layout.weight_bytes());
    const double in_blocks = layout.format.gate_up.packed() ? count : 0;
    // The IQ types look their weights up in grids.
    const double in_grids = layout.format.gate_up.packing.code >= CodeType::kIq3S ? in_blocks : 0;
    const double pairs_each = 1.0 * chunk_rows(limits_) * block.shape.top_k / block.shape.experts;
    const bool small_m = takes_small_m(block.shape, layout.format, chunk_rows(limits_));
    const double distinct = distinct_experts(block.shape, chunk_rows(limits_));
    // An expert with more rows than a batch holds is decoded again.
    const double again = small_m ? std::max(pairs_each / ExpertBatch::kSmallest + 0.43, 1.0) : 1;
    const double reads = distinct * again * chunks_;
    work_[kExpertBytes] += std::max<double>(block.shape.top_k, load_.experts) * bytes;
    work_[kExpertUnpack] += block.shape.top_k * (to_unpack(count, bytes) - in_blocks);
    work_[has_q2_tiles(layout) ? kExpertDp4a : kExpertBlocks] += block.shape.top_k * in_blocks;
    work_[kExpertGrids] += block.shape.top_k * in_grids;
    work_[kBatchExpertGrids] += in_grids;
    work_[kPrefillExpertGrids] += reads * in_grids;
    work_[kBatchExpertBytes] += bytes;
    work_[kBatchExpertUnpack] += to_unpack(count, bytes) - in_blocks;
    work_[has_q2_tiles(layout) ? kBatchExpertQ2 : kBatchExpertBlocks] += in_blocks;
    work_[kBatchExpertFlops] += 2 * block.shape.top_k * count;
    work_[kPrefillExpertBytes] += reads * bytes;
    work_[kPrefillExpertUnpack] += reads * (to_unpack(count, bytes) - in_blocks);
    work_[kPrefillExpertBlocks] += reads * in_blocks;
    // The small-M kernels start this many for each batch of an expert's rows.
    const double blocks = 2.0 * layout.width / 32 + layout.hidden / 128.0;
    work_[kBatchExpertStarts] += blocks;
    if (small_m) {
      work_[kPrefillExpertStarts] += reads * blocks;
    } else {
      const int slow_thirds =
          (slow_in_tiles(layout.format.gate_up) ? 2 : 0) + (slow_in_tiles(layout.format.down) ? 1 : 0);
      work_[kPrefillExpertTiles] += reads * to_unpack(count, bytes);
      work_[kPrefillExpertSlowTiles] += reads * count * slow_thirds / 3;
    }
    work_[kPrefillExpertFlops] += 2 * block.shape.top_k * count * tokens_;
  }

  // A prefill runs the head for its last row only.
  void add(const Head& head) {
    launches(6, 0);
    work_[kStep] += 1;
    work_[kBatchStep] += 1;
    work_[kPrefillStep] += chunks_;
    work_[kBatchLogitBytes] += sizeof(float) * head.matrix.rows;
    read_in_batch(head.matrix, kFewDenseFlops);
    work_[kHyperBytes] += static_cast<double>(head.read.down.bytes() + head.read.up.bytes());
    work_[head.matrix.format.packed() ? kHeadBlockBytes : kHeadBytes] += static_cast<double>(head.matrix.bytes());
    work_[kHeadBlocks] += weights_in_blocks(head.matrix);
    work_[kPrefillDenseBytes] += static_cast<double>(head.matrix.bytes());
  }

  ResidualShape residual_;
  StepLimits limits_;
  DecodeLoad load_;
  double tokens_;
  double chunks_;
  double owners_ = 1;  // the ranks that divide a chunk's rows
  ByCost work_;
  size_t small_bytes_ = 0;  // of vectors and histories, whose time is within that of their launches
};

WorkCounter counter_for(const StageMemory& memory, const DecodeLoad& load) {
  return {memory.residual, {.rows = 1, .sequences = 1, .context = load.context + 1}, load};
}

}  // namespace

int prefill_chunks(const StepLimits& limits) { return ceil_div(limits.context, limits.rows); }

ByCost count_work(const StageMemory& memory, const StepLimits& limits) {
  WorkCounter counter(memory.residual, limits);
  counter.count(memory);
  return counter.work();
}

ByCost prefill_work(const StageMemory& memory, int tokens, int chunk, int prompts) {
  const auto work_of = [&](int context) {
    return count_work(memory, {.rows = chunk, .sequences = 1, .context = context});
  };
  // The last chunk may be short enough for other kernels.
  const int rest = prompts * tokens > chunk ? prompts * tokens % chunk : 0;
  ByCost work = work_of(prompts * tokens - rest);
  const ByCost of_rest = rest > 0 ? work_of(rest) : ByCost();
  const ByCost of_each = prompts == 1 && rest == 0 ? work : work_of(tokens);
  for (const Cost cost : kAllCosts) {
    if (info(cost).scale == Scale::kFurtherPrompt) {
      work[cost] *= prompts - 1;
    } else if (!for_prefill(cost)) {
      work[cost] = 0;
    } else {
      work[cost] = info(cost).part == Part::kAttention ? prompts * of_each[cost] : work[cost] + of_rest[cost];
    }
  }
  return work;
}

ByCost decode_work(const StageMemory& memory, const DecodeLoad& load) {
  WorkCounter counter = counter_for(memory, load);
  counter.count(memory);
  return counter.work();
}

ByCost draft_work(const StageMemory& memory, int context) {
  WorkCounter pass = counter_for(memory, {.context = context});
  if (memory.head && memory.draft) pass.count(*memory.draft, *memory.head);
  return pass.work();
}

size_t decode_bytes(const StageMemory& memory, const DecodeLoad& load) {
  WorkCounter step = counter_for(memory, load);
  step.count(memory);
  if (!memory.head || !memory.draft) return step.decode_bytes();
  // A pass has a row for each sequence. Nothing counts the head's experts, so their routing is taken to be even.
  DecodeLoad of_pass{.context = load.context, .sequences = load.sequences};
  if (const auto* moe = std::get_if<MoeBlock>(&memory.draft->layer.feed_forward)) {
    of_pass.experts = distinct_experts(moe->shape, load.sequences);
  }
  WorkCounter pass = counter_for(memory, of_pass);
  pass.count(*memory.draft, *memory.head);
  return step.decode_bytes() + load.drafts * pass.decode_bytes();
}

StepTimes time_work(const ByCost& work, const DeviceSpec& device) {
  StepTimes times;
  for (const Cost cost : kAllCosts) {
    if (!for_one_row(cost) && !for_prefill(cost)) continue;
    Times& phase = for_prefill(cost) ? times.prefill : times.decode;
    phase[info(cost).part] += device.seconds(cost, work[cost]);
  }
  return times;
}

double chunk_overhead(const ByCost& work, const DeviceSpec& device) {
  ByCost of_chunks;
  for (const Cost cost : {kPrefillLaunch, kPrefillDenseBytes, kPrefillDenseUnpack, kPrefillShortFlops,
                          kPrefillExpertTiles, kPrefillExpertSlowTiles, kPrefillExpertStarts, kPrefillExpertBytes,
                          kPrefillExpertUnpack, kPrefillExpertBlocks, kPrefillExpertGrids})
    of_chunks[cost] = work[cost];
  return time_work(of_chunks, device).prefill.total();
}

}  // namespace volley
