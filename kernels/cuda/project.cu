#include <algorithm>

#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops.h"
#include "kernels/scratch/dense.h"

namespace volley::cuda {
namespace {

constexpr int kFetchRegisters = 40;

// Which block multiplies what.
struct GemvGrid {
  Product products[kMaxProducts];
  int first_block[kMaxProducts + 1];
  int split;

  __host__ __device__ int block_rows() const { return kGemvWarps / split * kGemvTileRows; }
};

struct PlainInput {
  static constexpr int kLoadsInFlight = 3;
  using Loaded = float4;

  Rows<const float> x;

  __host__ __device__ const Rows<const float>& shape() const { return x; }
  __device__ Loaded load(int row, int col) const { return load_four(x[row], col, x.cols); }
  __device__ static float4 operands(Loaded loaded) { return loaded; }
  __device__ void finish(float* out, int /*row*/, int /*col*/, float sum) const { *out = sum; }
};

struct GatedInput {
  static constexpr int kLoadsInFlight = 1;
  struct Loaded {
    float4 gate, up;
  };

  GatedProduct op;

  __host__ __device__ const Rows<const float>& shape() const { return op.gate; }
  __device__ Loaded load(int row, int col) const {
    return {load_four(op.gate[row], col, op.gate.cols), load_four(op.up[row], col, op.up.cols)};
  }
  __device__ static float4 operands(const Loaded& in) {
    return {silu(in.gate.x) * in.up.x, silu(in.gate.y) * in.up.y, silu(in.gate.z) * in.up.z, silu(in.gate.w) * in.up.w};
  }
  __device__ void finish(float* out, int row, int col, float sum) const {
    const float held = op.accumulate ? *out : 0;
    const Half addend = op.half_addend.empty() ? Half{} : op.half_addend[row][col];
    const float factor = op.gate_logit.empty() ? 1 : sigmoid(op.gate_logit[row][0]);
    *out = held + __half2float(__ushort_as_half(addend.bits)) + factor * sum;
  }
};

template <class Input>
__device__ void stage_input(const Input& input, const SharedOperands& operands) {
  constexpr int kPass = 4 * kGemvThreads;
  for (int row = 0; row < operands.rows(); ++row) {
    for (int first = 4 * threadIdx.x; first < operands.padded_cols(); first += Input::kLoadsInFlight * kPass) {
      typename Input::Loaded loaded[Input::kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < Input::kLoadsInFlight; ++i) loaded[i] = input.load(row, first + i * kPass);
#pragma unroll
      for (int i = 0; i < Input::kLoadsInFlight; ++i) {
        const int col = first + i * kPass;
        if (col < operands.padded_cols()) operands.store(row, col, Input::operands(loaded[i]));
      }
    }
  }
}

template <class Input>
__global__ void __launch_bounds__(kGemvThreads, 2) gemv(const __grid_constant__ GemvGrid grid, const Input input) {
  __shared__ TileSums sums[kGemvWarps];
  release_next_kernel();
  int index = 0;
  while (blockIdx.x >= grid.first_block[index + 1]) ++index;
  const Product& product = grid.products[index];
  const int first_row = (blockIdx.x - grid.first_block[index]) * grid.block_rows();
  const int cols = input.shape().cols;
  const SharedOperands operands(input.shape().rows, cols);
  const int warp = warp_index();
  const TileSlice slice(first_row + warp / grid.split * kGemvTileRows, 0, cols, warp % grid.split, grid.split);
  multiply_tile<kFetchRegisters>(product.weights, slice, operands, sums[warp], [&] {
    await_earlier_kernels();
    stage_input(input, operands);
  });

  constexpr int kMostBlockRows = kGemvWarps * kGemvTileRows;
  const int local = threadIdx.x % kMostBlockRows;
  const int col = first_row + local;
  if (local >= grid.block_rows() || col >= product.weights.rows) return;
  for (int row = threadIdx.x / kMostBlockRows; row < operands.rows(); row += kGemvThreads / kMostBlockRows) {
    float sum = 0;
    for (int part = 0; part < grid.split; ++part) {
      sum += sums[local / kGemvTileRows * grid.split + part][row][local % kGemvTileRows];
    }
    input.finish(product.out[row] + col, row, col, sum);
  }
}

template <class Input>
void launch_gemv(const Queue& queue, std::string_view name, const Input& input, std::span<const Product> products) {
  if (products.size() > kMaxProducts)
    throw Failure("{} products at once; the most is {}", products.size(), kMaxProducts);
  const Rows<const float>& x = input.shape();
  int tiles = 0;
  for (const Product& product : products) tiles += ceil_div(product.weights.rows, kGemvTileRows);
  GemvGrid grid{.split = gemv_split(queue.architecture, tiles, x.cols)};
  for (size_t i = 0; i < products.size(); ++i) {
    grid.products[i] = products[i];
    grid.first_block[i + 1] = grid.first_block[i] + ceil_div(products[i].weights.rows, grid.block_rows());
  }
  const dim3 blocks(grid.first_block[products.size()]);
  launch<gemv<Input>>(queue, name, {blocks, kGemvThreads, gemv_operand_bytes(x.rows, x.cols)}, grid, input);
}

__global__ void round_gated_operands(const GatedInput input, Rows<Half> operands) {
  enter_kernel();
  for (int col = 4 * threadIdx.x; col < operands.cols; col += 4 * blockDim.x) {
    const float4 values = GatedInput::operands(input.load(blockIdx.x, col));
    *reinterpret_cast<uint2*>(operands[blockIdx.x] + col) = {pack_operands(values.x, values.y),
                                                             pack_operands(values.z, values.w)};
  }
}

__global__ void add_halves(Rows<const Half> addend, Rows<float> out) {
  enter_kernel();
  for (int col = threadIdx.x; col < out.cols; col += blockDim.x)
    out[blockIdx.x][col] += to_float(addend[blockIdx.x][col]);
}

}  // namespace

void project(const Queue& queue, Rows<const float> x, std::span<const Product> products, Carver scratch) {
  if (x.rows == 0) return;
  if (gemv_fits(queue.architecture, x.rows, x.cols)) return launch_gemv(queue, "gemv", PlainInput{x}, products);
  const Rows<Half> operands = carve_operands(scratch, x.rows, x.cols);
  round_operands(queue, x, operands);
  for (const Product& product : products) {
    if (!product.weights.empty()) project_tiled(queue, {.x = operands, .weights = product.weights, .out = product.out});
  }
}

void project_gated(const Queue& queue, const GatedProduct& op, Carver scratch) {
  const int rows = op.gate.rows;
  if (rows == 0) return;
  if (gemv_fits(queue.architecture, rows, op.gate.cols)) {
    const Product product{op.down, op.out};
    return launch_gemv(queue, "gemv_gated", GatedInput{op}, {&product, 1});
  }
  const Rows<Half> operands = carve_operands(scratch, rows, op.gate.cols);
  launch<round_gated_operands>(queue, "round_gated_operands", {dim3(rows), 256}, GatedInput{op}, operands);
  project_tiled(queue, {operands, op.down, op.gate_logit, op.accumulate, op.out});
  if (!op.half_addend.empty()) launch<add_halves>(queue, "add_halves", {dim3(rows), 256}, op.half_addend, op.out);
}

void feed_forward(const Queue& queue, Rows<const float> x, const FeedForwardWeights& weights, Rows<float> out,
                  Carver scratch) {
  const FeedForwardScratch halves(scratch, x.rows, weights.gate.rows);
  const Product products[] = {{weights.gate, halves.gate}, {weights.up, halves.up}};
  project(queue, x, products, scratch);
  project_gated(queue, {.gate = halves.gate, .up = halves.up, .down = weights.down, .out = out}, scratch);
}

}  // namespace volley::cuda
