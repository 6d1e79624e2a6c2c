#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace volley {

enum class Element : uint8_t { kByte, kHalf, kFloat, kInt32, kUint64 };

// Where the values lie in an allocation, in elements.
struct Geometry {
  Element element = Element::kByte;
  int rows = 0;
  int cols = 0;
  int stride = 0;
  int offset = 0;

  size_t element_bytes() const;
  size_t bytes() const { return (offset + static_cast<size_t>(rows) * stride) * element_bytes(); }
  friend bool operator==(const Geometry&, const Geometry&) = default;
};

// An element may be off by noise * (|want| + scale) + rounding * |want|, where the scale is the root mean square of
// its row but at least `least_scale`. A NaN must be met by a NaN. All zero asks for equal values.
struct Tolerance {
  double noise = 0;
  double least_scale = 0;
  double rounding = 0;
};

// For naming an element in a report. The first axis takes what the others leave, and needs no size.
struct Axis {
  const char* name;
  int size = 0;
};

// Empty if all elements agree and the bytes between the rows are the same.
std::string describe_differences(const Geometry& geometry, const std::byte* got, const std::byte* want,
                                 Tolerance tolerance, const std::vector<Axis>& axes);

}  // namespace volley
