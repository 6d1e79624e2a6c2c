#pragma once

#include "kernels/formats/packing.h"

// The packings of the stored types that have a layout of their own.
namespace volley {

inline constexpr Packing kQ4ZeroPacking{CodeType::kBits4, 8};
inline constexpr Packing kQ5ZeroPacking{CodeType::kBits5, 16};
inline constexpr Packing kQ5OnePacking{CodeType::kBits5, 0, ScaleType::kHalfPair};
inline constexpr Packing kQ2KPacking{CodeType::kBits2, 0, ScaleType::kHalfPair, FactorType::kBytePair, 16};
inline constexpr Packing kQ3KPacking{CodeType::kBits3, 4, ScaleType::kHalf, FactorType::kByte, 16};
inline constexpr Packing kQ4KPacking{CodeType::kBits4, 0, ScaleType::kHalfPair, FactorType::kBytePair, 32};
inline constexpr Packing kQ5KPacking{CodeType::kBits5, 0, ScaleType::kHalfPair, FactorType::kBytePair, 32};
inline constexpr Packing kQ6KPacking{CodeType::kBits6, 32, ScaleType::kHalf, FactorType::kByte, 16};
inline constexpr Packing kIq4NlPacking{CodeType::kIq4};
inline constexpr Packing kIq4XsPacking{CodeType::kIq4, 0, ScaleType::kHalf, FactorType::kByte, 32};
inline constexpr Packing kIq3SPacking{CodeType::kIq3S, 0, ScaleType::kHalf, FactorType::kGrid, 16};
inline constexpr Packing kIq3XxsPacking{CodeType::kIq3Xxs, 0, ScaleType::kHalf, FactorType::kGrid, 32};
inline constexpr Packing kIq2SPacking{CodeType::kIq2S, 0, ScaleType::kHalf, FactorType::kGrid, 16};
inline constexpr Packing kIq2XsPacking{CodeType::kIq2Xs, 0, ScaleType::kHalf, FactorType::kNibble, 16};
inline constexpr Packing kIq2XxsPacking{CodeType::kIq2Xxs, 0, ScaleType::kHalf, FactorType::kNibble, 32};
inline constexpr Packing kIq1MPacking{CodeType::kIq1, 0, ScaleType::kHalf, FactorType::kNibble, 16};
inline constexpr Packing kIq1SPacking{CodeType::kIq1, 0, ScaleType::kHalf, FactorType::kNibble, 32};
inline constexpr Packing kNvfp4Packing{CodeType::kE2m1, 0, ScaleType::kFloat, FactorType::kE4m3, 16};

}  // namespace volley
