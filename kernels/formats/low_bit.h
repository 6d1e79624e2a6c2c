#pragma once

#include <cstdint>

#include "base/anywhere.h"
#include "kernels/formats/packing.h"

// The levels of IQ2_XXS, IQ2_XS, IQ1_S and IQ1_M. The GPU and the reference find them here, so tests without a GPU
// cover what one computes. Each half of a chunk is one entry of a grid, and the code record has the low byte of both
// indices.
namespace volley {

// The part of kLowBitGridWords that a code type indexes.
struct LowBitGrid {
  int first;
  int words;
};

constexpr LowBitGrid low_bit_grid(CodeType code) {
  if (code == CodeType::kIq2Xxs) return {0, 512};
  return code == CodeType::kIq2Xs ? LowBitGrid{512, 1024} : LowBitGrid{1536, 2048};
}

// The level of weight k is byte k less low_bit_zero, negated if bit one_bit_field(k) of `signs` is set.
struct LowBitLevels {
  uint32_t bytes[4];
  uint32_t signs;  // in the half of the word that the extra record had
};

constexpr uint32_t low_bit_zero(CodeType code) { return code == CodeType::kIq1 ? 9 : 0; }

// Byte i of `low` and of `high`, whose top bits must be zero, as one number.
VOLLEY_ANYWHERE inline uint32_t grid_index(uint32_t low, uint32_t high, int i) {
#ifdef __CUDA_ARCH__
  uint32_t index;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(index) : "r"(low), "r"(high), "r"(0xCC40 + 0x11 * i));
  return index;
#else
  return (low >> 8 * i & 255) | (high >> 8 * i & 255) << 8;
#endif
}

// IQ2_XXS and IQ2_XS: the extra record has the signs. Of eight weights an even number are negative, so IQ2_XS keeps the
// ninth bit of an index by flipping the last sign.
template <bool kNinthBit>
VOLLEY_ANYWHERE inline LowBitLevels iq2_levels(const uint32_t* grid, uint32_t indices, uint32_t extra, bool upper) {
  struct alignas(8) Entry {
    uint32_t low, high;
  };
  uint32_t odd = 0;  // at the last sign of each half
  if constexpr (kNinthBit) {
    odd = extra ^ extra << 8;
    odd ^= odd << 2;
    odd = (odd ^ odd << 1) & 0x88008800;
  }
  // The product moves bits 11 and 15 of each half to the starts of its bytes.
  const uint32_t ninth = static_cast<uint32_t>(odd * uint64_t{0x02200000} >> 32) & 0x01010101;
  const Entry first = reinterpret_cast<const Entry*>(grid)[grid_index(indices, ninth, upper ? 2 : 0)];
  const Entry second = reinterpret_cast<const Entry*>(grid)[grid_index(indices, ninth, upper ? 3 : 1)];
  return {{first.low, first.high, second.low, second.high}, extra ^ odd};
}

// IQ1_S and IQ1_M: a level is 8 * g + 1, or 8 * g - 1 if the half's nibble of the extra record has its top bit set. The
// nibble's other bits complete the index. Byte k of an entry has g + 1 of weight k at bit 3, and of weight k + 4 at 5.
VOLLEY_ANYWHERE inline LowBitLevels iq1_levels(const uint32_t* grid, uint32_t indices, uint32_t extra) {
  constexpr uint32_t kField = 0x18181818;
  const uint32_t first = grid[(indices & 255) | (extra << 8 & 0x700)];
  const uint32_t second = grid[(indices >> 8 & 255) | (extra << 4 & 0x700)];
  const uint32_t first_shift = (extra & 0x08) != 0 ? 0 : 0x02020202;
  const uint32_t second_shift = (extra & 0x80) != 0 ? 0 : 0x02020202;
  return {{(first & kField) | first_shift, (first >> 2 & kField) | first_shift, (second & kField) | second_shift,
           (second >> 2 & kField) | second_shift},
          0};
}

// `grid` starts at the code's low_bit_grid, and is aligned to 8 bytes. Bits above a record's size may be anything.
// With `upper`, records of two bytes are in the upper halves of their words. Two chunks that share words share most
// instructions too.
template <CodeType kCode>
VOLLEY_ANYWHERE inline LowBitLevels low_bit_levels(const uint32_t* grid, uint32_t indices, uint32_t extra,
                                                   bool upper = false) {
  if constexpr (kCode == CodeType::kIq1) {
    return iq1_levels(grid, upper ? indices >> 16 : indices, extra);
  } else {
    return iq2_levels<kCode == CodeType::kIq2Xs>(grid, indices, extra, upper);
  }
}

// The factor record of one row, from the two bytes that hold those of its row group.
constexpr uint32_t nibble_factor(uint32_t records, int row) { return records >> (4 * row) & 15; }

}  // namespace volley
