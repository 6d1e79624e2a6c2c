// The first kernel of every attention step: Q and K norms, RoPE and the writes to the paged KV cache, and for sparse
// attention the indexer's queries and block keys. A warp takes one head of one row.

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/history.cuh"
#include "kernels/cuda/common/launch.cuh"

namespace volley::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneValues = AttentionShape::kMaxHeadDim / kWarp;

// One head across a warp, padded with zeros.
struct HeadValues {
  float values[kLaneValues];

  __device__ HeadValues(const float* source, int dim) {
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) values[j] = index(j) < dim ? source[index(j)] : 0.0F;
  }

  __device__ static int index(int j) { return lane_index() + j * kWarp; }

  __device__ void store(float* target, int dim) const {
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) {
      if (index(j) < dim) target[index(j)] = values[j];
    }
  }

  __device__ void store(Half* target, int dim) const {
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) {
      if (index(j) < dim) target[index(j)] = {static_cast<uint16_t>(pack_operands(values[j], 0.0F))};
    }
  }

  __device__ void store(std::byte* codes, Half* scales, int dim) const {
    static_assert(KvFormat::kGroup == kWarp);
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) {
      if (j * kWarp >= dim) break;
      const float largest = warp_max(fabsf(values[j]));
      const Half scale = KvFormat::scale_for(__any_sync(kAllLanes, isnan(values[j])) ? NAN : largest);
      if (index(j) < dim) codes[index(j)] = KvFormat::code_for(values[j], scale);
      if (lane_index() == 0) scales[j] = scale;
    }
  }

  __device__ void normalise(const HeadValues& weights, int dim, float epsilon) {
    float squares = 0;
#pragma unroll
    for (const float value : values) squares += value * value;
    const float scale = rsqrtf(warp_sum(squares) / dim + epsilon);
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) values[j] = values[j] * scale * weights.values[j];
  }
};

// The rotation of one position, across a warp.
struct Rotation {
  int pairs;
  float sines[kLaneValues / 2];
  float cosines[kLaneValues / 2];

  __device__ Rotation(const Rope& rope, int index, RotaryShift shift) : pairs(rope.frequencies.size()) {
#pragma unroll
    for (int j = 0; j < kLaneValues / 2; ++j) {
      if (HeadValues::index(j) >= pairs) continue;
      const int position = rope.position(HeadValues::index(j), index, shift);
      // The angle is reduced in FP64, because sincosf would use local memory for angles this large.
      const double turns = __fmul_rn(position, rope.frequencies[HeadValues::index(j)]) * 0.15915494309189533577;
      sincospif(2.0F * static_cast<float>(turns - rint(turns)), &sines[j], &cosines[j]);
      sines[j] *= rope.amplitude;
      cosines[j] *= rope.amplitude;
    }
  }

  // The two values of a pair may be in different lanes, so they meet in the warp's shared `buffer`.
  __device__ void apply(HeadValues& head, float* buffer) const {
    head.store(buffer, AttentionShape::kMaxHeadDim);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kLaneValues / 2; ++j) {
      const int i = HeadValues::index(j);
      if (i >= pairs) continue;
      const float x = buffer[i];
      const float y = buffer[i + pairs];
      buffer[i] = x * cosines[j] - y * sines[j];
      buffer[i + pairs] = y * cosines[j] + x * sines[j];
    }
    __syncwarp();
    head = HeadValues(buffer, AttentionShape::kMaxHeadDim);
  }
};

// What a warp does for its row. Without a target it has nothing to store.
struct Job {
  const float* source = nullptr;  // null for a block key
  int dim = 0;
  std::span<const float> norm;
  bool rotates = true;
  int position = 0;
  Half* half_target = nullptr;
  float* float_target = nullptr;
  std::byte* code_target = nullptr;
  Half* scale_target = nullptr;

  __device__ bool has_target() const {
    return half_target != nullptr || float_target != nullptr || code_target != nullptr;
  }

  __device__ Job into(const KvVectors& cache, int vector) {
    if (cache.format.quantized()) {
      code_target = cache.elements_of(vector);
      scale_target = cache.scales_of(vector);
    } else {
      half_target = reinterpret_cast<Half*>(cache.elements_of(vector));
    }
    return *this;
  }
};

// The key of a block that this step completes is made by the block's first row in the step. So only the segment's first
// row reads the history, and its warp can then overwrite the history without a race.
__device__ Job block_key_job(const AttentionStep& step, BatchRow at, const Segment& segment) {
  const IndexerShape& indexer = step.op.shape.indexer;
  const int block = at.position / indexer.ratio;
  Job job{.dim = indexer.dim, .norm = step.op.parameters.index_key_norm, .position = block * indexer.ratio};
  const bool first = at.position == max(job.position, segment.first_position);
  if (first && job.position + indexer.ratio <= segment.first_position + segment.rows) {
    job.half_target = step.block_key(at.segment, block);
  }
  return job;
}

