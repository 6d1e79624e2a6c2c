// Banks, through which the MoE kernels read experts in any format. A bank is one matrix (W13 or W2) of every slot of a
// pool. Output 2j of W13 is gate j, and 2j + 1 is up j. A new expert format needs a weight fragment, a bank and a case
// in with_bank(). All threads of a block call prepare() before they make a fragment; it reads only constants, so it may
// precede the wait.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/gemm/weight_fragments.cuh"
#include "kernels/formats/expert.h"
#include "kernels/formats/packings.h"

namespace volley::cuda {

// Prefetches into L2 one of `parts` consecutive parts of `data`. All lanes of a warp call it.
__device__ inline void prefetch_part(const void* data, uint32_t bytes, int part, int parts) {
  constexpr uint32_t kSector = 32;
  const uint32_t share = round_up(bytes / parts + 1, kSector);
  const uint32_t first = part * share;
  const uint32_t end = min(first + share, bytes);
  const auto* base = static_cast<const std::byte*>(data);
#if __CUDA_ARCH__ >= 900
  constexpr uint32_t kUnit = 16;
  if (lane_index() == 0 && first + kUnit <= end && reinterpret_cast<uintptr_t>(data) % kUnit == 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(base + first),
                 "r"((end - first) / kUnit * kUnit), "l"(read_once_policy()));
  }
#else
#pragma unroll 1
  for (uint32_t offset = first + lane_index() * kSector; offset < end; offset += kWarp * kSector) {
    prefetch_to_l2(base + offset);
  }
#endif
}

// Where a bank's weights lie in each slot, whatever their format.
struct BankBytes {
  struct Stretch {
    const std::byte* first = nullptr;  // in slot 0
    int64_t stride = 0;
    size_t size = 0;
  };
  Stretch codes, metadata;

  constexpr size_t size() const { return codes.size + metadata.size; }
  __device__ void prefetch(int slot, int part, int parts) const {
    prefetch_part(metadata.first + slot * metadata.stride, metadata.size, part, parts);
    prefetch_part(codes.first + slot * codes.stride, codes.size, part, parts);
  }
};

struct AwqExperts {
  // Sums and the activation are rounded to FP16, as the M1 contract has it.
  static constexpr bool kRoundsEachStep = true;
  static constexpr int kGemvChunks = 2;

  AwqBank bank;
  GroupOfChunk group_of{bank.matrix.group};

  constexpr int inputs() const { return bank.matrix.inputs; }
  constexpr int outputs() const { return bank.matrix.outputs; }
  constexpr BankBytes bytes() const {
    return {{bank.codes, bank.code_stride, bank.matrix.code_bytes()},
            {bank.metadata, bank.metadata_stride, bank.matrix.metadata_size()}};
  }
  __device__ void prepare() const {}

  template <int kChunks>
  __device__ AwqFragment<kChunks> fragment(int slot, int output) const {
    return {bank, group_of, slot, output};
  }
};

template <class Decoder>
struct DenseExperts {
  static constexpr bool kRoundsEachStep = false;
  static constexpr int kGemvChunks = 1;

  Matrix first;    // of slot 0
  int64_t stride;  // bytes between slots
  bool interleaved;

  constexpr int inputs() const { return first.cols; }
  constexpr int outputs() const { return first.rows; }
  constexpr BankBytes bytes() const { return {{first.codes, stride, first.code_bytes()}}; }
  __device__ void prepare() const {}

  template <int kChunks>
  __device__ MatrixFragment<Decoder> fragment(int slot, int output) const {
    static_assert(kChunks == MatrixFragment<Decoder>::kChunks);
    return {Matrix{first.format, first.rows, first.cols, first.codes + slot * stride}, output, interleaved};
  }
};

struct PackedBank {
  static constexpr bool kRoundsEachStep = false;
  static constexpr int kGemvChunks = 1;

  PackedMatrix first;
  int64_t stride;

  constexpr int inputs() const { return first.cols; }
  constexpr int outputs() const { return first.rows; }
  constexpr BankBytes bytes() const { return {{first.row_groups, stride, first.bytes()}}; }
};

