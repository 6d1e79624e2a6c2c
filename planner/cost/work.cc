#include "planner/cost/work.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kernels/ops/q2.h"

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
  }

  const ByCost& work() const { return work_; }

  size_t decode_bytes() const {
    size_t bytes = small_bytes_;
    for (const Cost cost : kAllCosts) {
      if (!for_prefill(cost) && info(cost).unit == Unit::kBytes) bytes += static_cast<size_t>(work_[cost]);
    }
    return bytes;
  }

 private:
  void launches(int in_decode, int in_a_chunk) {
    work_[kLaunch] += in_decode;
    work_[kPrefillLaunch] += in_a_chunk * chunks_;
  }

  // Packed weights may take longer to dequantize than to read, so their bytes have a constant of their own. The
  // hyper-connection kernels dequantize while they wait for memory, and need none.
  void read_in_decode(const Matrix& matrix, Cost bytes_cost) {
    const auto bytes = static_cast<double>(matrix.bytes());
    const double weights = weights_of(matrix);
    if (matrix.format.packed() && bytes_cost == kDenseBytes) {
      work_[kDenseBlockBytes] += bytes;
      work_[kDenseBlocks] += weights;
      work_[kDenseBlockPlanes] += further_planes(matrix.format.packing) * weights;
    } else {
      work_[bytes_cost] += bytes;
      if (bytes_cost == kDenseBytes) work_[kDenseUnpack] += to_unpack(weights, bytes);
    }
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
      work_[kPrefillDenseBytes] += bytes * chunks_;
      const double rows = bytes_cost == kHyperBytes ? tokens_ / owners_ : tokens_;
      work_[kPrefillDenseFlops] += 2 * weights_of(matrix) * rows;
      work_[kPrefillDenseBlocks] += 2 * weights_in_blocks(matrix) * rows;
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
    work_[kKvBytes] += 2 * visible * shape.kv_heads * vector_bytes * load_.sequences;
    work_[kPrefillAttentionFlops] += 4 * visible * (tokens_ - visible / 2) * shape.out_width();
    if (!selects) return;
    const double key_values = static_cast<double>(indexer.dim) / indexer.ratio;  // for each token
    launches(2, 2);
    work_[kIndexBytes] += sizeof(Half) * key_values * tokens_ * load_.sequences;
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
    const double count = 3.0 * layout.hidden * layout.width;
    const auto bytes = static_cast<double>(layout.weight_bytes());
    const double in_blocks = layout.format.gate_up.packed() ? count : 0;
    const double reads = experts_in_chunk(block.shape, limits_) * chunks_;
    work_[kExpertBytes] += std::max<double>(block.shape.top_k, load_.experts) * bytes;
    work_[kExpertUnpack] += block.shape.top_k * (to_unpack(count, bytes) - in_blocks);
    work_[has_q2_tiles(layout) ? kExpertDp4a : kExpertBlocks] += block.shape.top_k * in_blocks;
    work_[kPrefillExpertBytes] += reads * bytes;
    work_[kPrefillExpertUnpack] += reads * (to_unpack(count, bytes) - in_blocks);
    work_[kPrefillExpertBlocks] += reads * in_blocks;
    work_[kPrefillExpertFlops] += 2 * block.shape.top_k * count * tokens_;
  }

  // A prefill runs the head for its last row only.
  void add(const Head& head) {
    launches(6, 0);
    work_[kStep] += 1;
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

double experts_in_chunk(const MoeShape& shape, const StepLimits& limits) {
  const double unused_by_a_row = 1 - static_cast<double>(shape.top_k) / shape.experts;
  return shape.experts * (1 - std::pow(unused_by_a_row, chunk_rows(limits)));
}

ByCost count_work(const StageMemory& memory, const StepLimits& limits) {
  WorkCounter counter(memory.residual, limits);
  counter.count(memory);
  return counter.work();
}

ByCost decode_work(const StageMemory& memory, const DecodeLoad& load) {
  WorkCounter counter = counter_for(memory, load);
  counter.count(memory);
  return counter.work();
}

size_t decode_bytes(const StageMemory& memory, const DecodeLoad& load) {
  WorkCounter step = counter_for(memory, load);
  step.count(memory);
  if (!memory.head || !memory.draft) return step.decode_bytes();
  // A pass has a row for each sequence. Nothing counts the head's experts, so their routing is taken to be even.
  DecodeLoad of_pass{.context = load.context, .sequences = load.sequences};
  if (const auto* moe = std::get_if<MoeBlock>(&memory.draft->layer.feed_forward)) {
    of_pass.experts = experts_in_chunk(moe->shape, {.rows = load.sequences, .context = load.sequences});
  }
  WorkCounter pass = counter_for(memory, of_pass);
  pass.count(*memory.draft, *memory.head);
  return step.decode_bytes() + load.drafts * pass.decode_bytes();
}

StepTimes time_work(const ByCost& work, const DeviceSpec& device) {
  // The constants are fitted to MoE layers, whose short GEMVs read while other kernels run. A dense layer's do not.
  ByCost constants = device.constants;
  if (device.gpu() && work[kExpertBytes] == 0) {
    for (const Cost cost : {kDenseBytes, kDenseBlockBytes}) constants[cost] = std::max(constants[cost], 1.0);
  }
  StepTimes times;
  for (const Cost cost : kAllCosts) {
    Times& phase = for_prefill(cost) ? times.prefill : times.decode;
    phase[info(cost).part] += work[cost] * constants[cost] * device.unit_time(info(cost).unit);
  }
  return times;
}

double chunk_overhead(const ByCost& work, const DeviceSpec& device) {
  ByCost of_chunks;
  for (const Cost cost :
       {kPrefillLaunch, kPrefillDenseBytes, kPrefillExpertBytes, kPrefillExpertUnpack, kPrefillExpertBlocks})
    of_chunks[cost] = work[cost];
  return time_work(of_chunks, device).prefill.total();
}

}  // namespace volley