// The units of a row are its query heads, key heads, value heads, block key and indexer query heads.
__device__ Job find_job(const AttentionStep& step, int row, BatchRow at, const Segment& segment, int unit) {
  const Attention& op = step.op;
  const int dim = op.shape.head_dim;
  if (unit < op.shape.heads) {
    return {op.query[row] + unit * dim * (op.shape.gated ? 2 : 1),
            dim,
            op.parameters.query_norm,
            true,
            at.position,
            step.scratch.queries[row] + unit * dim};
  }
  unit -= op.shape.heads;
  if (unit < 2 * op.shape.kv_heads) {
    const int head = unit % op.shape.kv_heads;
    const int vector = step.cache_row(step.cache_slot(at.segment, at.position), head);
    if (unit != head) return Job{op.value[row] + head * dim, dim, {}, false, at.position}.into(op.cache.values, vector);
    return Job{op.key[row] + head * dim, dim, op.parameters.key_norm, true, at.position}.into(op.cache.keys, vector);
  }
  unit -= 2 * op.shape.kv_heads;
  if (unit == 0) return block_key_job(step, at, segment);
  const int first = (unit - 1) * op.shape.indexer.dim;
  return {.source = op.index[row] + first,
          .dim = op.shape.indexer.dim,
          .norm = op.parameters.index_query_norm,
          .position = at.position,
          .float_target = step.scratch.index_queries[row] + first};
}

__device__ Rows<const float> raw_index_keys(const Attention& op) {
  return op.index.columns(op.shape.indexer.heads * op.shape.indexer.dim, op.shape.indexer.dim);
}

__device__ HeadValues block_mean(const Attention& op, const Segment& segment, int first_position) {
  const IndexerShape& indexer = op.shape.indexer;
  HeadValues mean(nullptr, 0);
#pragma unroll 4
  for (int i = 0; i < indexer.ratio; ++i) {
    const int offset = first_position + i - segment.first_position;
    const HeadValues raw(values_at(op.cache.index_keys, segment, raw_index_keys(op), offset), indexer.dim);
#pragma unroll
    for (int j = 0; j < kLaneValues; ++j) mean.values[j] += raw.values[j];
  }
  const float share = 1.0F / indexer.ratio;
#pragma unroll
  for (float& value : mean.values) value *= share;
  return mean;
}

__device__ void keep_index_keys(const Attention& op, const Segment& segment) {
  const History& history = op.cache.index_keys;
  const int dim = op.shape.indexer.dim;
#pragma unroll 1
  for (int offset = max(segment.rows - history.length, 0); offset < segment.rows; ++offset) {
    const HeadValues raw(raw_index_keys(op)[segment.first_row + offset], dim);
    raw.store(history.at(segment.slot, segment.first_position + offset), dim);
  }
}

// Grid: (row, units).
__global__ void __launch_bounds__(kWarps* kWarp) prepare_heads(const Link link, AttentionStep step, int units) {
  __shared__ float buffers[kWarps][AttentionShape::kMaxHeadDim];
  const Turn turn(link);
  const int row = blockIdx.x;
  const int unit = blockIdx.y * kWarps + warp_index();
  if (unit >= units) return turn.await();
  const BatchRow at = step.batch.rows[row];
  const RowShifts shifts = step.batch.shifts_of(row);
  const Segment segment = step.batch.segments[at.segment];
  const Job job = find_job(step, row, at, segment, unit);
  const HeadValues weights(job.norm.data(), job.norm.size());
  const Rotation rotation(step.op.rope, job.position, job.source != nullptr ? shifts.own : shifts.block);
  turn.await();

  if (job.has_target()) {
    HeadValues head =
        job.source != nullptr ? HeadValues(job.source, job.dim) : block_mean(step.op, segment, job.position);
    if (!job.norm.empty()) head.normalise(weights, job.dim, step.op.shape.epsilon);
    if (job.rotates) rotation.apply(head, buffers[warp_index()]);
    if (job.half_target != nullptr) head.store(job.half_target, job.dim);
    if (job.float_target != nullptr) head.store(job.float_target, job.dim);
    if (job.code_target != nullptr) head.store(job.code_target, job.scale_target, job.dim);
  }
  if (job.source == nullptr && row == segment.first_row) keep_index_keys(step.op, segment);
}

}  // namespace

void prepare_attention(const Queue& queue, const AttentionStep& step) {
  const AttentionShape& shape = step.op.shape;
  const int units = shape.heads + 2 * shape.kv_heads + (shape.indexer.heads > 0 ? 1 : 0) +
                    (step.scratch.index_queries.empty() ? 0 : shape.indexer.heads);
  const dim3 grid(step.batch.size(), ceil_div(units, kWarps));
  launch<prepare_heads>(queue, "attention_prepare", {grid, kWarps * kWarp}, step, units);
}

}  // namespace volley::cuda
