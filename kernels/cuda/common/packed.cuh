// Dequantizes packed matrices (GGUF types, FP8, NVFP4, int4; see kernels/formats/packing.h) to FP16 in registers. The
// packing is a run-time value that all lanes share, so one kernel serves every stored type, and branches on it once for
// several chunks.
// A `Records` argument gives code<kWords>(chunk, word), short_extra(chunk), word_extra(chunk), factor(chunk) and
// scale(chunk). Bits above a record's size are undefined, except that a two-byte scale is in both halves.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/chunk.cuh"
#include "kernels/formats/grids.h"
#include "kernels/formats/low_bit.h"
#include "kernels/formats/records.h"

namespace volley::cuda {

// Levels of a whole byte are decoded as level / divisor. That makes their slope about the group's largest weight, and
// so a normal FP16 number where the scale itself would be subnormal.
constexpr float level_divisor(CodeType code) {
  return code == CodeType::kE4m3 ? 256 : code == CodeType::kBits8 || code == CodeType::kIq4 ? 128 : 1;
}

// A packed matrix, with the strides and factors precomputed that its readers would otherwise derive for every chunk.
struct PackedMatrix {
  const std::byte* row_groups;
  int rows;
  int cols;
  Packing packing;
  RowGroupLayout row_group;
  uint32_t extra_stride, factor_stride, scale_stride;  // the bytes of one record for all rows of a row group
  GroupOfChunk scale_of;
  GroupOfChunk factor_of;
  uint32_t gains;  // FP16 multipliers of the decoded a and b

  constexpr PackedMatrix(const Matrix& matrix)
      : row_groups(matrix.codes),
        rows(matrix.rows),
        cols(matrix.cols),
        packing(matrix.format.packing),
        row_group(matrix.format.row_group(matrix.cols)),
        extra_stride(kRowGroupSize * packing.extra_bytes()),
        factor_stride(packing.factor_stride()),
        scale_stride(kRowGroupSize * packing.scale_bytes()),
        scale_of(matrix.format.group),
        factor_of(packing.factor_group),
        gains(gains_of(packing)) {}

  // The same matrix, for a caller that knows its packing. If that is a constant, the decoders lose their branches.
  constexpr PackedMatrix knowing(Packing known) const {
    PackedMatrix matrix = *this;
    matrix.packing = known;
    matrix.extra_stride = kRowGroupSize * known.extra_bytes();
    matrix.factor_stride = known.factor_stride();
    matrix.scale_stride = kRowGroupSize * known.scale_bytes();
    return matrix;
  }

  constexpr size_t bytes() const { return static_cast<size_t>(ceil_div(rows, kRowGroupSize)) * row_group.bytes; }
  constexpr bool uses_grid() const { return packing.code >= CodeType::kIq3S; }
  // Rows past the end of the matrix map to its last row group, so that loads stay in bounds.
  __device__ const std::byte* row_group_of(int row) const {
    return row_groups + static_cast<size_t>(min(row, rows - 1) / kRowGroupSize) * row_group.bytes;
  }

