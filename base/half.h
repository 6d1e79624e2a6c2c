#pragma once

#include <bit>
#include <cstdint>

namespace volley {

inline constexpr float kHalfMax = 65504.0F;

// IEEE binary16 storage, the same bits on host and device.
struct Half {
  uint16_t bits;

  friend constexpr bool operator==(Half, Half) = default;
};

constexpr float to_float(Half value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = value.bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | (magnitude << 13));
  if (magnitude >= 0x0400U) return std::bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

// Rounds to nearest even and keeps subnormals; past the range it gives infinity.
constexpr Half to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  uint32_t result = 0;
  if (magnitude >= 0x47800000U) {
    result = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
  } else if (magnitude < 0x38800000U) {
    // Adding 0.5 makes the FPU round at 2^-24, the spacing of subnormal halves.
    result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
  } else {
    result = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return {static_cast<uint16_t>(((bits >> 16) & 0x8000U) | result)};
}

constexpr float round_to_half(float value) { return to_float(to_half(value)); }

}  // namespace volley
