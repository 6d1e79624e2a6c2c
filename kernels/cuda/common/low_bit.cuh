// Dequantizes IQ2_XXS, IQ2_XS, IQ1_S and IQ1_M to FP16 in registers. Their records are smaller than any that the
// readers of other packings load, so they have readers of their own, and those others need no further branch. A
// `Records` argument gives indices(chunk), extra(chunk) and upper(chunk) for low_bit_levels(), and factor(chunk) and
// scale(chunk) as in packed.cuh.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/packed.cuh"
#include "kernels/formats/low_bit.h"

namespace volley::cuda {

alignas(16) static __device__ const auto kDeviceLowBitGridWords = kLowBitGridWords;

__device__ inline const uint32_t* global_low_bit_grid(CodeType code) {
  return kDeviceLowBitGridWords.data() + low_bit_grid(code).first;
}

template <CodeType kCode, LevelForm kForm = LevelForm::kExact, int kCount, class Records>
__device__ __forceinline__ void decode_low_bit_levels(const uint32_t* grid, const Records& records,
                                                      Chunk (&out)[kCount]) {
  using namespace levels;
  for_each_index<kCount>([&](int i) {
    const LowBitLevels found = low_bit_levels<kCode>(grid, records.indices(i), records.extra(i), records.upper(i));
    if constexpr (kCode == CodeType::kIq1) {
      for_each_index<4>(
          [&](int j) { from_bytes<kForm>(found.bytes[j], base(0), low_bit_zero(kCode), out[i].pairs + 2 * j); });
    } else {
      from_magnitudes<kForm>(found.bytes, found.signs, records.upper(i), out[i]);
    }
  });
}

// The exact levels. `grid` has the code's low_bit_grid.
template <int kCount, class Records>
__device__ __forceinline__ void decode_low_bit_levels(CodeType code, const uint32_t* grid, const Records& records,
                                                      Chunk (&out)[kCount]) {
  if (code == CodeType::kIq1) {
    decode_low_bit_levels<CodeType::kIq1>(grid, records, out);
  } else if (code == CodeType::kIq2Xs) {
    decode_low_bit_levels<CodeType::kIq2Xs>(grid, records, out);
  } else {
    decode_low_bit_levels<CodeType::kIq2Xxs>(grid, records, out);
  }
}

template <int kCount, class Records>
__device__ __forceinline__ void decode_low_bit(CodeType code, uint32_t gains, const uint32_t* grid,
                                               const Records& records, Chunk (&out)[kCount]) {
  __half2 maps[kCount];
  decode_maps</*kMx=*/false>({.factor = FactorType::kGrid}, gains, records, maps);
  decode_low_bit_levels(code, grid, records, out);
  apply_maps(maps, out);
}

}  // namespace volley::cuda