  static constexpr uint32_t gains_of(Packing packing) {
    const float slope = packing.unit() * level_divisor(packing.code) * (packing.factor == FactorType::kE4m3 ? 256 : 1);
    return to_half(slope).bits | uint32_t{to_half(packing.has_offset() ? 1 : 0).bits} << 16;
  }
};

alignas(16) static __device__ const auto kDeviceGridWords = kGridWords;

constexpr Range grid_words(CodeType code) {
  const auto first = static_cast<int>(grid_word(code, 0, 0, 0));
  return {first, static_cast<int>(grid_word(code, ~0U, code == CodeType::kIq3Xxs ? 0 : ~0U, 3)) + 1 - first};
}

__device__ inline const uint32_t* global_grid(CodeType code) {
  return kDeviceGridWords.data() + grid_words(code).first;
}

// The smallest FP16 number.
inline constexpr float kBareUnit = 0x1p-24F;

// A kernel that scales its sums, and not the weights, can take levels before their last FP16 instruction. In both of
// those forms, the magnitudes of a grid come times kBareUnit.
enum class LevelForm : uint8_t {
  kExact,
  kBare,    // plain numbers are their codes, times kBareUnit and the weight of their place in a byte
  kBiased,  // too large by levels::bias()
};

namespace levels {

inline constexpr uint32_t kBothHalves = 0x00010001U;

// The FP16 pair in whose mantissas bit `bit` is worth one. Inserting a code there and subtracting the pair converts the
// code to FP16.
constexpr uint32_t base(int bit) { return (0x6400U - 0x0400U * bit) * kBothHalves; }

__device__ inline uint32_t less(uint32_t a, uint32_t b) { return as_bits(__hsub2(as_half2(a), as_half2(b))); }

// Of a pair of a chunk, as FP16. Plain numbers of four bits or more have no biased form.
constexpr uint32_t bias(Packing packing, int pair) {
  if (packing.code == CodeType::kIq1) return base(0) + low_bit_zero(packing.code) * kBothHalves;
  if (packing.code == CodeType::kIq4) return base(7) + 128 * kBothHalves;
  const int bit = 2 * pair % 8;
  return packing.code <= CodeType::kBits3 ? base(bit) + packing.zero * (kBothHalves << bit) : 0;
}

// As __byte_perm, but bit 3 of a selector's nibble asks for the chosen byte's top bit, eight times.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// A record of one-bit fields with weights 2j and 2j + 1 at bit j of each half.
__device__ inline uint32_t spread(uint32_t record) { return __byte_perm(record, 0, 0x4140); }

// Converts codes of kLow low and kHigh high bits. Fields keep their position within a byte and base() is chosen to
// suit, which saves most shifts.
template <int kLow, int kHigh, LevelForm kForm = LevelForm::kExact, int kPair = 0>
__device__ __forceinline__ void from_fields(uint2 codes, uint32_t extra, uint32_t zero, Chunk& out) {
  constexpr int kStart = kPair * kLow % 16;
  constexpr int kBit = kStart % 8;
  const uint32_t word = (kPair * kLow < 16 ? codes.x : codes.y) >> (kStart - kBit);
  constexpr uint32_t kField = (((1U << kLow) - 1) << kBit) * kBothHalves;
  uint32_t biased = kForm == LevelForm::kBare ? word & kField : insert_field<kField>(word, base(kBit));
  if constexpr (kHigh > 0) {
    constexpr int kUp = kBit + kLow - kPair * kHigh;
    const uint32_t moved = extra << (kUp > 0 ? kUp : 0) >> (kUp < 0 ? -kUp : 0);
    biased = insert_field<(((1U << kHigh) - 1) << (kBit + kLow)) * kBothHalves>(moved, biased);
  }
  out.pairs[kPair] = kForm != LevelForm::kExact ? biased : less(biased, base(kBit) + zero * (kBothHalves << kBit));
  if constexpr (kPair + 1 < kChunkPairs) from_fields<kLow, kHigh, kForm, kPair + 1>(codes, extra, zero, out);
}

// Four unsigned bytes less `zero`, in units of the lowest bit of `base_pair`.
template <LevelForm kForm = LevelForm::kExact>
__device__ __forceinline__ void from_bytes(uint32_t bytes, uint32_t base_pair, uint32_t zero, uint32_t* pairs) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t biased = __byte_perm(bytes, base_pair, i == 0 ? 0x5150 : 0x5352);
    pairs[i] = kForm == LevelForm::kBiased ? biased : less(biased, base_pair + zero * kBothHalves);
  }
}

// The same as subnormal numbers.
__device__ __forceinline__ void bare_bytes(uint32_t bytes, uint32_t* pairs) {
  pairs[0] = __byte_perm(bytes, 0, 0x4140);
  pairs[1] = __byte_perm(bytes, 0, 0x4342);
}

// Converts E4M3 bytes 2i and 2i + 1 to FP16, divided by 256. The fields only have to move, since FP16 has one more bit
// of exponent.
__device__ inline uint32_t from_e4m3(uint32_t bytes, int i) {
  return permute(bytes, 0, i == 0 ? 0x9180 : 0xB3A2) << 7 & 0xBF80BF80U;
}

// The code type's levels plus 128, four to a word.
template <CodeType kCode, int kWord>
inline constexpr uint32_t kTableWord = [] {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= static_cast<uint32_t>(level_table(kCode).levels[4 * kWord + i] + 128) << (8 * i);
  return word;
}();

