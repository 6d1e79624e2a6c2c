// A hyper-connection read for more than a few rows, and for any shape: elementwise kernels around two tiled GEMMs. For
// published shapes residual_mix.cu joins the last two kernels.
// The elementwise kernels are memory-bound, so they take four columns at a time where alignment allows.

#include <algorithm>
#include <array>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/operand_rows.cuh"
#include "kernels/cuda/gemm/tiled_output.cuh"
#include "kernels/cuda/hyper/residual.cuh"

namespace volley::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFewestNarrowRows = 128;       // for which the norm here, with fewer threads for a row, is the faster
constexpr int kFewestInterleavedRows = 224;  // for which matrices this small gain from wgmma

// Neighbouring columns, which are one load or store.
template <int kWidth>
struct alignas(kWidth * sizeof(float)) Columns {
  float values[kWidth];

  __device__ static Columns at(const float* first) { return *reinterpret_cast<const Columns*>(first); }
  __device__ void store(float* first) const { *reinterpret_cast<Columns*>(first) = *this; }
};

__device__ Half operand(float value) { return {static_cast<uint16_t>(pack_operands(value, 0))}; }

// A block for each (row, stream), with a row's streams together since they share the update.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    normalize_streams(const ResidualRead op, const Operands normalized, Rows<float> scales) {
  using Floats = Columns<kWidth>;
  constexpr int kHeld = 5;
  constexpr int kPass = kThreads * kWidth;
  enter_kernel();
  const int hidden = op.shape.hidden;
  const int row = blockIdx.x / op.shape.streams;
  const int stream = blockIdx.x % op.shape.streams;
  float* residual = op.residual[row] + stream * hidden;
  // All of a round's loads come before its stores, so that they are in flight together.
  Floats held[kHeld];
  const auto for_round = [&](int first, auto visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * kPass < hidden) visit(i, first + i * kPass);
    }
  };
  const auto load_round = [&](int first) {
    for_round(first, [&](int i, int col) { held[i] = Floats::at(residual + col); });
  };

  float squares = 0;
  for (int first = threadIdx.x * kWidth; first < hidden; first += kHeld * kPass) {
    load_round(first);
    if (!op.pending.update.empty()) {
      const float gain = gain_of(op.pending, row, stream);
      Floats updates[kHeld];
      for_round(first, [&](int i, int col) { updates[i] = Floats::at(op.pending.update[row] + col); });
      for_round(first, [&](int i, int col) {
#pragma unroll
        for (int j = 0; j < kWidth; ++j) held[i].values[j] = written(held[i].values[j], gain, updates[i].values[j]);
        held[i].store(residual + col);
      });
    }
    for_round(first, [&](int i, int /*col*/) {
      for (const float value : held[i].values) squares += value * value;
    });
  }

  const float scale = inverse_rms(block_sum(squares), op.shape);
  if (threadIdx.x == 0) scales[row][stream] = scale;
  for (int first = threadIdx.x * kWidth; first < hidden; first += kHeld * kPass) {
    if (hidden > kHeld * kPass) load_round(first);
    Floats norms[kHeld];
    for_round(first, [&](int i, int col) { norms[i] = Floats::at(&op.weights.norm[stream * hidden + col]); });
    for_round(first, [&](int i, int col) {
      float* values = held[i].values;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) values[j] = values[j] * scale * norms[i].values[j];
      if constexpr (kWidth == 1) {
        normalized[row][normalized.place(stream * hidden + col)] = operand(values[0]);
      } else {
        store_operands(normalized, row, stream * hidden + col,
                       {pack_operands(values[0], values[1]), pack_operands(values[2], values[3])});
      }
    });
  }
  const int padding = op.residual.cols + threadIdx.x;
  if (stream == 0 && padding < normalized.cols) normalized[row][normalized.place(padding)] = {};
}

