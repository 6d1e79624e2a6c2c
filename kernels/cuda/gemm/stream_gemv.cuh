// The inner loops of the streamed GEMV (linear_streamed.cu), one for each weight format. They multiply one stage of the
// ring by the input, which gives partial sums (the shares of common/one_row.cuh). A stage's multiply() takes its
// memory, the number of rows in it, and the place of the thread's first_share().
#pragma once

#include "kernels/cuda/common/one_row.cuh"

namespace volley::cuda {

struct HalfWeights {
  static constexpr int kTeamRows = team_rows(MatrixEncoding::kF16);
  static constexpr int kChunkBytes = kChunkWeights * sizeof(Half);

  Chunk x;

  __device__ float2 multiply(const uint4* stage, int first, int second) const {
    return multiply_chunks(chunk_at(stage, first), chunk_at(stage, second), x);
  }
};

// int8 weights. Dequantizing them would take longer than they take to arrive. So the byte code + 128 is multiplied as
// it is, read as the FP16 subnormal (code + 128) * kUnit. The offset and the scale are applied to the sums.
class ByteWeights {
 public:
  static constexpr int kTeamRows = team_rows(MatrixEncoding::kInt8);
  static constexpr int kChunkBytes = kChunkWeights;
  static constexpr float kUnit = 0x1p-24F;

  __device__ explicit ByteWeights(const Chunk& x) {
    Chunk minus_128;
#pragma unroll
    for (int i = 0; i < kChunkPairs; i += 2) {
      x_.pairs[i] = __byte_perm(x.pairs[i], x.pairs[i + 1], 0x5410);
      x_.pairs[i + 1] = __byte_perm(x.pairs[i], x.pairs[i + 1], 0x7632);
      minus_128.pairs[i] = minus_128.pairs[i + 1] = 0x80808080U;
    }
    offset_ = multiply_chunks(minus_128, minus_128, x_).x;
  }

  __device__ float2 multiply(const uint4* stage, int first, int second) const {
    const float2 sums = multiply_chunks(spread(stage[first]), spread(stage[second]), x_);
    return {sums.x + offset_, sums.y + offset_};
  }

 private:
  // The even and then the odd bytes of each word.
  __device__ static Chunk spread(uint4 codes) {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) {
      // (word & mask) ^ signs
      asm("lop3.b32 %0, %1, 0x00FF00FF, %2, 0x6A;"
          : "=r"(result.pairs[i])
          : "r"(words[i / 2] >> (i % 2 * 8)), "r"(0x00800080U));
    }
    return result;
  }

  Chunk x_;
  float offset_;
};

// A stage of row-major weights. The teams of threads take its rows in turn.
template <class Weights>
struct RowStage {
  Weights weights;
  int threads;

  __device__ int bytes() const { return Weights::kTeamRows * Weights::kChunkBytes * threads; }
  __device__ int shares() const { return Weights::kTeamRows * (threads / kShareLanes); }
  __device__ int first_share() const { return threadIdx.x / kShareLanes; }
  __device__ __forceinline__ void multiply(const std::byte* memory, int /*rows*/, float* own) const {
    const auto* stage = reinterpret_cast<const uint4*>(memory);
    const int runs = threads / kShareLanes;
    float2 sums[Weights::kTeamRows / 2];
#pragma unroll
    for (int i = 0; i < Weights::kTeamRows; i += 2)
      sums[i / 2] = weights.multiply(stage, i * threads + threadIdx.x, (i + 1) * threads + threadIdx.x);
#pragma unroll
    for (int i = 0; i < Weights::kTeamRows; i += 2) {
      if (gets_shares()) own[i * runs] = sums[i / 2].x, own[(i + 1) * runs] = sums[i / 2].y;
    }
  }
};

}  // namespace volley::cuda
