#pragma once

#include <cstdint>

#include "base/bytes.h"

// The resident layout of every matrix that a checkpoint stores quantized; docs/formats.md draws it. A weight is
//   level(code) * (unit * d * a) + m * b
// with d and m from the scale record of its group, and a and b from the factor record of its smaller group.
namespace volley {

// Kernels decode this many consecutive weights of a row at once. Rows are padded with zeros to a multiple of it, and
// scale groups are multiples of it.
inline constexpr int kChunkWeights = 16;

// Rows are interleaved in row groups of four: each record of a row is followed by the same record of the next three, so
// that one wide load serves four outputs.
inline constexpr int kRowGroupSize = 4;

enum class CodeType : uint8_t {
  // The level is the code less Packing::zero.
  kBits2,
  kBits3,
  kBits4,
  kBits5,
  kBits6,
  kBits8,
  kE4m3,
  // The level comes from a table of 16.
  kIq4,
  kE2m1,
  // Indices of magnitudes in grids.h, and signs.
  kIq3S,
  kIq3Xxs,
  kIq2S,
  // Grids with code records of two bytes; low_bit.h decodes them.
  kIq2Xxs,
  kIq2Xs,
  kIq1,
};

// Only kHalfPair has an m of its own, in its upper half. In the others m is d.
enum class ScaleType : uint8_t { kHalf, kBfloat, kFloat, kHalfPair };

enum class FactorType : uint8_t {
  kNone,      // a is 1; b is 1 with kHalfPair and otherwise 0
  kByte,      // a is a signed byte; here and after kBytePair, b is 0
  kBytePair,  // a, then b, as signed bytes
  kE4m3,
  kGrid,    // a is 2 * (the low nibble) + 1; the high nibble has the top bits of a chunk's grid indices
  kE8m0,    // a is 2 to the power of (the byte less 127)
  kNibble,  // as kGrid's low nibble. Two rows share a byte, and the even one has its low half.
};

struct Packing {
  CodeType code = CodeType::kBits2;
  uint8_t zero = 0;
  ScaleType scale = ScaleType::kHalf;
  FactorType factor = FactorType::kNone;
  int factor_group = 0;  // the weights that share a factor record; 0 is a whole row

  constexpr bool low_bit() const { return code >= CodeType::kIq2Xxs; }
  constexpr bool mx() const { return factor == FactorType::kE8m0; }
  constexpr bool has_offset() const {
    return factor == FactorType::kBytePair || (factor == FactorType::kNone && scale == ScaleType::kHalfPair);
  }

  // The bytes of one record of each plane. A chunk has a code record and an extra record.
  constexpr int code_bytes() const {
    if (code == CodeType::kBits8 || code == CodeType::kE4m3) return 16;
    if (low_bit()) return 2;
    return code <= CodeType::kBits3 || code >= CodeType::kIq3S ? 4 : 8;
  }
  constexpr int extra_bytes() const {
    if (code == CodeType::kBits6) return 4;
    if (low_bit()) return code == CodeType::kIq1 ? 1 : 2;
    const bool signs = code == CodeType::kIq3S || code == CodeType::kIq3Xxs;
    return signs || code == CodeType::kBits3 || code == CodeType::kBits5 ? 2 : 0;
  }
  constexpr int factor_bytes() const {
    return factor == FactorType::kNone ? 0 : factor == FactorType::kBytePair ? 2 : 1;
  }
  // The bytes of one factor record of each row of a row group.
  constexpr int factor_stride() const { return factor == FactorType::kNibble ? 2 : kRowGroupSize * factor_bytes(); }
  constexpr int scale_bytes() const { return scale <= ScaleType::kBfloat ? 2 : 4; }

  // A factor that is taken out of the levels, so that their tables can hold whole numbers.
  constexpr float unit() const {
    return code == CodeType::kE2m1 ? 0.5F : code == CodeType::kIq3Xxs ? 0.25F : code >= CodeType::kIq2S ? 0.125F : 1;
  }
  friend constexpr bool operator==(Packing, Packing) = default;
};

inline constexpr Packing kQ2ZeroPacking{.code = CodeType::kBits2, .zero = 1};
inline constexpr Packing kQ8ZeroPacking{.code = CodeType::kBits8, .zero = 128};

// The MX types: the weights of a group share a power of two, and a row has one scale record, of one.
inline constexpr int kMxGroup = 32;
inline constexpr Packing kMxfp4Packing{CodeType::kE2m1, 0, ScaleType::kHalf, FactorType::kE8m0, kMxGroup};
inline constexpr Packing kMxfp8Packing{CodeType::kE4m3, 0, ScaleType::kHalf, FactorType::kE8m0, kMxGroup};

// The four planes of a row group (codes, extras, factors, scales), as byte offsets from its start. The codes come
// first, and each plane is aligned to 16 bytes. Record i of row r is element kRowGroupSize * i + r % kRowGroupSize of
// its plane.
struct RowGroupLayout {
  int extras = 0;
  int factors = 0;
  int scales = 0;
  int bytes = 0;

  constexpr RowGroupLayout(Packing packing, int group, int cols) {
    const auto plane = [cols](int weights, int stride) {
      return round_up((weights == 0 ? 1 : ceil_div(cols, weights)) * stride, 16);
    };
    extras = plane(kChunkWeights, kRowGroupSize * packing.code_bytes());
    factors = extras + plane(kChunkWeights, kRowGroupSize * packing.extra_bytes());
    scales = factors + plane(packing.factor_group, packing.factor_stride());
    bytes = scales + plane(group, kRowGroupSize * packing.scale_bytes());
  }
};

// Where weight k of a chunk starts in a record of fields of one, two or four bits. Once the record of one-bit fields
// has its bytes spread to 16 bits, one shift and one mask give weights 2j and 2j + 1 as the halves of a word.
constexpr int one_bit_field(int k) { return k / 2 + 8 * (k % 2); }
constexpr int two_bit_field(int k) { return 2 * (k / 2) + 16 * (k % 2); }
constexpr int four_bit_field(int k) { return 32 * (k / 8) + 4 * (k % 8 / 2) + 16 * (k % 2); }
// Codes that index a table stay in order, as a byte permutation wants them.
constexpr int table_field(int k) { return 4 * k; }

struct LevelTable {
  int8_t levels[16];
};

constexpr LevelTable level_table(CodeType code) {
  if (code == CodeType::kE2m1) return {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
  return {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// The word of kGridWords whose bytes are the magnitudes of weights 4i to 4i + 3 of a chunk.
constexpr uint32_t grid_word(CodeType code, uint32_t code_record, uint32_t factor_record, int i) {
  if (code == CodeType::kIq2S) {
    const uint32_t index = ((code_record >> (8 * (i / 2))) & 255) | ((factor_record >> (4 + 2 * (i / 2))) & 3) << 8;
    return 768 + 2 * index + i % 2;
  }
  const uint32_t index = ((code_record >> (8 * i)) & 255) | ((factor_record >> (4 + i)) & 1) << 8;
  return (code == CodeType::kIq3Xxs ? 512 : 0) + index;
}

}  // namespace volley
