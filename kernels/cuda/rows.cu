#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops.h"

namespace volley::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void embed_rows(const Batch batch, const Embedding embedding, Rows<float> residual) {
  enter_kernel();
  const Matrix& table = embedding.table;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= table.cols) return;
  const int index = batch.rows[blockIdx.x].token - embedding.first_token;
  float value = 0;
  if (index >= 0 && index < table.rows) {
    const std::byte* row = table.codes + index * table.row_bytes();
    value = table.format.encoding == MatrixEncoding::kF32 ? reinterpret_cast<const float*>(row)[col]
                                                          : to_float(reinterpret_cast<const Half*>(row)[col]);
  }
  for (int at = col; at < residual.cols; at += table.cols) residual[blockIdx.x][at] = value;
}

__global__ void copy_rows(Rows<const float> in, const int32_t* indices, Rows<float> out) {
  enter_kernel();
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col < in.cols) out[blockIdx.x][col] = in[indices[blockIdx.x]][col];
}

}  // namespace

void embed(const Queue& queue, const Batch& batch, const Embedding& embedding, Rows<float> residual) {
  const MatrixFormat format = embedding.table.format;
  if (format.packed()) throw BadInput("an embedding in {} does not run on a GPU", describe(format));
  const dim3 grid(batch.size(), ceil_div(embedding.table.cols, kThreads));
  launch<embed_rows>(queue, "embed_rows", {grid, kThreads}, batch, embedding, residual);
}

void gather_rows(const Queue& queue, Rows<const float> in, std::span<const int32_t> indices, Rows<float> out) {
  const dim3 grid(indices.size(), ceil_div(in.cols, kThreads));
  launch<copy_rows>(queue, "copy_rows", {grid, kThreads}, in, indices.data(), out);
}

}  // namespace volley::cuda