template <int kWords>
struct PackedExperts : PackedBank {
  // Scattered reads of a grid are quicker from shared memory than from L1.
  __device__ void prepare() const {
    if (kWords > 1 || !first.uses_grid()) return;
    const auto* source = reinterpret_cast<const uint4*>(global_grid(first.packing.code));
    for (int i = threadIdx.x; i < grid_words(first.packing.code).count / 4; i += blockDim.x) grid()[i] = source[i];
    __syncthreads();
  }

  template <int kChunks>
  __device__ PackedFragment<kWords> fragment(int slot, int output) const {
    static_assert(kChunks == PackedFragment<kWords>::kChunks);
    PackedMatrix matrix = first;
    matrix.row_groups += slot * stride;
    return {matrix, output, reinterpret_cast<const uint32_t*>(grid())};
  }

 protected:
  __device__ static uint4* grid() {
    __shared__ uint4 words[kWords == 1 ? grid_words(CodeType::kIq2S).count / 4 : 1];
    return words;
  }
};

struct LowBitExperts : PackedBank {
  __device__ void prepare() const {
    const auto* source = reinterpret_cast<const uint4*>(global_low_bit_grid(first.packing.code));
    for (int i = threadIdx.x; i < low_bit_grid(first.packing.code).words / 4; i += blockDim.x) grid()[i] = source[i];
    __syncthreads();
  }

  template <int kChunks>
  __device__ LowBitFragment fragment(int slot, int output) const {
    static_assert(kChunks == LowBitFragment::kChunks);
    return {first, first.row_group_of(output) + slot * stride, reinterpret_cast<const uint32_t*>(grid())};
  }

 protected:
  // As large as the grid of PackedExperts<1>, so a kernel that has room for one has room for the other.
  __device__ static uint4* grid() {
    __shared__ uint4 words[low_bit_grid(CodeType::kIq1).words / 4];
    return words;
  }
};

template <CodeType kCode>
struct KnownLowBitExperts : LowBitExperts {
  template <int kChunks>
  __device__ KnownLowBitFragment<kCode> fragment(int slot, int output) const {
    return {first, first.row_group_of(output) + slot * stride, reinterpret_cast<const uint32_t*>(grid())};
  }
};

template <const Packing& kPacking>
struct KnownExperts : PackedExperts<kPacking.code_bytes() / 4> {
  static constexpr bool kUsesGrid = kPacking.code >= CodeType::kIq3S;

  __device__ void prepare() const {
    if constexpr (kUsesGrid) KnownExperts::PackedExperts::prepare();
  }

  template <int kChunks>
  __device__ KnownFragment<kPacking> fragment(int slot, int output) const {
    PackedMatrix matrix = this->first;
    matrix.row_groups += slot * this->stride;
    if constexpr (kUsesGrid) return {matrix, output, reinterpret_cast<const uint32_t*>(this->grid())};
    return {matrix, output};
  }
};

enum class ExpertMatrix : uint8_t { kGateUp, kDown };

// Calls `visit` with one of the two banks of a pool, which may be of different types.
template <class Visitor>
void with_bank(const ExpertPool& pool, ExpertMatrix which, Visitor&& visit) {
  const ExpertLayout& layout = pool.layout;
  const auto stride = static_cast<int64_t>(layout.slot_bytes());
  const bool down = which == ExpertMatrix::kDown;
  if (layout.format.encoding == ExpertEncoding::kAwq) {
    const AwqMatrix awq = down ? layout.awq_down() : layout.awq_gate_up();
    return visit(AwqExperts{{awq, pool.base + awq.codes_offset, pool.base + awq.metadata_offset, stride, stride}});
  }
  const Matrix matrix = down ? layout.dense_down(pool.base) : layout.dense_gate_up(pool.base);
  if (layout.format.encoding == ExpertEncoding::kF16) return visit(DenseExperts<F16Decoder>{matrix, stride, !down});
  if (layout.format.encoding == ExpertEncoding::kF32) return visit(DenseExperts<F32Decoder>{matrix, stride, !down});
  if (matrix.format.packing.low_bit()) return visit(LowBitExperts{{matrix, stride}});
  if (matrix.format.packing.mx()) {
    if (matrix.format.packing.code == CodeType::kE2m1) return visit(KnownExperts<kMxfp4Packing>{{{matrix, stride}}});
    return visit(KnownExperts<kMxfp8Packing>{{{matrix, stride}}});
  }
  if (matrix.format.packing.code_bytes() == 4) return visit(PackedExperts<1>{{matrix, stride}});
  if (matrix.format.packing.code_bytes() == 8) return visit(PackedExperts<2>{{matrix, stride}});
  visit(PackedExperts<4>{{matrix, stride}});
}

