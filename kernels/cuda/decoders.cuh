#pragma once

#include <cstdint>

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/formats/matrix.h"

// A decoder turns one chunk of a matrix row into FP16 tensor-core operands. Fetching and decoding are apart, so that
// a kernel can keep several fetches in flight. Decode and prefill share the decoders, and so use the same weights.
namespace volley::cuda {

// kChunkWeights consecutive FP16 values.
struct Chunk {
  uint32_t pairs[kChunkWeights / 2];
};

struct F16Decoder {
  static constexpr int kFetchRegisters = 8;
  struct Raw {
    uint4 low, high;
  };

  __device__ F16Decoder(const Matrix& matrix, int row)
      : row_(reinterpret_cast<const uint4*>(matrix.codes + row * matrix.row_bytes())) {}
  // Through L1: the two loads share a sector.
  __device__ Raw fetch(int chunk) const { return {__ldg(row_ + 2 * chunk), __ldg(row_ + 2 * chunk + 1)}; }
  __device__ static Chunk decode(const Raw& raw) {
    return {{raw.low.x, raw.low.y, raw.low.z, raw.low.w, raw.high.x, raw.high.y, raw.high.z, raw.high.w}};
  }

 private:
  const uint4* row_;
};

struct F32Decoder {
  static constexpr int kFetchRegisters = 16;
  using Raw = Chunk;

  __device__ F32Decoder(const Matrix& matrix, int row)
      : row_(reinterpret_cast<const float4*>(matrix.codes + row * matrix.row_bytes())) {}
  __device__ Raw fetch(int chunk) const {
    Chunk result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 values = __ldg(row_ + 4 * chunk + i);
      result.pairs[2 * i] = pack_operands(values.x, values.y);
      result.pairs[2 * i + 1] = pack_operands(values.z, values.w);
    }
    return result;
  }
  __device__ static Chunk decode(const Raw& raw) { return raw; }

 private:
  const float4* row_;
};

struct Int8Decoder {
  static constexpr int kFetchRegisters = 5;
  struct Raw {
    uint4 codes;
    float scale;
  };

  __device__ Int8Decoder(const Matrix& matrix, int row)
      : row_(reinterpret_cast<const uint4*>(matrix.codes + row * matrix.row_bytes())),
        scales_(matrix.scales + int64_t{row} * matrix.scales_per_row()),
        groups_per_half_chunk_(matrix.format.group == 0 ? 0 : (1U << 31) / (matrix.format.group / kChunkWeights) + 1) {}
  __device__ Raw fetch(int chunk) const {
    return {load_streaming(row_ + chunk), __ldg(scales_ + __umulhi(2 * chunk, groups_per_half_chunk_))};
  }
  // The weight is (code / 128) * h(128 * scale): that factor is about the group's largest weight, so it is a normal
  // FP16 number where the scale itself would be subnormal.
  __device__ static Chunk decode(const Raw& raw) {
    const __half2 factor = as_half2(pack_operands(128 * raw.scale, 128 * raw.scale));
    const __half2 nine = as_half2(0x48804880U);
    const uint32_t words[] = {raw.codes.x, raw.codes.y, raw.codes.z, raw.codes.w};
    Chunk result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The FP16 pattern 0x4800 | b is 8 + b / 128, and b is the code plus 128.
      const uint32_t biased = __byte_perm(words[i / 2] ^ 0x80808080U, 0x48484848U, i % 2 == 0 ? 0x4140 : 0x4342);
      result.pairs[i] = as_bits(__hmul2(__hsub2(as_half2(biased), nine), factor));
    }
    return result;
  }

 private:
  const uint4* row_;
  const float* scales_;
  uint32_t groups_per_half_chunk_;  // in units of 2^-32
};

template <class Decoder>
struct DecoderTag {
  using Type = Decoder;
};

// Calls `visit` with the tag of the decoder for `format`, in a kernel or to choose one.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ void with_decoder(MatrixFormat format, Visitor&& visit) {
  switch (format.encoding) {
    case MatrixEncoding::kF16:
      return visit(DecoderTag<F16Decoder>{});
    case MatrixEncoding::kF32:
      return visit(DecoderTag<F32Decoder>{});
    case MatrixEncoding::kInt8:
      return visit(DecoderTag<Int8Decoder>{});
    case MatrixEncoding::kPacked:
#ifdef __CUDA_ARCH__
      __trap();
#else
      throw BadInput("weights in {} do not run on a GPU", describe(format));
#endif
  }
}

}  // namespace volley::cuda
