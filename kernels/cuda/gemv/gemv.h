// Linear layers of up to kFewRows input rows, in every format and on every card.
#pragma once

#include <span>

#include "base/half.h"
#include "kernels/cuda/common/queue.h"
#include "kernels/ops/dense.h"

namespace volley::cuda {

// Rows that start at multiples of 16 bytes and have whole such pieces, with zeros in any padding.
struct GemvInput {
  enum class Kind : uint8_t { kFloats, kHalves, kGated };

  const void* data = nullptr;
  const float* up = nullptr;
  int stride = 0;  // elements
  int rows = 0;
  Kind kind = Kind::kFloats;

  GemvInput() = default;
  explicit GemvInput(Rows<const float> x) : data(x.data), stride(static_cast<int>(x.stride)), rows(x.rows) {}
  explicit GemvInput(Rows<Half> x)
      : data(x.data), stride(static_cast<int>(x.stride)), rows(x.rows), kind(Kind::kHalves) {}
  // silu(gate) . up, which have the same stride.
  GemvInput(Rows<const float> gate, Rows<const float> ups)
      : data(gate.data), up(ups.data), stride(static_cast<int>(gate.stride)), rows(gate.rows), kind(Kind::kGated) {}
};

// Up to kMaxGemms at once. The results are multiplied by the sigmoid of `gate_logit`, unless it is empty.
void gemv(const Queue& queue, const GemvInput& x, std::span<const Gemm> gemms, Rows<const float> gate_logit = {});

// out = silu(gate * x) . (up * x), for two matrices of one format. `out` has whole pieces of 16 bytes, which it fills.
void gemv_swiglu(const Queue& queue, const GemvInput& x, const Matrix& gate, const Matrix& up, Rows<Half> out);

}  // namespace volley::cuda