template <CodeType kCode, LevelForm kForm>
__device__ __forceinline__ void from_table(uint2 codes, Chunk& out) {
  constexpr uint32_t kBase = base(level_divisor(kCode) == 1 ? 0 : 7);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = i < 2 ? codes.x : codes.y;
    const uint32_t selector = (word & 0x77777777U) >> (i % 2 * 16);
    const uint32_t upper = permute(word << 4, word, i % 2 == 0 ? 0xD9C8 : 0xFBEA);
    const uint32_t bytes = (permute(kTableWord<kCode, 0>, kTableWord<kCode, 1>, selector) & ~upper) |
                           (permute(kTableWord<kCode, 2>, kTableWord<kCode, 3>, selector) & upper);
    from_bytes<kForm>(bytes, kBase, 128, out.pairs + 2 * i);
  }
}

// The upper bytes of E2M1's first eight levels as FP16, whose lower bytes are zero. The other eight are their
// negatives.
template <int kWord>
inline constexpr uint32_t kE2m1Word = [] {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= uint32_t{to_half(level_table(CodeType::kE2m1).levels[4 * kWord + i]).bits} >> 8 << (8 * i);
  return word;
}();

__device__ __forceinline__ void from_e2m1(uint2 codes, Chunk& out) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = i < 2 ? codes.x : codes.y;
    const uint32_t sizes = permute(kE2m1Word<0>, kE2m1Word<1>, (word & 0x77777777U) >> (i % 2 * 16));
    const uint32_t bytes = insert_field<0x80808080U>(permute(word << 4, word, i % 2 == 0 ? 0x5140 : 0x7362), sizes);
    out.pairs[2 * i] = permute(bytes, 0, 0x1404);
    out.pairs[2 * i + 1] = permute(bytes, 0, 0x3424);
  }
}

// `signs` has a record of one-bit fields, in its `upper` or its lower half.
template <LevelForm kForm>
__device__ __forceinline__ void from_magnitudes(const uint32_t (&words)[4], uint32_t signs, bool upper, Chunk& out) {
  if constexpr (kForm == LevelForm::kExact) {
#pragma unroll
    for (int i = 0; i < 4; ++i) from_bytes(words[i], base(0), 0, out.pairs + 2 * i);
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i)
      out.pairs[i] = insert_field<0x80008000U>(spread(upper ? signs >> 16 : signs) << (15 - i), out.pairs[i]);
  } else {
    // A subnormal number is a byte with its sign beside one with its magnitude. Byte j here has the sign of weight
    // 4i + j at bit 2i + 1.
    const uint32_t by_byte = __byte_perm(signs << 1, signs, upper ? 0x7632 : 0x5410);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t four = by_byte << (6 - 2 * i) & 0x80808080U;
      out.pairs[2 * i] = __byte_perm(words[i], four, 0x5140);
      out.pairs[2 * i + 1] = __byte_perm(words[i], four, 0x7362);
    }
  }
}

template <LevelForm kForm>
__device__ __forceinline__ void from_iq3(const uint32_t* grid, uint32_t code, uint32_t factor, uint32_t signs,
                                         Chunk& out) {
  const uint32_t high = (factor >> 4 & 15) * 0x00204081U & 0x01010101U;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = grid[grid_index(code, high, i)];
  from_magnitudes<kForm>(words, signs, /*upper=*/false, out);
}

template <LevelForm kForm>
__device__ __forceinline__ void from_iq2(const uint32_t* grid, uint32_t code, uint32_t factor, Chunk& out) {
  const uint32_t high = (factor >> 4 & 15) * 0x41U & 0x0303U;
  const uint2 first = reinterpret_cast<const uint2*>(grid)[grid_index(code, high, 0)];
  const uint2 second = reinterpret_cast<const uint2*>(grid)[grid_index(code, high, 1)];
  from_magnitudes<kForm>({first.x, first.y, second.x, second.y}, code, /*upper=*/true, out);
}

}  // namespace levels

template <int kCount, class Visitor>
__device__ __forceinline__ void for_each_index(Visitor visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(i);
}

