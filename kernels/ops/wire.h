#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/bytes.h"
#include "base/half.h"
#include "base/rows.h"

// Rows as they travel between tensor ranks: FP16 values, and at the end of each row the FP32 power of two by which to
// multiply them. So any finite row travels, with FP16's precision.
namespace volley {

// In halves. Rows stay aligned to 16 bytes.
constexpr int wire_stride(int cols) { return round_up(cols, 8) + 8; }

// The scale of a row whose largest magnitude is `top`. It brings that to between 2^14 and 2^15.
constexpr float wire_scale(float top) {
  const uint32_t exponent = std::bit_cast<uint32_t>(top) >> 23;
  return std::bit_cast<float>((std::clamp(exponent, 32U, 254U) - 14) << 23);
}

// The first of the two halves that hold a row's scale.
constexpr Half* scale_place(Rows<Half> wire, int row) { return wire[row] + wire.stride - 2; }

// rows += each part of `parts` but one, in their order. A part has at least as many rows as `rows`.
struct WireSum {
  Rows<Half> parts;  // [count * part_rows, cols]
  int part_rows = 0;
  int skipped = 0;
  Rows<float> rows;
};

}  // namespace volley
