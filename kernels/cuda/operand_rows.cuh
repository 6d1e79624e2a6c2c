#pragma once

#include "base/half.h"
#include "kernels/cuda/arithmetic.cuh"

// Rows of activations that yield four FP16 operands at a time, from a multiple of four; zeros past their end.
// Fetching and packing are apart, so that nothing waits for a load until its value is needed.
namespace volley::cuda {

template <class Element>
struct OperandRow;

template <>
struct OperandRow<Half> {
  using Raw = uint2;

  const Half* values;  // aligned to 8 bytes, and padded with zeros to that
  int size;

  __device__ Raw fetch(int k) const { return k < size ? *reinterpret_cast<const uint2*>(values + k) : uint2{}; }
  __device__ static uint2 pack(Raw raw) { return raw; }
};

template <>
struct OperandRow<float> {
  using Raw = float4;

  const float* values;
  int size;

  __device__ Raw fetch(int k) const {
    if (k + 4 <= size && reinterpret_cast<uintptr_t>(values) % sizeof(float4) == 0) {
      return *reinterpret_cast<const float4*>(values + k);
    }
    const auto at = [&](int i) { return k + i < size ? values[k + i] : 0.0F; };
    return {at(0), at(1), at(2), at(3)};
  }
  __device__ static uint2 pack(Raw raw) { return {pack_operands(raw.x, raw.y), pack_operands(raw.z, raw.w)}; }
};

// silu(gate) . up. It reads past L1, so a kernel may use it before its wait if it knows that the values are written.
struct GatedOperandRow {
  struct Raw {
    float4 gate, up;
  };

  const float* gate;
  const float* up;
  int size;

  __device__ Raw fetch(int k) const {
    const auto four = [&](const float* values) {
      const auto at = [&](int i) { return k + i < size ? __ldcg(values + k + i) : 0.0F; };
      return float4{at(0), at(1), at(2), at(3)};
    };
    return {four(gate), four(up)};
  }
  __device__ static uint2 pack(const Raw& raw) {
    return OperandRow<float>::pack({silu(raw.gate.x) * raw.up.x, silu(raw.gate.y) * raw.up.y,
                                    silu(raw.gate.z) * raw.up.z, silu(raw.gate.w) * raw.up.w});
  }
};

}  // namespace volley::cuda