// The levels, over level_divisor, of codes whose records have kWords words. `grid` has the code's grid_words.
template <int kWords, LevelForm kForm = LevelForm::kExact, int kCount, class Records>
__device__ __forceinline__ void decode_levels(Packing packing, const uint32_t* grid, const Records& records,
                                              Chunk (&out)[kCount]) {
  using namespace levels;
  const auto each = [](auto visit) { for_each_index<kCount>(visit); };
  const auto word = [&](int i, int index = 0) { return records.template code<kWords>(i, index); };
  const auto words = [&](int i) { return uint2{word(i, 0), word(i, kWords > 1 ? 1 : 0)}; };
  const CodeType code = packing.code;
  const uint32_t zero = packing.zero;
  if constexpr (kWords == 1) {
    if (code == CodeType::kBits2) {
      each([&](int i) { from_fields<2, 0, kForm>(words(i), 0, zero, out[i]); });
    } else if (code == CodeType::kBits3) {
      each([&](int i) { from_fields<2, 1, kForm>(words(i), spread(records.short_extra(i)), zero, out[i]); });
    } else if (code == CodeType::kIq2S) {
      each([&](int i) { from_iq2<kForm>(grid, word(i), records.factor(i), out[i]); });
    } else {
      each([&](int i) { from_iq3<kForm>(grid, word(i), records.factor(i), records.short_extra(i), out[i]); });
    }
  } else if constexpr (kWords == 2) {
    if (code == CodeType::kBits4) {
      each([&](int i) { from_fields<4, 0, kForm>(words(i), 0, zero, out[i]); });
    } else if (code == CodeType::kE2m1) {
      each([&](int i) { from_e2m1(words(i), out[i]); });
    } else if (code == CodeType::kIq4) {
      each([&](int i) { from_table<CodeType::kIq4, kForm>(words(i), out[i]); });
    } else if (code == CodeType::kBits5) {
      each([&](int i) { from_fields<4, 1, kForm>(words(i), spread(records.short_extra(i)), zero, out[i]); });
    } else {
      each([&](int i) { from_fields<4, 2, kForm>(words(i), records.word_extra(i), zero, out[i]); });
    }
  } else if (code == CodeType::kBits8) {
    each([&](int i) {
      for_each_index<4>([&](int j) {
        kForm == LevelForm::kBare ? bare_bytes(word(i, j), out[i].pairs + 2 * j)
                                  : from_bytes(word(i, j), base(7), zero, out[i].pairs + 2 * j);
      });
    });
  } else {
    each([&](int i) {
      for_each_index<kChunkPairs>([&](int j) { out[i].pairs[j] = from_e4m3(word(i, j / 2), j % 2); });
    });
  }
}

// The slope and the offset that take each chunk's decoded levels to its weights, each rounded once.
// Only with kMx can the factors be E8M0.
template <bool kMx, int kCount, class Records>
__device__ __forceinline__ void decode_maps(Packing packing, uint32_t gains, const Records& records,
                                            __half2 (&maps)[kCount]) {
  using namespace levels;
  const auto each = [](auto visit) { for_each_index<kCount>(visit); };
  const auto set_factors = [&](int i, uint32_t pair) { maps[i] = __hmul2(as_half2(pair), as_half2(gains)); };
  if (packing.factor == FactorType::kNone) {
    each([&](int i) { maps[i] = as_half2(gains); });
  } else if (packing.factor == FactorType::kE4m3) {
    each([&](int i) { set_factors(i, from_e4m3(records.factor(i), 0)); });
  } else if (packing.factor == FactorType::kGrid || (kMx && packing.mx())) {
    if (packing.factor == FactorType::kGrid) {
      each([&](int i) { set_factors(i, less(insert_field<0x1EU>(2 * records.factor(i), base(0) + 1), base(0))); });
    } else {
      const float gain = __low2float(as_half2(gains));
      each([&](int i) { maps[i] = __floats2half2_rn(gain * e8m0_to_float(records.factor(i)), 0); });
    }
  } else {
    each([&](int i) {
      set_factors(i, less(__byte_perm(records.factor(i) ^ 0x8080U, base(0), 0x5150), base(0) + 128 * kBothHalves));
    });
  }

  if (packing.scale == ScaleType::kHalf || packing.scale == ScaleType::kHalfPair) {
    each([&](int i) { maps[i] = __hmul2(maps[i], as_half2(records.scale(i))); });
  } else {
    const uint32_t mask = packing.scale == ScaleType::kBfloat ? 0xFFFF0000U : 0xFFFFFFFFU;
    each([&](int i) {
      const float scale = __uint_as_float(records.scale(i) & mask);
      maps[i] = __floats2half2_rn(scale * __low2float(maps[i]), scale * __high2float(maps[i]));
    });
  }
}

template <int kCount>
__device__ __forceinline__ void apply_maps(const __half2 (&maps)[kCount], Chunk (&chunks)[kCount]) {
  for_each_index<kCount>([&](int i) {
#pragma unroll
    for (uint32_t& pair : chunks[i].pairs) {
      pair = as_bits(__hfma2(as_half2(pair), __low2half2(maps[i]), __high2half2(maps[i])));
    }
  });
}

}  // namespace volley::cuda