// Grid: (row, columns). kLanes lanes add the splits of four columns of `down` or `inject`.
template <int kLanes>
__global__ void __launch_bounds__(kThreads)
    activate_low_rank(const ResidualRead op, SplitSums sums, const Operands activated) {
  enter_kernel();
  const int row = blockIdx.x;
  const int col = 4 * ((blockIdx.y * kThreads + threadIdx.x) / kLanes);
  const float4 own = col < sums.first.cols ? add_splits(sums, row, col, threadIdx.x % kLanes, kLanes) : float4{};
  const float values[] = {own.x, own.y, own.z, own.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float mean = warp_sum<kLanes>(values[i]) / op.shape.streams;
    const int stream = col + i - round_up(op.shape.low_rank, 4);
    if (i % kLanes != threadIdx.x % kLanes) continue;
    if (col + i < activated.cols)
      activated[row][activated.place(col + i)] = operand(col + i < op.shape.low_rank ? silu(mean) : 0);
    if (stream >= 0 && stream < op.weights.inject.rows) op.gains[row][stream] = injection_gain(mean);
  }
}

template <int kLanes>
void launch_activation(const Queue& queue, const ResidualRead& op, const SplitSums& sums, const Operands& activated) {
  const dim3 grid(activated.rows, ceil_div(std::max(sums.first.cols, activated.cols) / 4 * kLanes, kThreads));
  launch<activate_low_rank<kLanes>>(queue, "hyper_activate", {grid, kThreads}, op, sums, activated);
}

// It normalises the residual again in FP32. With the FP16 operands, a row could choose other experts here than in a
// step of a few rows.
template <int kWidth>
__global__ void mix_streams(const ResidualRead op, const TiledReadScratch scratch) {
  using Floats = Columns<kWidth>;
  enter_kernel();
  const int row = blockIdx.x;
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kWidth;
  if (col >= op.shape.hidden) return;
  Floats sums{};
#pragma unroll 4
  for (int stream = 0; stream < op.shape.streams; ++stream) {
    const int first = stream * op.shape.hidden + col;
    const Floats logits = Floats::at(scratch.up[row] + first);
    const Floats residual = Floats::at(op.residual[row] + first);
    const Floats norm = Floats::at(&op.weights.norm[first]);
    const float scale = scratch.inverse_rms[row][stream];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      sums.values[j] += sigmoid(logits.values[j]) * residual.values[j] * scale * norm.values[j];
    }
  }
  for (float& sum : sums.values) sum = __fdividef(sum, op.shape.streams);
  sums.store(op.out[row] + col);
}

template <int kWidth>
void launch_read(const Queue& queue, const ResidualRead& op, const TiledReadScratch& scratch) {
  const int rows = op.residual.rows;
  const auto operands = [&](Rows<Half> plain) {
    return rows < kFewestInterleavedRows ? Operands{plain} : as_operands(queue.architecture, plain);
  };
  const Operands normalized = operands(scratch.normalized);
  const Operands activated = operands(scratch.activated);
  if (kWidth == 4 && rows < kFewestNarrowRows && op.shape.hidden <= kMostHeldColumns) {
    cuda::normalize_streams(queue, op, normalized, scratch.inverse_rms);
  } else {
    launch<normalize_streams<kWidth>>(queue, "hyper_norm", {dim3(rows * op.shape.streams), kThreads}, op, normalized,
                                      scratch.inverse_rms);
  }
  const SplitSums sums = linear_split(queue, normalized, std::array{op.weights.down, op.weights.inject}, scratch.down);
  sums.splits > 8 ? launch_activation<8>(queue, op, sums, activated) : launch_activation<1>(queue, op, sums, activated);
  if (kWidth == 4 && multiply_and_mix(queue, op, activated, scratch.inverse_rms)) return;
  linear_tiled(queue, {activated}, std::array{Gemm{op.weights.up, scratch.up}});
  launch<mix_streams<kWidth>>(queue, "hyper_mix", {dim3(rows, ceil_div(op.shape.hidden, kThreads * kWidth)), kThreads},
                              op, scratch);
}

}  // namespace

void read_tiled(const Queue& queue, const ResidualRead& op, Carver scratch) {
  const TiledReadScratch buffers(scratch, op.shape, op.residual.rows);
  const auto in_fours = [](Rows<const float> rows) { return holds_fours(rows.data) && rows.stride % 4 == 0; };
  const bool wide = op.shape.hidden % 32 == 0 && holds_fours(op.weights.norm.data()) && in_fours(op.residual) &&
                    in_fours(op.pending.update) && in_fours(op.out);
  wide ? launch_read<4>(queue, op, buffers) : launch_read<1>(queue, op, buffers);
}

}  // namespace volley::cuda
