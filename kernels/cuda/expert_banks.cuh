#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/quads.cuh"
#include "kernels/formats/expert.h"

// A bank is one matrix of every slot of a pool, as the expert kernels see it. A new expert format needs a quad, a bank
// and a case in with_banks. Output 2j of the first matrix is gate j and 2j + 1 is up j.
namespace volley::cuda {

// The threads of `parts` blocks share the work.
__device__ inline void prefetch_part(const void* data, size_t bytes, int part, int parts) {
  constexpr size_t kSector = 32;
#pragma unroll 1
  for (size_t offset = (part * blockDim.x + threadIdx.x) * kSector; offset < bytes;
       offset += parts * blockDim.x * kSector) {
    prefetch_to_l2(static_cast<const std::byte*>(data) + offset);
  }
}

struct AwqExperts {
  // Sums and the activation are rounded to FP16, as the M1 contract has it.
  static constexpr bool kRoundsEachStep = true;
  static constexpr int kStripChunks = 2;

  AwqBank bank;
  GroupOfChunk group_of{bank.matrix.group};

  constexpr int inputs() const { return bank.matrix.inputs; }
  constexpr int outputs() const { return bank.matrix.outputs; }
  constexpr size_t bytes() const { return bank.matrix.code_bytes() + bank.matrix.metadata_size(); }

  template <int kChunks>
  __device__ AwqQuad<kChunks> quad(int slot, int output) const {
    return {bank, group_of, slot, output};
  }
  __device__ void prefetch(int slot, int part, int parts) const {
    prefetch_part(bank.codes + slot * bank.code_stride, bank.matrix.code_bytes(), part, parts);
    prefetch_part(bank.metadata + slot * bank.metadata_stride, bank.matrix.metadata_size(), part, parts);
  }
};

template <class Decoder>
struct DenseExperts {
  static constexpr bool kRoundsEachStep = false;
  static constexpr int kStripChunks = 1;

  Matrix first;    // of slot 0
  int64_t stride;  // bytes between slots
  bool interleaved;

  constexpr int inputs() const { return first.cols; }
  constexpr int outputs() const { return first.rows; }
  constexpr size_t bytes() const { return first.code_bytes(); }

  template <int kChunks>
  __device__ MatrixQuad<Decoder> quad(int slot, int output) const {
    static_assert(kChunks == MatrixQuad<Decoder>::kChunks);
    return {{first.format, first.rows, first.cols, first.codes + slot * stride}, output, interleaved};
  }
  __device__ void prefetch(int slot, int part, int parts) const {
    prefetch_part(first.codes + slot * stride, bytes(), part, parts);
  }
};

// Calls `visit` with the gate and up bank and the down bank of a pool.
template <class Visitor>
void with_banks(const ExpertPool& pool, Visitor&& visit) {
  const ExpertLayout& layout = pool.layout;
  const auto stride = static_cast<int64_t>(layout.slot_bytes());
  const auto awq = [&](const AwqMatrix& matrix) {
    return AwqExperts{{matrix, pool.base + matrix.codes_offset, pool.base + matrix.metadata_offset, stride, stride}};
  };
  switch (layout.format.encoding) {
    case ExpertEncoding::kAwq:
      return visit(awq(layout.awq_gate_up()), awq(layout.awq_down()));
    case ExpertEncoding::kPacked:
      throw BadInput("experts in {} do not run on a GPU", describe(layout.format));
    case ExpertEncoding::kF16:
      return visit(DenseExperts<F16Decoder>{layout.dense_gate_up(pool.base), stride, true},
                   DenseExperts<F16Decoder>{layout.dense_down(pool.base), stride, false});
    case ExpertEncoding::kF32:
      return visit(DenseExperts<F32Decoder>{layout.dense_gate_up(pool.base), stride, true},
                   DenseExperts<F32Decoder>{layout.dense_down(pool.base), stride, false});
  }
}

// The FP16 roundings between an expert's products. The M1 operator overflows to infinity; a mixture saturates.
template <class Bank, bool kSaturates>
struct ExpertRounding {
  __device__ static uint32_t pack(float low, float high) {
    return kSaturates ? pack_operands(low, high) : as_bits(__floats2half2_rn(low, high));
  }
  __device__ static float step(float value) {
    return Bank::kRoundsEachStep ? __low2float(as_half2(pack(value, value))) : value;
  }
  // The two channels of a quad of the first matrix, which starts at `output`; zeros past the matrix.
  __device__ static uint32_t swiglu(const Bank& bank, int output, float4 sums) {
    const auto channel = [](float gate, float up) { return step(gate / (1 + expf(-gate))) * up; };
    return pack(output < bank.outputs() ? channel(step(sums.x), step(sums.y)) : 0,
                output + 2 < bank.outputs() ? channel(step(sums.z), step(sums.w)) : 0);
  }
};

}  // namespace volley::cuda