// The same for the kernels of many rows. They are compiled for the two commonest packings.
template <class Visitor>
void with_prefill_bank(const ExpertPool& pool, ExpertMatrix which, Visitor&& visit) {
  with_bank(pool, which, [&]<class Bank>(const Bank& bank) {
    if constexpr (std::is_same_v<Bank, PackedExperts<1>>) {
      if (bank.first.packing == kQ2ZeroPacking) return visit(KnownExperts<kQ2ZeroPacking>{bank});
    } else if constexpr (std::is_same_v<Bank, PackedExperts<2>>) {
      if (bank.first.packing == kQ4KPacking) return visit(KnownExperts<kQ4KPacking>{bank});
    }
    visit(bank);
  });
}

template <const Packing&... kPackings, class Visitor>
bool with_known_bank(const PackedBank& bank, Visitor&& visit) {
  return ((bank.first.packing == kPackings && (visit(KnownExperts<kPackings>{{bank}}), true)) || ...);
}

// The same for the kernels of a few rows, which dequantizing limits. They are compiled for each common packing.
template <class Visitor>
void with_decode_bank(const ExpertPool& pool, ExpertMatrix which, Visitor&& visit) {
  const ExpertLayout& layout = pool.layout;
  const Matrix matrix = which == ExpertMatrix::kDown ? layout.dense_down(pool.base) : layout.dense_gate_up(pool.base);
  const bool known = layout.format.encoding == ExpertEncoding::kPacked &&
                     with_known_bank<kQ2ZeroPacking, kQ4ZeroPacking, kQ5ZeroPacking, kQ5OnePacking, kQ8ZeroPacking,
                                     kQ2KPacking, kQ3KPacking, kQ4KPacking, kQ5KPacking, kQ6KPacking, kIq4NlPacking,
                                     kIq4XsPacking, kIq3SPacking, kIq3XxsPacking, kIq2SPacking, kNvfp4Packing>(
                         {matrix, static_cast<int64_t>(layout.slot_bytes())}, visit);
  if (known) return;
  with_bank(pool, which, [&]<class Bank>(const Bank& bank) {
    if constexpr (std::is_same_v<Bank, LowBitExperts>) {
      if (bank.first.packing.code == CodeType::kIq1) return visit(KnownLowBitExperts<CodeType::kIq1>{bank});
      if (bank.first.packing.code == CodeType::kIq2Xs) return visit(KnownLowBitExperts<CodeType::kIq2Xs>{bank});
      visit(KnownLowBitExperts<CodeType::kIq2Xxs>{bank});
    } else {
      visit(bank);
    }
  });
}

// The FP16 roundings between an expert's GEMMs. The M1 operator's contract asks for an overflow to infinity and an
// exact exponential; the fused MoE overflows to NaN, as other operators do.
template <class Bank, bool kFusedMoe>
struct ExpertRounding {
  __device__ static uint32_t pack(float low, float high) {
    return kFusedMoe ? pack_operands(low, high) : as_bits(__floats2half2_rn(low, high));
  }
  __device__ static float step(float value) {
    return Bank::kRoundsEachStep ? __low2float(as_half2(pack(value, value))) : value;
  }
  // SwiGLU of the two channels in the fragment of W13 that starts at `output`; zeros past the end of the matrix.
  __device__ static uint32_t swiglu(const Bank& bank, int output, float4 sums) {
    const auto channel = [](float gate, float up) {
      return step(kFusedMoe ? silu(gate) : gate / (1 + expf(-gate))) * up;
    };
    return pack(output < bank.outputs() ? channel(step(sums.x), step(sums.y)) : 0,
                output + 2 < bank.outputs() ? channel(step(sums.z), step(sums.w)) : 0);
  }
};

}  // namespace volley::cuda
